//! A process on the node that lacks CAP_NET_ADMIN, root or not.

use super::{Standby, Witness, cable, delete_pod, guarded_tunnel, resume, wait_for_log};
use super::{freezable_tunnel, signal_init};
use crate::support::cases;
use proto_tests::lab::Engine::Ikeep;
use proto_tests::lab::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use proto_tests::lab::{self, Lab, Node, Options, PATIENCE};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::thread::{self, CapabilitySet, Uid};
use std::os::fd::OwnedFd;

struct Stranger(Node, u32);

impl Stranger {
    /// Credentials belong to a thread, and `enter` makes a new one.
    fn act<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.0.enter(|| {
            let mut sets = thread::capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::NET_ADMIN);
            thread::set_capabilities(None, sets).unwrap();
            thread::set_thread_uid(Uid::from_raw(self.1)).unwrap();
            work()
        })
    }

    fn table(&self, name: &str) -> Vec<Vec<String>> {
        let path = format!("/proc/thread-self/net/{name}");
        let text = self.0.enter(|| std::fs::read_to_string(path).unwrap());
        let fields = |line: &str| line.split_whitespace().map(str::to_owned).collect();
        text.lines().skip(1).map(fields).collect()
    }

    /// The abstract names that ikeep listens on in this node's namespace.
    fn listening_names(&self) -> Vec<SocketAddrUnix> {
        let rows = self.table("unix").into_iter();
        rows.filter(|row| row[3] == "00010000" && row.last().unwrap().starts_with("@ikeep/"))
            .map(|row| SocketAddrUnix::new_abstract_name(&row[7].as_bytes()[1..]).unwrap())
            .collect()
    }

    /// The netlink ports by which ikeep's processes know each other.
    fn ports(&self) -> Vec<u32> {
        let rows = self.table("netlink").into_iter();
        let ports = rows
            .filter(|row| row[1] == "6")
            .map(|row| row[2].parse::<u32>().unwrap());
        ports.filter(|port| port >> 24 == 0x6b).collect()
    }
}

fn unix() -> OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

fn netlink() -> OwnedFd {
    net::socket(
        AddressFamily::NETLINK,
        SocketType::RAW,
        Some(net::netlink::XFRM),
    )
    .unwrap()
}

fn a_stranger_gets_nothing_and_stops_nobody(lab: &Lab, uid: u32) {
    let (mut ours, peer, mut standby) = freezable_tunnel(lab, Ikeep, &cable(false));
    let stranger = Stranger(ours.node.clone(), uid);
    let mut witness = Witness::new(lab, &ours, &peer);

    // A meeting socket listens only until it is answered, so a frozen standby keeps one open.
    delete_pod(&mut ours, SIGKILL);
    standby.wait_for_takeover(1);
    signal_init(&standby, SIGSTOP);
    ours.start();
    wait_for_log(&ours, "waiting for");
    let (names, ports) = (stranger.listening_names(), stranger.ports());
    assert_eq!((names.len(), ports.len()), (1, 2));
    let caller = stranger.act(|| {
        for port in &ports {
            let to = SocketAddrNetlink::new(*port, 0);
            assert_eq!(
                net::sendto(netlink(), b"\x01", SendFlags::empty(), &to),
                Err(Errno::PERM)
            );
        }
        let caller = unix();
        net::connect(&caller, &names[0]).unwrap();
        net::send(&caller, &[0; 16], SendFlags::empty()).unwrap();
        caller
    });
    signal_init(&standby, SIGCONT);
    wait_for_log(&ours, "resumed the state");
    assert_eq!(
        net::recv(&caller, &mut [0; 64], RecvFlags::empty()),
        Ok((0, 0))
    );

    // A primary that has stopped waiting for the standby may resume before it has that one's directory.
    lab::wait_until(
        "the copy that outlives the pod is current",
        PATIENCE,
        || {
            let log = ours.log();
            log[log.rfind("resumed the state").unwrap()..].contains("/host/state")
        },
    );

    // Both die, and the stranger takes every name that they had.
    signal_init(&standby, SIGKILL);
    standby.process.wait();
    delete_pod(&mut ours, SIGKILL);
    let squatted = stranger.act(|| {
        let listener = unix();
        net::bind(&listener, &names[0]).unwrap();
        net::listen(&listener, 1).unwrap();
        let squat = |port: &u32| {
            let socket = netlink();
            assert_eq!(
                net::bind(&socket, &SocketAddrNetlink::new(*port, 32)),
                Err(Errno::PERM)
            );
            net::bind(&socket, &SocketAddrNetlink::new(*port, 0)).unwrap();
            socket
        };
        (listener, ports.iter().map(squat).collect::<Vec<_>>())
    });
    Standby::start(&ours.node, "second").wait_for_takeover(1);
    let _standby = Standby::start(&ours.node, "third");
    resume(&mut ours);
    witness.rekey(&peer);
    witness.saw_nothing();
    rustix::io::ioctl_fionbio(&squatted.0, true).unwrap();
    assert_eq!(net::accept(&squatted.0).unwrap_err(), Errno::AGAIN);
    for socket in squatted.1 {
        assert_eq!(
            net::recv(socket, &mut [0; 64], RecvFlags::DONTWAIT),
            Err(Errno::AGAIN)
        );
    }
}

cases! { a_stranger_gets_nothing_and_stops_nobody, Options::light();
    nobody(65534);
    soak:
    root(0),
}

#[test]
fn both_processes_are_confined_and_another_user_cannot_share_the_port() {
    Options::light().run(|lab| {
        let (mut ours, _peer, standby) = guarded_tunnel(lab, Ikeep, &cable(true));
        for (pid, capabilities) in [(ours.daemon().id(), "1404"), (standby.id(), "1400")] {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let permitted = format!("CapPrm:\t{capabilities:0>16}");
            for line in [&permitted, "NoNewPrivs:\t1", "Seccomp:\t2"] {
                assert!(status.contains(line), "no {line} in {status}");
            }
            let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
            let core = limits.lines().find(|line| line.contains("core")).unwrap();
            assert!(
                core.split_whitespace()
                    .eq("Max core file size 0 0 bytes".split(' '))
            );
        }
        delete_pod(&mut ours, SIGKILL);
        let address: std::net::SocketAddr = "192.0.2.1:4500".parse().unwrap();
        Stranger(ours.node.clone(), 65534).act(|| {
            let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None).unwrap();
            net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
            net::sockopt::set_socket_reuseport(&socket, true).unwrap();
            assert_eq!(net::bind(&socket, &address), Err(Errno::ADDRINUSE));
        });
    });
}
