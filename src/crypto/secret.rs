//! Key bytes, and where fresh ones come from.

use std::fmt;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use subtle::ConstantTimeEq;

/// Bytes that are wiped when dropped, compared in constant time, and never printed.
#[derive(Clone, Default)]
pub struct Secret(Vec<u8>);

/// Overwrites bytes with zeros that the compiler cannot leave out. `Zeroize` does that one byte at a
/// time, which is slow for records and dumps.
pub fn wipe(bytes: &mut [u8]) {
    bytes.fill(0);
    zeroize::optimization_barrier(bytes);
}

impl Drop for Secret {
    fn drop(&mut self) {
        // The vector may have been longer once.
        self.0.resize(self.0.capacity(), 0);
        wipe(&mut self.0);
    }
}

impl Secret {
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    pub fn expose_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    pub fn random(random: &mut dyn Random, len: usize) -> Self {
        random.bytes(len).into()
    }

    pub fn matches(&self, other: &[u8]) -> bool {
        self.0.ct_eq(other).into()
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<&[u8]> for Secret {
    fn from(bytes: &[u8]) -> Self {
        bytes.to_vec().into()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.expose())
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// A source of random bytes: the kernel's in the daemon, a seeded one in the simulator.
pub trait Random {
    fn fill(&mut self, bytes: &mut [u8]);

    /// Whether a run has to repeat exactly, so that no library may draw bytes of its own.
    fn is_seeded(&self) -> bool {
        true
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes);
        bytes
    }

    fn u64(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }
}

/// The kernel's generator. It leaves no state in the process from which past keys would follow.
pub struct OsRandom;

impl Random for OsRandom {
    fn is_seeded(&self) -> bool {
        false
    }

    /// Not by the getrandom crate, which in a static binary needs /dev/urandom.
    fn fill(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let filled = retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()));
            let _ = bytes.split_off_mut(..filled.expect("getrandom(2) only ever waits"));
        }
    }
}
