//! Reads ikeep.toml and the key files that it names.

use std::collections::BTreeMap;
use std::path::Path;

use super::parse;
use crate::config::{Error, Mistake, file};
use crate::crypto::Secret;
use crate::ike::{Connection, PeerKey};

const MAX_PSK: usize = 4096;

pub type PeerKeys = BTreeMap<PeerKey, Secret>;

#[derive(Debug, Default)]
pub struct Config {
    /// Each with whether to initiate it.
    pub connections: Vec<(Connection, bool)>,
    pub keys: PeerKeys,
}

pub fn load(path: &Path) -> Result<Config, Error> {
    let bytes = file::read(path).map_err(|error| Error::new(path, error))?;
    // Caught between truncation and writing, the file would take every policy away.
    if file::without_bom(&bytes).trim_ascii().is_empty() {
        let message = "the file is empty; to have no tunnels, leave a comment in it";
        return Err(Error::new(path, message));
    }
    let mut config = Config::default();
    for tunnel in parse(&bytes).map_err(|mistake| mistake.in_file(path))? {
        let psk_file = path.parent().unwrap_or(path).join(&tunnel.psk_file);
        // The path is left out, in case the key itself was pasted in its place.
        let at_psk_file = |why: String| {
            let (line, message) = (tunnel.psk_line, format!("psk_file: {why}"));
            Mistake { line, message }.in_file(path)
        };
        let key = psk(&psk_file).map_err(at_psk_file)?;
        if *config.keys.entry(tunnel.peer).or_insert(key.clone()) != key {
            let why = "an earlier tunnel has the same peer and IDs but another key";
            return Err(at_psk_file(why.into()));
        }
        let connections = tunnel.connections.into_iter();
        (config.connections).extend(connections.map(|it| (it, tunnel.initiate)));
    }
    Ok(config)
}

fn psk(path: &Path) -> Result<Secret, String> {
    let bytes = file::read(path).map_err(|error| format!("cannot read the file: {error}"))?;
    match file::without_bom(&bytes).trim_ascii() {
        [] => Err("the file is empty; `ikeep genpsk` makes a key".into()),
        key if key.len() > MAX_PSK || key.iter().any(|byte| matches!(byte, b'\n' | b'\r' | 0)) => {
            Err("the file must hold the key alone, as one line of at most 4,096 bytes".into())
        }
        key => Ok(key.into()),
    }
}
