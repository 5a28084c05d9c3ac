//! The flags that define a connection: this end, `--to`, the other end.

use std::time::Duration;

use ipnet::IpNet;

use super::{CERTIFICATE_MODE, Flag};
use crate::config::values;
use crate::ike::{
    ChildSettings, Connection, DEFAULT_DPD_DELAY, DEFAULT_LIFETIME, Host, Identity, IkeSettings,
    Origin, PeerKey, Subnets,
};

#[derive(Default)]
pub(super) struct Definition {
    local: End,
    remote: End,
    after_to: bool,
    psk: bool,
    force_encapsulation: bool,
    ike_lifetime: Option<Duration>,
    child_lifetime: Option<Duration>,
    dpd_delay: Option<Duration>,
}

#[derive(Default)]
struct End {
    id: Option<Identity>,
    host: Option<Host>,
    client: Option<IpNet>,
    port: Option<u16>,
}

impl Definition {
    pub(super) fn take(&mut self, flag: &mut Flag<'_, '_>) -> Result<(), String> {
        let end = if self.after_to {
            &mut self.remote
        } else {
            &mut self.local
        };
        match flag.name {
            "id" => flag.set(&mut end.id, identity)?,
            "host" => flag.set(&mut end.host, values::host)?,
            "client" => flag.set(&mut end.client, values::subnet)?,
            "ikeport" => flag.set(&mut end.port, values::port)?,
            "to" if self.after_to => return Err("given twice".into()),
            "to" => self.after_to = true,
            "psk" => self.psk = true,
            // ikeep does nothing else, and reads the IP versions from the addresses.
            "encrypt" | "tunnel" | "ikev2" | "ipv4" | "ipv6" | "tunnelipv4" | "tunnelipv6" => {}
            "forceencaps" => self.force_encapsulation = true,
            "encaps" | "encapsulation" => {
                self.force_encapsulation = flag.value(|mode| match mode {
                    "yes" => Ok(true),
                    "auto" => Ok(false),
                    _ => Err("ikeep has yes and auto".into()),
                })?;
            }
            "dpdaction" => flag.value(|action| match action {
                "hold" => Ok(()),
                _ => Err("ikeep has only hold".into()),
            })?,
            "dpddelay" => flag.set(&mut self.dpd_delay, values::dpd_delay)?,
            "ikelifetime" => flag.set(&mut self.ike_lifetime, values::lifetime)?,
            "ipseclifetime" | "ipsec-lifetime" => {
                flag.set(&mut self.child_lifetime, values::lifetime)?;
            }
            _ => return Err("unknown or unsupported flag; see `ikeep help whack`".into()),
        }
        Ok(())
    }

    pub(super) fn connection(&self, name: String) -> Result<Connection, String> {
        let (local, remote) = (&self.local, &self.remote);
        let (Some(local_host), Some(remote_host)) = (&local.host, &remote.host) else {
            return Err("a connection needs a --host on each side of --to".into());
        };
        let &Host::Address(address) = local_host else {
            return Err("the --host before --to must be this node's IP address".into());
        };
        if !self.psk {
            return Err(
                "--psk is missing: whack defines connections with pre-shared keys only".into(),
            );
        }
        let remote_address = remote_host.address();
        if remote_address.is_some_and(|remote| remote.is_ipv4() != address.is_ipv4()) {
            return Err("the two --host addresses are of different IP versions".into());
        }
        let needs = |flag| format!("{flag} is missing after --to, where --host is no address");
        let remote_id = remote.id.clone().or(remote_address.map(Identity::Address));
        let remote_net = remote.client.or(remote_address.map(IpNet::from));
        let subnets = Subnets::new(
            local.client.unwrap_or(address.into()).trunc(),
            remote_net.ok_or_else(|| needs("--client"))?.trunc(),
        );
        if subnets.local.addr().is_ipv4() != subnets.remote.addr().is_ipv4() {
            return Err("the two --client subnets are of different IP versions".into());
        }
        Ok(Connection {
            name,
            origin: Origin::Whack,
            peer: PeerKey {
                remote_id: remote_id.ok_or_else(|| needs("--id"))?,
                local_id: Some(local.id.clone().unwrap_or(Identity::Address(address))),
                local: Some(address),
                remote: remote_host.clone(),
            },
            ike: IkeSettings {
                local_port: local.port,
                remote_port: remote.port,
                force_encapsulation: self.force_encapsulation,
                proposals: Vec::new(),
                lifetime: self.ike_lifetime.unwrap_or(DEFAULT_LIFETIME),
                dpd_delay: self.dpd_delay.unwrap_or(DEFAULT_DPD_DELAY),
                signatures: false,
            },
            subnets,
            child: ChildSettings {
                lifetime: self.child_lifetime.unwrap_or(DEFAULT_LIFETIME),
                ..ChildSettings::default()
            },
            routing: Default::default(),
        })
    }
}

fn identity(text: &str) -> Result<Identity, String> {
    if text == "%fromcert" || text.contains("CN=") {
        return Err(CERTIFICATE_MODE.into());
    }
    text.parse().map_err(|error| format!("{error}"))
}
