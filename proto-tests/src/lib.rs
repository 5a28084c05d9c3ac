//! Test tools for ikeep.
