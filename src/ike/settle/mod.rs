//! From a peer's facts to what they call for. It runs after every input that touched the peer,
//! and looks only at the tunnels that the input touched.

mod connect;
mod duplicates;
mod lineage;
mod liveness;
mod plan;
mod tunnel;

use super::context::{Context, Stage};
use super::limits;
use super::peer::Peer;
use super::sa::{ChildState, Half, Side};
use super::timers::Wake;

impl Peer {
    pub fn settle(&mut self, cx: &mut Context) {
        let mut wake = loop {
            let mut wake = Wake::new(cx.now);
            for id in self.lineages.ids() {
                self.watch_lineage(id, &mut wake, cx);
            }
            while let Some(subnets) = self.unsettled.pop_first() {
                self.settle_tunnel(subnets, cx);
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
        self.end_lingering(&mut wake, cx);
        cx.timers.set((self.id, None), &mut self.timer, wake);
        self.commit(cx);
    }

    fn end_lingering(&mut self, wake: &mut Wake, cx: &mut Context) {
        let excess = self
            .lingering
            .len()
            .saturating_sub(limits::LINGERING_CHILDREN + 2 * self.tunnels.len());
        let over = self
            .lingering
            .iter()
            .enumerate()
            .take_while(|(index, (until, _))| *index < excess || wake.due(*until));
        for spi in over.map(|(_, (_, spi))| *spi).collect::<Vec<_>>() {
            self.cut_child(spi, ChildState::Closed { until: cx.now }, None, cx);
        }
    }

    /// Saves twice: what is about to be done to the kernel, and then that it has been.
    fn commit(&mut self, cx: &mut Context) {
        let changed = self.children.changed();
        self.save(Stage::Save, cx);
        for spi in changed {
            let Some(child) = self.children.get(spi) else {
                continue;
            };
            if matches!(child.state, ChildState::Closed { until } if until <= cx.now) {
                self.forget_child(spi, cx);
                continue;
            }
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
