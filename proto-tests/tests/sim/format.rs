//! Journals as format 1 wrote them. A change to a saved type fails here until old state can still
//! be read. The keys in the files are the simulator's, from fixed seeds.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, iter};

use ikeep::crypto::{Cipher, Group, Integrity, Prf};
use ikeep::ike::{self, *};
use ikeep::store;
use ikeep::wire::EspSpi;
use serde::{Deserialize, Serialize};

use crate::support::*;

/// What surrounded a journal, and what must come of it.
#[derive(Serialize, Deserialize)]
struct Scene {
    name: String,
    now: Time,
    /// SPI, source, destination and reqid of each SA in the kernel.
    sas: Vec<(EspSpi, IpAddr, IpAddr, Reqid)>,
    status: Vec<String>,
    /// The unanswered requests, in hex.
    requests: Vec<String>,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim/format-1")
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
fn resume(scene: &Scene) -> (Vec<String>, String) {
    let file = fs::read(folder().join(&scene.name).with_extension("journal")).unwrap();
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
        journals: vec![store::read_journal(&file).unwrap()],
        kernel: Dump {
            other_daemon: false,
            sas: scene.sas.iter().map(found).collect(),
            policies: Vec::new(),
        },
        random: Box::new(Rng::new(0)),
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
fn journals_of_format_1_resume() {
    let scenes = fs::read(folder().join("scenes.json")).unwrap();
    let scenes: Vec<Scene> = serde_json::from_slice(&scenes).unwrap();
    assert_eq!(scenes.len(), STORIES.len());
    for scene in scenes {
        let (status, sent) = resume(&scene);
        assert_eq!(status, scene.status, "{}", scene.name);
        assert!(
            scene.requests.iter().all(|it| sent.contains(it)),
            "{}",
            scene.name
        );
    }
}

/// Takes an established tunnel to the moment at which A's journal is copied.
type Story = fn(&mut World);

fn cross(world: &mut World, ike: bool, span: u64) {
    world.rekey(A, AT_A, ike);
    world.rekey(B, AT_B, ike);
    world.run(millis(span));
}

const STORIES: [(&str, Story); 12] = [
    ("authenticating", |world| {
        world.set_psk(A, Some(b"the key that comes next"[..].into()));
        world.run(millis(25));
    }),
    ("child-rival", |world| cross(world, false, 15)),
    ("child-closing", |world| cross(world, false, 25)),
    ("child-closed", |world| cross(world, false, 100)),
    ("ike-rival", |world| cross(world, true, 15)),
    ("ike-retiring", |world| cross(world, true, 25)),
    ("ike-closed", |world| cross(world, true, 100)),
    ("installing", |world| {
        world.nodes[A].crash = Some(Crash {
            after: 1,
            down: secs(1),
            standby: false,
        });
        world.rekey(B, AT_B, false);
        world.run(millis(15));
    }),
    ("probing", |world| {
        (world.network.loss, world.traffic.idle) = (100, true);
        world.run(secs(50));
    }),
    ("tombstone", |world| world.delete(A, AT_A)),
    ("nat-ipv6", |world| {
        *world = Setup {
            ipv6: true,
            ..Setup::with(Mode::Natted, 2)
        }
        .established();
    }),
    ("configured", |world| {
        let (ciphers, integrities) = (vec![Cipher::Aes128Cbc], vec![Integrity::Sha384]);
        let mut connection = connection(A, B, 0);
        connection.origin = Origin::Config;
        connection.peer.remote = Host::Name("node-1".into());
        (connection.peer.local, connection.child.rekey_packets) = (None, Some(1000));
        connection.ike.proposals = vec![IkeProposal {
            ciphers: ciphers.clone(),
            integrities: integrities.clone(),
            prfs: vec![Prf::Sha512],
            groups: vec![Group::Curve25519],
        }];
        let (groups, esn) = (vec![None, Some(Group::Ecp384)], vec![false]);
        connection.child.proposals = vec![EspProposal {
            ciphers,
            integrities,
            groups,
            esn,
        }];
        *world = Setup::with(Mode::OneWay, 1).build();
        edit(world, A, |it| *it = connection.clone());
        world.start_all();
        world.settle(secs(5));
    }),
];

fn record(name: &str, story: Story) -> Scene {
    let mut world = pair();
    story(&mut world);
    let node = &world.nodes[A];
    let path = folder().join(name).with_extension("journal");
    fs::write(path, &node.store.files().unwrap()[0]).unwrap();
    let sa = |it: FoundSa| (it.id.spi, it.source, it.id.destination, it.reqid);
    let unanswered =
        |it: &&Seen| it.encrypted.is_some() && !it.header.response && node.store.holds(&it.bytes);
    let mut scene = Scene {
        name: name.into(),
        now: world.now,
        sas: node.kernel.dump().sas.into_iter().map(sa).collect(),
        status: Vec::new(),
        requests: world
            .seen
            .iter()
            .filter(unanswered)
            .map(|it| hex::encode(&it.bytes))
            .collect(),
    };
    scene.requests.dedup();
    scene.status = resume(&scene).0;
    scene
}

/// Once a format is released its files must stay as they are, and the next gets a folder of its own.
#[test]
#[ignore = "overwrites the journals"]
fn write_the_journals() {
    fs::create_dir_all(folder()).unwrap();
    let scenes = serde_json::to_string_pretty(&STORIES.map(|(name, story)| record(name, story)));
    fs::write(folder().join("scenes.json"), scenes.unwrap() + "\n").unwrap();
}
