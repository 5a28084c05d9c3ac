//! Enough of strongSwan's control protocol to give it a hundred commands without a `swanctl` each.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

const COMMAND: u8 = 0;
const KEY_VALUE: u8 = 3;

pub struct Client(UnixStream);

fn named(kind: u8, name: &str) -> Vec<u8> {
    [&[kind, name.len() as u8], name.as_bytes()].concat()
}

fn pair((key, value): &(&str, &str)) -> Vec<u8> {
    let len = (value.len() as u16).to_be_bytes();
    [&named(KEY_VALUE, key)[..], &len, value.as_bytes()].concat()
}

impl Client {
    pub fn connect(socket: &Path) -> Self {
        Self(UnixStream::connect(socket).unwrap())
    }

    pub fn call(&mut self, command: &str, arguments: &[(&str, &str)]) {
        let mut packet = named(COMMAND, command);
        packet.extend(arguments.iter().flat_map(pair));
        let mut len = (packet.len() as u32).to_be_bytes();
        self.0.write_all(&[&len[..], &packet].concat()).unwrap();
        self.0.read_exact(&mut len).unwrap();
        packet.resize(u32::from_be_bytes(len) as usize, 0);
        self.0.read_exact(&mut packet).unwrap();
        let succeeded = memchr::memmem::find(&packet, &pair(&("success", "yes"))).is_some();
        assert!(succeeded, "{command}: {}", packet.escape_ascii());
    }
}
