//! The secrets files, and when a key that they lack counts as withdrawn.

use std::rc::Rc;

use crate::config::{Keys, secrets};
use crate::ike::Time;

#[derive(Default)]
pub(super) struct SecretsFiles {
    patterns: Vec<String>,
    files: secrets::Files,
    /// In a new pod the daemon may resume tunnels before their key is written. The gateway writes
    /// it before its first call, so a reading from a little after that call has every key.
    complete_from: Option<Time>,
    warnings: Vec<String>,
    pub error: Option<String>,
}

impl SecretsFiles {
    pub(super) fn new(patterns: Vec<String>) -> Self {
        Self {
            patterns,
            ..Self::default()
        }
    }

    /// Reads this file in place of the usual ones, unless the command line has named others.
    pub(super) fn replace_default(&mut self, path: &str) {
        if self.patterns == secrets::DEFAULT_PATTERNS {
            self.patterns = vec![glob::Pattern::escape(path)];
        }
    }

    pub(super) fn note_call(&mut self, now: Time) {
        self.complete_from.get_or_insert(now + secrets::GRACE);
    }

    /// Returns whether `keys` changed. After an error they have not.
    pub(super) fn read(&mut self, keys: &mut Keys, now: Time) -> Result<bool, String> {
        let loaded = self
            .files
            .load(&self.patterns, now)
            .map_err(|error| error.to_string());
        self.error = loaded.as_ref().err().cloned();
        let (files, secrets) = loaded?;
        super::warn(&files.warnings(), &mut self.warnings);
        self.files = files;
        let complete = self.is_complete(now);
        let changed = secrets != *keys.secrets || complete != keys.secrets_complete;
        if changed {
            (keys.secrets, keys.secrets_complete) = (Rc::new(secrets), complete);
        }
        Ok(changed)
    }

    /// Whether reading again, unasked, may settle if a key is withdrawn, or get past an error.
    pub(super) fn is_due(&self, keys: &Keys, now: Time) -> bool {
        let unsettled = self.files.any_absent() || self.is_complete(now) != keys.secrets_complete;
        unsettled || self.error.is_some()
    }

    fn is_complete(&self, now: Time) -> bool {
        self.complete_from.is_some_and(|from| from <= now)
    }
}
