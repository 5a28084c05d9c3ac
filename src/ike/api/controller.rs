//! What the engine needs to know of a program that defines connections by command.

use std::time::Duration;

use super::{PeerKey, Time};

/// The habits of the program that adds and deletes connections one at a time, as Submariner's gateway
/// does. The engine knows only that such a program may come back for what it has dropped, and that
/// it may stop leading on this node without saying so.
pub trait Controller {
    /// How long a resumed connection waits to be added again.
    fn time_to_add_after_resume(&self) -> Duration;

    /// How long a deleted connection keeps its tunnel, in case it is added again.
    fn time_to_add_after_delete(&self, peer: &PeerKey) -> Duration;

    /// `defines` tells a call for a connection from one that only asks for the status.
    fn note_call(&mut self, now: Time, defines: bool);

    /// Until when it counts as leading on this node if no further call comes.
    fn leads_until(&self) -> Time;

    /// Whether it has called for so long since `time` that it must have been leading then.
    fn has_led_since(&self, time: Time) -> bool;
}
