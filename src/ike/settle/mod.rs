//! From a peer's facts to what they call for. It runs after every input that touched the peer,
//! and looks only at the tunnels that the input touched.

mod connect;
mod duplicates;
mod lineage;
mod liveness;
mod plan;
mod tunnel;

use std::collections::BTreeSet;

use super::context::{Context, Stage};
use super::limits;
use super::peer::Peer;
use super::sa::{Half, Lineage, Side};
use super::timers::Wake;
use crate::wire::EspSpi;

impl Peer {
    pub fn settle(&mut self, cx: &mut Context) {
        let mut wake = loop {
            let mut wake = Wake::new(cx.now);
            for id in self.lineages.ids() {
                self.watch_lineage(id, &mut wake, cx);
            }
            while let Some(tunnel_id) = self.unsettled.pop_first() {
                self.settle_tunnel(tunnel_id, cx);
            }
            for id in self.lineages.ids() {
                self.settle_lineage(id, &mut wake, cx);
            }
            self.connect(&mut wake, cx);
            if self.unsettled.is_empty() {
                break wake;
            }
        };
        self.lineages
            .iter_live()
            .for_each(|lineage| lineage.transmit(&mut wake, cx));
        let spent = self.end_lingering(&mut wake, cx);
        cx.timers.set((self.id, None), &mut self.timer, wake);
        self.commit(spent, cx);
        self.shed();
    }

    /// A set that was emptied keeps a node of some hundred bytes until it is cleared.
    fn shed(&mut self) {
        fn shed<T>(set: &mut BTreeSet<T>) {
            if set.is_empty() {
                set.clear();
            }
        }
        shed(&mut self.unsettled);
        shed(&mut self.stranded);
        shed(&mut self.lingering);
        for Lineage { work, .. } in self.lineages.iter_live() {
            shed(&mut work.deletes);
            shed(&mut work.rekeys);
            shed(&mut work.creates);
        }
    }

    /// Removes the SAs of closed children whose time is up, and returns those children. That needs
    /// no save beforehand: a resume would come to the same end.
    fn end_lingering(&mut self, wake: &mut Wake, cx: &mut Context) -> Vec<EspSpi> {
        let excess = self
            .lingering
            .len()
            .saturating_sub(limits::LINGERING_CHILDREN + 2 * self.tunnels.len());
        let over = self
            .lingering
            .iter()
            .enumerate()
            .take_while(|(index, (until, _))| *index < excess || wake.due(*until));
        let spent: Vec<_> = over.map(|(_, (_, spi))| *spi).collect();
        for spi in &spent {
            if let Some(child) = self.children.live(*spi) {
                Side::BOTH
                    .into_iter()
                    .for_each(|side| child.remove(side, cx));
            }
        }
        spent
    }

    /// Saves twice: what is about to be done to the kernel, and then that it has been.
    fn commit(&mut self, spent: Vec<EspSpi>, cx: &mut Context) {
        let changed = self.children.changed();
        self.save(Stage::Save, cx);
        spent.into_iter().for_each(|spi| self.forget_child(spi, cx));
        for spi in changed {
            for side in Side::BOTH {
                if self
                    .children
                    .get(spi)
                    .is_some_and(|child| matches!(child.half(side), Half::Installing(_)))
                    && let Some(child) = self.children.edit(spi)
                {
                    *child.half_mut(side) = Half::Installed;
                }
            }
        }
        self.save(Stage::Confirm, cx);
    }
}
