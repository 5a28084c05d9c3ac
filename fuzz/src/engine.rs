//! The whole engine, under the simulator's checks, facing a peer that has the key and misbehaves.
//! The input is a script: each step picks what an honest peer would send, and how to spoil it.

use ikeep::crypto::{Algorithm, Group, PrivateKey};
use ikeep::ike::*;
use ikeep::wire::*;
use proto_tests::sim::peer::{self, Peer, Session};
use proto_tests::sim::*;

const MAX_STEPS: usize = 48;
const STEP_KINDS: u8 = 16;

struct Script<'a> {
    input: &'a [u8],
    world: World,
    peer: Peer,
    earlier: Vec<Session>,
}

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.input.split_off_first().copied().unwrap_or(0)
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        let index = usize::from(self.byte()).checked_rem(items.len())?;
        Some(items[index].clone())
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte()).map(|_| self.byte()).collect()
    }

    /// A zero in the script leaves the message as it is.
    fn spoil(&mut self, header: &mut Header, payloads: &mut Vec<Payload>) {
        loop {
            let how = self.byte() % 10;
            if how == 0 {
                return;
            }
            let (at, value) = (usize::from(self.byte()), self.byte());
            let index = at.checked_rem(payloads.len());
            let other = |kind, body| Payload::Other {
                kind,
                critical: at > 127,
                body,
            };
            match (how, index) {
                (1, Some(index)) => drop(payloads.remove(index)),
                (2, Some(index)) => payloads.push(payloads[index].clone()),
                (3, Some(index)) => payloads[index] = other(payloads[index].kind(), self.bytes()),
                (4, Some(index)) => {
                    let mut body = peer::plaintext(&payloads[index..=index]).bytes.split_off(4);
                    let place = usize::from(self.byte());
                    body.iter_mut()
                        .skip(place)
                        .take(1)
                        .for_each(|byte| *byte = value);
                    payloads[index] = other(payloads[index].kind(), body);
                }
                (5, _) => payloads.push(other(value, self.bytes())),
                (6, _) => {
                    *payloads = vec![Payload::notify(NotifyKind(value.into()), &self.bytes())]
                }
                (7, _) => {
                    let kind = NotifyKind(NotifyKind::INITIAL_CONTACT.0 + u16::from(value));
                    payloads.insert(0, Payload::notify(kind, &self.bytes()));
                }
                (8, _) => header.exchange = Exchange(value),
                _ => header.id.0 = value.into(),
            }
        }
    }

    fn request(&mut self, exchange: Exchange, mut payloads: Vec<Payload>) -> Option<Vec<Payload>> {
        let mut header = self.peer.header(exchange);
        self.spoil(&mut header, &mut payloads);
        self.peer.request_as(&mut self.world, header, &payloads)
    }

    fn switch_to(&mut self, session: Option<Session>) {
        self.earlier.extend(self.peer.session.clone());
        self.peer.session = session.or(self.peer.session.take());
    }

    /// Sends an IKE_SA_INIT message, and returns the response if it is a request.
    fn open(&mut self, key: PrivateKey, mut ours: Message, theirs: Option<Message>) -> Option<()> {
        self.spoil(&mut ours.header, &mut ours.payloads);
        self.switch_to(None);
        let response = self.peer.send(&mut self.world, &ours.encode());
        let ours = Message::parse(&ours.encode()).ok()?;
        self.peer.finish_init(&key, &ours, &theirs.or(response)?)
    }

    fn answer(&mut self) -> Option<()> {
        let mut request = self.peer.next_request(&mut self.world, secs(1))?;
        if request.header.exchange == Exchange::IKE_SA_INIT {
            let (key, response) = self.peer.init_response(&request)?;
            return self.open(key, response, Some(request));
        }
        let (mut payloads, key) = self.peer.response(&request);
        self.spoil(&mut request.header, &mut payloads);
        self.peer.respond(&mut self.world, &request, &payloads);
        let next = self
            .peer
            .successor(&key?, &payloads, &request.payloads, false);
        self.switch_to(next);
        Some(())
    }

    fn operate(&mut self) -> Option<()> {
        let index = usize::from(self.byte() % 2);
        let name = || name(B, index);
        let commands = [
            Command::Initiate(name()),
            Command::Rekey {
                name: name(),
                ike: false,
            },
            Command::Rekey {
                name: name(),
                ike: true,
            },
            Command::Down(name()),
            Command::Delete(name()),
            Command::Add(connection(A, B, index).into()),
        ];
        let command = self.pick(&commands)?;
        if let Command::Delete(name) = &command {
            self.world.nodes[A].wanted.remove(name);
        }
        self.world.command(A, command).ok()
    }

    fn disturb_kernel(&mut self) -> Option<()> {
        let sa = self.pick(&Vec::from_iter(self.world.nodes[A].kernel.own_sas()))?;
        let from = (
            address(self.byte() as usize % 3),
            4500 + u16::from(self.byte()),
        )
            .into();
        let events = [
            KernelEvent::Worn(sa),
            KernelEvent::Moved { sa, from },
            KernelEvent::Changed,
        ];
        let event = self.pick(&events)?;
        if event == KernelEvent::Changed {
            self.world.nodes[A].kernel.sas.remove(&sa);
        }
        self.world.kernel_event(A, event);
        Some(())
    }

    fn step(&mut self) -> Option<()> {
        match self.byte() % STEP_KINDS {
            0 => {
                let (key, request) = self.peer.init_request();
                self.open(key, request, None)?;
            }
            1 => self.answer()?,
            2 => self.operate()?,
            3 => {
                let span = self.pick(&[0, 1, 3, 6, 12, 40, 400])?;
                self.peer.listen(&mut self.world, secs(span));
            }
            4 => {
                let role = self.pick(&[Role::Primary, Role::Standby])?;
                self.world.start(A, role);
            }
            5 => self.disturb_kernel()?,
            6 => {
                self.peer.path.local = (
                    address(1 + self.byte() as usize % 2),
                    4500 + u16::from(self.byte()),
                )
                    .into()
            }
            7 => {
                let session = self.pick(&self.earlier.clone());
                self.switch_to(session);
            }
            8 => drop(self.peer.send(&mut self.world, &self.peer.last.clone())),
            kind => self.ask(kind)?,
        }
        Some(())
    }

    /// A request on the current IKE SA.
    fn ask(&mut self, kind: u8) -> Option<()> {
        self.peer.session.as_ref()?;
        let (exchange, payloads) = match kind {
            9 => (Exchange::IKE_AUTH, self.peer.auth_request()),
            10 => {
                let subnets = connection(B, A, usize::from(self.byte() % 3)).subnets;
                (Exchange::CREATE_CHILD_SA, self.peer.child_request(subnets))
            }
            11 => {
                let (spi, _) = self.pick(&self.peer.children.clone())?;
                let mut payloads = self.peer.rekey_request(spi);
                if self.byte() % 2 == 1 {
                    self.peer.add_pfs(&mut payloads, Group::ALL[0]);
                }
                (Exchange::CREATE_CHILD_SA, payloads)
            }
            12 => {
                let (key, ours) = self.peer.ike_rekey_request();
                let theirs = self.request(Exchange::CREATE_CHILD_SA, ours.clone())?;
                let next = self.peer.successor(&key, &ours, &theirs, true);
                self.switch_to(next);
                return Some(());
            }
            13 => {
                let (spi, _) = self.pick(&self.peer.children.clone())?;
                (Exchange::INFORMATIONAL, vec![peer::delete(&[spi])])
            }
            14 => (Exchange::INFORMATIONAL, vec![peer::delete(&[])]),
            _ => (Exchange::INFORMATIONAL, Vec::new()),
        };
        self.request(exchange, payloads).map(drop)
    }
}

fn play(mut input: &[u8]) {
    let setup = input.split_off_first().copied().unwrap_or(0);
    let mut world = Peer::waiting_engine(2, |connection| {
        connection.ike.force_encapsulation = setup & 1 != 0;
        if setup & 2 != 0 {
            connection.peer.remote = Host::Any;
        }
        if setup & 4 != 0 {
            (connection.ike.lifetime, connection.child.lifetime) = (secs(100), secs(60));
        }
    });
    world.traffic.idle = true;
    let mut script = Script {
        input,
        world,
        peer: Peer::new(B),
        earlier: Vec::new(),
    };
    for _ in 0..MAX_STEPS {
        if !script.input.is_empty() {
            script.step();
        }
    }
    // Whatever happened, a new process can read the state, and it can all be removed.
    let world = &mut script.world;

    world.nodes[A].wanted.clear();
    world.start(A, Role::Primary);
    world.command(A, Command::Cleanup).expect("a cleanup works");
    world.run(secs(20));
    assert_eq!(world.nodes[A].set_aside, []);
    world.assert_nothing_left(A);
}

pub fn run(data: &[u8]) {
    replayable(|| "the script".into(), || play(data));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (answer, wait): (&[u8], &[u8]) = (&[1, 0], &[3, 3]);
    let openings = [vec![0, 0, 9, 0], [&[2, 0, 0], answer, answer].concat()];
    let sequels: [&[u8]; 9] = [
        &[10, 1, 0, 15, 0, 8],
        &[11, 0, 1, 0, 13, 0, 0],
        &[12, 0, 7, 0, 14, 0],
        &[2, 0, 1, 11, 0, 0, 0],
        &[2, 0, 2, 12, 0, 7, 0],
        &[2, 0, 4, 3, 2],
        &[2, 0, 1, 4, 1, 5, 0, 2, 9, 1],
        &[2, 0, 2, 1, 6, 0, 17, 2, 0, 31, 0],
        &[6, 1, 7, 15, 0, 0, 0, 9, 7, 0, 0, 0, 0],
    ];
    let scripts = openings
        .iter()
        .flat_map(|opening| sequels.map(|it| (opening, it)));
    (scripts.zip(0..))
        .map(|((opening, sequel), setup)| {
            [&[setup], &opening[..], sequel, answer, answer, wait].concat()
        })
        .collect()
}
