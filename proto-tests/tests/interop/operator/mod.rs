//! ikeep as an operator uses it: ikeep.toml, the commands, and the metrics.

mod causes;
mod commands;
mod examples;
mod reload;
mod truth;

pub use commands::get;
use proto_tests::lab::{self, Engine, Gateway, Node, PATIENCE};
use serde_json::Value;

pub const CONFIG: &str = "/etc/ikeep/ikeep.toml";

fn example(name: &str) -> String {
    let path = lab::checkout().join("docs/examples").join(name);
    let text = std::fs::read_to_string(path).unwrap();
    text.replace("THE KEY IN office.psk", lab::PSK)
}

/// `ikeep run` with this ikeep.toml, not yet started.
pub fn configured(node: &Node, toml: &str) -> Gateway {
    let mut gateway = Gateway::new(node, Engine::Ikeep);
    gateway.command = "ikeep run".into();
    write_config(&gateway, toml);
    gateway
}

fn write_config(gateway: &Gateway, toml: &str) {
    gateway.pod.write(CONFIG, toml);
    gateway
        .pod
        .write("/etc/ikeep/office.psk", format!("{}\n", gateway.psk));
}

fn start(gateway: &mut Gateway) {
    gateway.launch();
    let answers = || {
        gateway
            .pod
            .command("ikeep status")
            .output()
            .status
            .success()
    };
    lab::wait_until("ikeep answers", PATIENCE, answers);
}

fn started(node: &Node, toml: &str) -> Gateway {
    let mut gateway = configured(node, toml);
    start(&mut gateway);
    gateway
}

pub fn tunnels(gateway: &Gateway) -> Vec<Value> {
    let mut status: Value = serde_json::from_str(&gateway.run("ikeep status --json")).unwrap();
    serde_json::from_value(status["tunnels"].take()).unwrap()
}

/// What a command that must fail says.
#[track_caller]
pub fn refusal(gateway: &Gateway, line: &str) -> String {
    let output = gateway.pod.command(line).output();
    assert_eq!(output.status.code(), Some(1), "{line}: {}", output.text());
    output.text()
}
