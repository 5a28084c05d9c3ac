//! Tunnels with interfaces, and BGP over them.

use super::branch::upload;
use super::plan::{self, Plan};
use super::{causes, forward, kill_and_start, wait_until_up};
use crate::config;
use crate::standby::Standby;
use crate::support::{assert_we_leaked_nothing, wait_for_log};
use proto_tests::lab::Engine::{Ikeep, Strongswan};
use proto_tests::lab::Signal::{SIGKILL, SIGTERM};
use proto_tests::lab::{
    self, Engine, Family, Gateway, Lab, Loss, Node, Options, PATIENCE, Process,
};

const ALL: &str = "0.0.0.0/0";

/// One end of a tunnel through `ipsec{link}`. strongSwan makes no interface, so this makes it one.
pub fn with_interface(plan: Plan, node: &Node, engine: Engine, link: u8) -> Plan {
    let plan = plan.subnets(&[ALL], &[ALL]);
    if engine == Ikeep {
        return plan.more(&format!("interface = 'ipsec{link}'"));
    }
    let id = link + 1;
    node.ip(&format!(
        "link add ipsec{link} mtu 1400 up type xfrm dev eth0 if_id {id}"
    ));
    plan.more(&format!("if_id_in = {id}\nif_id_out = {id}"))
}

/// BIRD, with a session at a hold time of 9 s on each link. `end` is 1 or 2, its place in their /30s.
fn bird(node: &Node, end: u8, links: &[u8]) -> Process {
    let (number, other) = (node.number, 3 - end);
    let mut conf = format!(
        "log stderr all; router id 192.0.2.{number}; protocol device {{ }}
         protocol direct {{ ipv4 {{ import where net ~ 10.0.0.0/8; }}; interface \"lo\"; }}
         protocol kernel {{ ipv4 {{ export where source = RTS_BGP; }}; }}\n"
    );
    for link in links {
        node.ip(&format!("addr add 169.254.{link}.{end}/30 dev ipsec{link}"));
        conf += &format!(
            "protocol bgp link{link} {{
               local 169.254.{link}.{end} as 6500{end}; neighbor 169.254.{link}.{other} as 6500{other};
               hold time 9; connect delay time 1; connect retry time 2; error wait time 1, 2; debug {{ states }};
               ipv4 {{ import all; export all; }};
             }}\n"
        );
    }
    let path = node.host_path().join("bird.conf");
    std::fs::write(&path, conf).unwrap();
    let line = format!("bird -f -c {0} -s {0}.ctl", path.display());
    node.command(&line).spawn(&format!("node{number}-bird"))
}

/// A site with a tunnel to each of two routers, which both announce the same address.
struct Site {
    plans: Vec<Plan>,
    gateway: Gateway,
    routers: Vec<Gateway>,
    birds: Vec<Process>,
}

impl Site {
    fn start(lab: &Lab, number: u8, engine: Engine) -> Self {
        let node = lab.node(number, 1);
        let (mut plans, mut routers, mut birds) = (Vec::new(), Vec::new(), Vec::new());
        for link in 0..2 {
            let far = lab.node(number + 1 + link, 1);
            let plan = Plan {
                name: format!("link{link}"),
                ..Plan::between(&node, &far)
            };
            routers.push(plan::started(
                &far,
                Strongswan,
                &[with_interface(plan.reversed(), &far, Strongswan, link)],
            ));
            plans.push(with_interface(plan, &node, engine, link));
            birds.push(bird(&far, 2, &[link]));
        }
        let gateway = plan::started(&node, engine, &plans);
        birds.push(bird(&node, 1, &[0, 1]));
        lab::wait_until("BGP has brought all routes", PATIENCE, || {
            let learnt = |node: &Node| node.ip("route show proto bird").lines().count();
            learnt(&node) == 2 && routers.iter().all(|it| learnt(&it.node) == 1)
        });
        Self {
            plans,
            gateway,
            routers,
            birds,
        }
    }

    fn sessions_begun(&self) -> usize {
        self.birds
            .iter()
            .map(|it| it.log().matches("State changed to up").count())
            .sum()
    }

    /// Tells the pings that were lost and sent, and how often an end of a BGP session had to start again.
    fn endure(&mut self, outage: f64) -> (usize, usize, usize) {
        let node = self.gateway.node.clone();
        let begun = self.sessions_begun();
        let pings: Vec<_> = self
            .routers
            .iter()
            .map(|it| node.ping(&it.node, 50))
            .collect();
        // The last is an upgrade: the service stops, and another file starts in its place.
        for (signal, down) in [(SIGKILL, 0.0), (SIGKILL, outage), (SIGTERM, 1.0)] {
            self.gateway.stop(signal);
            lab::sleep(down);
            plan::start(&mut self.gateway, &self.plans);
            lab::sleep(1.0);
            lab::wait_until("pings pass", PATIENCE, || {
                self.routers
                    .iter()
                    .all(|it| node.reaches(&it.node, &Default::default()))
            });
        }
        lab::sleep(10.0);
        let losses: Vec<Loss> = pings.into_iter().map(|it| it.finish()).collect();
        let sum = |count: fn(&Loss) -> usize| losses.iter().map(count).sum();
        (
            sum(Loss::lost),
            sum(Loss::sent),
            self.sessions_begun() - begun,
        )
    }
}

#[test]
fn bgp_over_two_interfaces_notices_no_restart() {
    lab::install(&["bird2"]);
    lab::scale(Options::default(), Options::alone()).run(|lab| {
        let (capture, outage) = (lab.capture(), lab::scale(12.0, 60.0));
        let engines = lab::scale(&[Ikeep][..], &[Ikeep, Strongswan]);
        for (engine, number) in engines.iter().zip([1, 11]) {
            let (lost, sent, flaps) = Site::start(lab, number, *engine).endure(outage);
            lab::figure(format!(
                "{}, {outage} s down: {lost} of {sent} pings lost, {flaps} new BGP sessions",
                engine.name()
            ));
            assert_eq!(*engine == Ikeep, (lost, flaps) == (0, 0));
        }
        assert_we_leaked_nothing(&capture);
    });
}

#[test]
fn interface_fits_its_packets_outlives_the_daemon_and_never_leaks() {
    Options::default().run(|lab| {
        let (near, far) = (lab.node(1, 1), lab.node(2, 1));
        let (host, target) = (near.attach("10.1.5"), far.inner(0, Family::V4));
        let own = "10.1.5.2".parse().unwrap();
        forward(&near);
        let plan = Plan::between(&near, &far);
        let theirs = with_interface(plan.reversed(), &far, Strongswan, 0)
            .more_for_child("esp_proposals = aes256gcm16");
        let capture = lab.capture();
        let plan = with_interface(plan, &near, Ikeep, 0);
        plan::block(&near, &plan);
        near.ip("route add 10.2.0.0/16 dev ipsec0");
        assert_eq!(host.probe(own, &far, target).lost(), 2);
        let mut ours = plan::started(&near, Ikeep, &[plan]);
        let standby = Standby::start(&near, "standby");
        far.ip("route add 10.1.0.0/16 dev ipsec0\nlink set ipsec0 mtu 1500");
        assert_eq!(host.probe(own, &far, target).lost(), 2);

        let peer = plan::started(&far, Strongswan, &[theirs]);
        wait_until_up(&ours);
        lab::wait_until("the MTU fits the suite", PATIENCE, || {
            near.ip("link show ipsec0").contains("mtu 1446")
        });
        upload(&host, (&far, target), || kill_and_start(&mut ours));

        let (spis, pings) = (near.spis(), near.ping(&far, 20));
        ours.stop(SIGKILL);
        standby.wait_for_takeover(1);
        peer.run("swanctl --rekey --child site0");
        lab::wait_until("the standby has rekeyed", PATIENCE, || {
            near.spis().is_disjoint(&spis)
        });
        config::start(&mut ours);
        pings.finish().assert_none_lost();

        near.ip("link set ipsec0 down");
        lab::wait_until("status names the interface", PATIENCE, || {
            causes(&ours) == ["interface_down"]
        });
        near.ip("link delete ipsec0");
        lab::wait_until("the interface is back", PATIENCE, || {
            near.ip("link show up").contains("ipsec0")
        });
        assert_we_leaked_nothing(&capture);

        config::write(&ours, "ikeep.toml", "# No tunnels.\n");
        ours.run("ikeep reload");
        wait_for_log(&ours, "connection removed");
        lab::wait_until("the interface has gone", PATIENCE, || {
            !near.ip("link show").contains("ipsec0")
        });
    });
}
