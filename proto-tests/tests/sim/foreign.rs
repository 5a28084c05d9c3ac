//! Stories against the models of other daemons.
