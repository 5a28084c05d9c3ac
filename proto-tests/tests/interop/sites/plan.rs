//! One end of a tunnel, written as each daemon's users would write it.

use crate::certificates::files;
use crate::config;
use proto_tests::lab::{Engine, Family, Gateway, Node, PSK};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;

#[derive(Clone)]
pub struct Plan {
    pub name: String,
    pub address: IpAddr,
    pub peer: IpAddr,
    pub local: Vec<String>,
    pub remote: Vec<String>,
    /// Whether this end brings the tunnel up.
    pub calls: bool,
    /// Whether each pair of subnets gets a child of its own. ikeep has no such setting.
    pub child_per_pair: bool,
    /// The kind of key, if both ends have certificates from [`files`] in place of the PSK.
    pub key: Option<&'static str>,
    /// Further lines or words for the tunnel, and for strongSwan's children.
    pub more: String,
    pub more_for_child: String,
}

impl Plan {
    /// The calling end, between the first subnets of two nodes.
    pub fn between(near: &Node, far: &Node) -> Self {
        Self {
            name: "site".into(),
            address: near.address(Family::V4),
            peer: far.address(Family::V4),
            local: super::subnets_of(near, 1),
            remote: super::subnets_of(far, 1),
            calls: true,
            child_per_pair: false,
            key: None,
            more: String::new(),
            more_for_child: String::new(),
        }
    }

    pub fn subnets(self, local: &[impl ToString], remote: &[impl ToString]) -> Self {
        Self {
            local: local.iter().map(ToString::to_string).collect(),
            remote: remote.iter().map(ToString::to_string).collect(),
            ..self
        }
    }

    pub fn more(self, more: &str) -> Self {
        Self {
            more: self.more + more + "\n",
            ..self
        }
    }

    pub fn more_for_child(self, more: &str) -> Self {
        Self {
            more_for_child: self.more_for_child + more + "\n",
            ..self
        }
    }

    /// The other end, without the further lines.
    pub fn reversed(&self) -> Self {
        Self {
            address: self.peer,
            peer: self.address,
            local: self.remote.clone(),
            remote: self.local.clone(),
            calls: !self.calls,
            more: String::new(),
            more_for_child: String::new(),
            ..self.clone()
        }
    }

    fn pairs(&self) -> impl Iterator<Item = (&String, &String)> {
        self.local
            .iter()
            .flat_map(|local| self.remote.iter().map(move |remote| (local, remote)))
    }

    /// The selectors of each child, as lists with commas.
    pub fn children(&self) -> Vec<(String, String)> {
        match self.child_per_pair {
            true => self
                .pairs()
                .map(|(local, remote)| (local.clone(), remote.clone()))
                .collect(),
            false => vec![(self.local.join(","), self.remote.join(","))],
        }
    }

    pub fn toml(&self) -> String {
        let Self {
            name,
            address,
            peer,
            local,
            remote,
            calls,
            more,
            ..
        } = self;
        let key = match self.key {
            Some(_) => "cert_file = 'own.crt'\nkey_file = 'own.key'\nca_file = 'ca.crt'",
            None => "psk_file = 'site.psk'",
        };
        format!(
            "[tunnels.{name}]\npeer = '{peer}'\nlocal_address = '{address}'\nlocal_subnets = {local:?}\n\
             remote_subnets = {remote:?}\n{key}\ninitiate = {calls}\n{more}"
        )
    }

    /// A later line of strongSwan's replaces an earlier one with the same key.
    fn swanctl(&self) -> String {
        let Self {
            name,
            address,
            peer,
            more,
            more_for_child,
            ..
        } = self;
        let action = if self.calls { "start" } else { "none" };
        let child = |(index, (local, remote))| {
            format!(
                "{name}{index} {{\nlocal_ts = {local}\nremote_ts = {remote}\nstart_action = {action}\n{more_for_child}}}\n"
            )
        };
        let (local, remote) = match self.key {
            Some(_) => (
                "certs = own.crt".into(),
                format!("id = \"O=Lab, CN={}\"", files::name(*peer)),
            ),
            None => (
                format!("auth = psk\nid = {address}"),
                format!("auth = psk\nid = {peer}"),
            ),
        };
        let children: String = self.children().into_iter().enumerate().map(child).collect();
        format!(
            "{name} {{\nversion = 2\nlocal_addrs = {address}\nremote_addrs = {peer}\nkeyingtries = 0\n\
             local {{\n{local}\n}}\nremote {{\n{remote}\n}}\n\
             children {{\n{children}}}\n{more}}}\n"
        )
    }

    fn ipsec_conf(&self) -> String {
        let Self {
            name,
            address,
            peer,
            more,
            ..
        } = self;
        let (local, remote) = (self.local.join(","), self.remote.join(","));
        let plural = if self.child_per_pair { "s" } else { "" };
        let action = if self.calls { "start" } else { "add" };
        let auth = match self.key {
            Some(key) => format!(
                "{}\n leftcert=own\n leftid=%fromcert\n rightid=%fromcert",
                if key == "rsa" { "rsasig" } else { "ecdsa" }
            ),
            None => "secret".into(),
        };
        let more: String = more.lines().map(|it| format!(" {it}\n")).collect();
        format!(
            "conn {name}\n authby={auth}\n left={address}\n right={peer}\n leftsubnet{plural}={local}\n \
             rightsubnet{plural}={remote}\n leftupdown=%disabled\n auto={action}\n{more}"
        )
    }

    /// OpenIKED has one child for each policy, and each policy has an IKE SA of its own.
    fn iked_conf(&self) -> String {
        let Self {
            name,
            address,
            peer,
            ..
        } = self;
        let (mode, more) = (
            if self.calls { "active" } else { "passive" },
            self.more.replace('\n', " "),
        );
        let flows: Vec<_> = self
            .pairs()
            .map(|(local, remote)| format!("from {local} to {remote} "))
            .collect();
        let (remote_id, auth) = match self.key {
            Some(_) => (
                format!("\"/O=Lab/CN={}\"", files::name(*peer)),
                String::new(),
            ),
            None => (peer.to_string(), format!("psk \"{PSK}\"")),
        };
        let policy = |(index, flows): (usize, &[String])| {
            format!(
                "ikev2 \"{name}{index}\" {mode} esp {} local {address} peer {peer} srcid {address} dstid {remote_id} {more} {auth}\n",
                flows.concat()
            )
        };
        let per_policy = if self.child_per_pair { 1 } else { flows.len() };
        flows.chunks(per_policy).enumerate().map(policy).collect()
    }
}

pub fn swanctl_conf(plans: &[Plan]) -> String {
    let connections: String = plans.iter().map(Plan::swanctl).collect();
    format!("connections {{\n{connections}}}\nsecrets {{\nike {{\nsecret = \"{PSK}\"\n}}\n}}\n")
}

/// Starts a daemon that has no files yet, or whose container is new. ikeep's outlast a restart.
pub fn start(gateway: &mut Gateway, plans: &[Plan]) {
    let all = |write: fn(&Plan) -> String| plans.iter().map(write).collect::<String>();
    let install = |gateway: &Gateway| {
        if let Some(key) = plans[0].key {
            files::install(gateway, &format!("{}-{key}", files::name(plans[0].address)));
        }
    };
    match gateway.engine {
        Engine::Ikeep => {
            crate::overtakers::load_modules(&gateway.node);
            *gateway = config::host(&gateway.node, &all(Plan::toml), &["site"]);
            install(gateway);
            return config::start(gateway);
        }
        Engine::Libreswan4 | Engine::Libreswan5 => {
            gateway.pod.write("/etc/ipsec.conf", all(Plan::ipsec_conf))
        }
        Engine::Openiked => {
            gateway.pod.write("/etc/iked.conf", all(Plan::iked_conf));
            std::fs::set_permissions(
                gateway.pod.path("/etc/iked.conf"),
                PermissionsExt::from_mode(0o600),
            )
            .unwrap();
        }
        Engine::Strongswan | Engine::Strongswan5 => {}
    }
    install(gateway);
    gateway.start();
    if gateway.engine.is_strongswan() {
        gateway.load_swanctl(&swanctl_conf(plans));
    }
}

/// Does what a boot does before the network is up.
pub fn block(node: &Node, plan: &Plan) {
    config::host(node, &plan.toml(), &["site"])
        .run("ikeep block --config /host/etc/ikeep.toml --data-dir /host/data");
}

pub fn started(node: &Node, engine: Engine, plans: &[Plan]) -> Gateway {
    let mut gateway = Gateway::new(node, engine);
    start(&mut gateway, plans);
    gateway
}

/// Starts ikeep and its peer, first the one that waits.
pub fn both(ours: (&Node, Plan), theirs: (&Node, Plan), engine: Engine) -> (Gateway, Gateway) {
    let we_call = ours.1.calls;
    let (ours, theirs) = (
        || started(ours.0, Engine::Ikeep, &[ours.1]),
        || started(theirs.0, engine, &[theirs.1]),
    );
    if we_call {
        let peer = theirs();
        (ours(), peer)
    } else {
        (ours(), theirs())
    }
}
