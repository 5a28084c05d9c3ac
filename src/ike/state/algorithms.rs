//! Suites and proposals as lists of IANA's transform numbers.

use super::records::Transforms;
use crate::crypto::{Algorithm, EspSuite, IkeSuite, Protection};
use crate::ike::{EspProposal, IkeProposal, Rejected};
use crate::wire::{Attributes, TransformKind};

/// The transform's type, its ID, and the key's length in bits or 0. The last two take two bytes each.
type Number = [u8; 5];

fn pack(kind: TransformKind, id: u16, bits: u16) -> Number {
    let ([id_high, id_low], [bits_high, bits_low]) = (id.to_be_bytes(), bits.to_be_bytes());
    [kind.0, id_high, id_low, bits_high, bits_low]
}

fn number(algorithm: impl Algorithm) -> Number {
    let transform = algorithm.transform();
    match transform.attributes {
        Attributes::KeyBits(bits) => pack(transform.kind, transform.id, bits),
        _ => pack(transform.kind, transform.id, 0),
    }
}

fn list(numbers: impl Iterator<Item = Number>) -> Transforms {
    Vec::from_iter(numbers).into_flattened().into()
}

fn numbers<A: Algorithm>(algorithms: &[A]) -> impl Iterator<Item = Number> {
    algorithms.iter().copied().map(number)
}

/// "None" has the number 0 in each type.
fn optional<A: Algorithm>(choices: &[Option<A>]) -> impl Iterator<Item = Number> {
    (choices.iter()).map(|it| it.map_or(pack(A::KIND, 0, 0), number))
}

fn esn(on: bool) -> Number {
    pack(TransformKind::ESN, on.into(), 0)
}

fn protection(it: Protection) -> impl Iterator<Item = Number> {
    [number(it.cipher())]
        .into_iter()
        .chain(it.integrity().map(number))
}

pub fn write_ike_suite(suite: IkeSuite) -> Transforms {
    let rest = [number(suite.prf), number(suite.group)];
    list(
        protection(suite.protection)
            .chain(rest)
            .chain(suite.kem.map(number)),
    )
}

pub fn write_esp_suite(suite: EspSuite) -> Transforms {
    let rest = suite.group.map(number).into_iter().chain([esn(suite.esn)]);
    list(
        protection(suite.protection)
            .chain(rest)
            .chain(suite.kem.map(number)),
    )
}

pub fn write_ike_proposal(it: &IkeProposal) -> Transforms {
    let protection = numbers(&it.ciphers).chain(numbers(&it.integrities));
    let exchanges = numbers(&it.groups).chain(optional(&it.kems));
    list(protection.chain(numbers(&it.prfs)).chain(exchanges))
}

pub fn write_esp_proposal(it: &EspProposal) -> Transforms {
    let protection = numbers(&it.ciphers).chain(numbers(&it.integrities));
    let exchanges = optional(&it.groups).chain(optional(&it.kems));
    list(
        protection
            .chain(exchanges)
            .chain(it.esn.iter().copied().map(esn)),
    )
}

/// Takes a list apart by type. Whatever is not taken is an algorithm that this version lacks.
struct Reader<'a> {
    list: &'a [Number],
    bytes_left: usize,
}

fn lacking() -> Rejected {
    Rejected::Needs("an algorithm that this version lacks".into())
}

impl<'a> Reader<'a> {
    fn new(list: &'a Transforms) -> Self {
        Self {
            list: list.as_chunks().0,
            bytes_left: list.len(),
        }
    }

    fn take<T>(
        &mut self,
        kind: TransformKind,
        read: impl Fn(Number) -> Option<T>,
    ) -> impl Iterator<Item = T> {
        let of_kind = self.list.iter().filter(move |[it, ..]| *it == kind.0);
        (of_kind.copied().filter_map(read)).inspect(|_| self.bytes_left -= size_of::<Number>())
    }

    fn all<A: Algorithm>(&mut self) -> Vec<A> {
        self.take(A::KIND, algorithm).collect()
    }

    fn one<A: Algorithm>(&mut self) -> Option<A> {
        self.take(A::KIND, algorithm).next()
    }

    fn optional<A: Algorithm>(&mut self) -> Vec<Option<A>> {
        let read = |it| match it == pack(A::KIND, 0, 0) {
            true => Some(None),
            false => algorithm(it).map(Some),
        };
        self.take(A::KIND, read).collect()
    }

    fn esn(&mut self) -> impl Iterator<Item = bool> {
        self.take(TransformKind::ESN, |it| {
            [false, true].into_iter().find(|on| esn(*on) == it)
        })
    }

    fn protection(&mut self) -> Result<Protection, Rejected> {
        Protection::new(self.one().ok_or_else(lacking)?, self.one()).ok_or_else(lacking)
    }

    fn finish<T>(self, read: T) -> Result<T, Rejected> {
        (self.bytes_left == 0).then_some(read).ok_or_else(lacking)
    }
}

fn algorithm<A: Algorithm>(wanted: Number) -> Option<A> {
    A::ALL.iter().copied().find(|it| number(*it) == wanted)
}

pub fn read_ike_suite(list: &Transforms) -> Result<IkeSuite, Rejected> {
    let mut list = Reader::new(list);
    let suite = IkeSuite {
        protection: list.protection()?,
        prf: list.one().ok_or_else(lacking)?,
        group: list.one().ok_or_else(lacking)?,
        kem: list.one(),
    };
    list.finish(suite)
}

pub fn read_esp_suite(list: &Transforms) -> Result<EspSuite, Rejected> {
    let mut list = Reader::new(list);
    let suite = EspSuite {
        protection: list.protection()?,
        group: list.one(),
        kem: list.one(),
        esn: list.esn().next() == Some(true),
    };
    list.finish(suite)
}

pub fn read_ike_proposal(list: &Transforms) -> Result<IkeProposal, Rejected> {
    let mut list = Reader::new(list);
    let proposal = IkeProposal {
        ciphers: list.all(),
        integrities: list.all(),
        prfs: list.all(),
        groups: list.all(),
        kems: list.optional(),
    };
    list.finish(proposal)
}

pub fn read_esp_proposal(list: &Transforms) -> Result<EspProposal, Rejected> {
    let mut list = Reader::new(list);
    let proposal = EspProposal {
        ciphers: list.all(),
        integrities: list.all(),
        groups: list.optional(),
        kems: list.optional(),
        esn: list.esn().collect(),
    };
    list.finish(proposal)
}
