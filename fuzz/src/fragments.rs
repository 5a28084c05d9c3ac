//! Authentic fragments in any order, of any count and size. Each takes four bytes of the input: its
//! number, the total, what is odd about it, and the size that it then has.

use std::collections::BTreeSet;

use ikeep::crypto::Plaintext;
use ikeep::ike::limits;
use ikeep::wire::{Exchange, Fragment, Payload};
use proto_tests::sim::peer::Peer;
use proto_tests::sim::{World, replayable};

const MAX_FRAGMENTS: usize = 200;

pub fn run(data: &[u8]) {
    replayable(|| "the input".into(), || play(data));
}

fn play(data: &[u8]) {
    let (mut world, mut peer) = Peer::connected();
    let mut sent = BTreeSet::new();
    for &[number, total, oddity, size] in data.as_chunks().0.iter().take(MAX_FRAGMENTS) {
        let mut header = peer.header(Exchange::INFORMATIONAL);
        let expected = header.id;
        // The pieces of one payload that is ignored, as long as all have one byte.
        let bytes = match (number, oddity) {
            (_, 1) => vec![0; usize::from(size) * 8],
            (1, _) => vec![0, 0, 0, total.wrapping_add(4), 0],
            _ => vec![0],
        };
        match oddity {
            2 => header.response = true,
            3 => header.id.0 -= 1,
            4 => header.id.0 += 1,
            _ => {}
        }
        let plain = Plaintext {
            first: Payload::Vendor(Vec::new()).kind(),
            fragment: Some(Fragment {
                number: number.into(),
                total: total.into(),
            }),
            bytes,
        };
        if header.id == expected && !header.response {
            sent.insert((total, number));
        }
        let message = peer.seal_plain(header, &plain);
        if let Some(response) = peer.send(&mut world, &message)
            && response.header.id == expected
        {
            assert!(u16::from(total) <= limits::FRAGMENTS);
            assert!((1..=total).all(|number| sent.contains(&(total, number))));
            if !response.payloads.is_empty() {
                // INVALID_SYNTAX ends the IKE SA.
                return;
            }
            sent.clear();
            peer.session().next_id += 1;
        }
    }
    still_answers(&mut world, &mut peer);
}

fn still_answers(world: &mut World, peer: &mut Peer) {
    let answer = peer.request(world, Exchange::INFORMATIONAL, &[]);
    assert_eq!(answer, Some(Vec::new()));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let run = |total, oddity| {
        (1..=total)
            .rev()
            .flat_map(move |number| [number, total, oddity, 200])
    };
    vec![
        run(3, 0).chain(run(3, 3)).collect(),
        run(2, 0).take(4).chain(run(5, 0)).collect(),
        run(20, 1).collect(),
        run(65, 0).collect(),
    ]
}
