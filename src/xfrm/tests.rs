//! Requests and dumps share their layout, so each is the other's check. The interop tests show
//! that the kernel agrees.

use netlink_packet_core::Emitable;
use netlink_packet_xfrm::constants::*;
use netlink_packet_xfrm::{XfrmAttrs, XfrmMessage};

use super::{decode, encode, hashing};
use crate::crypto::{Cipher, EspSuite, Integrity, Protection};
use crate::ike::*;
use crate::wire::EspSpi;

fn bytes(message: &XfrmMessage) -> Vec<u8> {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    bytes
}

fn policy(source: &str, destination: &str, rule: Rule) -> Policy {
    let subnets = Subnets::new(destination.parse().unwrap(), source.parse().unwrap());
    let id = PolicyId::new(subnets, Direction::Forward);
    let priority = 9;
    Policy { id, priority, rule }
}

fn operation(op: &KernelOp) -> XfrmMessage {
    encode::operation(op, &mut Default::default())
        .unwrap()
        .unwrap()
}

fn sa() -> Sa {
    Sa {
        id: SaId {
            spi: EspSpi(0x0102_0304),
            destination: "2001:db8::1".parse().unwrap(),
        },
        source: "2001:db8::2".parse().unwrap(),
        inbound: true,
        reqid: Reqid(5),
        mode: Default::default(),
        suite: EspSuite {
            protection: Protection::new(Cipher::Aes128Cbc, Some(Integrity::Sha384)).unwrap(),
            group: None,
            esn: true,
            kem: None,
        },
        encapsulation: Some(Encapsulation {
            source_port: 4500,
            destination_port: 61000,
        }),
        selector: None,
        interface: None,
        soft_packets: None,
    }
}

fn request() -> XfrmMessage {
    operation(&KernelOp::MoveSa(Box::new(sa())))
}

#[test]
fn policies_read_back_as_they_were_written() {
    let reqid = Reqid(5);
    let across_families = Some((sa().source, sa().id.destination));
    let protect = |tunnel| Rule::Protect { reqid, tunnel };
    for rule in [
        Rule::Block,
        Rule::Pass,
        protect(None),
        protect(across_families),
    ] {
        for (source, destination) in [("0.0.0.0/1", "10.0.0.0/8"), ("::/0", "fd00::1/128")] {
            let policy = policy(source, destination, rule);
            let written = bytes(&operation(&KernelOp::SetPolicy(policy)));
            assert_eq!(decode::policy(&written), Some(policy));
        }
    }
}

#[test]
fn an_sa_reads_back_as_it_was_written() {
    let (found, sa) = (decode::sa(&bytes(&request())).unwrap(), sa());
    assert_eq!(
        (found.id, found.source, found.reqid, found.encapsulation),
        (sa.id, sa.source, sa.reqid, sa.encapsulation)
    );
}

#[test]
fn objects_of_an_interface_or_a_single_port_are_not_ours_to_see() {
    let XfrmMessage::UpdateSa(mut sa) = request() else {
        panic!("not an update");
    };
    sa.nlas.push(XfrmAttrs::IfId(3));
    assert_eq!(decode::sa(&bytes(&XfrmMessage::AddSa(sa))), None);

    let op = KernelOp::SetPolicy(policy("10.1.0.0/16", "10.2.0.0/16", Rule::Block));
    let XfrmMessage::UpdatePolicy(mut policy) = operation(&op) else {
        panic!("not an update");
    };
    policy.user_policy_info.selector.dport = 22;
    assert_eq!(
        decode::policy(&bytes(&XfrmMessage::AddPolicy(policy))),
        None
    );
}

#[test]
fn a_message_cut_short_names_nothing() {
    let whole = bytes(&request());
    for len in 0..whole.len() {
        let cut = &whole[..len];
        assert!(decode::sa(cut).is_none_or(|found| found.id == sa().id));
        for kind in [XFRM_MSG_ACQUIRE, XFRM_MSG_EXPIRE, XFRM_MSG_MAPPING] {
            let (event, policy) = (decode::event(kind, cut), decode::policy(cut));
            assert!(len >= 64 || (event, policy) == (None, None));
        }
    }
}

#[test]
fn thresholds_stay_if_lower_ones_would_chain_other_policies() {
    let outbound = |source: &str, destination: String, priority| {
        let mut policy = policy(source, &destination, Rule::Block);
        (policy.id.direction, policy.priority) = (Direction::Out, priority);
        policy
    };
    let ours = (0..1000).map(|n| {
        outbound(
            "fd00::/48",
            format!("fd01:{n:x}::/64"),
            *POLICY_PRIORITIES.end(),
        )
    });
    let theirs = (0..17).map(|n| outbound("fd00::1/128", format!("fd02::{n:x}/128"), 1));
    let policies: Vec<_> = ours.chain(theirs).collect();
    assert_eq!(hashing::best(&policies[..1016], false), (48, 64));
    assert_eq!(hashing::best(&policies, false), (128, 128));
    assert_eq!(hashing::best(&policies, true), (32, 32));
}
