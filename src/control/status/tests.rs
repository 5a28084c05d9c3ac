use std::time::Duration;

use super::*;
use crate::crypto::{Cipher, EspSuite, Group, IkeSuite, Prf, Protection};
use crate::ike::{Cause, ChildStatus, Host, Listener, Origin, Path, PeerKey, Subnets, Usage};
use crate::ike::{Dropped, EventKind};
use crate::metrics::{Counters, render};
use crate::wire::{EspSpi, IkeSpi};

const LISTENER: Listener = Listener {
    address: None,
    port: 4500,
};

fn peer() -> PeerKey {
    PeerKey {
        remote_id: "@b".parse().unwrap(),
        local_id: None,
        local: None,
        remote: Host::Any,
    }
}

fn guarded() -> Node {
    Node {
        role: Role::Primary,
        bind_errors: Vec::new(),
        state_dir: "/run/ikeep".into(),
        state_on_tmpfs: true,
        save_error: None,
        log_lines_dropped: 0,
        copy_error: None,
        standbys: 1,
        takeovers: 0,
        generation: 3,
    }
}

fn up(peer: &PeerKey) -> Status<'_> {
    let protection = Protection::new(Cipher::Aes256Gcm, None).unwrap();
    let (inbound, outbound) = (
        Usage {
            bytes: 84,
            packets: 1,
            sequence: 1,
        },
        Usage {
            bytes: 1680,
            packets: 20,
            sequence: 20,
        },
    );
    let subnets = Subnets::new(
        "10.1.0.0/24".parse().unwrap(),
        "10.2.0.0/24".parse().unwrap(),
    );
    let child = ChildStatus {
        covers: subnets.into(),
        connections: 1,
        inbound_spi: EspSpi(256),
        outbound_spi: EspSpi(257),
        suite: EspSuite {
            protection,
            group: None,
            esn: false,
            kem: None,
        },
        path: Path {
            local: "192.0.2.1:4500".parse().unwrap(),
            remote: "192.0.2.2:4500".parse().unwrap(),
        },
        encapsulated: false,
        inbound,
        outbound,
        one_way: false,
        age: Duration::from_secs(5),
        rekey_in: Duration::from_secs(28_000),
        ike_spis: (IkeSpi(1), IkeSpi(2)),
        ike_suite: IkeSuite {
            protection,
            prf: Prf::Sha256,
            group: Group::Ecp256,
            kem: None,
        },
        ike_rekey_in: Duration::from_secs(28_100),
        ike_age: Duration::from_secs(65),
        restarts_survived: 2,
    };
    Status {
        name: "office",
        origin: Origin::Config,
        mode: Default::default(),
        peer,
        subnets,
        routing: Box::leak(Box::default()),
        listeners: [Some(LISTENER), None],
        state: State::Up,
        cause: None,
        children: vec![child],
        total_in: inbound,
        total_out: outbound,
        certificates: Default::default(),
    }
}

fn report<'a>(tunnel: Status<'a>, node: &'a Node) -> Report<'a> {
    Report {
        tunnels: vec![tunnel],
        node,
        file_errors: Vec::new(),
    }
}

#[test]
fn a_healthy_tunnel_is_one_row_and_no_warning() {
    let (peer, node) = (peer(), guarded());
    let report = report(up(&peer), &node);
    assert_eq!(
        report.text(false),
        "NAME    PEER            STATE  SUITE        ENCAP  IN   OUT    AGE   REKEY  RESTARTS\n\
         office  192.0.2.2:4500  up     aes256gcm16  none   84B  1.7kB  1m5s  7h46m  2\n\n\
         A standby guards the tunnels.\n"
    );
    assert!(report.health().is_ok() && report.all_up().is_ok());
    let json: serde_json::Value = serde_json::from_str(&report.json()).unwrap();
    assert_eq!(json["tunnels"][0]["children"][0]["out"]["bytes"], 1680);
    assert!(json["tunnels"][0]["problem"].is_null());
}

#[test]
fn the_traffic_status_has_a_line_for_each_child() {
    let peer = peer();
    let mut tunnel = up(&peer);
    tunnel.children.push(tunnel.children[0].clone());
    let text = traffic([tunnel]);
    assert_eq!(text.lines().count(), 2);
    assert!(
        text.starts_with("006 #256: \"office\", type=ESP, add_time=1"),
        "{text}"
    );
    assert!(text.ends_with(", inBytes=84, outBytes=1680, maxBytes=2^63B, id='@b'\n"));
}

#[test]
fn a_taken_port_is_blamed_before_the_peer() {
    let (peer, mut node) = (peer(), guarded());
    let cause = Cause::NoAnswer {
        remote: "192.0.2.2:4500".parse().unwrap(),
    };
    let tunnel = Status {
        state: State::Connecting,
        cause: Some(cause.clone()),
        children: Vec::new(),
        ..up(&peer)
    };
    let said = report(tunnel.clone(), &node).all_up().unwrap_err();
    assert!(
        said.starts_with("office: no answer from 192.0.2.2:4500; check"),
        "{said}"
    );
    node.bind_errors.push((LISTENER, "in use".into()));
    let report = report(tunnel, &node);
    assert!(
        report
            .text(false)
            .contains("office: UDP port 4500 is taken")
    );
    assert!(report.health().is_err());
}

#[test]
fn it_warns_of_one_way_esp_and_of_a_costly_restart() {
    let (peer, mut node) = (peer(), guarded());
    let mut tunnel = up(&peer);
    tunnel.children[0].one_way = true;
    assert!(
        report(tunnel.clone(), &node)
            .text(false)
            .contains("force UDP encapsulation")
    );
    tunnel.children[0].encapsulated = true;
    assert!(
        !report(tunnel.clone(), &node)
            .text(false)
            .contains("next restart")
    );
    node.standbys = 0;
    assert!(
        report(tunnel, &node)
            .text(false)
            .contains("the next restart would cost traffic")
    );
}

#[test]
fn figures_keep_to_a_few_characters() {
    assert_eq!(
        [999, 1000, 999_999].map(table::bytes),
        ["999B", "1.0kB", "1.0MB"]
    );
    let spans = [59, 60, 90_000].map(|seconds| table::span(Duration::from_secs(seconds)));
    assert_eq!(spans, ["59s", "1m0s", "1d1h"]);
}

#[test]
fn a_name_stays_one_label_in_the_metrics() {
    let (peer, node) = (peer(), guarded());
    let name = "a\"} 1\nb\\";
    let report = report(Status { name, ..up(&peer) }, &node);
    let page = render(report.facts(), &report.tunnels, &Counters::default());
    for line in [
        r#"ikeep_tunnel_up{name="a\"} 1\nb\\"} 1"#,
        "# TYPE ikeep_inconsistencies_total counter",
        "ikeep_inconsistencies_total 0",
    ] {
        assert!(page.lines().any(|it| it == line), "no {line} in {page}");
    }
}

#[test]
#[ignore = "needs promtool: run `make test-promtool`"]
fn promtool_accepts_the_metrics() {
    let (peer, node, cause) = (peer(), guarded(), Cause::NoPsk);
    let mut report = report(up(&peer), &node);
    report.tunnels.push(Status {
        name: "b\u{fc}ro {1}/1-2",
        state: State::Connecting,
        cause: Some(cause.clone()),
        ..up(&peer)
    });
    let mut counters = Counters::default();
    counters.count(&EventKind::Failed(cause.clone()));
    counters.count(&EventKind::Dropped {
        from: "192.0.2.9:500".parse().unwrap(),
        why: Dropped::NotIke,
    });
    let page = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&page, render(report.facts(), &report.tunnels, &counters)).unwrap();
    let promtool = std::env::var_os("PROMTOOL").unwrap_or("promtool".into());
    let mut check = std::process::Command::new(promtool);
    check
        .args(["check", "metrics"])
        .stdin(page.reopen().unwrap());
    assert!(check.status().unwrap().success());
}
