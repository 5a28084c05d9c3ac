#![allow(clippy::unwrap_used)]

use std::time::Duration;

use super::*;
use crate::ike::{Connection, Host};

const BIDIRECTIONAL: &str = "--psk --encrypt --name cable-0-0 \
    --id 10.56.104.242 --host 10.56.104.242 --client 10.205.0.0/16 --ikeport 4500 --to \
    --id 10.56.103.213 --host 198.51.100.9 --client 10.201.0.0/16 --ikeport 4501 --dpdaction=hold";

fn run(line: &str) -> Result<Invocation, String> {
    parse(&line.split_whitespace().collect::<Vec<_>>())
}

fn added(line: &str) -> Connection {
    match run(line).unwrap().requests.as_slice() {
        [Request::Add(connection)] => (**connection).clone(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn bidirectional_mode_has_both_ports_and_address_ids() {
    let it = added(BIDIRECTIONAL);
    assert_eq!(it.name, "cable-0-0");
    assert_eq!(it.peer.remote_id.to_string(), "10.56.103.213");
    assert_eq!(it.peer.remote.to_string(), "198.51.100.9");
    assert_eq!(it.subnets.to_string(), "10.205.0.0/16 <-> 10.201.0.0/16");
    assert_eq!(
        (it.ike.local_port, it.ike.remote_port),
        (Some(4500), Some(4501))
    );
    assert!(!it.ike.force_encapsulation);
}

#[test]
fn client_and_server_modes_have_one_port_and_named_ids() {
    let server = added(
        "--psk --encrypt --ipv6 --name c-v6-0-1 --id @fd00::1-0-1 --host fd00::1 --client fd01::/64 \
         --ikeport 4500 --to --id @fd00::2-1-0 --host %any --client fd02::/64 --dpddelay 30",
    );
    assert_eq!(server.peer.remote, Host::Any);
    assert_eq!(server.peer.remote_id.to_string(), "@fd00::2-1-0");
    assert_eq!(
        (server.ike.local_port, server.ike.remote_port),
        (Some(4500), None)
    );
    let client = added(&BIDIRECTIONAL.replace("--ikeport 4500", ""));
    assert_eq!(
        (client.ike.local_port, client.ike.remote_port),
        (None, Some(4501))
    );
}

#[test]
fn every_spelling_of_a_flag_means_the_same() {
    let with = |flags| added(&format!("{BIDIRECTIONAL} {flags}"));
    for flags in [
        "--forceencaps",
        "--encaps=yes",
        "--encaps yes",
        "--encapsulation=yes",
    ] {
        assert!(with(flags).ike.force_encapsulation, "{flags}");
    }
    for flags in [
        "--encaps=auto",
        "--ipv4",
        "--dpddelay 30",
        "--dpddelay=30s",
        "--dpdaction hold",
    ] {
        assert_eq!(with(flags), added(BIDIRECTIONAL), "{flags}");
    }
    let timed = with("--ikelifetime 60 --ipseclifetime=2m");
    assert_eq!(timed.ike.lifetime, Duration::from_secs(60));
    assert_eq!(timed.child.lifetime, Duration::from_secs(120));
}

#[test]
fn the_gateways_other_calls_are_one_request_each() {
    for (line, request) in [
        ("--listen", Request::Listen),
        ("--debug base", Request::Debug(true)),
        ("--route --name n", Request::Route("n".into())),
        (
            "--initiate --asynchronous --name n",
            Request::Initiate("n".into()),
        ),
        ("--delete --name=n", Request::Delete("n".into())),
        ("--trafficstatus", Request::TrafficStatus(None)),
    ] {
        let invocation = run(line).unwrap();
        assert_eq!(
            (invocation.requests, invocation.wait_for),
            (vec![request], None)
        );
    }
    assert_eq!(run("--initiate --name n").unwrap().wait_for.unwrap(), "n");
}

#[test]
fn what_ikeep_cannot_do_is_refused_by_name() {
    for (flags, expected) in [
        ("--compress", "--compress: unknown or unsupported"),
        ("--ike=3des", "--ike: unknown or unsupported"),
        ("--encaps=no", "--encaps: ikeep has yes and auto"),
        ("--forceencaps=no", "--forceencaps: takes no value"),
        ("--dpdaction=clear", "--dpdaction: ikeep has only hold"),
        ("--host 10.0.0.1", "--host: given twice"),
        ("--dpddelay --ipv4", "--dpddelay: a value is missing"),
        (
            "--cert gateway",
            "--cert: whack defines connections with pre-shared",
        ),
        (
            "--id %fromcert",
            "--id: whack defines connections with pre-shared",
        ),
        ("stray", "unexpected argument \"stray\""),
    ] {
        let error = run(&format!("{BIDIRECTIONAL} {flags}")).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
    assert!(
        run(&BIDIRECTIONAL.replace("--psk", ""))
            .unwrap_err()
            .contains("--psk")
    );
    assert!(run("--route").unwrap_err().contains("--name"));
    assert!(parse(&["--route", "--name", "a\", inBytes=1"]).is_err());
}
