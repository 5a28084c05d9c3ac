//! Failures that are remembered for the status.

use std::net::SocketAddr;

use super::context::Context;
use super::{Cause, EventKind, Time, timing};

/// The last failure, remembered so that retries do not fill the log.
#[derive(Debug, Default)]
pub struct LastFailure(Option<Box<Cause>>);

impl LastFailure {
    pub fn note(&mut self, cause: Cause, name: Option<&str>, cx: &mut Context) {
        if self.cause().is_none_or(|old| old.label() != cause.label()) {
            cx.out.report(name, EventKind::Failed(cause.clone()));
        }
        self.0 = Some(Box::new(cause));
    }

    pub fn cause(&self) -> Option<&Cause> {
        self.0.as_deref()
    }

    pub fn clear(&mut self) {
        self.0 = None;
    }
}

/// What has gone wrong with a peer as a whole.
#[derive(Default)]
pub struct Failures {
    /// Why there is no working IKE SA.
    ike_sa: LastFailure,
    /// Why we refused a child that matches none of the tunnels.
    refused_child: LastFailure,
    /// Why we turned away the last caller that may have been this peer.
    refused_caller: LastFailure,
    /// When this host last refused to send it a message, and why.
    unsent: Option<Box<(Time, Cause)>>,
}

impl Failures {
    pub fn note_ike_sa(&mut self, cause: Cause, name: Option<&str>, cx: &mut Context) {
        self.ike_sa.note(cause, name, cx);
    }

    pub fn note_refused_child(&mut self, cause: Cause, name: Option<&str>, cx: &mut Context) {
        self.refused_child.note(cause, name, cx);
    }

    pub fn note_refused_caller(&mut self, cause: Cause, name: Option<&str>, cx: &mut Context) {
        (self.refused_caller).note(Cause::Caller(Box::new(cause)), name, cx);
    }

    pub fn note_unsent(&mut self, cause: Cause, now: Time) {
        self.unsent = Some(Box::new((now, cause)));
    }

    pub fn on_ike_sa_working(&mut self) {
        self.ike_sa.clear();
    }

    pub fn on_authenticated(&mut self) {
        self.ike_sa.clear();
        self.refused_caller.clear();
    }

    /// The child that was refused may have a tunnel now.
    pub fn on_tunnel_defined(&mut self) {
        self.refused_child.clear();
    }

    pub fn of_ike_sa(&self) -> Option<&Cause> {
        self.ike_sa.cause()
    }

    /// Why we refused what may have been meant for a tunnel that has no child.
    pub fn refusal(&self) -> Option<&Cause> {
        self.refused_child.cause().or(self.refused_caller.cause())
    }

    /// Why messages to the peer are not getting out, if the last one did not.
    pub fn of_sending(&self, now: Time) -> Option<&Cause> {
        let (at, cause) = self.unsent.as_deref()?;
        (now.since(*at) <= timing::MAX_RETRANSMIT + timing::FIRST_RETRANSMIT).then_some(cause)
    }

    /// Why a request has no answer.
    pub fn silence(&self, remote: SocketAddr, now: Time) -> Cause {
        (self.of_sending(now).cloned()).unwrap_or(Cause::NoAnswer { remote })
    }
}
