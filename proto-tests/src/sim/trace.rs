//! The story of a run, printed if the run fails.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ikeep::ike::{KernelOp, Sa};

use super::World;

const LINES_SHOWN: usize = 3000;

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Trace(Option<Vec<String>>);

impl Trace {
    pub fn new() -> Self {
        Self((!QUIET.get()).then(Vec::new))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        if let (Some(lines), true) = (&self.0, std::thread::panicking()) {
            eprintln!(
                "{}",
                lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
            );
        }
    }
}

/// Runs without keeping a trace. An error is the message of the check that failed.
pub fn quietly<T>(run: impl Fn() -> T) -> Result<T, String> {
    QUIET.set(true);
    let result = catch_unwind(AssertUnwindSafe(run));
    QUIET.set(false);
    result.map_err(|panic| panic.downcast().map(|text| *text).unwrap_or_default())
}

/// For one of many runs: it keeps no trace, and is run again with one if it fails.
pub fn replayable<T>(label: impl Fn() -> String, run: impl Fn() -> T) -> T {
    quietly(&run).unwrap_or_else(|_| {
        eprintln!("{} failed:", label());
        run();
        panic!("it failed only once");
    })
}

impl World {
    pub fn note(&mut self, node: usize, text: impl FnOnce() -> String) {
        if let Some(lines) = &mut self.trace.0 {
            let (second, milli) = (self.now.0 / 1000, self.now.0 % 1000);
            let name = char::from(b'A' + node as u8);
            lines.push(format!("{second:6}.{milli:03} {name} {}", text()));
        }
    }
}

pub(super) fn describe_op(op: &KernelOp) -> String {
    let describe = |sa: &Sa| {
        let way = if sa.inbound { "inbound" } else { "outbound" };
        let ports = (sa.encapsulation)
            .map(|it| format!(" ports {}>{}", it.source_port, it.destination_port))
            .unwrap_or_default();
        let (spi, to, reqid) = (sa.id.spi, sa.id.destination, sa.reqid.0);
        format!("{way} SA {spi} {}>{to} reqid {reqid}{ports}", sa.source)
    };
    match op {
        KernelOp::AddSa(add) => format!("adds {}", describe(&add.0)),
        KernelOp::MoveSa(sa) => format!("moves {}", describe(sa)),
        KernelOp::RemoveSa(id) => format!("removes SA {}", id.spi),
        KernelOp::SetPolicy(policy) => {
            let id = policy.id;
            format!(
                "sets {:?} {}>{} {:?}",
                id.direction, id.source, id.destination, policy.rule
            )
        }
        KernelOp::SetInterface(it) => format!("sets up {} with {:?}", it.name, it.mtu),
        KernelOp::RemoveInterface(name) => format!("removes {name}"),
        KernelOp::SetUplinkBlock(it) => format!("blocks the uplink for {}", it.subnets),
        KernelOp::RemoveUplinkBlock(it) => format!("opens the uplink for {}", it.subnets),
        KernelOp::RemovePolicy(id) => {
            format!(
                "removes {:?} {}>{}",
                id.direction, id.source, id.destination
            )
        }
    }
}
