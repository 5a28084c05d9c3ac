//! A real panic in the engine, with the real kernel and state directory.

use std::rc::Rc;

use nix::sched::{CloneFlags, unshare};

use super::Options;
use super::owner::Owner;
use super::resume::{self, Search};
use super::state_dirs::StateDirs;
use crate::control::{Host, Request, whack};
use crate::crypto::Secret;
use crate::ike::{Command, Identity, Input, Keyring, PeerKey, Role};
use crate::xfrm::Kernel;

/// The engine calls this while it works on one peer.
struct Bug;

impl Keyring for Bug {
    fn psk(&self, _: &Identity, peer: &PeerKey) -> Option<&Secret> {
        assert_ne!(peer.remote_id.to_string(), "192.0.2.2", "the planted bug");
        None
    }
}

fn connect(owner: &mut Owner, peer: u8) {
    let call = format!(
        "--psk --encrypt --name to-{peer} --host 192.0.2.1 --client 10.1.0.0/24 \
         --to --host 192.0.2.{peer} --client 10.{peer}.0.0/24"
    );
    let words: Vec<_> = call.split(' ').collect();
    let Request::Add(connection) = whack::parse(&words).unwrap().requests.remove(0) else {
        panic!("{call} is no add");
    };
    owner.command(Command::Add(connection)).unwrap();
    owner
        .command(Command::Initiate(format!("to-{peer}")))
        .unwrap();
}

fn names(owner: &Owner) -> Vec<&str> {
    let tunnels = owner.engine().status(owner.now());
    tunnels.map(|it| it.name).collect()
}

#[test]
#[ignore = "it needs root; `make test` runs it"]
fn a_peer_that_keeps_crashing_the_engine_is_set_aside_and_stays_guarded() {
    unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace");
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()
        .unwrap();
    let _inside = runtime.enter();
    let directory = tempfile::tempdir().unwrap();
    let options = Options {
        pluto: false,
        state_dir: Some(directory.path().into()),
        control_socket: Default::default(),
        metrics: None,
    };
    let mut state_dirs = StateDirs::new(&options, Role::Primary).unwrap();
    let mut kernel = Kernel::open().unwrap();
    let mut start = || {
        let saved = match resume::search(&mut kernel, &mut state_dirs, Role::Primary).unwrap() {
            Search::Found(saved) => saved,
            _ => resume::fresh(&mut kernel, &mut state_dirs).unwrap(),
        };
        Owner::resume(*saved, Role::Primary, Rc::default()).unwrap()
    };
    let mut owner = start();
    (2..=3).for_each(|peer| connect(&mut owner, peer));
    for _ in 0..3 {
        assert_eq!(names(&owner), ["to-2", "to-3"]);
        owner.input(Input::Keys(Box::new(Bug)));
        assert!(owner.fatal.is_some());
        drop(owner);
        owner = start();
    }
    owner.input(Input::Keys(Box::new(Bug)));
    assert!(owner.fatal.is_none());
    assert_eq!(names(&owner), ["to-3"]);
    assert_eq!(kernel.dump().unwrap().policies.len(), 6);
}
