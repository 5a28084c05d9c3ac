//! What the process gives up once it has started.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::Error;
use crate::ike::Role;

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Sockets and waiting.
    SYS_accept4, SYS_bind, SYS_connect, SYS_getpeername, SYS_getsockname, SYS_getsockopt,
    SYS_listen, SYS_recvfrom, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, SYS_setsockopt,
    SYS_shutdown, SYS_epoll_ctl, SYS_epoll_pwait, SYS_ppoll, SYS_timerfd_create,
    SYS_timerfd_gettime, SYS_timerfd_settime, SYS_timer_create, SYS_timer_settime,
    // The state, the secrets, the configuration and the log.
    SYS_close, SYS_faccessat, SYS_faccessat2, SYS_fchmod, SYS_fchmodat, SYS_fcntl, SYS_flock,
    SYS_fstat, SYS_fstatfs, SYS_ftruncate, SYS_getcwd, SYS_getdents64, SYS_lseek, SYS_memfd_create,
    SYS_mkdirat, SYS_newfstatat, SYS_openat, SYS_pread64, SYS_pwrite64, SYS_read, SYS_readlinkat,
    SYS_renameat2, SYS_statx, SYS_fsync, SYS_unlinkat, SYS_write, SYS_writev,
    // Memory, threads, signals and time.
    SYS_brk, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_exit, SYS_exit_group,
    SYS_futex, SYS_rseq, SYS_sched_getaffinity, SYS_sched_yield, SYS_set_robust_list,
    SYS_setpriority, SYS_restart_syscall, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_sigaltstack, SYS_clock_gettime, SYS_clock_nanosleep, SYS_gettimeofday, SYS_getrandom,
    SYS_geteuid, SYS_getpid, SYS_gettid, SYS_getuid, SYS_uname,
];

/// The older forms of the same calls, which the C library still uses on x86-64.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER: &[c_long] = &[
    SYS_access, SYS_chmod, SYS_epoll_wait, SYS_lstat, SYS_mkdir, SYS_open, SYS_poll, SYS_readlink,
    SYS_renameat, SYS_stat, SYS_time, SYS_unlink,
];
/// `renameat`, for which the libc crate has no name here.
#[cfg(target_arch = "aarch64")]
const OLDER: &[c_long] = &[38];

/// Before anything is opened or any key is read.
pub fn prepare() -> io::Result<()> {
    // The first reading of the clock looks up the vDSO, by means that are about to be closed.
    super::clock::now();
    let limit = |to| Rlimit {
        current: to,
        maximum: to,
    };
    process::setrlimit(Resource::Core, limit(Some(0)))?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // A host with many addresses needs as many sockets. The lower limit will do for most.
    let files = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, limit(files));
    Ok(())
}

/// Call it before a second thread starts: capabilities and filters belong to a thread.
pub fn confine(role: Role) -> Result<(), Error> {
    let failed = |error: &dyn std::error::Error| Error(format!("cannot confine itself: {error}"));
    drop_capabilities(role).map_err(|error| failed(&error))?;
    let filter = filter().map_err(|error| failed(&error))?;
    // This also sets no_new_privs.
    seccompiler::apply_filter(&filter).map_err(|error| failed(&error))
}

fn drop_capabilities(role: Role) -> rustix::io::Result<()> {
    let mut needed = CapabilitySet::NET_ADMIN | CapabilitySet::NET_BIND_SERVICE;
    // The secrets may be another user's files.
    needed.set(CapabilitySet::DAC_READ_SEARCH, role == Role::Primary);
    let kept = thread::capabilities(None)?.permitted & needed;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, sets)
}

/// Any other call fails with ENOSYS, on which the C library falls back to an older one. That is
/// how `clone3`, whose flags no filter can see, becomes `clone`.
fn filter() -> Result<BpfProgram, BackendError> {
    let rule = |argument, compare, value| {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, compare, value)?;
        SeccompRule::new(vec![condition])
    };
    let one_of = |argument, values: &[u64]| -> Result<Vec<_>, _> {
        (values
            .iter()
            .map(|it| rule(argument, SeccompCmpOp::Eq, *it)))
        .collect()
    };
    let families = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].map(|it| it as u64);
    let thread = CLONE_THREAD as u64;
    let mut rules: BTreeMap<_, _> = (ALLOWED.iter().chain(OLDER))
        .map(|call| (*call, Vec::new()))
        .collect();
    rules.extend([
        (SYS_socket, one_of(0, &families)?),
        (
            SYS_ioctl,
            one_of(1, &[FIONBIO as _, FIONREAD as _, SIOCGIFINDEX as _])?,
        ),
        (SYS_prctl, one_of(0, &[PR_SET_NAME as u64])?),
        (
            SYS_clone,
            vec![rule(0, SeccompCmpOp::MaskedEq(thread), thread)?],
        ),
        // For `abort`.
        (SYS_tgkill, one_of(0, &[std::process::id().into()])?),
    ]);
    let refuse = SeccompAction::Errno(ENOSYS as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    #[test]
    fn a_confined_thread_resolves_names_but_starts_no_program() {
        let confined = std::thread::spawn(|| {
            confine(Role::Primary).unwrap();
            let resolver = std::thread::spawn(|| crate::net::resolve("localhost"));
            assert!(resolver.join().unwrap().unwrap()[0].is_loopback());
            assert!(Command::new("true").status().is_err());
            let packets = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None);
            assert_eq!(packets.unwrap_err(), rustix::io::Errno::NOSYS);
        });
        confined.join().unwrap();
    }
}
