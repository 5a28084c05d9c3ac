//! Restarts Libreswan and ikeep under the same pings, and prints what each restart cost.

use proto_tests::lab::{self, Cable, Engine, Gateway, Lab, Options, Pod, Signal, Starter};

const DOWN_SECONDS: f64 = 10.0;
const PING_MS: u64 = 20;

struct Outcome {
    lost: usize,
    sent: usize,
    spis_before: String,
    spis_after: String,
}

fn spis(gateway: &Gateway) -> String {
    let spis = gateway.node.spis();
    let spis: Vec<_> = spis.iter().map(|spi| format!("{spi:08x}")).collect();
    spis.join(" ")
}

/// One gateway of `engine`, numbered `number`, restarts while its Libreswan peer stays up.
fn restart(lab: &Lab, number: u8, engine: Engine, nat_t: bool) -> Outcome {
    let node = lab.node(number, 1);
    let _standby = (nat_t && engine == Engine::Ikeep).then(|| {
        let standby = Pod::new(&node, engine).command("ikeep standby");
        standby
            .env("IKEEP_STATE_DIR", "/host/state")
            .spawn("standby")
    });
    let mut gateway = Gateway::started(&node, engine);
    let mut peer = lab.gateway(number + 1, Engine::Libreswan5);
    let cable = Cable::default().starter(Starter::Local).encapsulated(nat_t);
    gateway.join(&mut peer, &cable);

    let spis_before = spis(&peer);
    let pings = node.ping(&peer.node, PING_MS);
    lab::sleep(1.0);
    gateway.stop(Signal::SIGTERM);
    lab::sleep(DOWN_SECONDS);
    gateway.start();
    gateway.reconnect();
    node.wait_for_cable(&peer.node, &cable, lab::PATIENCE);
    lab::sleep(2.0);
    let loss = pings.finish();
    Outcome {
        lost: loss.lost(),
        sent: loss.sent(),
        spis_before,
        spis_after: spis(&peer),
    }
}

fn compare(lab: &Lab, title: &str, first_node: u8, nat_t: bool) {
    println!("\n{title}");
    let libreswan = restart(lab, first_node, Engine::Libreswan5, nat_t);
    let ikeep = restart(lab, first_node + 2, Engine::Ikeep, nat_t);
    let row = |label: &str, cell: fn(&Outcome) -> String| {
        println!("  {label:<20}{:<22}{}", cell(&libreswan), cell(&ikeep));
    };
    println!("  {:<20}{:<22}ikeep", "", "Libreswan 5.2");
    row("pings lost", |outcome| {
        format!("{} of {}", outcome.lost, outcome.sent)
    });
    row("peer's SPIs before", |outcome| outcome.spis_before.clone());
    row("peer's SPIs after", |outcome| outcome.spis_after.clone());
    assert!(
        ikeep.lost == 0 && ikeep.spis_before == ikeep.spis_after,
        "ikeep's restart showed"
    );
}

fn main() {
    Options::alone().run(|lab| {
        println!(
            "A gateway gets SIGTERM, stays down for {DOWN_SECONDS} s and starts again.\n\
             Its peer is Libreswan 5.2. Pings run both ways every {PING_MS} ms."
        );
        compare(lab, "Plain ESP", 1, false);
        compare(
            lab,
            "ESP in UDP (NAT-T), with `ikeep standby` on the node",
            11,
            true,
        );
    });
}
