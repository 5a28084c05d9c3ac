//! The security associations.

mod child;
mod fragments;
mod ike_sa;
mod lineage;
mod request;

pub use child::{ChildSa, ChildState, Half, Meter, Scope, Side};
pub use ike_sa::{IkeSa, Phase, Received};
pub use lineage::{Fingerprint, Health, Lineage, LineageId, Outdated, Traits, Watch};
pub use request::{AuthRequest, ChildRequest, IkeRekeyRequest, Purpose, Request, Rival};
