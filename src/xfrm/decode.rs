//! The kernel's messages as the engine's objects.
//!
//! Only the needed parts are parsed: the crate's whole-message parsers copy keys to the heap, and
//! panic on a short message.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use netlink_packet_core::{NlaBuffer, NlasIterator};
use netlink_packet_xfrm::constants::*;
use netlink_packet_xfrm::{
    Address, EncapTmpl, UserAcquire, UserExpire, UserMapping, UserPolicyInfo, UserSaInfo,
    UserTemplate, XFRM_USER_ACQUIRE_LEN, XFRM_USER_POLICY_ID_LEN, XFRM_USER_POLICY_INFO_LEN,
    XFRM_USER_SA_INFO_LEN, XFRM_USER_TEMPLATE_LEN,
};

use super::{encode, stamp};
use crate::ike::{
    Direction, Encapsulation, FoundSa, InterfaceId, KernelEvent, POLICY_PRIORITIES, Policy,
    PolicyId, Ports, REQIDS, Reqid, Rule, SaId, Usage,
};
use crate::wire::EspSpi;

fn address(address: Address, family: u16) -> Option<IpAddr> {
    match family {
        AF_INET => Some(address.to_ipv4().into()),
        AF_INET6 => Some(address.to_ipv6().into()),
        _ => None,
    }
}

fn attributes(payload: &[u8], after: usize) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(payload.get(after..).unwrap_or_default()).map_while(Result::ok)
}

/// `None` for a larval SA too, which has no SPI yet.
fn sa_id(info: &UserSaInfo) -> Option<SaId> {
    let destination = address(info.id.daddr, info.family)?;
    (info.id.proto == IPPROTO_ESP && info.id.spi != 0).then_some(SaId {
        spi: EspSpi(info.id.spi),
        destination,
    })
}

/// `None` for an SA that ikeep's policies could never use.
pub(super) fn sa(payload: &[u8]) -> Option<FoundSa> {
    let info = UserSaInfo::parse(payload).ok()?;
    let mut encapsulation = None;
    let (mut keyed, mut sequence) = (false, 0);
    for attribute in attributes(payload, XFRM_USER_SA_INFO_LEN) {
        match attribute.kind() {
            XFRMA_MARK => return None,
            XFRMA_IF_ID if !REQIDS.contains(&info.reqid) => return None,
            XFRMA_ALG_AEAD | XFRMA_ALG_CRYPT => keyed = true,
            // Either has the outbound and the inbound number side by side.
            XFRMA_REPLAY_VAL => sequence = highest_of_two(attribute.value(), 0),
            XFRMA_REPLAY_ESN_VAL => sequence = highest_of_two(attribute.value(), 1),
            XFRMA_ENCAP => {
                let ports = EncapTmpl::parse(attribute.value()).ok()?;
                encapsulation = Some(Encapsulation {
                    source_port: ports.encap_sport,
                    destination_port: ports.encap_dport,
                });
            }
            _ => {}
        }
    }
    (keyed && [XFRM_MODE_TUNNEL, XFRM_MODE_TRANSPORT].contains(&info.mode)).then_some(FoundSa {
        id: sa_id(&info)?,
        source: address(info.saddr, info.family)?,
        reqid: Reqid(info.reqid),
        encapsulation,
        usage: Usage {
            bytes: info.lifetime_cur.bytes,
            packets: info.lifetime_cur.packets,
            sequence,
        },
    })
}

/// The higher of two 32-bit words that follow `skipped` others.
fn highest_of_two(bytes: &[u8], skipped: usize) -> u32 {
    let words = bytes.as_chunks().0.iter().skip(skipped).take(2);
    words.map(|it| u32::from_ne_bytes(*it)).max().unwrap_or(0)
}

fn interface(attribute: &NlaBuffer<&[u8]>) -> Option<InterfaceId> {
    let bytes = attribute
        .value()
        .first_chunk()
        .filter(|_| attribute.kind() == XFRMA_IF_ID)?;
    u32::from_ne_bytes(*bytes).try_into().ok().map(InterfaceId)
}

fn policy_id(info: &UserPolicyInfo, interface: Option<InterfaceId>) -> Option<PolicyId> {
    let found = info.selector;
    let net = |ip, len| IpNet::new(address(ip, found.family)?, len).ok();
    let source = net(found.saddr, found.prefixlen_s)?;
    let destination = net(found.daddr, found.prefixlen_d)?;
    let direction = match info.direction {
        XFRM_POLICY_IN => Direction::In,
        XFRM_POLICY_FWD => Direction::Forward,
        XFRM_POLICY_OUT => Direction::Out,
        // A socket's own policy.
        _ => return None,
    };
    let has_type = i32::from(found.proto) == libc::IPPROTO_ICMPV6 && found.sport_mask != 0;
    let outbound = Ports {
        protocol: found.proto,
        local: found.sport,
        remote: found.dport,
    };
    let id = PolicyId {
        source,
        destination,
        direction,
        interface,
        ports: match direction {
            _ if has_type => Ports::default(),
            Direction::Out => outbound,
            Direction::In | Direction::Forward => outbound.mirrored(),
        },
        icmp_type: u8::try_from(found.sport).ok().filter(|_| has_type),
    };
    // The stamp is no business of the engine's, and its removal must count as a change to look into.
    let is_ours_to_see = found != stamp::selector()
        && (interface.is_none() || POLICY_PRIORITIES.contains(&info.priority));
    (is_ours_to_see && found == encode::policy_selector(id)).then_some(id)
}

/// `None` for a policy that no [`PolicyId`] names.
pub(super) fn policy(payload: &[u8]) -> Option<Policy> {
    policy_with(payload, attributes(payload, XFRM_USER_POLICY_INFO_LEN))
}

/// The notice of a deletion has the policy as one of its attributes.
fn deleted_policy(payload: &[u8]) -> Option<Policy> {
    let all = || attributes(payload, XFRM_USER_POLICY_ID_LEN);
    policy_with(all().find(|it| it.kind() == XFRMA_POLICY)?.value(), all())
}

fn policy_with<'a>(
    info: &[u8],
    attributes: impl Iterator<Item = NlaBuffer<&'a [u8]>>,
) -> Option<Policy> {
    let info = UserPolicyInfo::parse(info).ok()?;
    let (mut rule, mut on) = (Rule::Pass, None);
    for attribute in attributes {
        match attribute.kind() {
            XFRMA_MARK | XFRMA_SEC_CTX => return None,
            XFRMA_IF_ID => on = interface(&attribute),
            XFRMA_POLICY_TYPE if attribute.value().first() != Some(&XFRM_POLICY_TYPE_MAIN) => {
                return None;
            }
            XFRMA_TMPL => rule = protection(attribute.value()).unwrap_or(Rule::Other),
            _ => {}
        }
    }
    let blocks = info.action == XFRM_POLICY_BLOCK;
    Some(Policy {
        id: policy_id(&info, on)?,
        priority: info.priority,
        rule: if blocks { Rule::Block } else { rule },
    })
}

fn protection(templates: &[u8]) -> Option<Rule> {
    let template = UserTemplate::parse(templates).ok()?;
    let source = address(template.saddr, template.family)?;
    let destination = address(template.id.daddr, template.family)?;
    let anywhere = source.is_unspecified() && destination.is_unspecified();
    let plain = templates.len() == XFRM_USER_TEMPLATE_LEN
        && template.id.proto == IPPROTO_ESP
        && template.optional == 0;
    let reqid = Reqid(template.reqid);
    match template.mode {
        XFRM_MODE_TUNNEL if plain => Some(Rule::Protect {
            reqid,
            tunnel: (!anywhere).then_some((source, destination)),
        }),
        XFRM_MODE_TRANSPORT if plain => Some(Rule::Transport { reqid }),
        _ => None,
    }
}

pub(super) fn event(kind: u16, payload: &[u8]) -> Option<KernelEvent> {
    match kind {
        XFRM_MSG_ACQUIRE => {
            let UserAcquire {
                policy, selector, ..
            } = UserAcquire::parse(payload).ok()?;
            let on = attributes(payload, XFRM_USER_ACQUIRE_LEN).find_map(|it| interface(&it));
            let [source, destination] =
                [selector.saddr, selector.daddr].map(|it| address(it, selector.family));
            Some(KernelEvent::Acquire {
                policy: policy_id(&policy, on)?,
                packet: source.zip(destination)?,
            })
        }
        XFRM_MSG_EXPIRE => {
            let expire = UserExpire::parse(payload).ok()?;
            let sa = sa_id(&expire.state)?;
            Some(match expire.hard {
                0 => KernelEvent::Worn(sa),
                _ => KernelEvent::Changed,
            })
        }
        XFRM_MSG_MAPPING => {
            let moved = UserMapping::parse(payload).ok()?;
            let family = moved.id.family;
            Some(KernelEvent::Moved {
                sa: SaId {
                    spi: EspSpi(moved.id.spi),
                    destination: address(moved.id.daddr, family)?,
                },
                from: SocketAddr::new(address(moved.new_saddr, family)?, moved.new_sport),
            })
        }
        XFRM_MSG_DELPOLICY => Some(gone(deleted_policy(payload))),
        XFRM_MSG_UPDPOLICY => Some(gone(policy(payload))),
        XFRM_MSG_FLUSHPOLICY => Some(KernelEvent::PoliciesFlushed),
        _ => Some(KernelEvent::Changed),
    }
}

fn gone(policy: Option<Policy>) -> KernelEvent {
    policy.map_or(KernelEvent::Changed, |it| KernelEvent::PolicyGone(it.id))
}
