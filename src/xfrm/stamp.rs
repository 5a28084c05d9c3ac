//! A value kept in the kernel, which lasts exactly as long as the SAs' namespace and boot.

use std::net::Ipv6Addr;

use ipnet::IpNet;
use netlink_packet_xfrm::constants::{XFRM_POLICY_ALLOW, XFRM_POLICY_FWD};
use netlink_packet_xfrm::{
    LifetimeConfig, Selector, UserPolicyId, UserPolicyInfo, XfrmMessage, policy,
};
use rustix::io::Errno;

use super::{Error, Kernel, encode};

/// From the discard prefix (RFC 6666), so the policy matches no real packet.
const ADDRESS: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0x69, 0x6b65, 0x6570);
/// For experiments (RFC 3692).
const PROTOCOL: u8 = 253;

/// Says which state directory is current. It is held as the soft byte limit of an inert policy.
pub type Stamp = u64;

pub(super) fn selector() -> Selector {
    let host = IpNet::V6(ADDRESS.into());
    Selector {
        proto: PROTOCOL,
        ..encode::selector(host, host)
    }
}

fn id() -> policy::DelGetMessage {
    policy::DelGetMessage {
        user_policy_id: UserPolicyId {
            selector: selector(),
            index: 0,
            direction: XFRM_POLICY_FWD,
        },
        nlas: Vec::new(),
    }
}

impl Kernel {
    pub fn stamp(&mut self) -> Result<Option<Stamp>, Error> {
        match self.requests.ask(XfrmMessage::GetPolicy(id())) {
            Ok(reply) => UserPolicyInfo::parse(&reply)
                .map(|info| Some(info.lifetime_cfg.soft_byte_limit))
                .map_err(|_| Errno::BADMSG.into()),
            Err(error) if error.errno == Errno::NOENT => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Replaces the stamp in one step, or removes it.
    pub fn set_stamp(&mut self, stamp: Option<Stamp>) -> Result<(), Error> {
        let Some(stamp) = stamp else {
            return match self.requests.ask(XfrmMessage::DeletePolicy(id())) {
                Err(error) if error.errno != Errno::NOENT => Err(error),
                _ => Ok(()),
            };
        };
        let user_policy_info = UserPolicyInfo {
            selector: selector(),
            lifetime_cfg: LifetimeConfig {
                soft_byte_limit: stamp,
                ..LifetimeConfig::default()
            },
            priority: u32::MAX,
            direction: XFRM_POLICY_FWD,
            action: XFRM_POLICY_ALLOW,
            ..UserPolicyInfo::default()
        };
        let request = XfrmMessage::UpdatePolicy(policy::ModifyMessage {
            user_policy_info,
            nlas: Vec::new(),
        });
        self.requests.ask(request).map(drop)
    }
}
