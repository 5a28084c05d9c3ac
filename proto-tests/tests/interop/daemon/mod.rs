//! The daemon's own accidents: a stalled log, a hang, a slow resolver, and files that vanish.
