//! `ikeep check`: reads a file as the daemon would, and says what it found there.

use std::path::Path;

use super::{Outcome, print};
use crate::config::{secrets, tunnels};

pub(super) fn run(file: &Path) -> Outcome {
    // The daemon passes over a secrets file that is missing, but here it is a mistake.
    file.metadata()
        .map_err(|error| format!("{}: {error}", file.display()))?;
    if file
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("secrets"))
    {
        let pattern = glob::Pattern::escape(&file.to_string_lossy());
        let loaded = secrets::Files::default().load(&[pattern]);
        let (_, secrets) = loaded.map_err(|error| error.to_string())?;
        return print(format!("ok; pre-shared keys: {}\n", secrets.count()));
    }
    let connections = tunnels::load(file)
        .map_err(|error| error.to_string())?
        .connections;
    let mut text = String::new();
    for (it, initiate) in &connections {
        let (peer, role) = (&it.peer, if *initiate { "calls" } else { "waits for" });
        text += &format!(
            "{}: {}, {role} {} (ID {})\n",
            it.name, it.subnets, peer.remote, peer.remote_id
        );
    }
    print(format!("{text}ok; connections: {}\n", connections.len()))
}
