//! Journals as each format wrote them, which every later version must resume. The keys in the files
//! are the simulator's, from fixed seeds. `src/ike/state/tests.rs` compares the formats with each other.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use ikeep::crypto::{Pair, SaKeys, Secret};
use ikeep::ike::{self, *};
use ikeep::store;
use ikeep::submariner::Gateway;
use ikeep::wire::{EspSpi, Exchange};
use proto_tests::sim::peer::{Peer, Session};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::support::*;

/// What surrounded a journal, and what must come of it.
#[derive(Deserialize)]
struct Scene {
    name: String,
    now: Time,
    /// SPI, source, destination and reqid of each SA in the kernel.
    sas: Vec<(EspSpi, IpAddr, IpAddr, Reqid)>,
    status: Vec<String>,
    /// The unanswered requests, in hex.
    requests: Vec<String>,
}

fn folder(format: Format) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/sim/format-{}", format.0))
}

fn read_json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(folder(Format::FIRST).join(name)).unwrap()).unwrap()
}

fn journal(name: &str, format: Format) -> Journal {
    let file = fs::read(folder(format).join(name).with_extension("journal")).unwrap();
    store::read_journal(&file).unwrap()
}

fn describe(status: Status<'_>) -> String {
    let Status {
        name,
        peer,
        subnets,
        ..
    } = &status;
    let mut text = format!(
        "{name}: {subnets} with {} at {}",
        peer.remote_id, peer.remote
    );
    for it in &status.children {
        let ike::Path { local, remote } = it.path;
        text += &format!(
            "; {} {} {} {local} {remote}",
            it.inbound_spi, it.outbound_spi, it.suite
        );
        text += &format!(" on {} {} {}", it.ike_spis.0, it.ike_spis.1, it.ike_suite);
        text += &format!(" rekeyed in {:?} and {:?}", it.rekey_in, it.ike_rekey_in);
    }
    text
}

/// The status, and what is sent, in hex.
fn resume(scene: &Scene, format: Format) -> (Vec<String>, String) {
    let found = |&(spi, source, destination, reqid)| FoundSa {
        id: SaId { spi, destination },
        source,
        reqid,
        encapsulation: None,
        usage: Usage::default(),
    };
    let start = Start {
        role: Role::Primary,
        generation: 2,
        format: Format::LATEST,
        journals: vec![journal(&scene.name, format)],
        kernel: Dump {
            interfaces: Vec::new(),
            other_daemon: false,
            sas: scene.sas.iter().map(found).collect(),
            policies: Vec::new(),
        },
        random: Box::new(Rng::new(0)),
        controller: Box::new(Gateway::default()),
    };
    let (mut engine, rejected) = Engine::resume(scene.now, start);
    assert_eq!(rejected, [], "{}", scene.name);
    // The dump has no policies, and they come back with the gateway's calls.
    let names: Vec<_> = engine
        .status(scene.now)
        .map(|it| it.name.to_owned())
        .collect();
    for name in names {
        engine.command(scene.now, Command::Route(name)).unwrap();
    }
    let sent = iter::from_fn(|| engine.poll_action()).filter_map(|action| match action {
        Action::Send { bytes, .. } => Some(hex::encode(bytes)),
        _ => None,
    });
    let sent = sent.collect();
    (engine.status(scene.now).map(describe).collect(), sent)
}

#[test]
fn journals_of_each_format_resume() {
    let scenes: Vec<Scene> = read_json("scenes.json");
    assert_eq!(scenes.len(), 12);
    for (scene, format) in scenes
        .iter()
        .flat_map(|it| Format::ALL.map(|format| (it, format)))
    {
        let (status, sent) = resume(scene, format);
        assert_eq!(status, scene.status, "{}", scene.name);
        assert!(
            scene.requests.iter().all(|it| sent.contains(it)),
            "{}",
            scene.name
        );
    }
}

/// What the other end knows of the IKE SA in `in-use.journal`, with the keys in hex.
#[derive(Deserialize)]
struct OtherEnd {
    spis: [u64; 2],
    next_id: u32,
    sk_d: String,
    /// The initiator's, then the responder's.
    keys: [String; 2],
}

#[test]
fn the_keys_in_a_kept_journal_of_each_format_work() {
    let other: OtherEnd = read_json("in-use.json");
    let secret = |text: &String| Secret::from(hex::decode(text).unwrap());
    for format in Format::ALL {
        let (mut world, mut peer) = (Peer::waiting_engine(0, |_| {}), Peer::new(B));
        let Journal { id, records, .. } = journal("in-use", format);
        world.nodes[A]
            .store
            .0
            .insert(id, (format, records.into_iter().collect()));
        world.start(A, Role::Primary);
        let [initiator, responder] = other.keys.each_ref().map(|it| SaKeys {
            cipher: secret(it),
            integrity: Secret::default(),
        });
        peer.session = Some(Session {
            spis: Pair::from_ours(true, other.spis[0], other.spis[1]),
            initiator: true,
            next_id: other.next_id,
            sk_d: secret(&other.sk_d),
            sk_p: Pair::from_ours(true, Secret::default(), Secret::default()),
            traffic: Pair {
                initiator,
                responder,
            },
        });
        // The new IKE SA's keys come from SK_d, so an answer on it proves that key too.
        peer.serve(&mut world, secs(2));
        let (key, request) = peer.ike_rekey_request();
        let answer = peer
            .request(&mut world, Exchange::CREATE_CHILD_SA, &request)
            .unwrap();
        peer.session = peer.successor(&key, &request, &answer, true);
        assert_ne!(peer.session().spis.initiator, other.spis[0]);
        assert!(
            peer.request(&mut world, Exchange::INFORMATIONAL, &[])
                .is_some()
        );
    }
}

#[test]
fn the_format_can_change_at_any_point_of_a_rekey_with_a_crash_anywhere() {
    for ike in [false, true] {
        let story = |world: &mut World| {
            world.rekey(A, AT_A, ike);
            for format in Format::ALL.repeat(3) {
                for node in [A, B] {
                    world.nodes[node].format = format;
                    world.input(node, Input::Format(format));
                }
                world.run(World::LATENCY);
            }
        };
        let prepare = |seed| {
            Setup {
                seed,
                ..Setup::with(Mode::OneWay, 2)
            }
            .established()
        };
        at_every_crash_point(prepare, story, |world| prove_alive(world, secs(60)));
    }
}

/// Both ends have certificates, and are between the two exchanges of an IKE rekey with ML-KEM.
#[test]
fn kept_journals_from_the_middle_of_a_hybrid_rekey_finish_it() {
    let mut world = Setup::with(Mode::OneWay, 1).certified().build();
    world.traffic.lossy = true;
    world.run(secs(5));
    for (node, name) in [(A, "following-up"), (B, "promising")] {
        let Journal {
            id,
            format,
            records,
        } = journal(name, Format(2));
        (world.nodes[node].store.0).insert(id, (format, records.into_iter().collect()));
    }
    world.start_all();
    prove_alive(&mut world, secs(30));
    for node in [A, B] {
        assert_eq!(
            world.nodes[node].count(|it| matches!(it, EventKind::IkeRekeyed { .. })),
            1
        );
        let status = world.status(node, &name(other(node), 0));
        assert_eq!(
            status.certificates.remote.unwrap().0,
            &status.peer.remote_id
        );
    }
    assert_eq!(
        (
            asked(&world, Purpose::RekeyIke),
            asked(&world, Purpose::Auth)
        ),
        (0, 0)
    );
}

/// Once a format is released its files must stay as they are.
#[test]
#[ignore = "overwrites the journals"]
fn write_the_journals_of_a_hybrid_rekey() {
    let mut world = Setup::with(Mode::OneWay, 1).certified().established();
    world.rekey(A, AT_A, true);
    world.run(World::LATENCY * 5 / 2);
    for (node, name) in [(A, "following-up.journal"), (B, "promising.journal")] {
        let files = world.nodes[node].store.files().unwrap();
        fs::write(folder(Format::LATEST).join(name), &files[0]).unwrap();
    }
}
