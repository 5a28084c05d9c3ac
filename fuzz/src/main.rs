//! Writes the seeds, and replays an input outside libFuzzer, which lets the simulator print its trace.

use std::path::Path;
use std::{env, fs, io};

use ikeep_fuzz::*;

type Target = (&'static str, fn(&[u8]), fn() -> Vec<Vec<u8>>);

const TARGETS: [Target; 9] = [
    ("certificates", certificates::run, certificates::seeds),
    ("engine", engine::run, engine::seeds),
    ("fragments", fragments::run, fragments::seeds),
    ("ipsec_conf", ipsec_conf::run, ipsec_conf::seeds),
    ("message", message::run, message::seeds),
    ("payloads", payloads::run, payloads::seeds),
    ("secrets", secrets::run, secrets::seeds),
    ("state", state::run, state::seeds),
    ("whack", whack::run, whack::seeds),
];

fn write_seeds(corpus: &Path) -> io::Result<()> {
    for (name, _, seeds) in TARGETS {
        fs::create_dir_all(corpus.join(name))?;
        for (index, seed) in seeds().iter().enumerate() {
            fs::write(corpus.join(name).join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let usage = || io::Error::other("usage: ikeep-fuzz seed DIR, or ikeep-fuzz TARGET FILE...");
    match args.as_slice() {
        [verb, corpus] if verb == "seed" => write_seeds(Path::new(corpus)),
        [name, files @ ..] => {
            let (_, run, _) = TARGETS.iter().find(|it| it.0 == name).ok_or_else(usage)?;
            files
                .iter()
                .try_for_each(|file| fs::read(file).map(|input| run(&input)))
        }
        [] => Err(usage()),
    }
}
