//! Suites and proposals as lists of IANA's transform numbers.

use super::records::Transforms;
use crate::crypto::{Algorithm, EspSuite, IkeSuite, Protection};
use crate::ike::{EspProposal, IkeProposal, Rejected};
use crate::wire::{Attributes, Transform, TransformKind};

type Number = (u8, u16, u16);

fn number(algorithm: impl Algorithm) -> Number {
    let Transform {
        kind,
        id,
        attributes,
    } = algorithm.transform();
    match attributes {
        Attributes::KeyBits(bits) => (kind.0, id, bits),
        _ => (kind.0, id, 0),
    }
}

fn numbers<A: Algorithm>(algorithms: &[A]) -> impl Iterator<Item = Number> {
    algorithms.iter().copied().map(number)
}

/// "None" has the number 0 in each type.
fn optional<A: Algorithm>(choices: &[Option<A>]) -> impl Iterator<Item = Number> {
    (choices.iter()).map(|it| it.map_or((A::KIND.0, 0, 0), number))
}

fn esn(on: bool) -> Number {
    (TransformKind::ESN.0, on.into(), 0)
}

fn protection(it: Protection) -> impl Iterator<Item = Number> {
    [number(it.cipher())]
        .into_iter()
        .chain(it.integrity().map(number))
}

pub fn write_ike_suite(suite: IkeSuite) -> Transforms {
    let rest = [number(suite.prf), number(suite.group)];
    (protection(suite.protection)
        .chain(rest)
        .chain(suite.kem.map(number)))
    .collect()
}

pub fn write_esp_suite(suite: EspSuite) -> Transforms {
    let rest = suite.group.map(number).into_iter().chain([esn(suite.esn)]);
    (protection(suite.protection)
        .chain(rest)
        .chain(suite.kem.map(number)))
    .collect()
}

pub fn write_ike_proposal(it: &IkeProposal) -> Transforms {
    let protection = numbers(&it.ciphers).chain(numbers(&it.integrities));
    protection
        .chain(numbers(&it.prfs))
        .chain(numbers(&it.groups))
        .chain(optional(&it.kems))
        .collect()
}

pub fn write_esp_proposal(it: &EspProposal) -> Transforms {
    let protection = numbers(&it.ciphers).chain(numbers(&it.integrities));
    protection
        .chain(optional(&it.groups))
        .chain(optional(&it.kems))
        .chain(it.esn.iter().copied().map(esn))
        .collect()
}

/// Takes a list apart by type. Whatever is not taken is an algorithm that this version lacks.
struct Reader(Transforms);

impl Reader {
    fn take<T>(&mut self, read: impl Fn(Number) -> Option<T>) -> Vec<T> {
        let taken = self.0.extract_if(.., |it| read(*it).is_some());
        taken.filter_map(&read).collect()
    }

    fn all<A: Algorithm>(&mut self) -> Vec<A> {
        self.take(algorithm)
    }

    fn optional<A: Algorithm>(&mut self) -> Vec<Option<A>> {
        self.take(|it| match it == (A::KIND.0, 0, 0) {
            true => Some(None),
            false => algorithm(it).map(Some),
        })
    }

    fn one<A: Algorithm>(&mut self) -> Result<A, Rejected> {
        self.all().pop().ok_or_else(|| self.lacking())
    }

    fn esn(&mut self) -> Vec<bool> {
        self.take(|it| [false, true].into_iter().find(|on| esn(*on) == it))
    }

    fn protection(&mut self) -> Result<Protection, Rejected> {
        Protection::new(self.one()?, self.all().pop()).ok_or_else(|| self.lacking())
    }

    fn lacking(&self) -> Rejected {
        Rejected::Needs("an algorithm that this version lacks".into())
    }

    fn finish<T>(self, read: T) -> Result<T, Rejected> {
        self.0
            .is_empty()
            .then_some(read)
            .ok_or_else(|| self.lacking())
    }
}

fn algorithm<A: Algorithm>(wanted: Number) -> Option<A> {
    A::ALL.iter().copied().find(|it| number(*it) == wanted)
}

pub fn read_ike_suite(list: Transforms) -> Result<IkeSuite, Rejected> {
    let mut list = Reader(list);
    let suite = IkeSuite {
        protection: list.protection()?,
        prf: list.one()?,
        group: list.one()?,
        kem: list.all().pop(),
    };
    list.finish(suite)
}

pub fn read_esp_suite(list: Transforms) -> Result<EspSuite, Rejected> {
    let mut list = Reader(list);
    let suite = EspSuite {
        protection: list.protection()?,
        group: list.all().pop(),
        kem: list.all().pop(),
        esn: list.esn().contains(&true),
    };
    list.finish(suite)
}

pub fn read_ike_proposal(list: Transforms) -> Result<IkeProposal, Rejected> {
    let mut list = Reader(list);
    let proposal = IkeProposal {
        ciphers: list.all(),
        integrities: list.all(),
        prfs: list.all(),
        groups: list.all(),
        kems: list.optional(),
    };
    list.finish(proposal)
}

pub fn read_esp_proposal(list: Transforms) -> Result<EspProposal, Rejected> {
    let mut list = Reader(list);
    let proposal = EspProposal {
        ciphers: list.all(),
        integrities: list.all(),
        groups: list.optional(),
        kems: list.optional(),
        esn: list.esn(),
    };
    list.finish(proposal)
}
