//! The traffic that a connection or a child SA is for.

use std::fmt;
use std::num::NonZeroU32;
use std::rc::Rc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Ports;

/// How many subnets of a list are shown in a message.
const SHOWN: usize = 4;

/// Two networks of one family, and which of the traffic between them is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Subnets {
    pub local: IpNet,
    pub remote: IpNet,
    /// If this is set, only the traffic that is routed through that interface is meant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<InterfaceId>,
    #[serde(default, skip_serializing_if = "Ports::is_all")]
    pub ports: Ports,
}

/// The kernel's number that ties an xfrm interface to its policies and SAs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InterfaceId(pub NonZeroU32);

/// The traffic selectors of a child: each local subnet with each remote one of its family.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selectors(Shape);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Shape {
    Pair(Subnets),
    /// The first pair, and the local and the remote list in sorted order.
    Lists(Subnets, Rc<(Vec<IpNet>, Vec<IpNet>)>),
}

impl InterfaceId {
    /// It follows from the name alone, so that a process without saved state finds the same one.
    pub fn of(name: &str) -> Self {
        Self(NonZeroU32::new(crc32fast::hash(name.as_bytes())).unwrap_or(NonZeroU32::MAX))
    }
}

pub fn is_ipv4(net: &IpNet) -> bool {
    matches!(net, IpNet::V4(_))
}

/// The addresses that two prefixes have in common, which are those of the longer one or none.
pub fn common(one: IpNet, other: IpNet) -> Option<IpNet> {
    (one.contains(&other).then_some(other)).or(other.contains(&one).then_some(one))
}

/// The parts of `net` that the list covers, none of which lies in another.
pub(in crate::ike) fn parts_of(net: IpNet, list: &[IpNet]) -> Vec<IpNet> {
    let mut parts: Vec<_> = list.iter().filter_map(|it| common(net, *it)).collect();
    parts.sort_unstable();
    parts.dedup_by(|later, earlier| earlier.contains(&*later));
    parts
}

impl Subnets {
    pub fn new(local: IpNet, remote: IpNet) -> Self {
        Self {
            local,
            remote,
            interface: None,
            ports: Ports::default(),
        }
    }

    /// The same traffic as the other end sees it.
    pub fn mirrored(self) -> Self {
        Self {
            ports: self.ports.mirrored(),
            ..Self::new(self.remote, self.local)
        }
    }

    pub(in crate::ike) fn contains(self, other: Self) -> bool {
        self.interface == other.interface
            && self.ports.contains(other.ports)
            && self.local.contains(&other.local)
            && self.remote.contains(&other.remote)
    }

    /// The higher, the more specific.
    pub(in crate::ike) fn prefix_bits(self) -> u32 {
        u32::from(self.local.prefix_len()) + u32::from(self.remote.prefix_len())
    }
}

impl From<Subnets> for Selectors {
    fn from(pair: Subnets) -> Self {
        Self(Shape::Pair(pair))
    }
}

impl Selectors {
    /// Leaves out a family that only one list has. `None` if that leaves nothing. They have the
    /// interface and the ports of `like`.
    pub fn new(mut local: Vec<IpNet>, mut remote: Vec<IpNet>, like: Subnets) -> Option<Self> {
        let families =
            |list: &[IpNet]| [false, true].map(|v4| list.iter().any(|it| is_ipv4(it) == v4));
        let (of_local, of_remote) = (families(&local), families(&remote));
        for (list, [v6, v4]) in [(&mut local, of_remote), (&mut remote, of_local)] {
            list.retain(|it| if is_ipv4(it) { v4 } else { v6 });
            list.sort_unstable();
            list.dedup();
        }
        let first = Subnets {
            local: *local.first()?,
            remote: *remote.first()?,
            ..like
        };
        Some(Self(match local.len() + remote.len() {
            2 => Shape::Pair(first),
            _ => Shape::Lists(first, Rc::new((local, remote))),
        }))
    }

    pub fn local(&self) -> &[IpNet] {
        match &self.0 {
            Shape::Pair(pair) => std::slice::from_ref(&pair.local),
            Shape::Lists(_, lists) => &lists.0,
        }
    }

    pub fn remote(&self) -> &[IpNet] {
        match &self.0 {
            Shape::Pair(pair) => std::slice::from_ref(&pair.remote),
            Shape::Lists(_, lists) => &lists.1,
        }
    }

    pub fn first_pair(&self) -> Subnets {
        let (Shape::Pair(first) | Shape::Lists(first, _)) = self.0;
        first
    }

    pub fn is_one_pair(&self) -> bool {
        matches!(self.0, Shape::Pair(_))
    }

    /// What they cover of `pair`.
    pub fn within(&self, pair: Subnets) -> Option<Self> {
        let names = |list: &[IpNet], net| list.binary_search(net).is_ok();
        if names(self.local(), &pair.local) && names(self.remote(), &pair.remote) {
            return Some(pair.into());
        }
        let local = parts_of(pair.local, self.local());
        Self::new(local, parts_of(pair.remote, self.remote()), pair)
    }

    /// Children for different ports have policies of their own, so neither can do the other's work.
    fn has_ports_of(&self, other: &Self) -> bool {
        self.first_pair().ports == other.first_pair().ports
    }

    pub(in crate::ike) fn overlaps(&self, other: &Self) -> bool {
        let meet = |ours: &[IpNet], theirs: &[IpNet], v4| {
            let mut ours = ours.iter().filter(|it| is_ipv4(it) == v4);
            ours.any(|one| theirs.iter().any(|other| common(*one, *other).is_some()))
        };
        self.has_ports_of(other)
            && [true, false].into_iter().any(|v4| {
                meet(self.local(), other.local(), v4) && meet(self.remote(), other.remote(), v4)
            })
    }

    pub(in crate::ike) fn contains(&self, other: &Self) -> bool {
        let covers = |ours: &[IpNet], theirs: &[IpNet]| {
            (theirs.iter()).all(|part| ours.iter().any(|it| it.contains(part)))
        };
        self.has_ports_of(other)
            && covers(self.local(), other.local())
            && covers(self.remote(), other.remote())
    }

    /// The narrowest pair that contains them all, which is as near as an SA in the kernel can be
    /// limited to them. There is none for two families.
    pub(in crate::ike) fn hull(&self) -> Option<Subnets> {
        let hull = |list: &[IpNet]| {
            let mut wider = std::iter::successors(list.first().copied(), IpNet::supernet);
            wider.find(|net| list.iter().all(|it| net.contains(it)))
        };
        Some(Subnets {
            local: hull(self.local())?,
            remote: hull(self.remote())?,
            ..self.first_pair()
        })
    }
}

impl fmt::Display for Subnets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [near, far] = self.ports.suffixes();
        write!(f, "{}{near} <-> {}{far}", self.local, self.remote)
    }
}

impl fmt::Display for Selectors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |list: &[IpNet]| {
            let shown: Vec<_> = list.iter().take(SHOWN).map(IpNet::to_string).collect();
            match list.len() - shown.len() {
                0 => shown.join(","),
                more => format!("{} and {more} more", shown.join(",")),
            }
        };
        let [near, far] = self.first_pair().ports.suffixes();
        write!(
            f,
            "{}{near} <-> {}{far}",
            show(self.local()),
            show(self.remote())
        )
    }
}
