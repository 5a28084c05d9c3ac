//! The client's end of the control socket. The gateway starts a process for each call, so this
//! makes as few system calls as it can.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use super::protocol::{Reply, Request, frame, read_reply};

/// A socket's file may be left from the last daemon while the next is still starting.
const RETRIES: u32 = 200;
const RETRY_PAUSE: Duration = Duration::from_millis(10);
const REPLY_TIME: Duration = Duration::from_secs(30);

/// Asks the first daemon that listens, and waits two seconds for there to be one.
pub fn call(sockets: &[&Path], request: &Request) -> Reply {
    let (stream, path) = connect(sockets)?;
    exchange(stream, request).map_err(|error| format!("{}: {error}", path.display()))?
}

fn connect<'a>(sockets: &[&'a Path]) -> Result<(UnixStream, &'a Path), String> {
    for _ in 0..RETRIES {
        for &path in sockets {
            match UnixStream::connect(path) {
                Ok(stream) => return Ok((stream, path)),
                Err(error) => match error.kind() {
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused => {}
                    ErrorKind::PermissionDenied => {
                        return Err(format!(
                            "{}: permission denied; run as root",
                            path.display()
                        ));
                    }
                    _ => return Err(format!("{}: {error}", path.display())),
                },
            }
        }
        sleep(RETRY_PAUSE);
    }
    let paths: Vec<_> = sockets.iter().map(|path| path.to_string_lossy()).collect();
    Err(format!(
        "the daemon is not running: nothing listens on {}",
        paths.join(" or ")
    ))
}

fn exchange(mut stream: UnixStream, request: &Request) -> io::Result<Reply> {
    stream.set_read_timeout(Some(REPLY_TIME))?;
    stream.write_all(&frame(request))?;
    read_reply(stream).map_err(|error| match error.kind() {
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => io::Error::other(
            "no reply; the daemon has stopped, or is Libreswan or an ikeep that needs a restart after its upgrade",
        ),
        ErrorKind::WouldBlock => io::Error::other("no reply in 30 s; the daemon may be frozen"),
        _ => error,
    })
}
