//! Peers that are known by name.

use crate::support::wait_for_log;
use proto_tests::lab::Engine::Ikeep;
use proto_tests::lab::{self, Gateway, Node, Options, PATIENCE};
use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

/// Answers for `answers.test`, with nodes 3 and 4 in that order, and for no other name.
fn serve_dns(node: &Node) {
    const NAME: &[u8] = b"\x07answers\x04test\0";
    let socket = node.enter(|| UdpSocket::bind("127.0.0.53:53").unwrap());
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 1 << 22).unwrap();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            if !query[12..].starts_with(NAME) {
                continue;
            }
            let end = 12 + NAME.len() + 4;
            let is_for_ipv4 = query[end - 3] == 1;
            let hosts: &[u8] = if is_for_ipv4 { &[3, 4] } else { &[] };
            let mut answer = query[..end].to_vec();
            answer[2..12].copy_from_slice(&[0x81, 0x80, 0, 1, 0, hosts.len() as u8, 0, 0, 0, 0]);
            for &host in hosts {
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 192, 0, 2, host]);
            }
            socket.send_to(&answer, client).unwrap();
        }
    });
}

pub fn tunnel(number: usize, name: &str) -> String {
    let (high, low) = (100 + number / 256, number % 256);
    format!(
        "[tunnels.t{number:04}]
         peer = '{name}'
         local_subnets = ['10.1.0.0/24']
         remote_subnets = ['10.{high}.{low}.0/24']
         psk_file = '/etc/ikeep/key'\n"
    )
}

fn configure(ours: &Gateway, names: &[String]) {
    let tunnels = names.iter().enumerate();
    let toml: String = tunnels.map(|(number, name)| tunnel(number, name)).collect();
    ours.pod.write("/etc/ikeep/ikeep.toml", toml);
}

/// A lookup that gets no answer takes longer than any test waits.
fn started(node: &Node, names: &[String]) -> Gateway {
    serve_dns(node);
    let mut ours = Gateway::new(node, Ikeep);
    let resolver = "nameserver 127.0.0.53\noptions timeout:30 attempts:5\n";
    ours.pod.write("/etc/resolv.conf", resolver);
    ours.pod.write("/etc/hosts", "192.0.2.2 listed.test\n");
    ours.pod.write("/etc/ikeep/key", lab::PSK);
    configure(&ours, names);
    ours.command = "ikeep run".into();
    ours.start();
    wait_for_log(&ours, "is ready");
    ours
}

fn unanswered(count: usize) -> Vec<String> {
    (0..count).map(|it| format!("silent{it}.test")).collect()
}

/// A peer that hears calls and answers none.
struct Listener(UdpSocket);

impl Listener {
    fn on(node: &Node) -> Self {
        Self(node.enter(|| UdpSocket::bind("0.0.0.0:500").unwrap()))
    }

    #[track_caller]
    fn assert_is_called(&self, seconds: u64) {
        (self.0.set_read_timeout(Some(Duration::from_secs(seconds)))).unwrap();
        self.0.recv(&mut [0; 2048]).expect("a call");
    }
}

#[test]
fn unanswered_names_delay_no_other() {
    Options::native().run(|lab| {
        let peers = [2, 3].map(|number| lab.node(number, 1));
        let listeners = peers.each_ref().map(Listener::on);
        let mut names = unanswered(60);
        let ours = started(&lab.node(1, 1), &names);
        names.extend(["listed.test".into(), "answers.test".into()]);
        configure(&ours, &names);
        ours.run("ikeep reload");
        listeners
            .iter()
            .for_each(|it| it.assert_is_called(PATIENCE));
    });
}

#[test]
fn any_number_of_them_takes_a_bounded_number_of_threads() {
    Options::native().run(|lab| {
        let mut ours = started(&lab.node(1, 1), &unanswered(400));
        let tasks = format!("/proc/{}/task", ours.daemon().id());
        let threads = || fs::read_dir(&tasks).unwrap().count();
        lab::wait_until("the lookups run", PATIENCE, || threads() > 256);
        ours.run("ikeep status");
        assert!(threads() < 265, "{} threads", threads());
    });
}

#[test]
fn each_address_of_a_name_gets_its_turn() {
    Options::native().run(|lab| {
        let peers = [3, 4].map(|number| lab.node(number, 1));
        let listeners = peers.each_ref().map(Listener::on);
        let _ours = started(&lab.node(1, 1), &["answers.test".into()]);
        listeners
            .iter()
            .for_each(|it| it.assert_is_called(2 * PATIENCE));
    });
}

/// A static program that loaded one of these modules would crash, so no build may use them.
#[test]
fn debian_13s_name_service_modules_are_left_alone() {
    let modules = ["libnss-myhostname", "libnss-resolve", "libnss-mdns"];
    let debian = lab::debian_root("name-services", "trixie", &modules);
    Options::native().run(|lab| {
        let (node, peer) = (lab.node(1, 1), lab.node(3, 1));
        let listener = Listener::on(&peer);
        serve_dns(&node);
        let [root, upper, work] = ["root", "upper", "work"].map(|it| node.host_path().join(it));
        ([&root, &upper, &work].into_iter()).for_each(|it| fs::create_dir(it).unwrap());
        let [debian, upper, work] = [&debian, &upper, &work].map(|it| it.display());
        let layers = format!("lowerdir={debian},upperdir={upper},workdir={work}");
        (node
            .command("mount -t overlay overlay -o")
            .arg(layers)
            .arg(&root))
        .ok();
        (node.command("mount -t proc proc").arg(root.join("proc"))).ok();
        fs::copy(lab::ikeep_binary(), root.join("usr/bin/ikeep")).unwrap();
        fs::create_dir(root.join("etc/ikeep")).unwrap();
        let sources = "hosts: myhostname mdns4_minimal resolve [!UNAVAIL=return] files dns\n";
        for (name, content) in [
            ("etc/nsswitch.conf", sources),
            ("etc/resolv.conf", "nameserver 127.0.0.53\n"),
            ("etc/ikeep/ikeep.toml", &tunnel(0, "answers.test")),
            ("etc/ikeep/key", lab::PSK),
        ] {
            let _ = fs::remove_file(root.join(name));
            fs::write(root.join(name), content).unwrap();
        }

        let run = node.command("chroot").arg(&root).arg("ikeep").arg("run");
        let daemon = run.spawn("ikeep");
        listener.assert_is_called(PATIENCE);
        let maps = fs::read_to_string(format!("/proc/{}/maps", daemon.id())).unwrap();
        assert!(!maps.contains("libnss"), "a module is loaded");
    });
}
