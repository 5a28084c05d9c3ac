//! Every exchange on an established IKE SA, alone and crossed with every other (RFC 7296 sections
//! 2.8.1, 2.8.2 and 2.25). Each runs with every message lost or late, and with every crash,
//! between two engines and against each model of another daemon.

use ikeep::ike::Command;

use crate::support::Purpose::*;
use crate::support::*;

/// The first child is the one that is rekeyed or deleted. The second only has to lose nothing.
const CHILDREN: usize = 2;

#[derive(Debug, Clone, Copy)]
struct Story {
    /// A's request and B's, if any, which leave before the other's arrives.
    requests: [Option<Purpose>; 2],
    foreign: Option<(usize, Profile)>,
}

impl Story {
    fn new(requests: [Option<Purpose>; 2]) -> Self {
        let foreign = None;
        Self { requests, foreign }
    }

    /// The other daemon takes each part in turn.
    fn against(self, profile: Profile) -> [Self; 2] {
        [A, B].map(|node| Self {
            foreign: Some((node, profile)),
            ..self
        })
    }

    fn is_foreign(self, node: usize) -> bool {
        self.foreign.is_some_and(|it| it.0 == node)
    }

    fn moves(self) -> impl Iterator<Item = (usize, Purpose)> {
        [A, B]
            .into_iter()
            .filter_map(move |node| Some((node, self.requests[node]?)))
    }

    fn deleted(purpose: Purpose) -> std::ops::Range<usize> {
        match purpose {
            DeleteChild => 0..1,
            DeleteIke => 0..CHILDREN,
            _ => 0..0,
        }
    }

    fn prepare(self, seed: u64) -> World {
        let mut setup = Setup::with(Mode::OneWay, CHILDREN);
        (setup.seed, setup.foreign) = (seed, self.foreign);
        let mut world = setup.established();
        if self.requests.contains(&Some(NewChild)) {
            for node in [A, B] {
                world.add(node, connection(node, other(node), CHILDREN), false);
            }
        }

        world.seen.clear();
        world.arrivals.clear();
        world
    }

    fn play(self, world: &mut World) {
        // An engine's delete takes effect after a while, so the other request waits for it.
        let deletes = || {
            self.moves()
                .flat_map(|(node, it)| Self::deleted(it).map(move |index| (node, index)))
        };
        let delete =
            |world: &mut World, (node, index)| world.delete(node, &name(other(node), index));
        let slow = || deletes().filter(|it| !self.is_foreign(it.0));
        slow().for_each(|it| delete(world, it));
        let end = world.now + secs(12);
        while slow().next().is_some() && world.seen.is_empty() && world.now < end {
            world.run(World::LATENCY / 2);
        }
        (deletes().filter(|it| self.is_foreign(it.0))).for_each(|it| delete(world, it));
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
        deletes().for_each(|(node, index)| delete(world, (other(node), index)));
        world.run(secs(7));
    }

    fn verify(self, world: &mut World) {
        prove_alive(world, secs(60));
        if self.requests.contains(&Some(DeleteIke)) {
            world.run(minutes(10));
            [A, B]
                .into_iter()
                .for_each(|node| world.assert_nothing_left(node));
        } else if (self.foreign).is_none_or(|(node, _)| world.foreign(node).mixups == 0) {
            assert_eq!(asked(world, Auth), 0, "the IKE SA was negotiated again");
        }
    }

    fn check_manners(self, world: &World) {
        if let Some((_, Profile::Strict)) = self.foreign {
            assert_no_workaround(world);
        }
    }

    fn swapped(self) -> Self {
        let requests = [self.requests[B], self.requests[A]];
        Self { requests, ..self }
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
                // Another daemon may wait for seconds before it repeats a postponed rekey.
                world.run(secs(if story.foreign.is_some() { 15 } else { 0 }));
                world.settle(secs(60));
                let rekeyed = (before.0 != spis(&world).0, before.1 != spis(&world).1);
                assert_eq!(
                    rekeyed,
                    [RekeyChild, RekeyIke]
                        .map(|it| story.requests.contains(&Some(it)))
                        .into()
                );
            }
            story.verify(&mut world);
            story.check_manners(&world);

            for fate in [Fate::Drop, Fate::Delay(millis(35))] {
                for before in 0..messages {
                    let play = || {
                        let mut world = story.prepare(seed);
                        nth(&mut world, before, fate);
                        story.play(&mut world);
                        story.verify(&mut world);
                        story.check_manners(&world);
                    };
                    replayable(
                        || format!("{story:?}, seed {seed}, {fate:?} for message {before}"),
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

            fn story() -> Story {
                Story::new([$a.into(), $b.into()])
            }

            #[test]
            fn settles_with_any_message_lost_or_late() {
                story().on_any_network();
            }

            #[test]
            fn survives_a_crash_at_every_point() {
                story().with_any_crash();
            }

            against_each_profile!(settles_with_any_message_lost_or_late, |profile| {
                story().against(profile).into_iter().for_each(Story::on_any_network)
            });

            against_each_profile!(survives_a_crash_at_every_point, |profile| {
                story().against(profile).into_iter().for_each(Story::with_any_crash)
            });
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
