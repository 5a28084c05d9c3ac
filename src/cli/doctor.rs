//! `ikeep doctor`: what this machine can and cannot do, in a line each.

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};

use super::remote::Remote;
use super::{Outcome, print};
use crate::control::Request;
use crate::control::status::Level;
use crate::metrics::kernel;

pub(super) fn run(remote: &Remote) -> Outcome {
    let mut text = String::new();
    match remote.ask(&Request::Doctor) {
        Ok(findings) => text += &findings,
        Err(why) => {
            text += &Level::Warning.line(&why);
            text.extend([500, 4500].map(port));
        }
    }
    text += &forwarding();
    text += &kernel_errors();
    print(&text)?;
    match text
        .lines()
        .filter(|line| line.starts_with(Level::Error.word()))
        .count()
    {
        0 => Ok(()),
        count => Err(format!("errors found: {count}")),
    }
}

fn port(port: u16) -> String {
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)) {
        Ok(_) => Level::Ok.line(&format!("UDP port {port} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Level::Error.line(&format!(
            "UDP port {port} is taken; `ss -ulpn` shows who has it"
        )),
        Err(error) => Level::Error.line(&format!("cannot open UDP port {port}: {error}")),
    }
}

fn forwarding() -> String {
    let on = |path| fs::read(path).is_ok_and(|value| !value.starts_with(b"0"));
    if on("/proc/sys/net/ipv4/ip_forward") || on("/proc/sys/net/ipv6/conf/all/forwarding") {
        Level::Ok.line("forwarding is on")
    } else {
        Level::Warning.line(
            "forwarding is off, so tunnels carry only this host's own traffic; \
             set net.ipv4.ip_forward=1",
        )
    }
}

fn kernel_errors() -> String {
    let Ok(counters) = kernel::errors() else {
        return Level::Warning.line("the kernel keeps no IPsec error counters");
    };
    let lines: String = (counters.iter().filter(|(_, count)| *count > 0))
        .map(|(name, count)| {
            Level::Warning.line(&format!(
                "{count} packets {} ({name})",
                kernel::meaning(name)
            ))
        })
        .collect();
    if lines.is_empty() {
        Level::Ok.line("the kernel's IPsec has dropped no packet")
    } else {
        lines
    }
}
