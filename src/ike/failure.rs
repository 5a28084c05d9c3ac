//! A failure that is remembered for the status.

use super::context::Context;
use super::{Cause, EventKind};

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
