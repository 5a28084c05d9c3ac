//! Runs the criterion benchmarks of `benches/core.rs`, and records their times.

use super::report::{self, Figure, Value};
use regex_lite::Regex;
use std::process::{Command, Stdio};

const CARGO: &str = "bench --locked --quiet --workspace --features proto-tests/criterion \
    --bench core -- --output-format bencher";

pub fn run() {
    let mut cargo = Command::new("cargo");
    cargo.args(CARGO.split(' ')).stderr(Stdio::inherit());
    let output = cargo.current_dir(crate::lab::checkout()).output().unwrap();
    assert!(output.status.success(), "{cargo:?} failed");
    let output = String::from_utf8(output.stdout).unwrap();
    let line = Regex::new(r"test (.+) \.\.\. bench: +([\d,]+) ns").unwrap();
    let times: Vec<_> = (line.captures_iter(&output))
        .map(|it| (it[1].to_owned(), it[2].replace(',', "")))
        .map(|(name, nanoseconds)| (name, nanoseconds.parse::<f64>().unwrap() / 1e3))
        .collect();
    let mut figures = Vec::new();
    let mut note = |table, row: &str, column, value| {
        figures.push(Figure::new(table, row, column, Value::exact(value)))
    };
    let mut times = times.iter();
    while let Some((name, time)) = times.next() {
        if name.starts_with("Handshake") {
            let (_, bare) = times.next().expect("its cryptography comes next");
            note("handshakes", name, "ikeep, µs", *time);
            note("handshakes", name, "Bare cryptography, µs", *bare);
            note("handshakes", name, "Ratio", time / bare);
        } else {
            note("core", name, "µs", *time);
        }
    }
    report::leave(figures.into_iter());
}
