//! Policies that drop a pair of subnets' traffic only on its way out of one interface.

use std::net::IpAddr;

use netlink_packet_xfrm::constants::{XFRM_MSG_GETPOLICY, XFRM_POLICY_BLOCK, XFRM_POLICY_OUT};
use netlink_packet_xfrm::{
    LifetimeConfig, Selector, UserPolicyId, UserPolicyInfo, XfrmMessage, policy,
};

use super::{Error, Kernel, encode};
use crate::ike::{POLICY_PRIORITIES, UplinkBlock};

/// Behind every tunnel's policy, ikeep's or Libreswan's.
const PRIORITY: u32 = *POLICY_PRIORITIES.end() + 1;
/// The engine sets a block again every minute. One that it has lost track of ends after this long.
const LIFETIME_SECONDS: u64 = 15 * 60;
/// No interface has this index, so a block for an address that is gone matches nothing.
const NO_INTERFACE: i32 = i32::MAX;

/// This host's addresses with their interfaces, read when they are first needed.
#[derive(Default)]
pub(super) struct Interfaces(Option<Vec<if_addrs::Interface>>);

impl Interfaces {
    fn index(&mut self, address: IpAddr) -> i32 {
        let all = (self.0).get_or_insert_with(|| if_addrs::get_if_addrs().unwrap_or_default());
        let index = all
            .iter()
            .find(|it| it.ip() == address)
            .and_then(|it| it.index);
        index.map_or(NO_INTERFACE, |it| it as i32)
    }

    fn selector(&mut self, block: UplinkBlock) -> Selector {
        Selector {
            ifindex: self.index(block.address),
            ..encode::selector(block.subnets.local, block.subnets.remote)
        }
    }

    pub fn set(&mut self, block: UplinkBlock) -> XfrmMessage {
        let user_policy_info = UserPolicyInfo {
            selector: self.selector(block),
            lifetime_cfg: LifetimeConfig {
                hard_add_expires_seconds: LIFETIME_SECONDS,
                ..LifetimeConfig::default()
            },
            priority: PRIORITY,
            direction: XFRM_POLICY_OUT,
            action: XFRM_POLICY_BLOCK,
            ..UserPolicyInfo::default()
        };
        XfrmMessage::UpdatePolicy(policy::ModifyMessage {
            user_policy_info,
            nlas: Vec::new(),
        })
    }

    pub fn remove(&mut self, block: UplinkBlock) -> XfrmMessage {
        removal(self.selector(block))
    }
}

fn removal(selector: Selector) -> XfrmMessage {
    XfrmMessage::DeletePolicy(policy::DelGetMessage {
        user_policy_id: UserPolicyId {
            selector,
            index: 0,
            direction: XFRM_POLICY_OUT,
        },
        nlas: Vec::new(),
    })
}

impl Kernel {
    /// Removes all uplink blocks, also those that an earlier process left behind.
    pub fn remove_uplink_blocks(&mut self) -> Result<(), Error> {
        let mut found = Vec::new();
        self.requests.dump(XFRM_MSG_GETPOLICY, |entry| {
            let ours = |it: &UserPolicyInfo| it.priority == PRIORITY && it.selector.ifindex != 0;
            found.extend(UserPolicyInfo::parse(entry).ok().filter(ours));
        })?;
        (found.into_iter()).try_for_each(|it| self.requests.ask(removal(it.selector)).map(drop))
    }
}
