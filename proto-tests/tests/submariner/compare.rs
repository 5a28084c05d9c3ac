//! Runs one story under ikeep and under Libreswan side by side, and judges ikeep's costs.

use crate::network::{self, Layout};
use crate::world::{Cost, PERIOD_MS, World};
use crate::{api, host};
use proto_tests::lab::{self, Engine, Flow, Loss, Options};

/// Submariner 0.19 passes `--forceencaps`, which Libreswan 5 no longer knows.
pub const LIBRESWAN: Engine = Engine::Libreswan4;

/// The gateway does things on a tick of 2 s, whose phase differs between the two runs of an event.
const TICK_SECONDS: f64 = 2.0;

/// What ikeep must achieve in an event.
#[derive(Clone, Copy, PartialEq)]
pub enum Demand {
    /// No ping is lost, no cleartext leaves any node, and the SAs stay.
    Free,
    /// The same, but the SAs may change.
    Lossless,
    /// The SAs stay, but Submariner removes routes and policies. The workers lose pings until their
    /// routes are back, and all others for the moment that the policies are gone.
    RoutesOnly,
    /// It loses and leaks no more than Libreswan, and our gateway node leaks nothing but for the moment
    /// in which the route agent has removed a preferred server's policies.
    NoWorseAndSealed,
    /// It loses and leaks no more than Libreswan.
    NoWorse,
}

fn lost(cost: &Cost) -> usize {
    cost.paths.iter().map(Loss::lost).sum()
}

/// Whether each direction has at most one gap, of at most a second.
fn is_one_moment(loss: &Loss) -> bool {
    let is_short = |flow: &Flow| flow.gaps().count() <= 1 && seconds(flow) <= 1.0;
    is_short(&loss.outbound) && is_short(&loss.inbound)
}

fn seconds(flow: &Flow) -> f64 {
    (flow.lost.len() as u64 * PERIOD_MS) as f64 / 1000.0
}

/// Whether a remote took the hint of its gateway's delete and add, that our Libreswan has restarted.
/// One that does not waits for its DPD delay of 30 s.
fn remote_was_prompt(libreswan: &Cost) -> bool {
    libreswan.recovered && seconds(&libreswan.paths[0].inbound) < libreswan.submariner + 15.0
}

/// What is wrong with ikeep's cost of an event, beside Libreswan's.
/// `stripped` says that the route agent removes our policies, so that pings leave in the clear until
/// ikeep has had its turn at the processor.
fn faults(demand: Demand, stripped: bool, ikeep: &Cost, libreswan: &Cost) -> Vec<&'static str> {
    // Elections and restarts never take equally long twice. An engine is not to blame for the time
    // that Submariner took longer in its run, during which all four flows may have been down.
    let excused = (ikeep.submariner - libreswan.submariner).max(0.0) + TICK_SECONDS;
    let margin = (4.0 * excused * 1000.0 / PERIOD_MS as f64) as usize;
    let leaked = |cost: &Cost| cost.cleartext.iter().sum::<usize>();
    let keeps_routes = matches!(demand, Demand::Free | Demand::Lossless);
    let keeps_tunnel = keeps_routes || demand == Demand::RoutesOnly;
    let in_a_moment = if stripped {
        1000 / PERIOD_MS as usize
    } else {
        0
    };
    let checks = [
        (!ikeep.recovered, "traffic did not come back"),
        (
            lost(ikeep) > lost(libreswan) + margin,
            "it lost more than Libreswan",
        ),
        (
            leaked(ikeep) > leaked(libreswan) + margin,
            "it leaked more than Libreswan",
        ),
        (
            demand != Demand::NoWorse && ikeep.cleartext[0] > in_a_moment,
            "our gateway node sent cleartext",
        ),
        (
            keeps_tunnel && ikeep.cleartext[1] > 0,
            "their gateway node sent cleartext",
        ),
        (
            keeps_tunnel && demand != Demand::Lossless && !ikeep.same_spis,
            "the SAs changed",
        ),
        (
            keeps_routes && ikeep.paths[0].lost() > 0,
            "the gateway nodes' pods lost pings",
        ),
        (
            keeps_tunnel && !is_one_moment(&ikeep.paths[0]),
            "the policies were slow to come back",
        ),
        (
            keeps_routes && ikeep.paths[1].lost() > 0,
            "the workers' pods lost pings",
        ),
        (
            keeps_routes && ikeep.cleartext[2] > 0,
            "a worker sent cleartext",
        ),
    ];
    (checks
        .into_iter()
        .filter_map(|(fails, what)| fails.then_some(what)))
    .collect()
}

fn cells(cost: &Cost) -> String {
    let ([gateways, workers], [ours, theirs, others]) = (&cost.paths, cost.cleartext);
    let end = if cost.recovered {
        ""
    } else {
        ", and stays broken"
    };
    format!(
        "{} + {} of {}{end} | {ours} + {theirs} + {others} | {:.0}",
        gateways.lost(),
        workers.lost(),
        gateways.sent() + workers.sent(),
        cost.submariner
    )
}

/// Runs `story` in two worlds at once, which differ only in the engine of the cluster under test.
/// `demand` says what is required of each event that the story measures.
pub fn compare(
    layout: Layout,
    remote: Engine,
    story: fn(&mut World),
    demand: impl Fn(&str) -> Demand,
) {
    host::PROGRAMS
        .iter()
        .for_each(|name| drop(host::program(name)));
    lab::install(&["iptables", "ipset"]);
    api::prepare();
    let prefix = api::prefix();
    Options::light().limit(3000).run(|lab| {
        network::build_router(layout);
        let capture = lab.capture();
        let [ikeep, libreswan] = std::thread::scope(|scope| {
            let runs = [(1, Engine::Ikeep), (3, LIBRESWAN)].map(|(number, engine)| {
                let mut world = World::new((lab, &capture, &prefix), number, layout, [engine, remote]);
                scope.spawn(move || {
                    story(&mut world);
                    world.costs
                })
            });
            runs.map(|run| run.join().expect("the story did not reach its end"))
        });
        assert!(!ikeep.is_empty() && ikeep.len() == libreswan.len());

        lab::figure(
            "Pings lost on the gateway nodes + on the workers. Cleartext from our gateway node + \
             from theirs + from the workers. Seconds that Submariner took.\n\
             | layout | remote | event | ikeep: lost | cleartext | s | Libreswan: lost | cleartext | s |",
        );
        let mut failures = Vec::new();
        for ((event, ikeep), (_, libreswan)) in ikeep.iter().zip(&libreswan) {
            let restarts = matches!(demand(event), Demand::Free | Demand::RoutesOnly);
            if remote == Engine::Ikeep && layout.is_server(1) && restarts && !remote_was_prompt(libreswan) {
                failures.push(format!("{event}: ikeep was slow as Libreswan's client"));
            }
            let (remote, left, right) = (remote.name(), cells(ikeep), cells(libreswan));
            lab::figure(format!("| {layout:?} | {remote} | {event} | {left} | {right} |"));
            let lossy = matches!(demand(event), Demand::RoutesOnly | Demand::NoWorseAndSealed);
            let stripped = lossy && layout == Layout::Server;
            let faults = faults(demand(event), stripped, ikeep, libreswan);
            failures.extend(faults.iter().map(|fault| format!("{event}: {fault}")));
        }
        assert!(failures.is_empty(), "{failures:#?}");
    });
}
