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
    let time = |start| times.iter().find(|it| it.0.starts_with(start)).unwrap().1;
    let multiple = time("Handshake") / time("Bare");
    let rows = times.iter().map(|(name, us)| (format!("{name}, µs"), *us));
    let rows = rows.chain([("Handshake over bare cryptography".into(), multiple)]);
    report::leave(rows.map(|(row, value)| Figure::new("core", &row, "ikeep", Value::exact(value))));
}
