//! Cases in which what an engine finds on its node no longer matches what the gateway asks for.

use crate::cluster::SLOW;
use crate::compare::{Demand, LIBRESWAN, compare};
use crate::host::Host;
use crate::matrix::{DEPOSED, after_restart, kill, stall};
use crate::network::{self, Layout};
use crate::world::{INSTALLED, Installs, World};
use proto_tests::lab::{self, Engine, Signal};

/// Our gateway dies, and the remote moves to its other node before ours is back.
fn miss_their_failover(world: &mut World, next: Engine) {
    world.theirs.add_candidate();
    kill(world.ours.leader());
    world.theirs.fail_over(kill);
    world
        .theirs
        .leader()
        .wait_for_more("Datastore syncer started", 0);
    if world.ours.leader().engine != next {
        world.ours.leader().delete_pod();
        world.ours.leader().engine = next;
    }
    world.measure("start after their failover", Installs::Both, |world| {
        world.ours.leader().start_gateway();
    });
}

/// The old cable is resumed, and an ikeep at its far end still answers.
fn resumed_cable_gives_way(world: &mut World) {
    world.join();
    miss_their_failover(world, world.engine);
    world.measure("the next minute", Installs::Neither, |_| lab::sleep(60.0));
}

fn gives_way(remote: Engine) {
    compare(
        Layout::Bidirectional,
        remote,
        resumed_cable_gives_way,
        |event| match event {
            "the next minute" => Demand::Lossless,
            _ => Demand::NoWorseAndSealed,
        },
    );
}

#[test]
fn resumed_cable_gives_way_to_libreswan() {
    gives_way(LIBRESWAN);
}

#[test]
fn resumed_cable_gives_way_to_ikeep() {
    gives_way(Engine::Ikeep);
}

#[test]
fn dead_plutos_policies_block_nothing() {
    let story = |world: &mut World| {
        world.ours.leader().engine = LIBRESWAN;
        world.join();
        miss_their_failover(world, world.engine);
    };
    compare(Layout::Bidirectional, LIBRESWAN, story, |_| {
        Demand::NoWorseAndSealed
    });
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
            lab::wait_until("the rekey is done", SLOW, || {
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

/// The route agent removes the policies a minute before the gateway starts its engine.
#[test]
fn server_restarts_without_discovery() {
    let story = |world: &mut World| {
        world.join();
        network::block_discovery(world.ours.number);
        world.restart("SIGTERM, no discovery", Signal::SIGTERM, |_| {});
    };
    let demand = after_restart(Layout::Server, Engine::Ikeep);
    compare(Layout::Server, Engine::Ikeep, story, |_| demand);
}

fn take_over_and_rotate(world: &mut World) {
    const NEW_PSK: &str = "YW5vdGhlciBrZXkgZm9yIHRoZSBsYWIgYWxvbmU=";
    world.ours.leader().engine = LIBRESWAN;
    world.join();
    world.ours.leader().engine = world.engine;
    world.restart(
        "new pod after Libreswan's",
        Signal::SIGTERM,
        Host::delete_pod,
    );
    world.measure("new PSK, here and then there", Installs::Both, |world| {
        for cluster in [&mut world.ours, &mut world.theirs] {
            let (earlier, leader) = (cluster.leader().logged(INSTALLED), cluster.leader());
            leader.stop_gateway(Signal::SIGTERM);
            leader.delete_pod();
            leader.psk = NEW_PSK;
            leader.start_gateway();
            leader.wait_for_more(INSTALLED, earlier);
        }
    });
}

#[test]
fn takeover_and_new_key_with_libreswan() {
    compare(
        Layout::Bidirectional,
        LIBRESWAN,
        take_over_and_rotate,
        |_| Demand::NoWorse,
    );
}

#[test]
fn takeover_and_new_key_with_ikeep() {
    compare(
        Layout::Bidirectional,
        Engine::Ikeep,
        take_over_and_rotate,
        |event| match event.starts_with("new PSK") {
            true => Demand::Lossless,
            false => Demand::NoWorse,
        },
    );
}

/// A deposed gateway believes that its cable is still installed, so it makes no call when it leads again.
#[test]
fn deposed_gateway_leads_again() {
    let story = |world: &mut World| {
        world.join();
        world.ours.add_candidate();
        stall(world);
        world.measure("it leads again", Installs::Theirs, |world| {
            world.ours.fail_over(kill)
        });
    };
    compare(
        Layout::Bidirectional,
        LIBRESWAN,
        story,
        |event| match event {
            DEPOSED => Demand::Lossless,
            _ => Demand::NoWorse,
        },
    );
}
