//! `ikeep doctor`: what this machine can and cannot do, in a line each.

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};

use super::remote::Remote;
use super::{Outcome, print};
use crate::control::Request;
use crate::control::status::Level;
use crate::crypto::{Algorithm, Cipher, Integrity, Protection};
use crate::daemon;
use crate::metrics::kernel;
use crate::net::probe;
use crate::xfrm::Kernel;

pub(super) fn run(remote: &Remote) -> Outcome {
    let mut text = match Kernel::open().and_then(|mut kernel| kernel.sas().map(|_| kernel)) {
        Ok(mut kernel) => {
            Level::Ok.line("this user may change the kernel's IPsec")
                + &algorithms(&mut kernel)
                + &standby_needs()
        }
        Err(error) => Level::Error.line(&format!("cannot use the kernel's IPsec: {error}")),
    };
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

/// Asks the kernel to take an SA of each kind, which also loads the modules that it needs.
fn algorithms(kernel: &mut Kernel) -> String {
    let integrities = || Integrity::ALL.iter().copied().map(Some).chain([None]);
    let all = (Cipher::ALL.iter())
        .flat_map(|&cipher| integrities().filter_map(move |it| Protection::new(cipher, it)));
    let (mut working, mut lacking) = (Vec::new(), Vec::new());
    for protection in all {
        match kernel.probe(protection, false, false) {
            Ok(()) => working.push(protection),
            Err(error) => lacking.push((protection.to_string(), error)),
        }
    }
    let Some(&any) = working.first() else {
        let why: String = lacking
            .iter()
            .take(1)
            .map(|(_, error)| error.to_string())
            .collect();
        return Level::Error.line(&format!("the kernel has no ESP: {why}"));
    };
    for (feature, esn, ipv6) in [("ESN", true, false), ("ESP over IPv6", false, true)] {
        lacking.extend(
            kernel
                .probe(any, esn, ipv6)
                .err()
                .map(|error| (feature.into(), error)),
        );
    }
    let names: Vec<_> = working.iter().map(ToString::to_string).collect();
    let mut text = Level::Ok.line(&format!("the kernel has ESP with {}", names.join(", ")));
    for (what, error) in lacking {
        text += &Level::Warning.line(&format!("the kernel lacks {what}: {error}"));
    }
    text
}

/// Tries each thing that a standby relies on, since vendors' kernels differ from their version.
fn standby_needs() -> String {
    let trials = [
        (
            daemon::is_listing_visible(),
            "ikeep's processes can find each other in /proc/net/netlink",
            Level::Error,
            "/proc/net/netlink does not list ikeep's sockets, so its processes cannot find each other",
        ),
        (
            probe::specific_address_wins(),
            "a standby can hold a UDP port without taking IKE from the daemon",
            Level::Error,
            "this kernel would give the daemon's IKE to a standby; run none, or use Linux 5.0 or later",
        ),
        (
            probe::decapsulates_ipv6(),
            "the kernel takes ESP in UDP over IPv6",
            Level::Warning,
            "the kernel does not take ESP in UDP over IPv6; that needs Linux 5.8 or later",
        ),
    ];
    let lines = trials.map(|(outcome, good, level, bad)| match outcome {
        Ok(true) => Level::Ok.line(good),
        Ok(false) => level.line(bad),
        Err(error) => Level::Warning.line(&format!("cannot tell whether {good}: {error}")),
    });
    lines.concat()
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
