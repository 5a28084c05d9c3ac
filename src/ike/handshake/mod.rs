//! IKE_SA_INIT and IKE_INTERMEDIATE in both roles, up to the IKE_AUTH message. None of it is saved or
//! touches the kernel, because nobody has proved who they are yet.

mod caller;
mod half_open;
mod init_request;
mod initiator;
mod intermediate;
mod keys;
mod proof;
mod responder;

pub use caller::Caller;
pub use initiator::{Initiator, Progress};
pub use keys::Handshake;
pub use proof::Proof;
pub use responder::{InitTerms, Responder};
