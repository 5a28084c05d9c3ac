//! ikeep against real peers, with real ESP. See docs/testing.md.

mod accidents;
mod calls;
mod collisions;
mod config;
mod crashes;
mod daemon;
mod failover;
mod failures;
mod flood;
mod instruments;
mod mixups;
mod modes;
mod nat;
mod negotiation;
mod netlink;
mod operator;
mod outages;
mod rekeys;
mod repair;
mod restart;
mod rotation;
mod standby;
mod state;
mod suites;
mod support;
mod topology;
