//! What each step in a tunnel's life costs ikeep, from 10 tunnels to 10,000. The far end is ikeep too.

use super::fleet::{Fleet, Shape};
use super::kind::Kind;
use super::meter::{median, ms, timed};
use super::report::{grouped, record};
use super::restart::{restart, start_standby};
use super::site::Site;
use super::tunnels;
use crate::lab::{Engine, Lab, Pod};
use ikeep::control::Request;

/// The first is run once more beforehand, unrecorded, for the emulator to translate the code.
const SIZES: [usize; 4] = [10, 100, 1000, 10_000];
/// No more are rekeyed or deleted, to save time.
const SAMPLE: usize = 1000;

fn sizes() -> impl Iterator<Item = usize> {
    SIZES.into_iter().filter(|count| tunnels(*count) == *count)
}

pub fn run(lab: &Lab) {
    life(lab, Shape::Peers, SIZES[0], None, &|_, _| ());
    let mut series = [
        (Shape::Peers, "peers", None),
        (Shape::Subnets, "subnets", None),
    ];
    for count in sizes() {
        let column = grouped(count as f64);
        for (shape, table, last) in &mut series {
            let note = |row: &str, value| record(table, row, &column, value);
            *last = Some(life(lab, *shape, count, *last, &note));
        }
    }
}

/// What it costs to negotiate few and many tunnels of each further kind.
pub fn of_other_kinds(lab: &Lab) {
    for kind in Kind::BEYOND_PSK {
        for count in sizes() {
            let fleet = Fleet::of_kind(lab, kind, count);
            let (_far, mut near) = (fleet.far(Engine::Ikeep), fleet.near(Engine::Ikeep).ready());
            let row = format!("Negotiate with {}, µs", kind.title());
            let (cpu, ()) = near
                .meter()
                .during(&format!("{row} {count}."), || near.connect());
            if count > SIZES[0] {
                let count = count as f64;
                record("peers", &row, &grouped(count), ms(cpu) * 1e3 / count);
            }
        }
    }
}

/// A number of tunnels, and the daemon's memory with them in kB.
type Size = (usize, f64);

fn life(
    lab: &Lab,
    shape: Shape,
    count: usize,
    smaller: Option<Size>,
    note: &dyn Fn(&str, f64),
) -> Size {
    let fleet = Fleet::new(lab, shape, count);
    let (_far, mut near) = (fleet.far(Engine::Ikeep), fleet.near(Engine::Ikeep));
    let each = |row: &str, cpu, among| note(&format!("{row}, µs"), ms(cpu) * 1e3 / among as f64);
    let step = |row: &str, among: usize, site: &mut Site, work: &mut dyn FnMut(&Site)| {
        let what = format!("{row} {count}.");
        each(row, site.meter().during(&what, || work(site)).0, among);
    };
    let sample = count.min(SAMPLE);
    near.gateway.start();
    near.gateway.listen();

    step("Add", count, &mut near, &mut |site| site.add(site.all()));
    step("Negotiate", count, &mut near, &mut Site::connect);
    let old = near.spis();
    step("Rekey", sample, &mut near, &mut |site| {
        site.rekey_children(0..sample);
        site.wait_for_spis("all are rekeyed", |spis| {
            spis.len() == old.len() && spis.difference(&old).count() == 2 * sample
        });
    });
    let resident = near.meter().resident_kb();
    let saved: u64 = near.state_files().iter().sum();
    let mut listing = Default::default();
    step("Status", count, &mut near, &mut |site| {
        listing = timed(|| site.gateway.whack("--trafficstatus"));
    });
    assert_eq!(listing.1.lines().count(), count);
    step("Metrics", count, &mut near, &mut |site| {
        site.ask(&Request::Metrics);
    });
    let mut kernel = near.kernel();
    let dumps = (0..3).map(|_| ms(timed(|| kernel.dump().unwrap()).0));
    let dumped = median(dumps);
    let restarted = restart(&mut near);
    each("Resume and first status", near.meter().cpu(), count);
    let (pod, mut standby) = (Pod::new(&near.gateway.node, Engine::Ikeep), None);
    step("Save all", count, &mut near, &mut |site| {
        standby = Some(start_standby(site, &pod));
    });
    step("Delete", sample, &mut near, &mut |site| {
        site.delete(0..sample);
        site.wait_for_children(count - sample);
    });

    if let Some((fewer, less)) = smaller {
        let further = (resident - less) / (count - fewer) as f64;
        note("Memory for each further one, kB", further);
    }
    note("Saved state, kB", saved as f64 / 1024.0 / count as f64);
    note("All tunnels: memory, MB", resident / 1024.0);
    note("All tunnels: `--trafficstatus`, ms", ms(listing.0));
    note("All tunnels: restart, ms", ms(restarted));
    note("All tunnels: a bare dump, ms", dumped);
    (count, resident)
}
