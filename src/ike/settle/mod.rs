//! From a peer's facts to what they call for. It runs after every input that touched the peer,
//! and looks only at the tunnels that the input touched.

mod bundle;
mod claim;
mod connect;
mod duplicates;
mod liveness;
mod plan;
mod review;
mod session;
mod tunnel;

use super::agenda::free_if_empty;
use super::context::{Context, OrReport};
use super::exchange::Neighbours;
use super::limits;
use super::outbox::Stage;
use super::peer::Peer;
use super::sa::{EspSa, Session, Side};
use super::timers::Wake;
use crate::wire::EspSpi;

impl Peer {
    pub fn settle(&mut self, neighbours: Neighbours<'_>, cx: &mut Context) {
        let mut wake = loop {
            let mut wake = Wake::new(cx.now);
            for id in self.sessions.ids() {
                self.check_liveness(id, &mut wake, cx).or_report(cx);
            }
            while let Some(tunnel_id) = self.agenda.next_unsettled() {
                self.settle_tunnel(tunnel_id, cx).or_report(cx);
            }
            for id in self.sessions.ids() {
                self.settle_session(id, &mut wake, cx).or_report(cx);
            }
            self.connect(neighbours, &mut wake, cx).or_report(cx);
            if self.agenda.is_settled() {
                break wake;
            }
        };
        self.sessions
            .edit_all_unsaved()
            .for_each(|session| session.transmit(&mut wake, cx));
        let spent = self.children.end_lingering(
            limits::LINGERING_CHILDREN + 2 * self.tunnels.len(),
            &mut wake,
            cx,
        );
        self.agenda.sleep(self.id, wake, &mut cx.timers);
        self.commit(spent, cx);
        for Session { pending, .. } in self.sessions.edit_all_unsaved() {
            free_if_empty(&mut pending.deletes);
            free_if_empty(&mut pending.rekeys);
            free_if_empty(&mut pending.creates);
        }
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
                    .is_some_and(|child| matches!(child.esp_sa(side), EspSa::Installing(_)))
                    && let Ok(child) = self.children.edit(spi)
                {
                    *child.esp_sa_mut(side) = EspSa::Installed;
                }
            }
        }
        self.save(Stage::Confirm, cx);
    }
}
