//! The accidents, and how each is brought about.

use super::site::{CONFIG, Layout, ROLES, Role, Site};
use ikeep::wire::{NAT_T_PORT, Payload};
use nix::time::{ClockId, clock_gettime, clock_settime};
use proto_tests::lab::{self, Engine, Family, Gateway, Node, Signal};
use proto_tests::sim::peer::{self, Peer};
use std::fs;
use std::net::UdpSocket;
use std::path::PathBuf;

/// Something that is wrong for a while, until its cause is put right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    LogsAreNotRead,
    FileCannotBeParsed,
    /// On a host. A gateway has no such file, so there this is a reload that changes nothing.
    SettingIsMisspelt,
    KeyFileIsMissing,
    KeyIsWrong,
    FirewallRefusesIke,
    DescriptorsRunOut,
    ClockIsADayAhead,
}

/// Something that happens once. Nobody undoes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    PoliciesAreFlushed,
    PlutoComesAndGoes,
    SasAreFlushed,
    StateDirectoryIsDeleted,
    ManifestIsDeleted,
    ControlSocketIsDeleted,
    Killed(Role),
    /// For three seconds.
    Paused(Role),
    /// For good, so it has to be ended.
    Frozen(Role),
    RoutesChurn,
    StrangersCall,
}

impl Condition {
    pub fn all() -> Vec<Self> {
        let mut all = vec![
            Self::LogsAreNotRead,
            Self::FileCannotBeParsed,
            Self::SettingIsMisspelt,
            Self::KeyFileIsMissing,
            Self::KeyIsWrong,
            Self::FirewallRefusesIke,
            Self::DescriptorsRunOut,
        ];
        // No namespace has a wall clock of its own, so this takes a guest, which only the long form
        // has to itself.
        all.extend(lab::scale(false, lab::in_guest()).then_some(Self::ClockIsADayAhead));
        all
    }

    pub fn begin(self, site: &Site) {
        match (self, site.layout) {
            (Self::LogsAreNotRead, _) => ROLES.iter().for_each(|it| site.service(*it).stall_log()),
            (Self::FileCannotBeParsed, Layout::Host) => site.write_privately(CONFIG, "[tunnels"),
            (Self::FileCannotBeParsed, Layout::Pod) => {
                site.write_privately(site.key_file(), "%any %any : PSK \"unclosed\n");
            }
            (Self::SettingIsMisspelt, Layout::Host) => {
                site.write_privately(CONFIG, &site.config().replacen("psk_file", "psk_fiel", 1));
            }
            (Self::SettingIsMisspelt, Layout::Pod) => {}
            (Self::KeyFileIsMissing, _) => {
                let _ = fs::remove_file(site.pod(Role::Primary).path(site.key_file()));
            }
            (Self::KeyIsWrong, _) => site.write_key(&lab::PSK.to_uppercase()),
            (Self::FirewallRefusesIke, _) => site.node.nft(
                "table ip accident { chain ike {
                   type filter hook output priority 0; udp sport 4500 @th,64,32 0 drop; }; }",
            ),
            (Self::DescriptorsRunOut, _) => limit_descriptors(site, 3),
            (Self::ClockIsADayAhead, _) => step_clock(DAY),
        }
        if self.is_in_a_file() {
            site.reload();
        }
    }

    pub fn end(self, site: &Site) {
        match self {
            Self::LogsAreNotRead => ROLES
                .iter()
                .for_each(|it| site.service(*it).read_log_again()),
            Self::FirewallRefusesIke => site.node.nft("delete table ip accident"),
            Self::DescriptorsRunOut => limit_descriptors(site, 1024),
            Self::ClockIsADayAhead => step_clock(-DAY),
            _ => site.write_sound_files(),
        }
    }

    /// Whoever changes a file also asks for a reload.
    pub fn is_in_a_file(self) -> bool {
        matches!(
            self,
            Self::FileCannotBeParsed
                | Self::SettingIsMisspelt
                | Self::KeyFileIsMissing
                | Self::KeyIsWrong
        )
    }
}

impl Blow {
    pub fn all() -> Vec<Self> {
        let mut all = vec![
            Self::PoliciesAreFlushed,
            Self::PlutoComesAndGoes,
            Self::SasAreFlushed,
            Self::StateDirectoryIsDeleted,
            Self::ManifestIsDeleted,
            Self::ControlSocketIsDeleted,
            Self::RoutesChurn,
            Self::StrangersCall,
        ];
        all.extend(ROLES.map(Self::Killed));
        all.extend(ROLES.map(Self::Paused));
        all.extend(
            lab::scale(None, Some(ROLES.map(Self::Frozen)))
                .iter()
                .flatten(),
        );
        all
    }

    /// How often it flushes the policies. Pluto may do so as it starts, and does as it stops.
    pub fn flushes(self) -> usize {
        match self {
            Self::PoliciesAreFlushed => 1,
            Self::PlutoComesAndGoes => 2,
            _ => 0,
        }
    }

    pub fn strike(self, site: &Site, dice: &mut fastrand::Rng) {
        let signal = |role, signal| site.with_process(role, |process| process.signal(signal));
        match self {
            Self::PoliciesAreFlushed => drop(site.node.ip("xfrm policy flush")),
            Self::PlutoComesAndGoes => run_pluto(&site.node),
            Self::SasAreFlushed => drop(site.node.ip("xfrm state flush")),
            // Each may be missing already, or in the middle of being made again.
            Self::StateDirectoryIsDeleted => {
                for directory in some_state(site, dice) {
                    let _ = fs::remove_dir_all(directory);
                }
            }
            Self::ManifestIsDeleted => {
                for directory in some_state(site, dice) {
                    let _ = fs::remove_file(directory.join("manifest"));
                }
            }
            Self::ControlSocketIsDeleted => {
                let path = match site.layout {
                    Layout::Host => "/run/ikeep.ctl",
                    Layout::Pod => "/run/pluto/pluto.ctl",
                };
                let _ = fs::remove_file(site.pod(Role::Primary).path(path));
            }
            Self::Killed(role) => signal(role, Signal::SIGKILL),
            Self::Paused(role) => {
                signal(role, Signal::SIGSTOP);
                lab::sleep(3.0);
                signal(role, Signal::SIGCONT);
            }
            Self::Frozen(role) => {
                // No program can end itself if it is stopped in its first instants.
                lab::wait_until("its watchdog runs", lab::PATIENCE, || {
                    site.has_watchdog(role)
                });
                lab::sleep(0.1);
                if site.has_watchdog(role) {
                    signal(role, Signal::SIGSTOP);
                }
            }
            Self::RoutesChurn => {
                let routes = |verb| {
                    (0..200).map(move |it| format!("route {verb} 198.51.100.{it} dev eth0\n"))
                };
                site.node
                    .ip(&routes("add").chain(routes("del")).collect::<String>());
            }
            Self::StrangersCall => call_as_strangers(site, dice),
        }
    }
}

const DAY: i64 = 24 * 3600;

/// One copy of the state, or all.
fn some_state(site: &Site, dice: &mut fastrand::Rng) -> Vec<PathBuf> {
    let mut directories = site.state_directories();
    dice.shuffle(&mut directories);
    directories.truncate(dice.usize(1..=2));
    directories
}

/// A policy that is not ikeep's shows that Pluto has really flushed.
fn run_pluto(node: &Node) {
    const BYSTANDER: &str = "172.16.0.0/24";
    node.ip(&format!(
        "xfrm policy add src {BYSTANDER} dst {BYSTANDER} dir in action block"
    ));
    let mut pluto = Gateway::started(node, Engine::Libreswan5);
    pluto.whack("--status");
    pluto.stop(Signal::SIGTERM);
    assert!(node.policies().iter().all(|it| it.source != BYSTANDER));
}

/// A process that starts later has the usual limit.
fn limit_descriptors(site: &Site, most: u32) {
    for role in ROLES {
        site.with_process(role, |process| {
            let line = format!("prlimit --pid {} --nofile={most}:", process.id());
            site.node.command(&line).ok();
        });
    }
}

fn step_clock(seconds: i64) {
    assert!(lab::in_guest(), "this machine's own clock is never set");
    let now = clock_gettime(ClockId::CLOCK_REALTIME).unwrap();
    let step = nix::sys::time::TimeSpec::new(seconds, 0);
    clock_settime(ClockId::CLOCK_REALTIME, now + step).unwrap();
}

/// Sends IKE_SA_INITs that lead nowhere, half of them with no acceptable proposal. They come from
/// the peer's own address, which anyone can forge.
fn call_as_strangers(site: &Site, dice: &mut fastrand::Rng) {
    let socket = site.peer.enter(|| UdpSocket::bind(("0.0.0.0", 0))).unwrap();
    for _ in 0..20 {
        let mut stranger = Peer::new(dice.usize(1..100));
        let mut request = stranger.init_request().1;
        if dice.bool() {
            let mut no_cipher = peer::ike_proposal(stranger.suite, &[]);
            no_cipher.transforms.remove(0);
            peer::replace(&mut request.payloads, Payload::Sa(vec![no_cipher]));
        }
        let datagram = [&[0; 4], &request.encode()[..]].concat();
        let to = (site.node.address(Family::V4), NAT_T_PORT);
        socket.send_to(&datagram, to).unwrap();
    }
}
