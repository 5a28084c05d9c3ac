//! What many interfaces, and many subnets in one child, cost ikeep. Both ends read ikeep.toml.

use super::meter::{ms, timed};
use super::report::{grouped, record};
use super::site::{FROM_FILE, Site};
use super::tunnels;
use crate::lab::{self, Engine, Lab, Node, PATIENCE, Signal};

/// The tunnels of the end with one node's number to the other's, which the lower number calls.
type Write = fn(usize, u8, u8) -> String;

fn tunnel(name: &str, own: u8, other: u8) -> String {
    format!(
        "[tunnels.{name}]\npeer = '192.0.2.{other}'\nlocal_id = '@{name}.{own}'\nremote_id = '@{name}.{other}'\n\
         psk_file = 'key'\ninitiate = {}\n",
        own < other
    )
}

fn interfaces(count: usize, own: u8, other: u8) -> String {
    let one =
        |index| tunnel(&format!("t{index}"), own, other) + &format!("interface = 'ipsec{index}'\n");
    (0..count).map(one).collect()
}

fn selectors(count: usize, own: u8, other: u8) -> String {
    let side = |node: u8| Vec::from_iter((0..count).map(|it| format!("10.{node}.{}.0/24", 2 * it)));
    tunnel("t0", own, other)
        + &format!(
            "local_subnets = {:?}\nremote_subnets = {:?}\n",
            side(own),
            side(other)
        )
}

pub fn run(lab: &Lab) {
    let mut numbers = (1..).step_by(2);
    let mut nodes = || {
        numbers
            .next()
            .map(|it| [lab.node(it, 0), lab.node(it + 1, 0)])
            .unwrap()
    };
    // This is for the emulator to translate the code.
    life(&nodes(), interfaces, 10, (10, 10), &|_, _| ());
    for count in [10, tunnels(1000)] {
        let column = format!("{} interfaces", grouped(count as f64));
        life(
            &nodes(),
            interfaces,
            count,
            (count, count),
            &|row, value| record("sites", row, &column, value),
        );
    }
    for count in [10, tunnels(100)] {
        let column = format!("{count} subnets a side");
        life(
            &nodes(),
            selectors,
            count,
            (count * count, 1),
            &|row, value| record("sites", row, &column, value),
        );
    }
}

fn life(
    [near, far]: &[Node; 2],
    write: Write,
    count: usize,
    (connections, children): (usize, usize),
    note: &dyn Fn(&str, f64),
) {
    let toml = write(count, near.number, far.number);
    let [mut ours, mut theirs] = [near, far].map(|node| Site::new(node, Engine::Ikeep, Vec::new()));
    ours.gateway.command = FROM_FILE.into();
    theirs.gateway.command = FROM_FILE.into();
    let each = |row: &str, cpu| note(&format!("{row}, µs"), ms(cpu) * 1e3 / connections as f64);
    let step = |row: &str, site: &mut Site, work: &mut dyn FnMut(&Site)| {
        each(
            row,
            site.meter()
                .during(&format!("{row} {connections}."), || work(site))
                .0,
        );
    };
    theirs.start_from(&write(count, far.number, near.number));
    step("Answer", &mut theirs, &mut |far| {
        ours.start_from(&toml);
        ours.wait_for_children(children);
        far.wait_for_children(children);
    });
    each("Start and negotiate", ours.meter().cpu());

    let old = ours.spis();
    step("Rekey", &mut ours, &mut |site| {
        (0..children).for_each(|it| {
            drop(site.ask(&ikeep::control::Request::Rekey {
                name: format!("t{it}"),
                ike: false,
            }))
        });
        site.wait_for_spis("all are rekeyed", |spis| {
            spis.len() == old.len() && spis.is_disjoint(&old)
        });
    });
    step("Status", &mut ours, &mut |site| {
        drop(site.gateway.run("ikeep status"))
    });
    note(
        "Memory less pages of files, kB",
        ours.meter().anonymous_kb() / connections as f64,
    );
    let spis = ours.spis();
    ours.gateway.stop(Signal::SIGKILL);
    let restarted = timed(|| ours.start_from(&toml)).0;
    each("Resume and first status", ours.meter().cpu());
    assert_eq!(ours.spis(), spis);
    step("Remove", &mut ours, &mut |site| {
        site.gateway.pod.write("/etc/ikeep/ikeep.toml", "# None.\n");
        site.gateway.run("ikeep reload");
        let is_bare = || {
            near.policies().iter().all(|it| it.reqid.is_none())
                && !near.ip("link show").contains("ipsec")
        };
        site.wait_for_children(0);
        lab::wait_until("nothing is left", 5 * PATIENCE, is_bare);
    });
    assert!(ours.gateway.daemon().is_running() && theirs.gateway.daemon().is_running());
    note("All: restart, ms", ms(restarted));
}
