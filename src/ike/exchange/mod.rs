//! The exchanges of RFC 7296 from IKE_AUTH on. A handler checks everything before it changes anything.

mod auth;
mod child;
mod child_answer;
mod child_refusal;
mod child_request;
mod cross_check;
mod deferral;
mod dispatch;
mod follow_up;
mod informational;
mod initial_contact;
mod rekey_ike;

pub use initial_contact::Neighbours;
