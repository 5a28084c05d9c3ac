//! Cases in which what an engine finds on its node no longer matches what the gateway asks for.

use crate::cluster::await_step;
use crate::compare::{Demand, LIBRESWAN, compare};
use crate::matrix::{DEPOSED, LEADING, STALL, kill, stall};
use crate::network::Layout;
use crate::world::{INSTALLED, Installs, World};
use proto_tests::lab::{self, Engine, Signal};

const NEXT_MINUTE: &str = "the next minute";
const TAKEOVER: &str = "new pod after Libreswan's";
const NEW_KEY: &str = "new PSK, here and then there";
const COMEBACK: &str = "it leads again";

/// Our gateway dies, and the remote moves to its other node before ours is back with the engine
/// that is being compared.
fn miss_their_failover(world: &mut World, name: &'static str) {
    world.theirs.add_candidate();
    let leading = world.theirs.mark(LEADING);
    world.ours.leader().crash_gateway();
    assert!(!world.ours.leader().node.policies().is_empty());
    world.theirs.fail_over(kill);
    world.theirs.wait_past(&leading);
    if world.ours.leader().engine != world.engine {
        world.delete_our_pod();
        world.ours.leader().engine = world.engine;
    }
    world.measure(name, Installs::Both, |world| {
        world.ours.leader().start_gateway()
    });
}

fn change_key(world: &mut World) {
    for cluster in [&mut world.ours, &mut world.theirs] {
        // Only the remote's restart is beyond our engine's control. Ours includes Pluto's own start.
        world.counted_from = std::time::Instant::now();
        let installed = cluster.mark(INSTALLED);
        for host in &mut cluster.hosts {
            host.psk = "YW5vdGhlciBrZXkgZm9yIHRoZSBsYWIgYWxvbmU=";
        }
        cluster.leader().stop_gateway(Signal::SIGTERM);
        cluster.leader().delete_pod();
        cluster.leader().start_gateway();
        cluster.wait_past(&installed);
    }
}

fn leftovers(world: &mut World) {
    // A dead Pluto's policies lead to the remote's old node.
    world.ours.leader().engine = LIBRESWAN;
    world.join();
    miss_their_failover(world, "start after Libreswan and their failover");

    // So does the cable that ikeep resumes, and an ikeep at its far end still answers.
    miss_their_failover(world, "start after their failover");
    world.measure(NEXT_MINUTE, Installs::Neither, |world| world.idle(60.0));

    world.ours.leader().engine = LIBRESWAN;
    world.start_afresh();
    world.ours.leader().engine = world.engine;
    world.measure(TAKEOVER, Installs::Ours, |world| {
        world.ours.leader().crash_gateway();
        world.delete_our_pod();
        world.ours.leader().start_gateway();
    });
    world.measure(NEW_KEY, Installs::Both, change_key);

    // A deposed gateway believes that its cable is still installed, and makes no call for it.
    world.ours.add_candidate();
    stall(world);
    world.measure(COMEBACK, Installs::Theirs, |world| {
        world.ours.fail_over(kill)
    });
}

fn with_leftovers(remote: Engine) {
    compare(
        Layout::Bidirectional,
        remote,
        leftovers,
        |event| match event {
            NEXT_MINUTE | DEPOSED => Demand::Lossless,
            NEW_KEY if remote == Engine::Ikeep => Demand::Lossless,
            STALL | COMEBACK => Demand::NoWorse,
            _ => Demand::NoWorseAndSealed,
        },
    );
}

#[test]
fn leftovers_with_libreswan() {
    with_leftovers(LIBRESWAN);
}

#[test]
fn leftovers_with_ikeep() {
    with_leftovers(Engine::Ikeep);
}

/// After a restart the probe of the remote's private address passes through the tunnel that survived,
/// so the gateway asks for a cable to that address, which cannot work.
fn discovery_through_the_tunnel(world: &mut World) {
    world.join();
    world.restart("restart", Signal::SIGKILL, |_| {});
    if world.engine == Engine::Ikeep {
        let private = format!("with remote IP {}", world.theirs.leader().place.private());
        assert!(
            world.ours.leader().logged(&private) > 0,
            "discovery was not misled"
        );
    }
    world.measure("rekeys", Installs::Neither, |world| {
        if world.engine != Engine::Ikeep {
            return;
        }
        let (cluster, peer) = (world.theirs.number, world.theirs.leader().place.private());
        let name = format!(
            "submariner-cable-cluster{cluster}-{}-1-1",
            peer.replace('.', "-")
        );
        let leader = world.ours.leader();
        for rekey in ["ikeep rekey", "ikeep rekey --ike", "ikeep rekey"] {
            let spis = leader.node.spis();
            leader.exec(&format!("{rekey} {name}"));
            await_step("the rekey is done", || {
                lab::sleep(2.0);
                rekey.ends_with("--ike") || !leader.node.spis().is_subset(&spis)
            });
        }
    });
    world.measure("their reboot", Installs::Theirs, |world| {
        world.theirs.leader().lose_ipsec();
        world.theirs.leader().start_gateway();
    });
}

fn misled(remote: Engine) {
    compare(
        Layout::NatInsideSubnets,
        remote,
        discovery_through_the_tunnel,
        |event| match event {
            "restart" => Demand::Free,
            "rekeys" => Demand::Lossless,
            _ => Demand::NoWorseAndSealed,
        },
    );
}

#[test]
fn misled_discovery_with_libreswan() {
    misled(LIBRESWAN);
}

#[test]
fn misled_discovery_with_ikeep() {
    misled(Engine::Ikeep);
}
