//! The error for a state that the engine should never be in.

use std::panic::Location;

/// Something is missing that the engine's own records promise, such as the session of a child in
/// use. It is a bug in ikeep, and never a matter of bad input. The handler that meets it stops, the
/// engine reports it and carries on, and the tests fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("internal inconsistency at {0}; this is a bug in ikeep, so please report it")]
pub struct Inconsistency(&'static Location<'static>);

pub(in crate::ike) type Checked<T = ()> = Result<T, Inconsistency>;

pub(in crate::ike) trait Required<T> {
    /// Says that the value has to be there. The error names the calling line.
    fn required(self) -> Checked<T>;
}

impl<T> Required<T> for Option<T> {
    #[track_caller]
    fn required(self) -> Checked<T> {
        self.ok_or(Inconsistency(Location::caller()))
    }
}
