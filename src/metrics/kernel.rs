//! The kernel's counts of packets that IPsec dropped in this network namespace.

use std::{fs, io};

pub fn errors() -> io::Result<Vec<(String, u64)>> {
    let counter = |line: &str| {
        let (name, count) = line.split_once(char::is_whitespace)?;
        Some((name.into(), count.trim().parse().ok()?))
    };
    Ok(fs::read_to_string("/proc/net/xfrm_stat")?
        .lines()
        .filter_map(counter)
        .collect())
}

/// What happened to the packets that a counter counts.
pub fn meaning(counter: &str) -> &'static str {
    match counter {
        "XfrmInNoStates" => {
            "arrived for an SA that is not here: the peer uses an old or unknown one"
        }
        "XfrmInStateProtoError" => {
            "failed decryption: they were damaged, forged, or the keys differ"
        }
        "XfrmInStateSeqError" => "were replayed, or reordered beyond the replay window",
        "XfrmInStateExpired" | "XfrmOutStateExpired" => "met an SA that had expired",
        "XfrmInStateMismatch" => "differed from their SA in encapsulation or subnets",
        "XfrmInTmplMismatch" => "arrived in the clear, or by the wrong SA, for a protected subnet",
        "XfrmInNoPols" => "were decrypted, but no policy allows their addresses",
        "XfrmInPolBlock" | "XfrmOutPolBlock" => {
            "were blocked by a policy, as when the peer has yet to call"
        }
        "XfrmInHdrError" => "had a truncated or malformed header",
        "XfrmOutNoStates" => "were held back because their tunnel was not up",
        "XfrmOutStateSeqError" => "met an SA that had run out of sequence numbers",
        "XfrmOutStateProtoError" => "could not be encrypted",
        "XfrmOutBundleGenError" => "found no route to the peer",
        _ => "were dropped",
    }
}
