//! Runs the benchmark's parts, or those named, and draws up the results. See `docs/performance.md`.

use proto_tests::bench::{self, PARTS, Part, report};
use std::process::{Command, ExitCode};
use std::time::Instant;

/// The lab runs one scenario in a process, so each part gets a process, and a guest, of its own.
fn run(part: &Part) -> bool {
    println!("== {}", part.name);
    let start = Instant::now();
    let mut child = Command::new(std::env::current_exe().unwrap());
    // perf takes next to no samples under that clock.
    if std::env::var_os("IKEEP_BENCH_PROFILE").is_none() {
        child.env(proto_tests::lab::COUNT_INSTRUCTIONS, "1");
    }
    let status = child.args(["--part", part.name]).status().unwrap();
    report::keep(part.name);
    println!("== {}: {status} after {:.0?}", part.name, start.elapsed());
    status.success()
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let parts: Vec<_> = match arguments[..] {
        ["--part", name] => {
            bench::part(name).run();
            return ExitCode::SUCCESS;
        }
        ["--publish"] => {
            report::publish();
            return ExitCode::SUCCESS;
        }
        [] => PARTS.iter().collect(),
        _ => arguments.into_iter().map(bench::part).collect(),
    };
    let failed = parts.into_iter().filter(|part| !run(part)).count();
    println!("\n{}", report::draw_up());
    ExitCode::from(failed as u8)
}
