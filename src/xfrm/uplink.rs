//! Policies that drop a pair of subnets' traffic only on its way out of one interface.

use netlink_packet_xfrm::constants::{XFRM_MSG_GETPOLICY, XFRM_POLICY_BLOCK, XFRM_POLICY_OUT};
use netlink_packet_xfrm::{
    LifetimeConfig, Selector, UserPolicyId, UserPolicyInfo, XfrmMessage, policy,
};

use rustix::io::Errno;

use super::{Error, Kernel, encode};
use crate::ike::{Direction, POLICY_PRIORITIES, PolicyId, UplinkBlock};

/// Behind every tunnel's policy, ikeep's or Libreswan's.
const PRIORITY: u32 = *POLICY_PRIORITIES.end() + 1;
/// The engine sets a block again every minute. One that it has lost track of ends after this long.
const LIFETIME_SECONDS: u64 = 15 * 60;

/// This host's addresses with their interfaces, read when they are first needed.
#[derive(Default)]
pub(super) struct Interfaces(Option<Vec<if_addrs::Interface>>);

impl Interfaces {
    fn selector(&mut self, block: UplinkBlock) -> Result<Selector, Error> {
        let all = match &mut self.0 {
            Some(all) => all,
            unread => unread.insert(if_addrs::get_if_addrs()?),
        };
        let index = (all.iter().find(|it| it.ip() == block.address)).and_then(|it| it.index);
        Ok(Selector {
            ifindex: index.ok_or(Errno::ADDRNOTAVAIL)? as i32,
            ..encode::policy_selector(PolicyId::new(block.subnets, Direction::Out))
        })
    }

    pub fn set(&mut self, block: UplinkBlock) -> Result<XfrmMessage, Error> {
        let user_policy_info = UserPolicyInfo {
            selector: self.selector(block)?,
            lifetime_cfg: LifetimeConfig {
                hard_add_expires_seconds: LIFETIME_SECONDS,
                ..LifetimeConfig::default()
            },
            priority: PRIORITY,
            direction: XFRM_POLICY_OUT,
            action: XFRM_POLICY_BLOCK,
            ..UserPolicyInfo::default()
        };
        Ok(XfrmMessage::UpdatePolicy(policy::ModifyMessage {
            user_policy_info,
            nlas: Vec::new(),
        }))
    }

    pub fn remove(&mut self, block: UplinkBlock) -> Result<XfrmMessage, Error> {
        self.selector(block).map(removal)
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
