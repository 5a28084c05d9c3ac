//! The few calls for which no crate has a safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{mem, ptr};

use libc::c_int;
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

/// A netlink socket reports lost messages as an error.
pub const INPUT: Interest = Interest::READABLE.add(Interest::ERROR);

pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let len = value.len() as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel only reads `len` bytes at `value`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), len) })
}

fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the kernel send SIGIO, once, when a file next leaves this directory.
pub fn signal_deletion(directory: &OwnedFd) -> io::Result<()> {
    const DN_DELETE: c_int = 8;
    // SAFETY: the descriptor is open, and this command takes a number.
    check(unsafe { libc::fcntl(directory.as_raw_fd(), libc::F_NOTIFY, DN_DELETE) })
}

/// Makes any program that opens this file for writing wait until it is closed here. It fails with
/// `WouldBlock` if one has it open already.
pub fn hold_off_writers(file: &File) -> io::Result<()> {
    const F_SETSIG: c_int = 10;
    // A writer that waits is announced by a signal. This one is ignored, where SIGIO ends a process.
    // SAFETY: the descriptor is open, and this command takes a number.
    check(unsafe { libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) })?;
    // SAFETY: as above.
    check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) })
}

/// A timer of `CLOCK_MONOTONIC` that sends this process SIGKILL. It holds the C library's handle.
pub struct KillTimer(usize);

impl KillTimer {
    pub fn new() -> io::Result<Self> {
        // SAFETY: all zeros are a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        let mut timer = ptr::null_mut();
        // SAFETY: both pointers are to values that outlive the call.
        check(unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) })?;
        Ok(Self(timer as usize))
    }

    /// In whole seconds from now.
    pub fn set(&self, after: Duration) -> io::Result<()> {
        // SAFETY: all zeros are a valid `itimerspec`.
        let mut setting: libc::itimerspec = unsafe { mem::zeroed() };
        setting.it_value.tv_sec = after.as_secs() as _;
        // SAFETY: the timer is never deleted, and the old setting is not asked for.
        check(unsafe { libc::timer_settime(self.0 as _, 0, &setting, ptr::null_mut()) })
    }
}

pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: the function is safe to call from any thread at any time.
    unsafe { libc::atexit(function) };
}

/// Runs no exit handler, since one might wait for a thread that hangs.
pub fn exit_at_once(status: c_int) -> ! {
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(status) }
}

/// Limits name lookups to /etc/hosts and DNS, which are built into glibc. The other sources that
/// nsswitch.conf may name are shared libraries, and loading one crashes a static program.
pub fn use_hosts_file_and_dns() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            /// Declared in nss.h.
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            // SAFETY: both strings end in a zero, and no lookup starts until this has returned.
            unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
        });
    }
}

/// Lets the runtime wait for [`INPUT`] on `fd`.
pub fn watch(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, and no caller replaces it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, INPUT) }?)
}

/// Gives the kernel back the heap pages that a burst of work has left free.
pub fn trim_heap() {
    // SAFETY: it takes no pointer, and the allocator does its own locking.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
