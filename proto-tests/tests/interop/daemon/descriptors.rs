//! The daemon can open no more files or sockets.

use super::{assert_connection_is_resumed, lone_gateway};
use crate::standby::Standby;
use crate::support::wait_for_log;
use proto_tests::lab::Engine::Ikeep;
use proto_tests::lab::Signal::SIGKILL;
use proto_tests::lab::{self, Gateway, Options, PATIENCE};
use std::io::{Read, Write};
use std::net::TcpStream;

const WAITING: &str = r#"
[tunnels.office]
peer = "any"
remote_id = "192.0.2.2"
local_subnets = ["10.1.0.0/24"]
remote_subnets = ["10.2.0.0/24"]
psk_file = "/etc/ikeep/office.psk"
"#;

fn limit_descriptors(ours: &mut Gateway, count: u32) {
    let id = ours.daemon().id();
    ours.run(&format!("prlimit --pid {id} --nofile={count}:"));
}

fn health(mut stream: TcpStream) -> String {
    stream.write_all(b"GET /healthz HTTP/1.1\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

#[test]
fn open_sockets_stay_open_and_the_missing_one_is_reported_until_it_opens() {
    Options::native().run(|lab| {
        let node = lab.node(1, 1);
        let mut ours = Gateway::new(&node, Ikeep);
        ours.pod.write("/etc/ikeep/ikeep.toml", WAITING);
        ours.pod.write("/etc/ikeep/office.psk", lab::PSK);
        ours.command = "ikeep run --metrics 127.0.0.1:9876".into();
        ours.start();
        wait_for_log(&ours, "is ready");
        let listens = |address| node.command("ss -Hnua").ok().contains(address);
        let connect = || node.enter(|| TcpStream::connect("127.0.0.1:9876").unwrap());
        // The second one's answer shows that the first has been accepted.
        let [early, mut second] = [connect(), connect()];
        second.write_all(b"GET /livez HTTP/1.1\r\n\r\n").unwrap();
        second.read_to_end(&mut Vec::new()).unwrap();

        limit_descriptors(&mut ours, 3);
        node.ip("addr add 192.0.2.101/24 dev eth0");
        wait_for_log(&ours, "Too many open files");
        assert!(health(early).contains("503"));
        assert!(listens("192.0.2.1:500"));

        limit_descriptors(&mut ours, 1024);
        lab::wait_until("all is well again", PATIENCE, || {
            listens("192.0.2.101:500") && health(connect()).contains("200 OK")
        });
    });
}

#[test]
fn more_addresses_than_descriptors_leave_room_for_status_and_the_state() {
    Options::native().run(|lab| {
        let node = lab.node(1, 1);
        let addresses = (1..100).map(|it| format!("addr add 198.51.100.{it}/32 dev lo\n"));
        node.ip(&addresses.collect::<String>());
        let mut ours = Gateway::new(&node, Ikeep);
        ours.pod.write("/etc/ikeep/ikeep.toml", WAITING);
        ours.pod.write("/etc/ikeep/office.psk", lab::PSK);
        ours.command = "prlimit --nofile=80 ikeep run".into();
        ours.start();
        wait_for_log(&ours, "Too many open files");
        let status = ours.run("ikeep status");
        assert!(status.contains("Too many open files"), "{status}");
        assert!(!status.contains("not being saved"), "{status}");
    });
}

#[test]
fn a_standby_that_leaves_meanwhile_does_not_end_the_primary() {
    Options::native().run(|lab| {
        let mut ours = lone_gateway(lab);
        let standby = Standby::start(&ours.node, "standby");
        wait_for_log(&ours, "moved the state");
        let id = ours.daemon().id();
        let open = || std::fs::read_dir(format!("/proc/{id}/fd")).map(Iterator::count);
        limit_descriptors(&mut ours, 3);
        let before = open().unwrap();
        drop(standby);
        lab::wait_until("the link is closed", PATIENCE, || {
            open().is_ok_and(|now| now < before)
        });
        lab::sleep(0.5);
        assert!(ours.daemon().is_running());
        limit_descriptors(&mut ours, 1024);
        assert!(ours.run("ikeep status").contains("there is no standby"));
    });
}

#[test]
fn a_start_with_too_few_never_discards_the_state() {
    Options::native().run(|lab| {
        let mut ours = lone_gateway(lab);
        ours.stop(SIGKILL);
        for count in 10.. {
            let line = format!("prlimit --nofile={count} pluto");
            let mut daemon = ours.pod.command(&line).spawn(&format!("with{count}"));
            let is_ready = lab::wait_for("it starts or ends", PATIENCE, || {
                let is_ready = daemon.log().contains("is ready");
                (is_ready || !daemon.is_running()).then_some(is_ready)
            });
            assert!(!daemon.log().contains("set aside") && count < 100);
            if is_ready {
                break;
            }
        }
        assert_connection_is_resumed(&mut ours);
    });
}
