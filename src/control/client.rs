//! The client's end of the control socket. The gateway starts a process for each call, so this
//! makes as few system calls as it can.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use super::protocol::{Answer, Reply, Request, Unframed, frame, unframe};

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
    let foreign = || {
        io::Error::other(
            "no reply; the daemon has stopped, or is Libreswan or an ikeep that needs a restart after its upgrade",
        )
    };
    stream.set_read_timeout(Some(REPLY_TIME))?;
    stream.write_all(&frame(request))?;
    let (mut bytes, mut len) = (vec![0; 1024], 0);
    loop {
        len += match stream.read(&mut bytes[len..]) {
            Ok(0) => return Err(foreign()),
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(io::Error::other(
                    "no reply in 30 s; the daemon may be frozen",
                ));
            }
            Err(error) => return Err(error),
        };
        match unframe::<Answer>(&bytes[..len]) {
            Unframed::Whole(answer) => return Ok(answer.into()),
            Unframed::Foreign | Unframed::NotUnderstood(_) => return Err(foreign()),
            Unframed::Incomplete if len == bytes.len() => bytes.resize(len * 4, 0),
            Unframed::Incomplete => {}
        }
    }
}
