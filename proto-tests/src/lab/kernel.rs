//! A node's xfrm tables, read with `ip` so that the lab shares no code with the product.

use super::process::{log_file, note};
use super::{Node, PATIENCE, wait_for, wait_until};
use std::collections::BTreeSet;
use std::io::Write;
use std::net::IpAddr;
use std::time::{Duration, Instant};

#[derive(Clone, Debug)]
pub struct Sa {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub spi: u32,
    pub reqid: u32,
    /// The source and destination ports of its UDP encapsulation.
    pub encapsulation: Option<(u16, u16)>,
    pub esn: bool,
    /// All that `ip` says of it, keys and algorithms included.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Policy {
    pub source: String,
    pub destination: String,
    /// `in`, `out` or `fwd`.
    pub direction: String,
    /// Its template's, if it has one.
    pub reqid: Option<u32>,
}

/// The word that follows `key`.
fn after<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let words = line
        .split([' ', '\t', '\\'])
        .filter(|word| !word.is_empty());
    words.skip_while(|word| *word != key).nth(1)
}

fn sa(line: &str) -> Option<Sa> {
    let port = |key| after(line, key)?.parse().ok();
    Some(Sa {
        source: after(line, "src")?.parse().ok()?,
        destination: after(line, "dst")?.parse().ok()?,
        spi: u32::from_str_radix(after(line, "spi")?.strip_prefix("0x")?, 16).ok()?,
        reqid: after(line, "reqid")?.parse().ok()?,
        encapsulation: after(line, "encap").and(port("sport").zip(port("dport"))),
        esn: line
            .split('\\')
            .any(|row| row.contains(" flag ") && row.contains(" esn")),
        text: line.into(),
    })
}

fn policy(line: &str) -> Option<Policy> {
    Some(Policy {
        source: after(line, "src")?.into(),
        destination: after(line, "dst")?.into(),
        direction: after(line, "dir")?.into(),
        reqid: after(line, "reqid").and_then(|reqid| reqid.parse().ok()),
    })
}

impl Node {
    /// Its ESP SAs, without the keyless ones that stand for an ACQUIRE or a reserved SPI.
    pub fn sas(&self) -> Vec<Sa> {
        let dump = self.command("ip -oneline xfrm state list proto esp").ok();
        dump.lines()
            .filter(|line| after(line, "aead").or(after(line, "enc")).is_some())
            .map(|line| sa(line).unwrap_or_else(|| panic!("cannot read the SA {line}")))
            .collect()
    }

    /// Leaves its tables and nonzero error counters with the scenario's results.
    pub(super) fn save_tables(&self) {
        let dump = "ip -s xfrm state; ip xfrm policy; grep -vw 0 /proc/net/xfrm_stat";
        let text = self.command("sh -c").arg(dump).output().text();
        let _ = log_file(&format!("node{}-xfrm.txt", self.number)).write_all(text.as_bytes());
    }

    pub fn spis(&self) -> BTreeSet<u32> {
        self.sas().iter().map(|sa| sa.spi).collect()
    }

    /// Its policies in sorted order, without those of sockets.
    pub fn policies(&self) -> Vec<Policy> {
        let dump = self.command("ip -oneline xfrm policy list").ok();
        let mut policies: Vec<_> = dump.lines().filter_map(policy).collect();
        policies.sort();
        policies
    }

    /// Waits until two nodes hold the same SAs, one each way for so many children and no more.
    #[track_caller]
    pub fn wait_for_children(&self, peer: &Node, children: usize) -> BTreeSet<u32> {
        let what = format!("both ends hold the same {children} pairs of SAs");
        wait_for(&what, PATIENCE, || {
            Some(self.spis()).filter(|spis| spis.len() == 2 * children && *spis == peer.spis())
        })
    }

    /// Waits until two nodes hold the same SAs between them, unchanged for two seconds.
    #[track_caller]
    pub fn wait_until_settled(&self, peer: &Node) {
        let mut last = (BTreeSet::new(), Instant::now());
        wait_until("both ends hold the same, steady SAs", PATIENCE, || {
            let (ours, theirs) = (self.spis(), peer.spis());
            // Either may have tunnels to others too.
            let agreed = ours.is_subset(&theirs) || theirs.is_subset(&ours);
            let shared = &ours & &theirs;
            if !agreed || shared.is_empty() || shared != last.0 {
                last = (shared, Instant::now());
            }
            last.1.elapsed() >= Duration::from_secs(2)
        });
        note(format_args!("settled on the SPIs {:08x?}", last.0));
    }
}
