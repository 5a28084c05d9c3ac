//! ikeep against real peers, with real ESP. See docs/testing.md.

mod instruments;
