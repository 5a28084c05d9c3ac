//! Saved state, into the journal reader and on into a resuming engine. Checksums would keep nearly
//! every change of a file from the engine, so an input that is no journal is read as bare records.

use std::iter;
use std::sync::{Arc, LazyLock};

use ikeep::ike::*;
use ikeep::pki::Credentials;
use ikeep::store;
use ikeep::submariner::Gateway;
use ikeep::wire::Datagram;
use proto_tests::sim::*;

const TIMERS: usize = 12;

/// What the seeds' engine had around it, so that a resumed one finds its SAs and its peer.
struct Scene {
    states: Vec<Store>,
    now: Time,
    kernel: Dump,
    from_peer: Vec<Seen>,
}

static SCENE: LazyLock<Scene> = LazyLock::new(|| {
    let mut world = Setup::with(Mode::OneWay, 2).start();
    let mut states = Vec::new();
    let mut watch = |world: &mut World| {
        for _ in 0..8 {
            for format in Format::ALL {
                world.input(A, Input::Format(format));
                states.push(world.nodes[A].store.clone());
            }
            world.run(World::LATENCY);
        }
    };
    watch(&mut world);
    for ike in [false, true] {
        world.rekey(A, &name(B, 0), ike);
        world.rekey(B, &name(A, 0), ike);
        watch(&mut world);
    }
    world.delete(A, &name(B, 1));
    watch(&mut world);
    let mut certified = Setup::with(Mode::OneWay, 1).certified().start();
    watch(&mut certified);
    states.dedup();
    Scene {
        states,
        now: world.now,
        kernel: world.nodes[A].kernel.dump(),
        from_peer: world.seen.extract_if(.., |it| it.node == B).collect(),
    }
});

fn bare_records(data: &[u8]) -> Option<Journal> {
    let (first, records): (bool, Vec<(u64, &[u8])>) = postcard::from_bytes(data).ok()?;
    let records = records
        .into_iter()
        .map(|(key, bytes)| (RecordKey(key), bytes.into()));
    Some(Journal {
        id: JournalId(1),
        format: if first { Format::FIRST } else { Format::LATEST },
        records: records.collect(),
    })
}

fn drain(engine: &mut Engine, now: Time) {
    iter::from_fn(|| engine.poll_action()).for_each(drop);
    engine.status(now).for_each(drop);
}

pub fn run(data: &[u8]) {
    let Some(journal) = store::read_journal(data)
        .ok()
        .or_else(|| bare_records(data))
    else {
        return;
    };
    let start = Start {
        format: Format::LATEST,
        role: Role::Primary,
        generation: 2,
        journals: vec![journal],
        kernel: SCENE.kernel.clone(),
        random: Box::new(Rng::new(0)),
        controller: Box::new(Gateway::default()),
    };
    let mut now = SCENE.now;
    let (mut engine, unreadable) = Engine::resume(now, start);
    if !unreadable.is_empty() {
        assert_eq!(
            (engine.status(now).count(), engine.snapshot().count()),
            (0, 0)
        );
        return;
    }
    engine.handle(now, Input::Keys(Box::new(OneKey(Some(PSK.into()), None))));
    for Seen { path, bytes, .. } in &SCENE.from_peer {
        let bytes = &Datagram::frame(path.remote.port(), bytes);
        let (local, remote) = (path.remote, path.local);
        engine.handle(
            now,
            Input::Datagram {
                path: Path { local, remote },
                bytes,
            },
        );
    }
    for _ in 0..TIMERS {
        drain(&mut engine, now);
        now = now.max(engine.next_timer().unwrap_or(now));
        engine.handle(now, Input::Timer);
    }
    // Another list of what is trusted has a saved chain judged again.
    static CREDENTIALS: LazyLock<Arc<Credentials>> = LazyLock::new(|| {
        let trust = pki::trust(&[&pki::ROOT], &[pki::ROOT.revoke(&[])], &[]);
        pki::ROOT.issue_node(A).credentials(trust)
    });
    engine.handle(now, Input::WallClock(pki::wall_time(now)));
    engine.handle(
        now,
        Input::Keys(Box::new(OneKey(None, Some(CREDENTIALS.clone())))),
    );
    engine.snapshot().for_each(drop);
    engine
        .command(now, Command::Cleanup)
        .expect("a cleanup works");
    drain(&mut engine, now);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let bare = |journal: Journal| {
        let records = journal.records.iter().map(|(key, it)| (key.0, it.expose()));
        postcard::to_stdvec(&(journal.format == Format::FIRST, records.collect::<Vec<_>>()))
            .expect("bytes encode")
    };
    let journals = SCENE.states.iter().flat_map(Store::journals);
    let files = |state: &Store| state.files().expect("a temporary folder can be written");
    journals
        .map(bare)
        .chain(SCENE.states.iter().take(3).flat_map(files))
        .collect()
}
