//! The few calls for which no crate has a safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::c_int;
use socket2::Socket;
use tokio::io::{Interest, unix::AsyncFd};

/// A netlink socket reports lost messages as an error.
pub const INPUT: Interest = Interest::READABLE.add(Interest::ERROR);

pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let len = value.len() as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel only reads `len` bytes at `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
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
