//! ikeep over time: its wake-ups while idle, and what it holds after much work.

use super::fleet::{Fleet, Shape};
use super::meter::ms;
use super::report::record;
use super::site::Site;
use super::tunnels;
use crate::lab::{self, Engine, Lab};
use ikeep::control::Request;
use regex_lite::Regex;
use std::collections::BTreeMap;

/// A whole number of each of the engine's periods, but for its probe every five minutes.
const WINDOW_SECONDS: f64 = 60.0;
/// Long enough for the daemon to trim its heap after a burst.
const CALM_SECONDS: f64 = 3.5;

/// Two gateways idle side by side: one whose peers are due no probe, and one whose peers all are.
pub fn idle(lab: &Lab) {
    let mut pairs = [("`dpddelay` 1 h", 3600), ("`dpddelay` 30 s", 30)].map(|(column, delay)| {
        let mut fleet = Fleet::new(lab, Shape::Peers, tunnels(1000));
        let far = fleet.far(Engine::Ikeep);
        fleet.cable.dpd_delay = delay;
        let mut near = fleet.near(Engine::Ikeep).ready();
        near.connect();
        (column, near.meter(), near, far)
    });
    lab::sleep(CALM_SECONDS);
    let before = pairs.each_ref().map(|it| (it.1.sleeps(), it.1.cpu()));
    lab::sleep(WINDOW_SECONDS);
    for ((column, meter, near, _), (sleeps, cpu)) in pairs.iter_mut().zip(before) {
        let note = |row, value| record("idle", row, column, value);
        note("Wake-ups in a minute", meter.sleeps() - sleeps);
        note("CPU in a minute, ms", ms(meter.cpu() - cpu));
        let rekeys = rekeys_by_second(near);
        let (first, last) = (rekeys.keys().min(), rekeys.keys().max());
        let span = last.unwrap() - first.unwrap();
        note("From the first rekey due to the last, s", span as f64);
        let most = rekeys.values().max().unwrap();
        note("Most rekeys due in one second", *most as f64);
    }
}

fn rekeys_by_second(site: &Site) -> BTreeMap<u64, usize> {
    let (name, json) = (None, true);
    let status = site.ask(&Request::Status { name, json });
    let mut rekeys = BTreeMap::new();
    let due = Regex::new(r#""rekey_in_seconds":(\d+)"#).unwrap();
    for found in due.captures_iter(&status) {
        *rekeys.entry(found[1].parse().unwrap()).or_default() += 1;
    }
    rekeys
}

pub fn flat(lab: &Lab) {
    let count = tunnels(100);
    let fleet = Fleet::new(lab, Shape::Peers, count);
    let (_far, mut near) = (fleet.far(Engine::Ikeep), fleet.near(Engine::Ikeep).ready());
    near.connect();
    rekey(&near, 5);
    take_stock(&mut near, "At first");
    rekey(&near, 100);
    take_stock(&mut near, "After 10,000 rekeys");
    for _ in 0..10 {
        near.delete(near.all());
        near.wait_for_children(0);
        near.add(near.all());
        near.connect();
    }
    take_stock(&mut near, "After 1,000 deletes and adds");
}

/// Every tunnel's child in each round, and its IKE SA too in every tenth.
fn rekey(site: &Site, rounds: usize) {
    for round in 0..rounds {
        let old = site.spis();
        if round % 10 == 0 {
            site.rekey_ike_sas(site.all());
        }
        site.rekey_children(site.all());
        site.wait_for_spis("all are rekeyed", |spis| {
            spis.difference(&old).count() == 2 * site.all().len()
        });
    }
    site.wait_for_children(site.all().len());
}

fn take_stock(site: &mut Site, column: &str) {
    lab::sleep(CALM_SECONDS);
    let (meter, files) = (site.meter(), site.state_files());
    let kernel = site.kernel().dump().unwrap();
    for (row, value) in [
        ("Memory, kB", meter.resident_kb()),
        ("Descriptors", meter.descriptors() as f64),
        ("State files", files.len() as f64),
        ("State, kB", files.iter().sum::<u64>() as f64 / 1024.0),
        ("Kernel SAs", kernel.sas.len() as f64),
        ("Kernel policies", kernel.policies.len() as f64),
    ] {
        record("flat", row, column, value);
    }
}
