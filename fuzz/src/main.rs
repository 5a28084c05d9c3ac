//! `ikeep-fuzz DIR` writes each target's seeds to `DIR/TARGET`.

use std::path::PathBuf;
use std::{env, fs, io};

use ikeep_fuzz::*;

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(env::args_os().nth(1).expect("usage: ikeep-fuzz DIR"));
    for (target, seeds) in [
        ("message", message::seeds()),
        ("payloads", payloads::seeds()),
    ] {
        let directory = corpus.join(target);
        fs::create_dir_all(&directory)?;
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(directory.join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}
