//! Every kind of outage, in every mode, against both remotes.

use crate::compare::{Demand, LIBRESWAN, compare};
use crate::host::Host;
use crate::network::{self, Layout};
use crate::world::{Installs, World};
use nix::sys::signal;
use proto_tests::lab::{self, Engine, Signal};
use std::time::Instant;

const LOST_LEASE: &str = "lost lease";
pub const STALL: &str = "our leader stalls";
pub const DEPOSED: &str = "it notices";
const OUR_FAILOVER: &str = "our failover";
const THEIR_FAILOVER: &str = "their failover";

/// What a gateway logs once it leads and has published its Endpoint.
pub const LEADING: &str = "Datastore syncer started";

/// Longer than Kubernetes' longest back-off, and than any peer waits for an answer.
const LONG_OUTAGE_SECONDS: f64 = 330.0;
/// Longer than a lease lasts.
const STALL_SECONDS: f64 = 25.0;

/// A Pluto that got to send a Delete in one world and not in the other would spoil the comparison.
pub fn kill(host: &mut Host) {
    host.crash_gateway();
}

/// The leader's process stands still until the other node has taken over, and then goes on.
pub fn stall(world: &mut World) {
    let leader = world.ours.leader();
    let (gateway, earlier) = (
        leader.gateway_id(),
        leader.logged("Starting leader election"),
    );
    world.measure(STALL, Installs::Both, |world| {
        let start = Instant::now();
        (world.ours).fail_over(|_| signal::kill(gateway, Signal::SIGSTOP).unwrap());
        std::thread::spawn(move || {
            lab::sleep((STALL_SECONDS - start.elapsed().as_secs_f64()).max(0.0));
            signal::kill(gateway, Signal::SIGCONT).unwrap();
        });
    });
    // It polls its engine until it notices, and that must not bring its policies back.
    world.measure(DEPOSED, Installs::Neither, |world| {
        world
            .ours
            .worker()
            .wait_for_more("Starting leader election", earlier);
    });
}

fn story(world: &mut World) {
    world.join();
    world.restart("SIGTERM", Signal::SIGTERM, |_| {});
    world.restart("SIGKILL", Signal::SIGKILL, |_| {});
    world.restart("new pod", Signal::SIGTERM, World::delete_our_pod);
    // With no other candidate, the gateway takes the lease again once it reaches the API server.
    world.measure(LOST_LEASE, Installs::Neither, |world| {
        let leader = world.ours.leader();
        let [lost, led] = ["Leadership lost", LEADING].map(|it| leader.logged(it));
        leader.link.hold(true);
        leader.wait_for_more("Leadership lost", lost);
        leader.link.hold(false);
        leader.wait_for_more(LEADING, led);
    });
    world.restart("330 s down", Signal::SIGTERM, |world| {
        world.idle(LONG_OUTAGE_SECONDS)
    });

    if world.layout == Layout::Server {
        // The route agent then removes the policies a minute before the gateway starts its engine.
        network::block_discovery(world.ours.number, true);
        world.restart("SIGTERM, no discovery", Signal::SIGTERM, |_| {});
        network::block_discovery(world.ours.number, false);
    }

    world.ours.add_candidate();
    stall(world);
    world.theirs.add_candidate();
    world.measure(THEIR_FAILOVER, Installs::Both, |world| {
        world.theirs.fail_over(kill);
        // The old tunnel forwards throughout the election, so a longer one excuses nothing.
        world.counted_from = Instant::now();
    });
    // The deposed gateway still has its engine and its old cable, so it makes way for a new one.
    world.ours.worker().stop_gateway(Signal::SIGTERM);
    world.ours.add_candidate();
    world.measure(OUR_FAILOVER, Installs::Both, |world| {
        world.ours.fail_over(kill)
    });
}

/// What a restart of our gateway may cost.
fn after_restart(layout: Layout, remote: Engine) -> Demand {
    match (layout.is_server(1), remote) {
        (false, _) => Demand::Free,
        // The remote deletes its cable and adds it again, and a Libreswan there drops its SAs.
        (true, LIBRESWAN) => Demand::NoWorseAndSealed,
        // Behind a load balancer the Endpoint is changed in place, so the routes stay.
        (true, _) if layout == Layout::Balanced => Demand::Free,
        (true, _) => Demand::RoutesOnly,
    }
}

fn run(layout: Layout, remote: Engine) {
    compare(layout, remote, story, |event| match event {
        STALL | OUR_FAILOVER | THEIR_FAILOVER => Demand::NoWorse,
        DEPOSED => Demand::Lossless,
        LOST_LEASE => Demand::Free,
        _ => after_restart(layout, remote),
    });
}

macro_rules! matrix {
    ($($name:ident($layout:ident, $remote:expr)),+ $(,)?) => {
        $(#[test]
        fn $name() {
            run(Layout::$layout, $remote);
        })+
    };
}

matrix! {
    bidirectional_with_libreswan(Bidirectional, LIBRESWAN),
    bidirectional_with_ikeep(Bidirectional, Engine::Ikeep),
    client_of_libreswan(Client, LIBRESWAN),
    client_of_ikeep(Client, Engine::Ikeep),
    server_for_libreswan(Server, LIBRESWAN),
    server_for_ikeep(Server, Engine::Ikeep),
    balanced_for_libreswan(Balanced, LIBRESWAN),
    balanced_for_ikeep(Balanced, Engine::Ikeep),
}
