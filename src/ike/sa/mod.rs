//! The security associations.

mod child;
mod follow_up;
mod fragments;
mod ike_sa;
mod request;
mod session;

pub use child::{ChildSa, ChildState, EspSa, Meter, Scope, Side};
pub use follow_up::{FollowUp, Promise};
pub use ike_sa::{IkeSa, Opened, Phase, Received};
pub use request::{AuthRequest, ChildRequest, IkeRekeyRequest, Purpose, Request, Rival};
pub use session::{Detected, Fingerprint, Health, Liveness, Outdated, Session, SessionId};
