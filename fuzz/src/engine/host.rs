//! What happens on the engine's own side: commands, restarts, and faults of the kernel and the host.

use ikeep::crypto::{Cipher, Group, Integrity, Prf};
use ikeep::ike::*;
use proto_tests::sim::*;

use super::Script;

impl Script<'_> {
    pub fn operate(&mut self) -> Option<()> {
        let index = usize::from(self.byte() % 3);
        let name = || name(B, index);
        let rekey = |ike| Command::Rekey { name: name(), ike };
        let commands = [
            Command::Initiate(name()),
            rekey(false),
            rekey(true),
            Command::Down(name()),
            Command::Delete(name()),
            Command::Route(name()),
            Command::Unload {
                name: name(),
                wait: secs(30),
            },
        ];
        let command = self.pick(&commands)?;
        if let Command::Delete(name) | Command::Unload { name, .. } = &command {
            self.world.nodes[A].wanted.remove(name);
        }
        self.world.command(A, command).ok()
    }

    /// One of the usual connections, with the changes that the script lists up to a zero.
    fn connection(&mut self) -> Option<Connection> {
        let mut connection = connection(A, B, usize::from(self.byte() % 3));
        let Connection {
            name,
            peer,
            ike,
            child,
            subnets,
            origin,
            routing,
        } = &mut connection;
        loop {
            match self.byte() % 17 {
                14 => ike.signatures = true,
                0 => return Some(connection),
                1 => *name = String::from_utf8_lossy(&self.bytes()).into(),
                2 => {
                    let name = |name: &str| Host::Name(name.into());
                    peer.remote = self.pick(&[Host::Any, name("node-1"), name("nowhere")])?;
                }
                3 => peer.remote_id = self.identity()?,
                4 => (peer.local, peer.local_id) = (None, None),
                5 => ike.local_port = self.pick(&[None, Some(0), Some(500), Some(4501)])?,
                6 => ike.remote_port = self.pick(&[None, Some(500), Some(4501)])?,
                7 => ike.proposals.push(IkeProposal {
                    ciphers: vec![self.pick(&[Cipher::Aes256Gcm, Cipher::Aes128Cbc])?],
                    integrities: Vec::from_iter(self.flag().then_some(Integrity::Sha256)),
                    prfs: vec![Prf::Sha256],
                    groups: vec![self.pick(&[Group::Ecp256, Group::Curve25519])?],
                    kems: Vec::new(),
                }),
                8 => child.proposals.push(EspProposal {
                    ciphers: vec![Cipher::Aes256Gcm],
                    integrities: Vec::new(),
                    groups: vec![self.pick(&[
                        None,
                        Some(Group::Ecp256),
                        Some(Group::Curve25519),
                    ])?],
                    esn: vec![self.flag()],
                    kems: Vec::new(),
                }),
                9 => {
                    (*name, *origin) = (format!("site/{}", self.byte() % 4), Origin::Config);
                    subnets.local = subnet(A, usize::from(self.byte() % 2));
                }
                10 => {
                    subnets.remote = self
                        .pick(&["10.1.0.0/16", "10.0.0.0/8", "10.1.0.128/25"])?
                        .parse()
                        .ok()?
                }
                11 => (routing.priority, routing.exempt) = (self.byte() % 2, [subnet(B, 2)].into()),
                12 => {
                    let (name, mtu) = ("ipsec0".into(), self.flag().then_some(1400));
                    routing.interface = Some(Box::new(Interface { name, mtu }));
                }
                15 => {
                    subnets.ports = Ports {
                        protocol: self.pick(&[0, 17, 47])?,
                        local: self.pick(&[0, 6081])?,
                        remote: self.pick(&[0, 6081])?,
                    }
                }
                16 => {
                    child.mode = EspMode::Transport;
                    (subnets.local, subnets.remote) = (address(A).into(), address(B).into());
                }
                _ => child.rekey_packets = Some(self.byte().into()),
            }
        }
    }

    /// It takes the place of the gateway's connection of that name. The others must stay protected.
    fn replacement(&mut self) -> Option<Connection> {
        let connection = self.connection()?;
        self.world.nodes[A].wanted.remove(&connection.name);
        Some(connection)
    }

    /// As whack does, or as a reload of ikeep.toml.
    pub fn define(&mut self) -> Option<()> {
        let command = match self.byte() % 4 {
            0 => Command::Add(self.replacement()?.into()),
            count => {
                let entry = |_| Some((self.replacement()?, self.flag()));
                let mut connections: Vec<_> = (1..count).filter_map(entry).collect();
                let faulty = |(it, _): (Connection, bool)| Faulty {
                    name: it.name,
                    subnets: Subnets {
                        interface: it.routing.interface_id(),
                        ..it.subnets
                    },
                    routing: it.routing,
                    reason: "it has a mistake".into(),
                };
                let faulty = connections
                    .extract_if(.., |(it, _)| it.name.len() % 3 == usize::from(count) % 3)
                    .map(faulty)
                    .collect();
                Command::Configure(Configuration {
                    connections,
                    faulty,
                })
            }
        };
        self.world.command(A, command).ok()
    }

    pub fn restart(&mut self) -> Option<()> {
        let role = self.pick(&[Role::Primary, Role::Standby])?;
        match self.byte() % 5 {
            0 => {}
            1 => {
                self.world.nodes[A].store = Store::default();
                // No gateway repeats its calls to a standby, so the policies rightly expire.
                self.world.nodes[A]
                    .wanted
                    .retain(|_, _| role == Role::Primary);
            }
            2 => self.world.nodes[A].kernel = Kernel::default(),
            3 => self.world.command(A, Command::Shutdown).ok()?,
            _ => {
                self.world.nodes[A].crash = Some(Crash {
                    after: usize::from(self.byte() % 12),
                    down: secs(self.pick(&[0, 8])?),
                    standby: role == Role::Standby,
                });
                return Some(());
            }
        }
        self.world.start(A, role);
        Some(())
    }

    pub fn disturb_kernel(&mut self) -> Option<()> {
        let kernel = &self.world.nodes[A].kernel;
        let (sas, policies) = (
            Vec::from_iter(kernel.own_sas()),
            Vec::from_iter(kernel.own_policies()),
        );
        let event = match self.byte() % 5 {
            0 => KernelEvent::Worn(self.pick(&sas)?),
            1 => KernelEvent::Moved {
                sa: self.pick(&sas)?,
                from: self.endpoint(),
            },
            2 => {
                let policy = self.pick(&policies)?;
                let packet = (policy.source.broadcast(), policy.destination.addr());
                KernelEvent::Acquire { policy, packet }
            }
            3 => {
                let sa = self.pick(&sas)?;
                self.world.nodes[A].kernel.sas.remove(&sa);
                KernelEvent::Changed
            }
            _ => {
                let policy = self.pick(&policies)?;
                self.world.nodes[A].kernel.policies.remove(&policy);
                self.pick(&[
                    KernelEvent::Changed,
                    KernelEvent::PolicyGone(policy),
                    KernelEvent::Lost,
                ])?
            }
        };
        self.world.kernel_event(A, event);
        Some(())
    }

    pub fn disturb_host(&mut self) -> Option<()> {
        match self.byte() % 6 {
            5 => {
                let years = self.pick(&[0, -20, 20])?;
                self.world.set_clock(A, years * 365 * 24 * 3600);
            }
            0 => {
                let psk = self.psk().filter(|_| !self.flag());
                self.world.set_psk(A, psk);
            }
            1 => {
                self.world.nodes[A].has_address ^= true;
                self.world.input(A, Input::NetworkChanged);
            }
            2 => {
                let kind = self.pick(&OpKind::ALL).filter(|_| self.flag());
                self.world.nodes[A].kernel.refuses = kind.into_iter().collect();
            }
            3 => self.world.nodes[A].polls ^= true,
            _ => {
                let sa = self.pick(&Vec::from_iter(self.world.nodes[A].kernel.own_sas()))?;
                let packets = 1 << (self.byte() % 33);
                self.world.nodes[A].kernel.sas.get_mut(&sa)?.usage.packets += packets;
                self.world.measure(A);
            }
        }
        Some(())
    }
}
