//! The engine's objects as netlink requests.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_xfrm::constants::*;
use netlink_packet_xfrm::{
    Address, Alg, AlgAead, AlgAuth, EncapTmpl, Id, LifetimeConfig, ReplayEsn, Selector,
    UserPolicyId, UserPolicyInfo, UserSaId, UserSaInfo, UserTemplate, XfrmAttrs, XfrmMessage,
    policy, state,
};

use super::Error;
use super::uplink::Interfaces;
use crate::crypto::{Cipher, Integrity, Protection, SaKeys};
use crate::ike::{
    Direction, EspMode, InterfaceId, KernelOp, Policy, PolicyId, Reqid, Rule, Sa, SaId,
};

const REPLAY_WINDOW: u32 = 1024;
const TAG_BITS: u32 = 128;

/// `None` for an operation that is not xfrm's to carry out.
pub(super) fn operation(
    op: &KernelOp,
    interfaces: &mut Interfaces,
) -> Result<Option<XfrmMessage>, Error> {
    Ok(Some(match op {
        KernelOp::AddSa(new) => XfrmMessage::AddSa(sa(&new.0, &new.1)),
        // The kernel wants keys here, and ignores them.
        KernelOp::MoveSa(moved) => {
            XfrmMessage::UpdateSa(sa(moved, &blank_keys(moved.suite.protection)))
        }
        KernelOp::RemoveSa(id) => XfrmMessage::DeleteSa(sa_id(*id)),
        KernelOp::SetPolicy(new) => XfrmMessage::UpdatePolicy(policy(new)),
        KernelOp::RemovePolicy(id) => XfrmMessage::DeletePolicy(policy_id(*id)),
        KernelOp::SetUplinkBlock(block) => interfaces.set(*block)?,
        KernelOp::RemoveUplinkBlock(block) => interfaces.remove(*block)?,
        KernelOp::SetInterface(_) | KernelOp::RemoveInterface(_) => return Ok(None),
    }))
}

pub(super) fn blank_keys(protection: Protection) -> SaKeys {
    SaKeys {
        cipher: vec![0; protection.cipher().key_len()].into(),
        integrity: vec![0; protection.integrity_key_len()].into(),
    }
}

fn family(address: IpAddr) -> u16 {
    if address.is_ipv4() { AF_INET } else { AF_INET6 }
}

/// Not by the crate's helper, which turns 0.0.0.0/1 into /0.
pub(super) fn selector(source: IpNet, destination: IpNet) -> Selector {
    Selector {
        saddr: Address::from_ip(&source.addr()),
        prefixlen_s: source.prefix_len(),
        daddr: Address::from_ip(&destination.addr()),
        prefixlen_d: destination.prefix_len(),
        family: family(source.addr()),
        ..Selector::default()
    }
}

pub(super) fn policy_selector(id: PolicyId) -> Selector {
    let ports = match id.direction {
        Direction::Out => id.ports,
        Direction::In | Direction::Forward => id.ports.mirrored(),
    };
    let mask = |port| if port == 0 { 0 } else { u16::MAX };
    let all = Selector {
        proto: ports.protocol,
        sport: ports.local,
        sport_mask: mask(ports.local),
        dport: ports.remote,
        dport_mask: mask(ports.remote),
        ..selector(id.source, id.destination)
    };
    // The kernel has ICMP's type and code for ports. Naming the code, which is always zero, keeps these
    // policies apart from Libreswan's for the same purpose.
    id.icmp_type.map_or(all, |kind| Selector {
        proto: libc::IPPROTO_ICMPV6 as u8,
        sport: kind.into(),
        sport_mask: u16::MAX,
        dport_mask: u16::MAX,
        ..all
    })
}

fn interface(id: Option<InterfaceId>) -> Option<XfrmAttrs> {
    id.map(|it| XfrmAttrs::IfId(it.0.get()))
}

pub(super) fn sa_id(id: SaId) -> state::DelGetMessage {
    state::DelGetMessage {
        user_sa_id: UserSaId {
            daddr: Address::from_ip(&id.destination),
            spi: id.spi.0,
            family: family(id.destination),
            proto: IPPROTO_ESP,
        },
        nlas: Vec::new(),
    }
}

pub(super) fn sa(sa: &Sa, keys: &SaKeys) -> state::ModifyMessage {
    let mut nlas = algorithms(sa.suite.protection, keys);
    nlas.extend(interface(sa.interface));
    nlas.extend(sa.encapsulation.map(|ports| {
        XfrmAttrs::EncapsulationTemplate(EncapTmpl {
            encap_type: UDP_ENCAP_ESPINUDP,
            encap_sport: ports.source_port,
            encap_dport: ports.destination_port,
            ..EncapTmpl::default()
        })
    }));
    if sa.inbound || sa.suite.esn {
        // With ESN the kernel insists on a window, even where nothing is received.
        let replay_window = if sa.inbound { REPLAY_WINDOW } else { u32::BITS };
        let bmp_len = replay_window / u32::BITS;
        nlas.push(XfrmAttrs::ReplayStateEsn(ReplayEsn {
            replay_window,
            bmp_len,
            bmp: vec![0; bmp_len as usize],
            ..ReplayEsn::default()
        }));
    }
    let (selector, any_family) = match sa.selector {
        Some((source, destination)) => (selector(source, destination), 0),
        None => (Selector::default(), XFRM_STATE_AF_UNSPEC),
    };
    let user_sa_info = UserSaInfo {
        selector,
        id: Id {
            daddr: Address::from_ip(&sa.id.destination),
            spi: sa.id.spi.0,
            proto: IPPROTO_ESP,
        },
        saddr: Address::from_ip(&sa.source),
        lifetime_cfg: LifetimeConfig {
            soft_packet_limit: sa.soft_packets.unwrap_or(XFRM_INF),

            ..LifetimeConfig::default()
        },
        reqid: sa.reqid.0,
        family: family(sa.id.destination),
        mode: match sa.mode {
            EspMode::Tunnel => XFRM_MODE_TUNNEL,
            EspMode::Transport => XFRM_MODE_TRANSPORT,
        },
        flags: any_family | if sa.suite.esn { XFRM_STATE_ESN } else { 0 },
        ..UserSaInfo::default()
    };
    state::ModifyMessage { user_sa_info, nlas }
}

fn algorithms(protection: Protection, keys: &SaKeys) -> Vec<XfrmAttrs> {
    let bits = |len: usize| len as u32 * 8;
    let alg_key = keys.cipher.expose().to_vec();
    let alg_key_len = bits(alg_key.len());
    let Some(integrity) = protection.integrity() else {
        return vec![XfrmAttrs::EncryptionAlgAead(AlgAead {
            alg_name: name(match protection.cipher() {
                Cipher::ChaCha20Poly1305 => "rfc7539esp(chacha20,poly1305)",
                _ => "rfc4106(gcm(aes))",
            }),
            alg_key_len,
            alg_icv_len: TAG_BITS,
            alg_key,
        })];
    };
    vec![
        XfrmAttrs::EncryptionAlg(Alg {
            alg_name: name("cbc(aes)"),
            alg_key_len,
            alg_key,
        }),
        XfrmAttrs::AuthenticationAlgTrunc(AlgAuth {
            alg_name: name(match integrity {
                Integrity::Sha256 => "hmac(sha256)",
                Integrity::Sha384 => "hmac(sha384)",
                Integrity::Sha512 => "hmac(sha512)",
            }),
            alg_key_len: bits(keys.integrity.expose().len()),
            alg_trunc_len: bits(integrity.checksum_len()),
            alg_key: keys.integrity.expose().to_vec(),
        }),
    ]
}

fn name(text: &str) -> [u8; 64] {
    let mut name = [0; 64];
    name[..text.len()].copy_from_slice(text.as_bytes());
    name
}

fn direction(direction: Direction) -> u8 {
    match direction {
        Direction::In => XFRM_POLICY_IN,
        Direction::Forward => XFRM_POLICY_FWD,
        Direction::Out => XFRM_POLICY_OUT,
    }
}

fn policy_id(id: PolicyId) -> policy::DelGetMessage {
    policy::DelGetMessage {
        user_policy_id: UserPolicyId {
            selector: policy_selector(id),
            index: 0,
            direction: direction(id.direction),
        },
        nlas: Vec::from_iter(interface(id.interface)),
    }
}

fn policy(policy: &Policy) -> policy::ModifyMessage {
    let template = |reqid: Reqid, mode, ends: Option<(IpAddr, IpAddr)>| {
        let address = |ip: Option<IpAddr>| ip.as_ref().map(Address::from_ip);
        let (source, destination) = ends.unzip();
        let template = UserTemplate {
            id: Id {
                daddr: address(destination).unwrap_or_default(),
                spi: 0,
                proto: IPPROTO_ESP,
            },
            family: family(destination.unwrap_or(policy.id.destination.addr())),
            saddr: address(source).unwrap_or_default(),
            reqid: reqid.0,
            mode,
            ..UserTemplate::default()
        };
        (XFRM_POLICY_ALLOW, vec![XfrmAttrs::Template(vec![template])])
    };
    let (action, mut nlas) = match policy.rule {
        Rule::Protect { reqid, tunnel } => template(reqid, XFRM_MODE_TUNNEL, tunnel),
        Rule::Transport { reqid } => template(reqid, XFRM_MODE_TRANSPORT, None),
        Rule::Pass => (XFRM_POLICY_ALLOW, Vec::new()),
        Rule::Block | Rule::Other => (XFRM_POLICY_BLOCK, Vec::new()),
    };
    nlas.extend(interface(policy.id.interface));
    let user_policy_info = UserPolicyInfo {
        selector: policy_selector(policy.id),
        priority: policy.priority,
        direction: direction(policy.id.direction),
        action,
        ..UserPolicyInfo::default()
    };
    policy::ModifyMessage {
        user_policy_info,
        nlas,
    }
}
