//! Requests that reach a standby while another process owns the state.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};

use super::{Links, Message, ProcessId};
use crate::control::{Call, Reply};
use crate::ike::Time;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Relay {
    last: u64,
    waiting: BTreeMap<u64, (Time, Call)>,
}

impl Relay {
    pub fn ask(&mut self, links: &Links, owner: ProcessId, call: Call, now: Time) {
        self.last += 1;
        let (id, request) = (self.last, call.request.clone());
        links.send(owner, &Message::Ask { id, request }, None);
        self.waiting.insert(id, (now + ANSWER_TIMEOUT, call));
    }

    pub fn answered(&mut self, id: u64, success: bool, file: Option<OwnedFd>) {
        let Some((_, call)) = self.waiting.remove(&id) else {
            return;
        };
        call.answer(
            match file.map(|file| io::read_to_string(File::from(file))) {
                Some(Ok(text)) if success => Ok(text),
                Some(Ok(text)) => Err(text),
                _ => Err("the daemon that has the tunnels could not pass its answer".into()),
            },
        );
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.waiting.first_key_value().map(|(_, (due, _))| *due)
    }

    pub fn tick(&mut self, now: Time) {
        for (_, (_, call)) in self.waiting.extract_if(.., |_, (due, _)| *due <= now) {
            call.answer(Err("the daemon that has the tunnels does not answer".into()));
        }
    }
}

/// The text goes in a file, so that a long one never makes the owner wait for its reader.
pub fn answer(links: &Links, asker: ProcessId, id: u64, reply: &Reply) {
    let (Ok(text) | Err(text)) = reply;
    let file = in_memory(text).ok();
    let success = reply.is_ok();
    let fd = file.as_ref().map(File::as_fd);
    links.send(asker, &Message::Answer { id, success }, fd);
}

fn in_memory(text: &str) -> io::Result<File> {
    let mut file = File::from(memfd_create("answer", MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}
