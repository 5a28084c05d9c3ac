//! ikeep
