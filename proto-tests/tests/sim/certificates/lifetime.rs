//! Renewal, and what ends a tunnel that was made with a certificate.

use ikeep::ike::timing::DISTRUSTED;
use pki::{Holder, ROOT};

use super::*;

/// Ten minutes after a world starts.
const EXPIRY: Time = Time(1_600_000);

fn expiring(node: usize) -> World {
    tried_with(
        node,
        ROOT.issue_node_with(node, pki::valid(Time(0), EXPIRY))
            .usual(),
    )
}

fn has_sas(world: &World, node: usize) -> bool {
    !world.nodes[node].kernel.own_sas().is_empty()
}

/// The tunnel carries traffic until `DISTRUSTED` after `since`, with status saying why, and then ends. The
/// judge restarts meanwhile, which gains its peer no time.
#[track_caller]
fn assert_ends(world: &mut World, judge: usize, since: Time, expected: impl Fn(&Flaw) -> bool) {
    for (after, standby) in [(secs(5), false), (minutes(2), true), (minutes(5), false)] {
        world.run((since + after).since(world.now));
        let status = world.status(judge, &name(other(judge), 0));
        assert!(status.state == State::Up && status.is_failing());
        assert!(
            expected(&flaw(world, judge).unwrap()),
            "{:?}",
            flaw(world, judge)
        );
        world.restart(judge, secs(20), standby);
    }
    world.run((since + DISTRUSTED).since(world.now) - secs(2));
    world.traffic.lossy = true;
    world.run(secs(4));
    assert!(!has_sas(world, judge));
    world.run(minutes(2));
    assert!(!has_sas(world, judge) && !world.carries(judge, &name(other(judge), 0)));
}

#[test]
fn a_renewal_sends_nothing_and_the_peer_learns_of_it_without_loss_when_the_old_one_expires() {
    for node in [A, B] {
        let mut world = expiring(node);
        let left = |world: &World| {
            world
                .status(other(node), &name(node, 0))
                .certificates
                .remote
                .unwrap()
                .1
        };
        assert!(left(&world) < minutes(10));
        world.seen.clear();
        world.set_certificates(node, ROOT.issue_node(node).usual());
        world.run(secs(10));
        assert_eq!(world.seen.len(), 0);
        world.run(minutes(20));
        prove_alive(&mut world, secs(60));
        assert!(asked(&world, Purpose::Auth) == 1 && left(&world) > minutes(1_000_000));
    }
}

#[test]
fn a_tunnel_ends_when_the_peers_certificate_has_expired() {
    for judge in [A, B] {
        let mut world = expiring(other(judge));
        assert_ends(&mut world, judge, EXPIRY, |it| {
            matches!(it, Flaw::Expired { .. })
        });
        assert!(matches!(
            cause(&world, other(judge)),
            Some(Cause::OwnCertificate(Flaw::Expired { .. }))
        ));
    }
}

#[test]
fn a_standby_ends_it_too() {
    let mut world = expiring(B);
    world.run(minutes(8));
    world.restart(A, minutes(14), true);
    world.run(minutes(7));
    world.traffic.lossy = true;
    world.run(secs(65));
    assert!(!world.nodes[A].is_primary() && !has_sas(&world, A));
}

#[test]
fn a_tunnel_ends_when_the_certificate_is_revoked_or_its_ca_withdrawn_even_while_we_are_down() {
    let other_ca = Holder::root("other", pki::key("other"));
    for (judge, while_down) in [(A, false), (B, false), (A, true)] {
        let revoking = pki::trust(
            &[&ROOT],
            &[ROOT.revoke(&[&ROOT.issue_node(other(judge))])],
            &[],
        );
        let withdrawing = pki::trust(&[&other_ca], &[], &[]);
        for (trust, expected) in [
            (revoking, Flaw::Revoked),
            (withdrawing, Flaw::UnknownIssuer("O=lab, CN=root".into())),
        ] {
            let mut world = tried_with(A, ROOT.issue_node(A).usual());
            if while_down {
                world.restart(judge, millis(0), false);
            }
            world.set_certificates(judge, ROOT.issue_node(judge).credentials(trust));
            let since = world.now;
            assert_ends(&mut world, judge, since, |it| *it == expected);
        }
    }
}

#[test]
fn a_new_ca_or_list_that_leaves_the_peer_alone_changes_nothing() {
    let mut world = tried_with(A, ROOT.issue_node(A).usual());
    let new_ca = Holder::root("new", pki::key("new"));
    let trust = pki::trust(
        &[&new_ca, &ROOT],
        &[ROOT.revoke(&[&ROOT.issue_node(7)])],
        &[],
    );
    world.set_certificates(A, ROOT.issue_node(A).credentials(trust));
    world.run(minutes(10));
    assert_eq!((asked(&world, Purpose::Auth), cause(&world, A)), (1, None));
}

#[test]
fn a_move_to_a_new_ca_survives_a_crash_at_every_point() {
    let new_ca = Holder::root("new", pki::key("new"));
    let story = |world: &mut World| {
        for node in [A, B] {
            world.set_certificates(
                node,
                new_ca
                    .issue_node(node)
                    .credentials(pki::trust(&[&new_ca], &[], &[])),
            );
        }
        world.run(secs(15));
    };
    let prepare = |seed| {
        Setup {
            seed,
            ..Setup::with(Mode::OneWay, 1).certified()
        }
        .established()
    };
    at_every_crash_point(prepare, story, |world| {
        world.traffic.idle = true;
        world.run(minutes(7));
        prove_alive(world, secs(60));
        assert_eq!([cause(world, A), cause(world, B)], [None, None]);
    });
}

#[test]
fn a_clock_that_is_off_is_named_and_setting_it_is_enough() {
    const YEARS_20: i64 = 20 * 365 * 24 * 3600;
    for (node, error) in [(A, -YEARS_20), (B, -YEARS_20), (A, YEARS_20)] {
        let mut world = certified();
        world.set_clock(node, error);
        world.start_all();
        world.run(minutes(2));
        let said = cause(&world, node).unwrap().to_string();
        assert!(
            !is_up(&world, node) && said.contains("the clock here says 20"),
            "{said}"
        );
        world.set_clock(node, 0);
        prove_alive(&mut world, secs(40));

        // A tunnel that runs outlasts a clock that is wrong for a while.
        let before = ike_spis(&world);
        world.set_clock(node, error);
        world.run(minutes(5));
        world.set_clock(node, 0);
        world.run(minutes(10));
        prove_alive(&mut world, secs(60));
        assert!(error > 0 || ike_spis(&world) == before);
    }
}
