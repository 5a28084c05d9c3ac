//! Exchanges that cross, with messages held back, reordered and lost on the bridge.

use crate::support::overtakers::{Delays, assert_only_overtakers_lost};
use crate::support::{Kind, against_all, cases, one_sided, rekey, start_rekey, switches_early};
use crate::support::{no_request_is_open, request_of, response_of, tunnel, wait_until_clean};
use proto_tests::lab::Exchange::{Auth, FollowUp, Informational, Init};
use proto_tests::lab::{
    self, Cable, Capture, Engine, Gateway, Ike, Intercept, Lab, Options, Pings, Starter,
};

struct Scene {
    ours: Gateway,
    peer: Gateway,
    cable: Cable,
    capture: Capture,
    pings: Pings,
}

impl Scene {
    fn new(lab: &Lab, peer: Engine) -> Self {
        let cable = one_sided();
        let (ours, peer) = tunnel(lab, peer, &cable);
        let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 50));
        Self {
            ours,
            peer,
            cable,
            capture,
            pings,
        }
    }

    /// Has both ends start a rekey, and returns our request and the peer's, neither delivered.
    fn collide(&self, intercept: &Intercept, kind: Kind) -> [Ike; 2] {
        start_rekey(&self.peer, kind);
        start_rekey(&self.ours, kind);
        [request_of(intercept, 1), request_of(intercept, 2)]
    }

    /// Waits until no request is open and one child a pair is left.
    fn wait_until_calm(&self) {
        lab::wait_until("every request is answered", lab::PATIENCE, || {
            let before = self.capture.seen().ike.len();
            lab::sleep(1.5);
            let seen = self.capture.seen().ike;
            seen.len() == before && no_request_is_open(&seen)
        });
        wait_until_clean(&self.ours, &self.peer, &self.cable);
    }

    /// The ends still agree on an IKE SA, never made one from nothing, and lost only what the peer forced.
    fn finish(self) {
        rekey(&self.peer, Kind::Child, &self.capture);
        wait_until_clean(&self.ours, &self.peer, &self.cable);
        self.capture.seen().assert_not_negotiated_again();
        self.capture.seen().assert_no_cleartext();
        let loss = self.pings.finish();
        // Its answer is held back here while it sends on the new SA already.
        if switches_early(self.peer.engine) {
            lab::figure(format!("{}: {loss}", self.peer.engine.name()));
            assert_only_overtakers_lost(&loss, &self.capture, &Delays::default());
        } else {
            loss.assert_none_lost();
        }
    }
}

fn delete_of_peer(intercept: &Intercept) -> Ike {
    intercept.catch("its Delete", |ike| {
        ike.node == 2 && ike.is_request(Informational)
    })
}

fn ike_rekey_crosses_a_request_for_a_new_child(lab: &Lab, peer: Engine) {
    let mut scene = Scene::new(lab, peer);
    for (we_rekey, pair) in [(false, (1, 1)), (true, (0, 1))] {
        let Scene {
            ours, peer, cable, ..
        } = &mut scene;
        cable.pairs.push(pair);
        let (rekeyer, asker, pair) = match we_rekey {
            true => (ours, peer, (pair.1, pair.0)),
            false => (peer, ours, pair),
        };
        let new_child = one_sided().pairs(&[pair]);
        rekeyer.connect(&asker.node, &new_child.reversed());

        let intercept = lab.intercept();
        start_rekey(rekeyer, Kind::Ike);
        std::thread::scope(|scope| {
            // Libreswan 4.10's whack waits for such a child, even with --asynchronous.
            scope.spawn(|| asker.connect(&rekeyer.node, &new_child));
            let requests = [request_of(&intercept, 1), request_of(&intercept, 2)];
            intercept.release(&requests.each_ref());
        });
        if asker.engine == Engine::Libreswan4 {
            // It does not ask again after TEMPORARY_FAILURE, so it takes traffic to make the child.
            rekeyer.whack(&format!("--route --name {}", rekeyer.connections[2].name));
            asker
                .node
                .wait_for_cable(&rekeyer.node, &new_child, lab::PATIENCE);
        }
        // Probing the new pair before both ends have its policies would send cleartext.
        scene
            .ours
            .node
            .wait_for_children(&scene.peer.node, scene.cable.pairs.len());
        scene.wait_until_calm();
    }
    scene.finish();
}

against_all!(
    ike_rekey_crosses_a_request_for_a_new_child,
    Options::light(),
    costly
);

fn delete_overtakes_the_response_in_a_collision(lab: &Lab, peer: Engine) {
    let scene = Scene::new(lab, peer);
    for kind in [Kind::Child, Kind::Ike].repeat(lab::scale(1, 8)) {
        // Our request is delayed, so the peer's rekey goes through and it deletes the old SA first.
        let intercept = lab.intercept();
        let [ours, theirs] = scene.collide(&intercept, kind);
        intercept.deliver(&theirs);
        intercept.deliver(&response_of(&intercept, 1));
        intercept.pass("its follow-up", |it| it.is_request(FollowUp));
        intercept.pass("our answer", |it| it.is_response(FollowUp));
        let delete = delete_of_peer(&intercept);
        intercept.deliver(&ours);
        let response = response_of(&intercept, 2);
        intercept.release(&[&delete, &response]);
        scene.wait_until_calm();

        // Both requests arrive, and the nonces decide which end follows up. The peer learns that first.
        let intercept = lab.intercept();
        scene
            .collide(&intercept, kind)
            .iter()
            .for_each(|request| intercept.deliver(request));
        let response = response_of(&intercept, 2);
        let ours = response_of(&intercept, 1);
        intercept.release(&[&ours, &response]);
        scene.wait_until_calm();
    }
    scene.finish();
}

cases! { delete_overtakes_the_response_in_a_collision, Options::light(); ikeep(Engine::Ikeep) }

/// `delete` has the peer delete its first child, as if that had expired during our rekey.
fn delete_overtakes_the_response_to_our_rekey(lab: &Lab, peer: Engine, delete: &str) {
    let mut scene = Scene::new(lab, peer);
    let (spis, intercept) = (scene.ours.node.spis(), lab.intercept());
    start_rekey(&scene.ours, Kind::Child);
    intercept.deliver(&request_of(&intercept, 1));
    let response = response_of(&intercept, 2);
    // Whack does not return until the Delete is answered.
    let _command = scene.peer.pod.command(delete).spawn("delete");
    let delete = delete_of_peer(&intercept);
    intercept.release(&[&delete, &response]);
    scene.wait_until_calm();
    assert!(scene.ours.node.spis().is_disjoint(&spis));
    // While its answer was held, the peer had no SA that we could know of.
    scene.pings = scene.ours.node.ping(&scene.peer.node, 50);
    scene.finish();
}

cases! { delete_overtakes_the_response_to_our_rekey, Options::light();
    libreswan5(Engine::Libreswan5, "ipsec whack --deletestate 2");
    soak:
    strongswan(Engine::Strongswan, "swanctl --terminate --child-id 1 --timeout=-1"),
}

/// Loses our first answer to a crossing request, and then lets IKE flow. Libreswan 4.10 does not ask
/// again, and our few repeats may all be gone before a busy machine has opened the bridge. So it is
/// handed the first of those.
fn lose_our_answer(intercept: Intercept, peer: Engine) {
    let answer = response_of(&intercept, 1);
    let repeat = (peer == Engine::Libreswan4).then(|| intercept.catch_repeat(&answer));
    intercept.release(&Vec::from_iter(&repeat));
}

fn one_of_four_is_lost(lab: &Lab, peer: Engine, kind: Kind) {
    let scene = Scene::new(lab, peer);
    for lost in 0..4 {
        // Once our rekey has replaced its child, Libreswan 4.10 never resends its own request,
        // and sends no other on that IKE SA. So that request may not be lost.
        if matches!((peer, kind, lost), (Engine::Libreswan4, Kind::Child, 1)) {
            continue;
        }
        let (spis, intercept) = (scene.ours.node.spis(), lab.intercept());
        let [ours, theirs] = scene.collide(&intercept, kind);
        match lost {
            0 => intercept.release(&[&theirs]),
            1 => intercept.release(&[&ours]),
            _ => {
                intercept.deliver(&ours);
                intercept.deliver(&theirs);
                let their_response = response_of(&intercept, 2);
                if lost == 2 {
                    intercept.deliver(&their_response);
                    lose_our_answer(intercept, peer);
                } else {
                    // To any other peer we answer only after it has.
                    if peer == Engine::Ikeep {
                        intercept.deliver(&response_of(&intercept, 1));
                    }
                    intercept.release(&[]);
                }
            }
        }
        scene.wait_until_calm();
        assert_eq!(scene.ours.node.spis() == spis, kind == Kind::Ike);
    }
    scene.finish();
}

fn child_collision_survives_a_lost_message(lab: &Lab, peer: Engine) {
    one_of_four_is_lost(lab, peer, Kind::Child);
}

against_all!(
    child_collision_survives_a_lost_message,
    Options::light(),
    costly
);

fn ike_collision_survives_a_lost_message(lab: &Lab, peer: Engine) {
    one_of_four_is_lost(lab, peer, Kind::Ike);
}

against_all!(
    ike_collision_survives_a_lost_message,
    Options::light(),
    costly
);

/// Libreswan 4.10 stops resending its own request when it takes up one of ours.
fn lost_answer_in_a_crossing_is_made_up_for(lab: &Lab, peer: Engine) {
    let cable = one_sided();
    let (mut ours, mut peer) = tunnel(lab, peer, &cable);
    let asked_for = one_sided().pairs(&[(1, 1)]);
    ours.connect(&peer.node, &asked_for.clone().starter(Starter::Remote));
    ours.whack(&format!("--route --name {}", ours.connections[1].name));
    peer.connect(&ours.node, &asked_for.reversed());

    let intercept = lab.intercept();
    let initiate = format!("ipsec whack --initiate --name {}", peer.connections[1].name);
    let _command = peer.pod.command(&initiate).spawn("initiate");
    let theirs = request_of(&intercept, 2);
    start_rekey(&ours, Kind::Child);
    let request = request_of(&intercept, 1);
    intercept.deliver(&theirs);
    intercept.deliver(&request);
    intercept.deliver(&response_of(&intercept, 2));
    lose_our_answer(intercept, peer.engine);
    wait_until_clean(&ours, &peer, &cable.pairs(&[(0, 0), (1, 1)]));
}

cases! { lost_answer_in_a_crossing_is_made_up_for, Options::light();
    libreswan4(Engine::Libreswan4);
    soak:
    libreswan5(Engine::Libreswan5),
}

/// Libreswan does not resend it on the next IKE SA.
fn delete_that_is_lost_before_an_ike_rekey_is_made_up_for(lab: &Lab, peer: Engine) {
    let scene = Scene::new(lab, peer);
    let intercept = lab.intercept();
    start_rekey(&scene.peer, Kind::Child);
    intercept.deliver(&request_of(&intercept, 2));
    intercept.deliver(&response_of(&intercept, 1));
    delete_of_peer(&intercept);
    start_rekey(&scene.ours, Kind::Ike);
    intercept.deliver(&request_of(&intercept, 1));
    intercept.deliver(&response_of(&intercept, 2));
    intercept.pass("our Delete", |ike| {
        ike.node == 1 && ike.is_request(Informational)
    });
    intercept.release(&[]);
    scene.wait_until_calm();
    scene.finish();
}

cases! { delete_that_is_lost_before_an_ike_rekey_is_made_up_for, Options::light();
    libreswan5(Engine::Libreswan5);
    soak:
    libreswan4(Engine::Libreswan4),
}

fn crossed_initiation_settles_without_loss(lab: &Lab, peer: Engine) {
    let cable = Cable::default().updown(false);
    let (mut ours, mut peer) = (lab.gateway(1, Engine::Ikeep), lab.gateway(2, peer));
    let (intercept, capture) = (lab.intercept(), lab.capture());
    ours.connect_both(&mut peer, &cable);
    let sent_by = |node, exchange| {
        intercept.catch("a request", |ike| {
            ike.node == node && ike.is_request(exchange)
        })
    };
    for node in [1, 2] {
        intercept.deliver(&sent_by(node, Init));
    }
    if peer.engine == Engine::Libreswan4 {
        let refusal = intercept.pass("its wish for another group", |ike| {
            ike.node == 2 && ike.response
        });
        intercept.pass("our second try", |ike| {
            ike.spis.0 == refusal.spis.0 && ike.node == 1 && ike.group == Some(14)
        });
    }
    for node in [1, 2] {
        intercept.pass("an answer", |ike| {
            ike.node == node && ike.response && ike.group.is_some()
        });
    }
    let requests = [1, 2].map(|node| sent_by(node, Auth));
    intercept.release(&requests.each_ref());
    lab::wait_until("both are answered", lab::PATIENCE, || {
        [1, 2].map(|node| capture.seen().answered(node, Auth)) == [1, 1]
    });
    ours.node.wait_for_cable(&peer.node, &cable, lab::PATIENCE);

    let (capture, pings) = (lab.capture(), ours.node.ping(&peer.node, 10));
    wait_until_clean(&ours, &peer, &cable);
    Scene {
        ours,
        peer,
        cable,
        capture,
        pings,
    }
    .finish();
}

against_all!(
    crossed_initiation_settles_without_loss,
    Options::light(),
    costly
);
