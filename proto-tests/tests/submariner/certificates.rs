//! Certificate mode, which takes the gateway of Submariner 0.22 or later. ikeep is the node's daemon.

use crate::cluster::{Cluster, await_step};
use crate::host::Host;
use crate::network::{self, Layout};
use crate::world::{INSTALLED, ping, reaches};
use crate::{api, signer};
use proto_tests::lab::{self, Engine, Options, Signal};

/// Runs kubectl in the lab, as the API server's administrator.
fn kubectl(host: &Host, line: &str) -> String {
    let config = host.node.host_path().join("kubeconfig");
    std::fs::write(&config, host.link.kubeconfig()).unwrap();
    let program = std::env::var("IKEEP_KUBECTL").unwrap();
    host.node
        .command(&format!(
            "{program} --kubeconfig {} {line}",
            config.display()
        ))
        .ok()
}

fn days_left(host: &Host) -> u64 {
    let status: serde_json::Value =
        serde_json::from_str(&host.exec("ikeep status --json")).unwrap();
    status["tunnels"][0]["certificate_seconds_left"]["local"]
        .as_u64()
        .unwrap()
        / 86_400
}

fn restarts_and_a_renewal_cost_nothing(remote: Engine, layout: Layout) {
    lab::openvswitch_root();
    api::prepare();
    let prefix = api::prefix();
    signer::start(api::broker(&prefix, 1));
    Options::alone().limit(1800).run(|lab| {
        network::build_router(layout);
        let mut ours = Cluster::new(lab, 1, Engine::Ikeep, layout, &prefix);
        let mut theirs = Cluster::new(lab, 2, remote, layout, &prefix);
        let (ours, theirs) = (ours.leader(), theirs.leader());
        // Libreswan's end fails for good unless it has its certificate before it hears of ours.
        theirs.start_pluto();
        theirs.start_gateway();
        theirs.wait_for_more("Certificates successfully loaded", 0);
        ours.start_pluto();
        ours.start_gateway();
        [&ours, &theirs]
            .iter()
            .for_each(|it| it.wait_for_more(INSTALLED, 0));
        await_step("the pods reach each other", || reaches(ours, theirs));
        ours.node.wait_until_settled(&theirs.node);

        let (pings, capture, spis) = (ping(ours, theirs, 200), lab.capture(), ours.node.spis());
        for (signal, earlier) in [(Signal::SIGTERM, 1), (Signal::SIGKILL, 2)] {
            ours.stop_gateway(signal);
            ours.start_gateway();
            ours.wait_for_more(INSTALLED, earlier);
        }
        assert!(days_left(ours) < 101);
        let (broker, request) = (
            api::broker(&prefix, 1),
            "submariner.io/csr-request=cluster1",
        );
        kubectl(
            ours,
            &format!(
                "-n {broker} annotate secret -l {request} {}-",
                signer::SIGNED
            ),
        );
        await_step("the daemon has the new certificate", || {
            days_left(ours) > 360
        });
        ours.start_pluto();
        lab::sleep(15.0);

        let loss = pings.finish();
        loss.assert_none_lost();
        assert_eq!(ours.node.spis(), spis);
        capture.seen().assert_no_cleartext();
        capture.seen().assert_not_negotiated_again();
        lab::figure(format_args!("{remote:?}: 0 of {} pings lost", loss.sent()));

        // The other cluster leaves, and the gateway only removes its sections.
        theirs.stop_gateway(Signal::SIGKILL);
        kubectl(
            ours,
            &format!(
                "-n {} delete endpoints.submariner.io -l submariner-io/clusterID=cluster2",
                api::broker(&prefix, 1)
            ),
        );
        await_step("the tunnels end", || ours.node.spis().is_empty());
    });
}

#[test]
fn with_libreswan_at_the_other_end() {
    restarts_and_a_renewal_cost_nothing(Engine::Libreswan5, Layout::Bidirectional);
}

#[test]
fn with_ikeep_at_the_other_end() {
    restarts_and_a_renewal_cost_nothing(Engine::Ikeep, Layout::Client);
}
