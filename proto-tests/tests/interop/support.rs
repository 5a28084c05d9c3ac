//! What the topics share.

pub mod overtakers;

use proto_tests::lab::{
    self, Cable, Capture, Engine, Exchange, Gateway, Ike, Intercept, Lab, PATIENCE, Starter,
};
use std::collections::BTreeMap;
use std::collections::BTreeSet;

/// Declares a module named after a scenario function, with one test for each list of arguments.
/// The tests after `; soak:` are left to `make soak`.
macro_rules! cases {
    ($scenario:ident, $options:expr; $($name:ident $arguments:tt),+ $(,)? $(; soak: $($long:ident $more:tt),+ $(,)?)?) => {
        mod $scenario {
            use super::*;
            $($crate::support::cases!(@ $scenario, $options, $name $arguments);)+
            $($($crate::support::cases!(@ $scenario, $options, #[ignore = "for `make soak`"] $long $more);)+)?
        }
    };
    (@ $scenario:ident, $options:expr, $(#[$ignore:meta])? $name:ident($($argument:expr),*)) => {
        #[test]
        $(#[$ignore])?
        fn $name() {
            $options.run(|lab| super::$scenario(lab, $($argument),*));
        }
    };
}

/// `cases!` with one test for each kind of peer. A final `soak` leaves the one between two ikeeps to
/// `make soak`, for a story that the simulator plays too. A final `costly` leaves it all but Libreswan 5.2's.
macro_rules! against_all {
    ($scenario:ident, $options:expr) => {
        $crate::support::against_all!(@ $scenario, $options, (,));
    };
    ($scenario:ident, $options:expr, soak) => {
        $crate::support::against_all!(@ $scenario, $options, (; soak:));
    };
    ($scenario:ident, $options:expr, costly) => {
        $crate::support::cases! { $scenario, $options;
            libreswan5(Engine::Libreswan5);
            soak:
            libreswan4(Engine::Libreswan4),
            strongswan(Engine::Strongswan),
            ikeep(Engine::Ikeep),
        }
    };
    (@ $scenario:ident, $options:expr, ($($separator:tt)+)) => {
        $crate::support::cases! { $scenario, $options;
            libreswan4(Engine::Libreswan4),
            libreswan5(Engine::Libreswan5),
            strongswan(Engine::Strongswan)
            $($separator)+
            ikeep(Engine::Ikeep),
        }
    };
}

pub(crate) use {against_all, cases};

/// A cheap cable that only our end starts, for tests to which the set-up is beside the point.
pub fn one_sided() -> Cable {
    Cable::default().starter(Starter::Local).updown(false)
}

/// Libreswan sends on a new SA before its answer is out, so it can lose a packet by itself.
pub fn switches_early(peer: Engine) -> bool {
    matches!(peer, Engine::Libreswan4 | Engine::Libreswan5)
}

/// ikeep as gateway 1 and `peer` as gateway 2, with exactly one child for each pair of subnets.
pub fn tunnel(lab: &Lab, peer: Engine, cable: &Cable) -> (Gateway, Gateway) {
    let (mut ours, mut peer) = (lab.gateway(1, Engine::Ikeep), lab.gateway(2, peer));
    ours.connect_both(&mut peer, cable);
    wait_until_clean(&ours, &peer, cable);
    (ours, peer)
}

/// Waits until the cable carries traffic on exactly one child for each pair of subnets.
#[track_caller]
pub fn wait_until_clean(ours: &Gateway, peer: &Gateway, cable: &Cable) -> BTreeSet<u32> {
    ours.node.wait_for_cable(&peer.node, cable, PATIENCE);
    if cable.starts() && cable.reversed().starts() {
        ours.node.wait_until_settled(&peer.node);
    }
    let spis = ours.node.wait_for_children(&peer.node, cable.pairs.len());
    // Retries can bring a tunnel up in the end although one kind of message never works.
    assert!(
        !ours.log().contains("INVALID_SYNTAX"),
        "a message was malformed"
    );
    spis
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Child,
    Ike,
}

/// What starts a rekey of a gateway's first connection.
pub fn rekey_commands(gateway: &Gateway, kind: Kind) -> Vec<String> {
    let names = match (gateway.engine, kind) {
        // It acts only under the name of the one connection that holds the IKE SA.
        (Engine::Libreswan4, Kind::Ike) => &gateway.connections[..],
        _ => &gateway.connections[..1],
    };
    names
        .iter()
        .map(|it| gateway.rekey_command(&it.name, kind == Kind::Ike))
        .collect()
}

pub fn start_rekey(gateway: &Gateway, kind: Kind) {
    for line in rekey_commands(gateway, kind) {
        gateway.run(&line);
    }
}

/// Has `starter` rekey its first connection, and waits until the old SA's Delete is answered.
#[track_caller]
pub fn rekey(starter: &Gateway, kind: Kind, capture: &Capture) {
    let (spis, earlier) = (starter.node.spis(), capture.seen().ike.len());
    start_rekey(starter, kind);
    lab::wait_until(&format!("the {kind:?} rekey ends"), PATIENCE, || {
        let seen = capture.seen().ike.split_off(earlier);
        let mut theirs = seen.iter().filter(|ike| ike.node != starter.node.number);
        theirs.any(|ike| ike.is_response(Exchange::CreateChild))
            && theirs.any(|ike| ike.is_response(Exchange::Informational))
    });
    let renewed = starter.node.spis().difference(&spis).count();
    assert_eq!(renewed, if kind == Kind::Child { 2 } else { 0 }, "new SPIs");
}

/// Whether each request on an IKE SA was answered, or that IKE SA deleted.
pub fn no_request_is_open(seen: &[Ike]) -> bool {
    // Under AES-GCM. A probe is shorter, and the Delete of a child longer.
    const IKE_DELETE_LENGTH: usize = 65;
    let is_closed = |request: &Ike| {
        seen.iter()
            .filter(|ike| ike.spis == request.spis)
            .any(|ike| {
                (ike.response && ike.id == request.id && ike.node != request.node)
                    || (ike.is_request(Exchange::Informational)
                        && ike.bytes.len() == IKE_DELETE_LENGTH)
            })
    };
    let mut requests = seen
        .iter()
        .filter(|ike| !ike.response && !ike.exchange.is_before_auth());
    requests.all(is_closed)
}

/// How many IKE SAs a capture has seen in use.
pub fn ike_sas(capture: &Capture) -> usize {
    let messages = capture.seen().ike.into_iter();
    let used = messages.filter(|ike| !ike.exchange.is_before_auth());
    used.map(|ike| ike.spis).collect::<BTreeSet<_>>().len()
}

#[track_caller]
pub fn assert_we_leaked_nothing(capture: &Capture) {
    assert_eq!(
        capture.seen().cleartext.get(&1),
        None,
        "cleartext left node 1"
    );
}

/// The start of a command line whose program finds the boot-time clock that far ahead. Older kernels
/// put only a process's children in its new time namespace, so `nsenter` takes the program there.
pub fn clock_ahead(seconds: u32) -> String {
    format!("unshare --time --boottime {seconds} nsenter --time=/proc/self/ns/time_for_children")
}

/// Makes the daemon's next start find the boot-time clock that far ahead.
pub fn skip_ahead(gateway: &mut Gateway, seconds: u32) {
    gateway.command = format!("{} {}", clock_ahead(seconds), gateway.command);
}

#[track_caller]
pub fn wait_for_log(gateway: &Gateway, line: &str) {
    let what = format!("the daemon logs {line:?}");
    lab::wait_until(&what, PATIENCE, || gateway.log().contains(line));
}

pub fn request_of(intercept: &Intercept, node: u8) -> Ike {
    intercept.catch("a request", |ike| {
        ike.node == node && ike.is_request(Exchange::CreateChild)
    })
}

pub fn response_of(intercept: &Intercept, node: u8) -> Ike {
    intercept.catch("a response", |ike| {
        ike.node == node && ike.is_response(Exchange::CreateChild)
    })
}

/// Whether the scenario runs in a guest. One that would disturb the host's kernel says `why` it
/// cannot run without one, and in CI fails.
pub fn has_a_kernel_of_its_own(why: &str) -> bool {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    let in_guest = mounts.contains(" /run/results 9p ");
    if !in_guest {
        println!("not run: {why}, so it needs IKEEP_LAB_FORCE_GUEST=1");
        assert!(std::env::var_os("CI").is_none());
    }
    in_guest
}

/// Judges what left in the clear, at a ping each millisecond, when another program removed the
/// policies. ikeep acts on the kernel's event, so it needs only its turn at a shared processor. A
/// repair that waited for a dump would let 300 pings out.
pub fn assert_repair_was_prompt(cleartext: &BTreeMap<u8, usize>) {
    let pings: usize = cleartext.values().sum();
    assert!(pings <= 100, "{pings} pings left in the clear");
}
