//! One engine, and a peer that sends what no ikeep would.

mod authorisation;
mod limits;
mod messages;
mod mixups;
mod negotiation;
mod quirks;
mod responses;
mod selectors;
mod strangers;

use ikeep::ike::*;
use ikeep::wire::*;
use proto_tests::sim::peer::*;

use crate::support::*;

const CREATE: Exchange = Exchange::CREATE_CHILD_SA;
const INFORM: Exchange = Exchange::INFORMATIONAL;

fn waiting() -> (World, Peer) {
    (Peer::waiting_engine(2, |_| {}), Peer::new(B))
}

/// A has just begun to call the peer.
fn calling() -> (World, Peer) {
    let (mut world, peer) = waiting();
    world.command(A, Command::Initiate(AT_A.into())).unwrap();
    (world, peer)
}

fn rekey_of(ike: bool) -> Purpose {
    if ike {
        Purpose::RekeyIke
    } else {
        Purpose::RekeyChild
    }
}

/// The peer, with a tunnel that A made and has just asked to rekey.
fn rekeying(ike: bool) -> (World, Peer, Message) {
    let (mut world, mut peer) = calling();
    let request = peer.accept_init(&mut world).unwrap();
    peer.answer(&mut world, &request);
    world.rekey(A, AT_A, ike);
    let request = expect(&mut world, &mut peer, rekey_of(ike));
    (world, peer, request)
}

fn sas(world: &World) -> usize {
    world.nodes[A].kernel.sas.len()
}

fn dropped(world: &World, reason: Dropped) -> usize {
    world.nodes[A].count(|it| matches!(it, EventKind::Dropped { why, .. } if *why == reason))
}

#[track_caller]
fn refusal(
    world: &mut World,
    peer: &mut Peer,
    exchange: Exchange,
    payloads: &[Payload],
) -> Option<NotifyKind> {
    error(&peer.request(world, exchange, payloads).expect("an answer"))
}

fn answers_probe(world: &mut World, peer: &mut Peer) -> bool {
    peer.request(world, INFORM, &[]).is_some()
}

/// The engine's next request, which must come within a few seconds and be for this.
#[track_caller]
fn expect(world: &mut World, peer: &mut Peer, purpose: Purpose) -> Message {
    let request = peer.next_request(world, secs(10)).expect("a request");
    assert_eq!(
        Purpose::of(request.header.exchange, &request.payloads),
        purpose
    );
    request
}

fn unknown(critical: bool) -> Payload {
    Payload::Other {
        kind: 200,
        critical,
        body: vec![1, 2, 3],
    }
}
