//! The commands, the control socket, the metrics and the logs of a running daemon.

use super::{configured, example, refusal, start, started, tunnels};
use crate::support::{assert_we_leaked_nothing, one_sided, wait_until_clean};
use proto_tests::lab::{self, Cable, Engine, Gateway, Node, Options, PATIENCE, Pod, Signal};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::{UnixDatagram, UnixStream};

const METRICS: &str = "127.0.0.1:9876";

/// The status code and the body.
pub fn get(node: &Node, path: &str) -> Option<(u16, String)> {
    let mut stream = node.enter(|| TcpStream::connect(METRICS)).ok()?;
    write!(stream, "GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").ok()?;
    let mut text = String::new();
    stream.read_to_string(&mut text).ok()?;
    let (head, body) = text.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.into()))
}

#[track_caller]
pub(super) fn wait_for_metrics(node: &Node, lines: &[&str]) -> String {
    lab::wait_for(&format!("the metrics have {lines:?}"), PATIENCE, || {
        let (_, body) = get(node, "/metrics")?;
        lines
            .iter()
            .all(|line| body.lines().any(|it| it == *line))
            .then_some(body)
    })
}

#[test]
fn down_up_and_rekey_act_on_a_tunnel_and_are_logged_as_json() {
    Options::light().run(|lab| {
        let peer = started(
            &lab.node(2, 1),
            &(example("peer-ikeep.toml") + "initiate = false"),
        );
        let mut ours = configured(&lab.node(1, 1), &example("ikeep.toml"));
        let systemd = ours
            .pod
            .enter(|| UnixDatagram::bind("/run/notify").unwrap());
        ours.command += " --log json";
        ours.env
            .push(("NOTIFY_SOCKET".into(), "/run/notify".into()));
        start(&mut ours);
        let mut ready = [0; 7];
        systemd.set_nonblocking(true).unwrap();
        systemd.recv(&mut ready).unwrap();
        assert_eq!(&ready, b"READY=1");
        ours.run("ikeep up office --timeout 60");
        let doctor = ours.run("ikeep doctor");
        assert!(doctor.contains("ok: the kernel has ESP"), "{doctor}");

        let capture = lab.capture();
        ours.run("ikeep down office");
        lab::wait_until("the SAs go", PATIENCE, || peer.node.sas().is_empty());
        assert!(!ours.node.reaches(&peer.node, &Cable::default()));
        assert_eq!(tunnels(&ours)[0]["state"], "down");
        assert!(refusal(&ours, "ikeep rekey office").contains("not up"));
        assert_we_leaked_nothing(&capture);

        ours.run("ikeep up office --timeout 60");
        assert!(refusal(&ours, "ikeep up offic").contains("no connection is named"));
        for (flag, event) in [("", "child_rekeyed"), ("--ike", "ike_rekeyed")] {
            ours.run(&format!("ikeep rekey office {flag}"));
            lab::wait_until(event, PATIENCE, || {
                let log = ours.log();
                let mut lines = log
                    .lines()
                    .map(|line| line.parse::<serde_json::Value>().unwrap());
                lines.any(|line| line["event"] == event && line["connection"] == "office")
            });
        }
        ours.node
            .wait_for_cable(&peer.node, &Cable::default(), PATIENCE);
    });
}

#[test]
fn standby_serves_the_metrics_of_an_unchanged_gateway() {
    Options::light().run(|lab| {
        let node = lab.node(1, 2);
        let _standby = (Pod::new(&node, Engine::Ikeep).command("ikeep standby"))
            .env("IKEEP_STATE_DIR", "/host/state")
            .env("IKEEP_METRICS", METRICS)
            .spawn("standby");
        wait_for_metrics(&node, &["ikeep_primary_up 0"]);

        let (mut ours, mut peer) = (
            Gateway::started(&node, Engine::Ikeep),
            lab.gateway(2, Engine::Ikeep),
        );
        ours.connect_both(&mut peer, &one_sided());
        wait_until_clean(&ours, &peer, &one_sided());
        let up = format!("ikeep_tunnel_up{{name=\"{}\"}} 1", ours.name());
        let page = wait_for_metrics(&node, &["ikeep_primary_up 1", "ikeep_standbys 1", &up]);
        assert!(!page.contains("direction=\"in\"} 0"), "{page}");
        assert_eq!(get(&node, "/healthz").unwrap().0, 200);
        assert!(
            ours.run("ipsec status")
                .contains("A standby guards the tunnels")
        );

        ours.stop(Signal::SIGKILL);
        wait_for_metrics(
            &node,
            &["ikeep_primary_up 0", "ikeep_standby_takeovers_total 1", &up],
        );
        let code = |path| get(&node, path).unwrap().0;
        // An answer is kept for a second.
        lab::wait_until("it is unhealthy", PATIENCE, || code("/healthz") == 503);
        assert_eq!((code("/livez"), code("/other")), (200, 404));
        ours.start();
        wait_for_metrics(&node, &["ikeep_primary_up 1", "ikeep_resumes_total 1", &up]);
    });
}

#[test]
fn stalled_control_clients_delay_nobody() {
    Options::light().run(|lab| {
        let (mut ours, mut peer) = (lab.gateway(1, Engine::Ikeep), lab.gateway(2, Engine::Ikeep));
        let stalled: Vec<_> = ours.pod.enter(|| {
            let connect = |sent: usize| {
                let mut stream = UnixStream::connect("/run/pluto/pluto.ctl").unwrap();
                // Part of a request for the metrics, or all of one whose answer is never read.
                let _evicted = stream.write_all(&b"ikc\x01\x01\0\0\0\0"[..sent % 10]);
                stream
            };
            (0..200).map(connect).collect()
        });
        ours.connect_both(&mut peer, &one_sided());
        wait_until_clean(&ours, &peer, &one_sided());
        assert_eq!(ours.traffic().len(), 1);
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", ours.daemon().id()));
        assert!(descriptors.unwrap().count() < stalled.len() / 2);
    });
}

#[test]
fn secrets_saved_on_windows_work_and_a_broken_file_changes_nothing() {
    Options::light().run(|lab| {
        const SECRETS: &str = "/etc/ipsec.d/submariner.secrets";
        let (mut ours, mut peer) = (lab.gateway(1, Engine::Ikeep), lab.gateway(2, Engine::Ikeep));
        let text = format!(
            "\u{feff}# keys\r\n\r\n192.0.2.1\r\n\t%ANY : psk '{}' \r\n",
            ours.psk
        );
        ours.pod.write(SECRETS, text);
        ours.connect_both(&mut peer, &one_sided());
        let spis = wait_until_clean(&ours, &peer, &one_sided());

        ours.pod.write(SECRETS, "\n: PSK \"hunter2\n");
        let said = refusal(&ours, "ipsec whack --listen") + &ours.log();
        assert!(
            said.contains("submariner.secrets:2: ") && !said.contains("hunter2"),
            "{said}"
        );
        assert!(!said.contains("PSK changed"));
        assert_eq!(ours.node.spis(), spis);
    });
}
