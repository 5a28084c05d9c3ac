//! The whole engine, under the simulator's checks, facing a peer that has the key and misbehaves,
//! strangers, an operator and a host that fails. The input is a script of their steps.

mod host;
mod peer;
mod seeds;
mod spoil;
mod strangers;

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use ikeep::crypto::{Kem, Secret};
use ikeep::ike::*;
use ikeep::pki::Credentials;
use proto_tests::sim::peer::{Peer, Session};
use proto_tests::sim::*;

pub use seeds::seeds;

const MAX_STEPS: usize = 48;
/// Bits of a script's first byte: the peer has ML-KEM, and both ends have certificates.
const HYBRID: u8 = 8;
const CERTIFIED: u8 = 16;

/// A script's byte picks one, and the step reads what else it needs.
#[derive(Clone, Copy)]
enum Step {
    Call,
    Ask,
    Answer,
    Repeat,
    ChangePeer,
    Wait,
    Operate,
    Define,
    Restart,
    DisturbKernel,
    DisturbHost,
    Forge,
    Crowd,
}

struct Script<'a> {
    input: &'a [u8],
    world: World,
    peer: Peer,
    earlier: Vec<Session>,
    /// From two on, the peer sends each request in this many fragments.
    fragments: u16,
    crowded: bool,
}

impl Step {
    const ALL: [Self; 13] = [
        Self::Call,
        Self::Ask,
        Self::Answer,
        Self::Repeat,
        Self::ChangePeer,
        Self::Wait,
        Self::Operate,
        Self::Define,
        Self::Restart,
        Self::DisturbKernel,
        Self::DisturbHost,
        Self::Forge,
        Self::Crowd,
    ];
}

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.input.split_off_first().copied().unwrap_or(0)
    }

    fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        let index = usize::from(self.byte()).checked_rem(items.len())?;
        Some(items[index].clone())
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte()).map(|_| self.byte()).collect()
    }

    fn endpoint(&mut self) -> SocketAddr {
        let address = address(1 + usize::from(self.flag()));
        (address, 4500 + u16::from(self.byte())).into()
    }

    fn psk(&mut self) -> Option<Secret> {
        self.pick(&[PSK, b"the key after a rotation"])
            .map(Into::into)
    }

    fn identity(&mut self) -> Option<Identity> {
        let text = self.pick(&[
            "192.0.2.2",
            "2001:db8::2",
            "@node-1",
            "ike@node-1",
            "@#0102",
            "O=Lab, CN=node-*",
        ])?;
        text.parse().ok()
    }

    fn step(&mut self) -> Option<()> {
        match self.pick(&Step::ALL)? {
            Step::Call => self.call(),
            Step::Ask => self.ask(),
            Step::Answer => self.answer(),
            Step::Repeat => (self.peer.send(&mut self.world, &self.peer.last.clone())).map(drop),
            Step::ChangePeer => self.change_peer(),
            Step::Wait => {
                let span = self.pick(&[0, 1, 3, 6, 12, 40, 400])?;
                self.peer.listen(&mut self.world, secs(span)).map(drop)
            }
            Step::Operate => self.operate(),
            Step::Define => self.define(),
            Step::Restart => self.restart(),
            Step::DisturbKernel => self.disturb_kernel(),
            Step::DisturbHost => self.disturb_host(),
            Step::Forge => self.forge(),
            Step::Crowd => self.crowd(),
        }
    }
}

/// Whatever a peer sent, what an operator reads of it is one line of text.
fn check_reports(world: &World) {
    let node = &world.nodes[A];
    let events = node.events.iter().map(|event| event.kind.to_string());
    let causes = (node.engine().status(world.now))
        .filter_map(|status| status.cause)
        .map(|cause| format!("{}: {cause}", cause.label()));
    for line in events.chain(causes) {
        assert!(!line.contains(char::is_control), "{line:?}");
    }
}

fn play(mut input: &[u8]) {
    let setup = input.split_off_first().copied().unwrap_or(0);
    let mut world = Peer::waiting_engine(2, |connection| {
        connection.ike.force_encapsulation = setup & 1 != 0;
        connection.ike.signatures = setup & CERTIFIED != 0;
        if setup & 2 != 0 {
            connection.peer.remote = Host::Any;
        }
        if setup & 4 != 0 {
            (connection.ike.lifetime, connection.child.lifetime) = (secs(100), secs(60));
        }
    });
    world.traffic.idle = true;
    let mut peer = Peer::new(B);
    peer.suite.kem = (setup & HYBRID != 0).then_some(Kem::MlKem768);
    if setup & CERTIFIED != 0 {
        static CREDENTIALS: LazyLock<[Arc<Credentials>; 2]> =
            LazyLock::new(|| [A, B].map(|it| pki::ROOT.issue_node(it).usual()));
        world.set_certificates(A, CREDENTIALS[A].clone());
        peer.certificates = Some(CREDENTIALS[B].clone());
    }
    let mut script = Script {
        input,
        world,
        peer,
        earlier: Vec::new(),
        fragments: 0,
        crowded: false,
    };
    for _ in 0..MAX_STEPS {
        if !script.input.is_empty() {
            script.step();
        }
    }
    // Whatever happened, a new process can read the state, and it can all be removed.
    let world = &mut script.world;
    world.nodes[A].wanted.clear();
    world.nodes[A].crash = None;
    world.nodes[A].kernel.refuses.clear();
    // A new engine knows nothing of an earlier one's blocks or spare interfaces. The daemon sweeps those.
    world.nodes[A].kernel.uplink_blocks.clear();
    world.nodes[A].kernel.interfaces.clear();
    world.start(A, Role::Primary);
    check_reports(world);
    world.command(A, Command::Cleanup).expect("a cleanup works");
    world.run(secs(20));
    assert_eq!(world.nodes[A].set_aside, []);
    world.assert_nothing_left(A);
}

pub fn run(data: &[u8]) {
    replayable(|| "the script".into(), || play(data));
}
