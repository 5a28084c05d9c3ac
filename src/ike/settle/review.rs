//! Whether a session would still be made with the keys, the CAs and the settings of today.

use crate::ike::context::{Context, OrReport};
use crate::ike::peer::Peer;
use crate::ike::proposals::IkeTerms;
use crate::ike::sa::{Fingerprint, SessionId};
use crate::ike::timers::Wake;
use crate::ike::{Cause, Checked, EventKind, Required};
use crate::pki::Flaw;

impl Peer {
    pub fn review_sessions(&mut self, cx: &mut Context) {
        for id in self.sessions.ids() {
            self.review(id, cx).or_report(cx);
        }
    }

    /// Reviews a session when its peer's certificate expires. That takes no keys, so a standby does it too.
    pub(super) fn watch_expiry(
        &mut self,
        id: SessionId,
        wake: &mut Wake,
        cx: &mut Context,
    ) -> Checked {
        let trusted = (self.sessions.row(id)?.certified.as_ref()).filter(|it| it.flaw.is_none());
        match trusted.is_some_and(|it| wake.due(cx.time_after(it.expires))) {
            true => self.review(id, cx),
            false => Ok(()),
        }
    }

    fn review(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        let Some(suite) = self.sessions.row(id)?.current().map(|sa| sa.suite) else {
            return Ok(());
        };
        self.review_certificate(id, cx)?;
        let session = self.sessions.row(id)?;
        let (before, mut outdated) = (session.outdated, session.outdated);
        outdated.settings = session.transport != self.settings.transport()
            || !IkeTerms::new(&self.settings.proposals).allows(suite);
        let flaw = session.certified.as_ref().and_then(|it| it.flaw.clone());
        outdated.certificate = flaw.is_some();
        if self.certificates(cx).is_some() {
            outdated.psk = session.certified.is_none();
        } else if let Some(psk) = self.psk(&session.local_id, cx) {
            outdated.psk = !session.fingerprint.matches(psk.expose());
        } else if let Some(keyring) = cx.keyring.as_ref().filter(|_| session.certified.is_none()) {
            outdated.psk |= keyring.is_withdrawn(&session.local_id, &self.key);
        }
        let any = outdated.psk || outdated.certificate || outdated.settings || outdated.failing;
        outdated.since = any.then(|| outdated.since.unwrap_or(cx.now));
        if outdated == before {
            return Ok(());
        }
        self.sessions.edit(id)?.outdated = outdated;
        if outdated.psk && !before.psk {
            self.report(EventKind::PskChanged, cx);
        }
        if let Some(flaw) = flaw.filter(|_| !before.certificate) {
            let ends_in = outdated.deadline().map(|it| it.since(cx.now));
            self.report(
                EventKind::Failed(Cause::PeerCertificate { flaw, ends_in }),
                cx,
            );
        }
        self.initiator.forget_failures();
        self.unsettle_all();
        Ok(())
    }

    /// Judges the peer's chain again if what is trusted has changed since it last passed.
    fn review_certificate(&mut self, id: SessionId, cx: &mut Context) -> Checked {
        let session = self.sessions.row(id)?;
        let Some(certified) = &session.certified else {
            return Ok(());
        };
        let now = cx.wall_time(cx.now);
        let expired = (now > certified.expires).then_some(Flaw::Expired {
            at: certified.expires,
            now,
        });
        let is_withdrawn = || {
            (cx.keyring.as_ref()).is_some_and(|it| it.is_distrusted(&session.local_id, &self.key))
        };
        let flaw = match self.certificates(cx).cloned() {
            Some(it) if session.fingerprint.matches(&it.trust.digest) => expired,
            Some(it) => match it.trust.validate(&certified.chain, now) {
                Ok((_, expires)) => {
                    let session = self.sessions.edit(id)?;
                    session.fingerprint = Fingerprint::new(&it.trust.digest, cx.random.as_mut());
                    session.certified.as_mut().required()?.expires = expires;
                    None
                }
                // The chain was valid before, so it is our clock that has gone back.
                Err(Flaw::NotYetValid { .. }) => certified.flaw.clone(),
                Err(flaw) => Some(flaw),
            },
            None if is_withdrawn() => Some(Flaw::Distrusted),
            None => certified.flaw.clone().or(expired),
        };
        self.sessions
            .edit_unsaved(id)?
            .certified
            .as_mut()
            .required()?
            .flaw = flaw;
        Ok(())
    }
}
