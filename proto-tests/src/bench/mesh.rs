//! One node of a full mesh of 500, with certificates, as Open vSwitch sets it up. One ikeep plays all
//! the other nodes.

use super::fleet::Fleet;
use super::kind::Kind;
use super::meter::{Profile, median, ms, poll, timed};
use super::report::{Value, compare, record};
use super::site::{Site, process};
use super::{engines, setting, title, tunnels};
use crate::lab::{self, Connection, Engine, Host, Lab};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

const NSS: &str = "sql:/var/lib/ipsec/nss";
const CALL: &str = "/usr/sbin/ipsec --config /etc/ipsec.conf --ctlsocket /run/pluto/pluto.ctl";
/// Libreswan is stopped when it has had this many times as long as ikeep took.
const LIMIT: u32 = 21;
/// The limit for an engine that has no other to go by.
const CAP: Duration = Duration::from_secs(300);
/// A peer has two connections. These are their names, and the two ends' traffic.
const WAYS: [(&str, [&str; 2]); 2] = [("in", ["udp/6081", "udp"]), ("out", ["udp", "udp/6081"])];

#[derive(Clone, Copy)]
enum Occasion {
    Calls,
    Reboot,
}

impl Occasion {
    fn title(self) -> &'static str {
        match self {
            Self::Calls => "500-node mesh by the monitor's calls",
            Self::Reboot => "500-node mesh after a reboot",
        }
    }
}

pub fn run(lab: &Lab) {
    for occasion in [Occasion::Calls, Occasion::Reboot] {
        let row = format!("{}, s", occasion.title());
        let mut cap = CAP;
        for engine in engines(&[Engine::Ikeep, Engine::Libreswan5]) {
            let (took, finished) = Mesh::new(lab, engine).time(occasion, cap);
            compare(&row, engine, Value::capped(took.as_secs_f64(), !finished));
            cap = took * setting("MESH_LIMIT").map_or(LIMIT, |it| it.parse().unwrap());
        }
    }
}

struct Mesh {
    near: Host,
    far: Site,
    peers: Vec<Connection>,
}

fn name(peer: usize, way: &str) -> String {
    format!("ovn-{peer}-{way}-1")
}

/// Each connection's name, peer and traffic.
fn connections(peers: &[Connection]) -> impl Iterator<Item = (String, &Connection, [&str; 2])> {
    (peers.iter().enumerate())
        .flat_map(|(index, peer)| WAYS.map(|(way, traffic)| (name(index, way), peer, traffic)))
}

impl Mesh {
    fn new(lab: &Lab, engine: Engine) -> Self {
        let fleet = Fleet::of_kind(lab, Kind::Rsa, tunnels(499));
        let mut far = fleet.far_at_rest(Engine::Ikeep);
        let tunnel = |(name, peer, [local, remote]): (String, _, [&str; 2])| {
            Kind::Rsa.toml(&name, peer)
                + &format!(
                    "mode = 'transport'\nlocal_service = '{local}'\nremote_service = '{remote}'\n"
                )
        };
        let toml = String::from_iter(connections(&far.gateway.connections).map(tunnel));
        far.start_from(&toml);

        let near = Host::with_tools(&fleet.near, engine);
        for file in ["near.p12", "ca.crt"] {
            near.pod.write(file, Kind::Rsa.read(file));
        }
        near.run(&format!("pk12util -i /near.p12 -W lab -d {NSS}"));
        near.run(&format!("certutil -A -n ca -t CT,, -i /ca.crt -d {NSS}"));
        let peers = fleet.connections().collect();
        Self { near, far, peers }
    }

    /// Libreswan's script would take most of its time under emulation, and is turned off.
    fn write_conf(&self, auto: &str) {
        let head = format!(
            "config setup\n    uniqueids=yes\n\nconn %default\n    type=transport\n    auto={auto}\n    \
             ike=aes_gcm256-sha2_256\n    esp=aes_gcm256\n    ikev2=insist\n    leftupdown=%disabled\n\n"
        );
        let section = |(name, peer, [local, remote]): (String, &Connection, [&str; 2])| {
            format!(
                "conn {name}\n    left={}\n    right={}\n    leftid={}\n    rightid={}\n    leftcert=\"own\"\n    \
                 leftrsasigkey=%cert\n    rightca=%same\n    leftprotoport={local}\n    rightprotoport={remote}\n\n",
                peer.local_host, peer.remote_host, peer.local_id, peer.remote_id
            )
        };
        let sections = String::from_iter(connections(&self.peers).map(section));
        self.near.write("/etc/ipsec.conf", head + &sections);
    }

    /// The time until all connections are up, less the far end's share of the processor. Also tells
    /// whether they came up within `cap`.
    fn time(mut self, occasion: Occasion, cap: Duration) -> (Duration, bool) {
        match occasion {
            Occasion::Calls => {
                self.near.start();
                // Pluto reads its file a moment after it has started, and must not find the sections then.
                lab::sleep(5.0);
                self.write_conf("route");
            }
            Occasion::Reboot => self.write_conf("start"),
        }
        let (meter, start) = (self.far.meter(), Instant::now());
        let before = meter.cpu();
        let spent = || start.elapsed() - (meter.cpu() - before);
        let profile = Profile::of_all("mesh");
        match occasion {
            Occasion::Calls => self.near.pod.enter(|| {
                process(CALL, "--rereadsecrets");
                for (name, ..) in connections(&self.peers).take_while(|_| spent() < cap) {
                    process(CALL, &format!("--start --asynchronous {name}"));
                }
            }),
            Occasion::Reboot => self.near.launch(),
        }
        let (wanted, mut up) = (WAYS.len() * self.peers.len(), 0);
        let mut kernel = self
            .near
            .node
            .enter(|| ikeep::xfrm::Kernel::open().unwrap());
        poll(start + 10 * cap, || {
            // Duplicate children of one connection have the same reqid.
            let sas = kernel.sas().unwrap();
            up = BTreeSet::from_iter(sas.iter().map(|sa| sa.reqid)).len();
            up >= wanted || spent() >= cap
        });
        let took = spent();
        drop(profile);
        record(
            "mesh",
            occasion.title(),
            title(self.near.pod.engine),
            up as f64,
        );
        if up >= wanted && matches!(occasion, Occasion::Reboot) {
            self.time_status();
        }
        (took, up >= wanted)
    }

    fn time_status(&self) {
        let one = |_| ms(timed(|| process("/usr/sbin/ipsec", "status")).0);
        let time = self.near.pod.enter(|| median((0..5).map(one)));
        let row = "`ipsec status` of that mesh, ms";
        compare(row, self.near.pod.engine, Value::exact(time));
    }
}
