//! A bridge that passes IKE only as the test says, to lose and reorder real peers' messages.

use super::capture::packet_socket;
use super::process::{Place, Run, note};
use super::{Capture, Ike, PATIENCE};
use nix::sys::socket::{LinkAddr, MsgFlags, sendto};
use std::os::fd::{AsRawFd, OwnedFd};

/// While it lives, the bridge drops IKE that has the non-ESP marker. ESP flows on.
pub struct Intercept {
    capture: Capture,
    socket: OwnedFd,
    bridge: LinkAddr,
}

fn nft(rules: &str) {
    Run::new(Place::Bridge, "nft -f -").input(rules).ok();
}

impl Intercept {
    pub(super) fn start() -> Self {
        let bridge = nix::ifaddrs::getifaddrs()
            .unwrap()
            .filter(|interface| interface.interface_name == "br0")
            .find_map(|interface| interface.address?.as_link_addr().copied())
            .unwrap();
        nft("table bridge intercept { chain ike {
               type filter hook forward priority filter; ip protocol udp @th,64,32 0 drop; }; }");
        Self {
            capture: Capture::start(),
            socket: packet_socket(),
            bridge,
        }
    }

    /// Waits for the first message since the start that is `wanted`. It is not delivered.
    #[track_caller]
    pub fn catch(&self, what: &str, wanted: impl Fn(&Ike) -> bool) -> Ike {
        self.capture.wait_for(what, PATIENCE, wanted)
    }

    /// Waits until the sender has repeated a caught message, and returns that copy.
    #[track_caller]
    pub fn catch_repeat(&self, first: &Ike) -> Ike {
        self.catch("a repeat", |it| it.bytes == first.bytes && it.at > first.at)
    }

    /// Lets a caught message reach its destination, in all its fragments.
    pub fn deliver(&self, ike: &Ike) {
        if !ike.fragment {
            return self.send(ike);
        }
        let field = |ike: &Ike, at: usize| u16::from_be_bytes([ike.bytes[at], ike.bytes[at + 1]]);
        let message = |ike: &Ike| (ike.node, ike.spis, ike.id, ike.response, ike.fragment);
        const NUMBER: usize = 32;
        const TOTAL: usize = 34;
        for number in 1..=field(ike, TOTAL) {
            self.send(&self.catch("a fragment", |other| {
                message(other) == message(ike) && field(other, NUMBER) == number
            }));
        }
    }

    fn send(&self, ike: &Ike) {
        note(format_args!("delivering {ike}"));
        // The sender left the UDP checksum to its device. Zero means that there is none.
        let mut frame = ike.frame.clone();
        frame[14 + 20 + 6..][..2].fill(0);
        sendto(
            self.socket.as_raw_fd(),
            &frame,
            &self.bridge,
            MsgFlags::empty(),
        )
        .unwrap();
    }

    /// Lets IKE flow again, and delivers these messages in this order.
    pub fn release(self, messages: &[&Ike]) {
        nft("flush table bridge intercept");
        messages.iter().for_each(|ike| self.deliver(ike));
    }

    /// Catches a message and delivers it.
    #[track_caller]
    pub fn pass(&self, what: &str, wanted: impl Fn(&Ike) -> bool) -> Ike {
        let ike = self.catch(what, wanted);
        self.deliver(&ike);
        ike
    }
}

impl Drop for Intercept {
    fn drop(&mut self) {
        note("IKE flows freely again");
        nft("delete table bridge intercept");
    }
}
