//! Every exchange on an established IKE SA, alone and crossed with every other (RFC 7296 sections
//! 2.8.1, 2.8.2 and 2.25). Each runs with every message lost or late, and with every crash.

use ikeep::ike::Command;

use crate::support::Purpose::*;
use crate::support::*;

/// The first child is the one that is rekeyed or deleted. The second only has to lose nothing.
const CHILDREN: usize = 2;

/// A's request and B's, if any, which leave before the other's arrives.
#[derive(Clone, Copy)]
struct Story([Option<Purpose>; 2]);

impl Story {
    fn moves(self) -> impl Iterator<Item = (usize, Purpose)> {
        [A, B]
            .into_iter()
            .filter_map(move |node| Some((node, self.0[node]?)))
    }

    fn deleted(purpose: Purpose) -> std::ops::Range<usize> {
        match purpose {
            DeleteChild => 0..1,
            DeleteIke => 0..CHILDREN,
            _ => 0..0,
        }
    }

    fn prepare(self, seed: u64) -> World {
        let setup = Setup::with(Mode::OneWay, CHILDREN);
        let mut world = Setup { seed, ..setup }.established();
        if self.0.contains(&Some(NewChild)) {
            for node in [A, B] {
                world.add(node, connection(node, other(node), CHILDREN), false);
            }
        }

        world.seen.clear();
        world
    }

    fn play(self, world: &mut World) {
        // A delete takes effect after a while, so the other request waits for it.
        let deletes = || {
            self.moves()
                .flat_map(|(node, it)| Self::deleted(it).map(move |index| (node, index)))
        };
        deletes().for_each(|(node, index)| world.delete(node, &name(other(node), index)));
        let end = world.now + secs(12);
        while deletes().next().is_some() && world.seen.is_empty() && world.now < end {
            world.run(World::LATENCY / 2);
        }
        for (node, purpose) in self.moves() {
            let (name, ike) = (name(other(node), 0), purpose == RekeyIke);
            match purpose {
                NewChild => world.add(node, connection(node, other(node), CHILDREN), true),
                // After a crash, the child may be gone already.
                RekeyChild | RekeyIke => drop(world.command(node, Command::Rekey { name, ike })),
                _ => {}
            }
        }
        world.run(millis(100));
        deletes().for_each(|(node, index)| world.delete(other(node), &name(node, index)));
        world.run(secs(7));
    }

    fn verify(self, world: &mut World) {
        prove_alive(world, secs(60));
        if self.0.contains(&Some(DeleteIke)) {
            world.run(minutes(10));
            [A, B]
                .into_iter()
                .for_each(|node| world.assert_nothing_left(node));
        } else {
            assert_eq!(asked(world, Auth), 0, "the IKE SA was negotiated again");
        }
    }

    fn swapped(self) -> Self {
        Self([self.0[B], self.0[A]])
    }

    /// The seeds decide who has the lowest nonce.
    fn on_any_network(self) {
        for (seed, story) in (0..4).zip([self, self.swapped()].into_iter().cycle()) {
            let mut world = story.prepare(seed);
            let spis = |world: &World| (child_spi(world), ike_spis(world));
            let before = spis(&world);
            story.play(&mut world);
            for (node, purpose) in story.moves() {
                let mut sent = world.seen.iter().filter(|it| it.node == node);
                let first = sent.find(|it| it.ends_message()).unwrap();
                assert!(first.asks(purpose), "node {node} began with {first}");
            }
            let messages = world.seen.len();
            if story.moves().all(|(_, it)| Self::deleted(it).is_empty()) {
                world.settle(secs(60));
                let rekeyed = (before.0 != spis(&world).0, before.1 != spis(&world).1);
                assert_eq!(
                    rekeyed,
                    [RekeyChild, RekeyIke]
                        .map(|it| story.0.contains(&Some(it)))
                        .into()
                );
            }
            story.verify(&mut world);

            for fate in [Fate::Drop, Fate::Delay(millis(35))] {
                for before in 0..messages {
                    let play = || {
                        let mut world = story.prepare(seed);
                        nth(&mut world, before, fate);
                        story.play(&mut world);
                        story.verify(&mut world);
                    };
                    replayable(
                        || format!("seed {seed}, {fate:?} for message {before}"),
                        play,
                    );
                }
            }
        }
    }

    fn with_any_crash(self) {
        at_every_crash_point(
            |seed| self.prepare(seed),
            |it| self.play(it),
            |it| self.verify(it),
        );
    }
}

macro_rules! stories {
    ($($name:ident: $a:expr, $b:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn settles_with_any_message_lost_or_late() {
                Story([$a.into(), $b.into()]).on_any_network();
            }

            #[test]
            fn survives_a_crash_at_every_point() {
                Story([$a.into(), $b.into()]).with_any_crash();
            }
        }
    )*};
}

stories! {
    a_new_child: NewChild, None;
    a_child_rekey: None, RekeyChild;
    an_ike_rekey: None, RekeyIke;
    a_child_delete: DeleteChild, None;
    an_ike_delete: DeleteIke, None;
    a_new_child_crossing_the_same: NewChild, NewChild;
    a_new_child_crossing_a_child_rekey: NewChild, RekeyChild;
    a_new_child_crossing_a_child_delete: NewChild, DeleteChild;
    a_child_rekey_crossing_the_same: RekeyChild, RekeyChild;
    a_child_rekey_crossing_its_delete: RekeyChild, DeleteChild;
    a_child_rekey_crossing_an_ike_delete: RekeyChild, DeleteIke;
    a_child_delete_crossing_the_same: DeleteChild, DeleteChild;
    a_child_delete_crossing_an_ike_delete: DeleteChild, DeleteIke;
    an_ike_rekey_crossing_the_same: RekeyIke, RekeyIke;
    an_ike_rekey_crossing_a_new_child: RekeyIke, NewChild;
    an_ike_rekey_crossing_a_child_rekey: RekeyIke, RekeyChild;
    an_ike_rekey_crossing_a_child_delete: RekeyIke, DeleteChild;
    an_ike_rekey_crossing_its_delete: RekeyIke, DeleteIke;
    an_ike_delete_crossing_the_same: DeleteIke, DeleteIke;
}
