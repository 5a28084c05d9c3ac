//! Rekeys from both ends of a tunnel that a [`Plan`] describes, and the loss that they may cost.

use super::kill_and_start;
use super::plan::{self, Plan};
use crate::config;
use crate::operator::tunnels;
use crate::standby::Standby;
use crate::support::overtakers::REACTION;
use crate::support::{Kind, assert_we_leaked_nothing};
use proto_tests::lab::Engine::{Openiked, Strongswan, Strongswan5};
use proto_tests::lab::{
    self, Cable, Capture, Engine, Exchange, Flow, Gateway, Ike, Lab, Loss, Node,
};
use proto_tests::lab::{Options, PATIENCE, Pings, Signal};
use std::collections::BTreeSet;

pub const WE_CALL: bool = true;
pub const PEER_CALLS: bool = false;

/// Installs the peer that the calling test is named after.
pub fn options(share: Options) -> Options {
    let test = std::thread::current().name().unwrap().to_owned();
    let needed = [Strongswan5, Openiked]
        .into_iter()
        .filter(|it| test.contains(it.name()));
    needed.for_each(Engine::install);
    share
}

/// OpenIKED reads nothing for a long while after its start, and for over a minute in a busy guest.
pub fn time_to_start(engine: Engine) -> u64 {
    PATIENCE * if engine == Openiked { 3 } else { 1 }
}

fn ike_sas(ours: &Gateway) -> BTreeSet<String> {
    let children = tunnels(ours)
        .into_iter()
        .flat_map(|it| it["children"].as_array().unwrap().clone());
    children
        .map(|it| it["ike"]["spi_initiator"].to_string())
        .collect()
}

/// OpenIKED has no command for it, and gets short lifetimes instead.
pub fn start_rekey(end: &Gateway, plan: &Plan, kind: Kind) {
    let children = 0..plan.children().len();
    let names = match (end.engine, kind) {
        (Openiked, _) => Vec::new(),
        (Strongswan | Strongswan5, Kind::Child) => children.map(|it| format!("site{it}")).collect(),
        _ => vec!["site".to_owned()],
    };
    for name in names {
        end.run(&end.rekey_command(&name, kind == Kind::Ike));
    }
}

/// OpenIKED installs a new child only after it has answered, or has deleted the old one. So an outbound
/// ping may be lost if it is sent within a second of the answer to a rekey.
fn came_too_early(pings: &Flow, ping: usize, seen: &[Ike]) -> bool {
    let mut answers = seen
        .iter()
        .filter(|it| it.is_response(Exchange::CreateChild));
    answers.any(|it| {
        (pings.sent_by(it.at).saturating_sub(1)..pings.sent_by(it.at + REACTION)).contains(&ping)
    })
}

/// The packets that a node's kernel has dropped because their SPI was only reserved, or unknown.
pub fn dropped_for_their_spi(node: &Node) -> usize {
    let counters = node
        .enter(|| std::fs::read_to_string("/proc/thread-self/net/xfrm_stat"))
        .unwrap();
    let lines = counters
        .lines()
        .filter_map(|it| it.split_once(char::is_whitespace));
    let counts = lines.filter(|(name, _)| ["XfrmAcquireError", "XfrmInNoStates"].contains(name));
    counts
        .map(|(_, count)| count.trim().parse::<usize>().unwrap())
        .sum()
}

/// Has `end`, which is one of the two, rekey all SAs of a kind. Returns the SPIs of the children afterwards.
pub fn rekey(
    [ours, peer]: [&Gateway; 2],
    end: &Gateway,
    theirs: &Plan,
    kind: Kind,
) -> BTreeSet<u32> {
    let (spis, earlier) = (ours.node.spis(), (kind == Kind::Ike).then(|| ike_sas(ours)));
    start_rekey(end, theirs, kind);
    lab::wait_until(
        &format!("node {} rekeys: {kind:?}", end.node.number),
        PATIENCE,
        || match &earlier {
            None => ours.node.spis().is_disjoint(&spis),
            Some(earlier) => ike_sas(ours).is_disjoint(earlier),
        },
    );
    (ours.node).wait_for_children(&peer.node, theirs.children().len())
}

/// Only OpenIKED may lose pings, and no more than its kernel has dropped since it counted `earlier`.
#[track_caller]
pub fn assert_no_loss(pings: Vec<Pings>, peer: &Gateway, earlier: usize, capture: &Capture) {
    let losses: Vec<_> = pings.into_iter().map(Pings::finish).collect();
    let (lost, sent) = (losses.iter()).fold((0, 0), |(lost, sent), it| {
        (lost + it.lost(), sent + it.sent())
    });
    let forced = match peer.engine {
        Openiked => dropped_for_their_spi(&peer.node) - earlier,
        _ => 0,
    };
    assert!(
        lost <= forced,
        "{lost} pings were lost, and the peer explains {forced}"
    );
    let seen = capture.seen().ike;
    for loss @ Loss { outbound, inbound } in &losses {
        let explained = (outbound.lost.iter()).all(|ping| came_too_early(outbound, *ping, &seen));
        assert!(explained && inbound.lost.is_empty(), "{loss}");
    }
    assert_we_leaked_nothing(capture);
    lab::figure(format!("{lost} of {sent} pings were lost"));
}

/// Brings a tunnel up, and takes it through rekeys from both ends, a kill, and an outage under the standby,
/// with no new IKE SA. `meanwhile` changes our files while the daemon runs.
pub fn outlives_rekeys_and_outages(
    lab: &Lab,
    own: (&Node, Plan),
    theirs: (&Node, Plan),
    engine: Engine,
    meanwhile: impl Fn(&Gateway),
) -> (Gateway, Capture) {
    let (near, far) = (own.0, theirs.0);
    let theirs = match engine {
        Openiked => theirs.1.more("ikelifetime 45 lifetime 25"),
        _ => theirs.1,
    };
    let (mut ours, peer) = plan::both(own, (far, theirs.clone()), engine);
    near.wait_for_cable(far, &Cable::default(), time_to_start(engine));
    near.wait_for_children(far, 1);
    let (capture, earlier, pings) = (
        lab.capture(),
        dropped_for_their_spi(far),
        near.ping(far, 100),
    );
    let rekey_all = |ours: &Gateway| {
        for (end, kind) in [
            (&peer, Kind::Ike),
            (ours, Kind::Ike),
            (&peer, Kind::Child),
            (ours, Kind::Child),
        ] {
            rekey([ours, &peer], end, &theirs, kind);
        }
    };
    meanwhile(&ours);
    kill_and_start(&mut ours);
    rekey_all(&ours);

    let standby = Standby::start(near, "standby");
    ours.stop(Signal::SIGKILL);
    standby.wait_for_takeover(1);
    rekey([&ours, &peer], &peer, &theirs, Kind::Child);
    lab::sleep(lab::scale(0.0, 330.0));
    config::start(&mut ours);
    if lab::scale(false, true) {
        rekey_all(&ours);
    }
    assert_no_loss(vec![pings], &peer, earlier, &capture);
    capture.seen().assert_no_new_ike_sa();
    (ours, capture)
}
