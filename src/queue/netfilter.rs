//! An nftables table that diverts ESP by its SPI, and the queues in which the packets then wait.
//!
//! Each SPI has a queue of its own, so that one verdict lets its packets go, in order and unread.

use std::{fs, io};

use libc::*;
use rustix::rand::{GetRandomFlags, getrandom};

use super::netlink::{Socket, number, request};
use crate::net::attributes::{Attribute, bytes, nested, text};
use crate::wire::EspSpi;

/// Packets in one queue. Further ones go on at once, as they would without it.
const QUEUE_LEN: i32 = 1024;
/// Queues are numbered from a random start above this, far from the numbers that people choose.
const HIGH_QUEUES: u16 = 0x8000;
const CHAIN: &str = "overtakers";
/// Behind every firewall, which so sees each packet once and when it arrives.
const PRIORITY: i32 = i32::MAX - 1;

// From linux/netfilter/nf_tables.h, where the libc crate lacks them.
const NFT_TABLE_F_OWNER: i32 = 2;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_META_DREG: u16 = 1;
const NFTA_META_KEY: u16 = 2;
const NFTA_CMP_SREG: u16 = 1;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_PAYLOAD_DREG: u16 = 1;
const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_PAYLOAD_LEN: u16 = 4;
const NFTA_QUEUE_NUM: u16 = 1;
const NFTA_QUEUE_FLAGS: u16 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Queue {
    pub spi: EspSpi,
    number: u16,
}

/// The kernel removes the table and the queues when this is dropped or the process dies. No other
/// program can change the table, and `nft flush ruleset` passes it over.
pub struct Netfilter {
    socket: Socket,
    table: String,
    last_queue: u16,
    /// How many queues the chain has rules for, those that have ended included.
    diverted: usize,
}

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        // When a hook is removed, as ours will be, Linux drops the packets in everyone's queues.
        if fs::read("/proc/net/netfilter/nfnetlink_queue").is_ok_and(|list| !list.is_empty()) {
            return Err(io::Error::other(
                "another program uses netfilter queues, and would lose packets by it",
            ));
        }
        let mut random = [0; 4];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let random = u32::from_ne_bytes(random);
        // A saved ruleset may have caught an earlier table, and would not load if that name were taken.
        let table = format!("ikeep-{random:08x}");
        let hook = [
            number(NFTA_HOOK_HOOKNUM, NF_INET_LOCAL_IN),
            number(NFTA_HOOK_PRIORITY, PRIORITY),
        ];
        let owned = [
            text(NFTA_TABLE_NAME, &table),
            number(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER),
        ];
        let chain = [
            text(NFTA_CHAIN_TABLE, &table),
            text(NFTA_CHAIN_NAME, CHAIN),
            text(NFTA_CHAIN_TYPE, "filter"),
            nested(NFTA_CHAIN_HOOK, &hook),
        ];
        let netfilter = Self {
            socket: Socket::open().map_err(needs("nfnetlink"))?,
            table,
            last_queue: random as u16,
            diverted: 0,
        };
        let changes = vec![
            change(NFT_MSG_NEWTABLE, NLM_F_CREATE | NLM_F_EXCL, &owned),
            change(NFT_MSG_NEWCHAIN, NLM_F_CREATE, &chain),
        ];
        (netfilter.commit(changes)).map_err(needs("nf_tables of Linux 5.12 or later"))?;
        Ok(netfilter)
    }

    pub fn add_queue(&mut self, spi: EspSpi) -> io::Result<Queue> {
        self.last_queue = self.last_queue.wrapping_add(1) | HIGH_QUEUES;
        let queue = Queue {
            spi,
            number: self.last_queue,
        };
        // Without the second flag, the kernel would split the packets that it has merged.
        let flags = NFQA_CFG_F_FAIL_OPEN | NFQA_CFG_F_GSO;
        let bind = queue.configure(&[
            command(NFQNL_CFG_CMD_BIND),
            bytes(NFQA_CFG_PARAMS as u16, [0, 0, 0, 0, NFQNL_COPY_META as u8]),
            number(NFQA_CFG_QUEUE_MAXLEN as u16, QUEUE_LEN),
            number(NFQA_CFG_MASK as u16, flags),
            number(NFQA_CFG_FLAGS as u16, flags),
        ]);
        (self.socket.send(&[bind])).map_err(needs("nfnetlink_queue"))?;
        Ok(queue)
    }

    /// Adds the rules for the last of these queues. Where the rules of ended queues would outnumber
    /// theirs, it replaces all rules.
    pub fn divert(&mut self, queues: impl ExactSizeIterator<Item = Queue>) -> io::Result<()> {
        let chain = [
            text(NFTA_RULE_TABLE, &self.table),
            text(NFTA_RULE_CHAIN, CHAIN),
        ];
        let (count, replaces) = (queues.len(), self.diverted >= 2 * queues.len());
        self.diverted = if replaces { count } else { self.diverted + 1 };
        let mut changes = Vec::from_iter(replaces.then(|| change(NFT_MSG_DELRULE, 0, &chain)));
        for queue in queues.skip(if replaces { 0 } else { count.saturating_sub(1) }) {
            // The SPI is the first word of ESP, which may follow a UDP header (RFC 3948).
            for (protocol, offset) in [(IPPROTO_ESP, 0), (IPPROTO_UDP, 8)] {
                let rule = [&chain[..], &[queue.rule(protocol, offset)]].concat();
                changes.push(change(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, &rule));
            }
        }
        self.commit(changes).map_err(needs("nft_queue"))
    }

    /// Lets the queue's packets go on. Its rules can stay: without a queue they do nothing.
    pub fn remove_queue(&self, queue: Queue) {
        // Most go while newer ones still line up behind them. Then the queue takes no more, so that
        // it is empty when it ends. The kernel refuses a verdict on an empty queue, which is no fault.
        let _ = self.socket.send(&[
            queue.accept_all(),
            queue.configure(&[number(NFQA_CFG_QUEUE_MAXLEN as u16, 0)]),
            queue.accept_all(),
            queue.configure(&[command(NFQNL_CFG_CMD_UNBIND)]),
        ]);
    }

    fn commit(&self, mut changes: Vec<Vec<u8>>) -> io::Result<()> {
        let subject = (AF_UNSPEC, NFNL_SUBSYS_NFTABLES as u16);
        let bracket = |kind| request((NFNL_SUBSYS_NONE, kind), 0, subject, &[]);
        changes.insert(0, bracket(NFNL_MSG_BATCH_BEGIN));
        changes.push(bracket(NFNL_MSG_BATCH_END));
        self.socket.send(&changes)
    }
}

impl Queue {
    fn request(self, kind: i32, attributes: &[Attribute]) -> Vec<u8> {
        let subject = (AF_UNSPEC, self.number);
        request((NFNL_SUBSYS_QUEUE, kind), 0, subject, attributes)
    }

    fn configure(self, settings: &[Attribute]) -> Vec<u8> {
        self.request(NFQNL_MSG_CONFIG, settings)
    }

    /// The verdict is for all packets up to an ID, and a queue numbers its packets from 1.
    fn accept_all(self) -> Vec<u8> {
        let verdict = [NF_ACCEPT, i32::MAX].map(i32::to_be_bytes).concat();
        let verdict = bytes(NFQA_VERDICT_HDR as u16, verdict);
        self.request(NFQNL_MSG_VERDICT_BATCH, &[verdict])
    }

    /// In nft's words: `meta l4proto PROTOCOL @th,OFFSET,32 SPI queue flags bypass to NUMBER`.
    fn rule(self, protocol: i32, offset: i32) -> Attribute {
        let load_protocol = [
            number(NFTA_META_DREG, NFT_REG_1),
            number(NFTA_META_KEY, NFT_META_L4PROTO),
        ];
        let load_spi = [
            number(NFTA_PAYLOAD_DREG, NFT_REG_1),
            number(NFTA_PAYLOAD_BASE, NFT_PAYLOAD_TRANSPORT_HEADER),
            number(NFTA_PAYLOAD_OFFSET, offset),
            number(NFTA_PAYLOAD_LEN, 4),
        ];
        let enqueue = [
            bytes(NFTA_QUEUE_NUM, self.number.to_be_bytes()),
            bytes(
                NFTA_QUEUE_FLAGS,
                (NFT_QUEUE_FLAG_BYPASS as u16).to_be_bytes(),
            ),
        ];
        let expressions = [
            expression("meta", &load_protocol),
            equals(&[protocol as u8]),
            expression("payload", &load_spi),
            equals(&self.spi.0.to_be_bytes()),
            expression("queue", &enqueue),
        ];
        nested(NFTA_RULE_EXPRESSIONS, &expressions)
    }
}

fn change(kind: i32, flags: i32, attributes: &[Attribute]) -> Vec<u8> {
    let kind = (NFNL_SUBSYS_NFTABLES, kind);
    request(kind, flags as u16, (NFPROTO_INET, 0), attributes)
}

fn command(command: i32) -> Attribute {
    bytes(NFQA_CFG_CMD as u16, [command as u8, 0, 0, 0])
}

fn expression(name: &str, data: &[Attribute]) -> Attribute {
    let parts = [text(NFTA_EXPR_NAME, name), nested(NFTA_EXPR_DATA, data)];
    nested(NFTA_LIST_ELEM, &parts)
}

/// Ends the rule unless what was last loaded has this value.
fn equals(value: &[u8]) -> Attribute {
    let comparison = [
        number(NFTA_CMP_SREG, NFT_REG_1),
        number(NFTA_CMP_OP, NFT_CMP_EQ),
        nested(NFTA_CMP_DATA, &[bytes(NFTA_DATA_VALUE, value)]),
    ];
    expression("cmp", &comparison)
}

fn needs(feature: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("it needs the kernel's {feature}: {error}"))
}
