//! Counts of this process's events.

use std::collections::BTreeMap;
use std::fmt;

use super::Page;
use crate::ike::EventKind;

type Counts = BTreeMap<&'static str, u64>;

#[derive(Debug, Clone)]
pub struct Counters {
    established: Counts,
    rekeys: Counts,
    failures: Counts,
    drops: Counts,
    inconsistencies: u64,
}

impl Default for Counters {
    fn default() -> Self {
        let kinds = Counts::from([("ike", 0), ("child", 0)]);
        Self {
            established: kinds.clone(),
            rekeys: kinds,
            failures: Counts::new(),
            drops: Counts::new(),
            inconsistencies: 0,
        }
    }
}

impl Counters {
    pub fn count(&mut self, event: &EventKind) {
        let (counts, label) = match event {
            EventKind::IkeEstablished { .. } => (&mut self.established, "ike"),
            EventKind::IkeRekeyed { .. } => (&mut self.rekeys, "ike"),
            EventKind::ChildEstablished { rekey: false, .. } => (&mut self.established, "child"),
            EventKind::ChildEstablished { rekey: true, .. } => (&mut self.rekeys, "child"),
            EventKind::Failed(cause) => (&mut self.failures, cause.label()),
            EventKind::Dropped { why, .. } => (&mut self.drops, why.label()),
            EventKind::Inconsistency(_) => return self.inconsistencies += 1,
            _ => return,
        };
        *counts.entry(label).or_default() += 1;
    }

    pub(super) fn render(&self, page: &mut Page) -> fmt::Result {
        for (name, help, label, counts) in [
            (
                "sas_established_total",
                "New SAs, apart from rekeys.",
                "kind",
                &self.established,
            ),
            (
                "rekeys_total",
                "Rekeys, started by either end.",
                "kind",
                &self.rekeys,
            ),
            (
                "failures_total",
                "Times that a tunnel began to fail.",
                "cause",
                &self.failures,
            ),
            (
                "dropped_datagrams_total",
                "IKE datagrams not acted on.",
                "reason",
                &self.drops,
            ),
        ] {
            let samples = counts.iter().map(|(&value, &count)| ([value], count));
            page.labelled(name, help, [label], samples)?;
        }
        let help = "Times that the engine found its own records at odds, which is a bug.";
        page.single("inconsistencies_total", help, self.inconsistencies)
    }
}
