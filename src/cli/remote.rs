//! Commands that a running daemon carries out.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Outcome, print};
use crate::control::{PLUTO_SOCKET, PRIMARY_SOCKET, Reply, Request, STANDBY_SOCKET, client};

pub(super) const UP_SECONDS: u64 = 15;
const POLL: Duration = Duration::from_millis(100);

pub(super) struct Remote {
    /// The socket that the user named.
    pub chosen: Option<PathBuf>,
    /// The defaults, in the order in which they are tried.
    pub usual: [&'static str; 2],
}

impl Remote {
    pub(super) fn for_ikeep(chosen: Option<PathBuf>) -> Self {
        Self {
            chosen,
            usual: [PRIMARY_SOCKET, PLUTO_SOCKET],
        }
    }

    pub(super) fn for_whack(chosen: Option<PathBuf>) -> Self {
        Self {
            chosen: chosen.or_else(|| std::env::var_os("IKEEP_SOCKET").map(PathBuf::from)),
            usual: [PLUTO_SOCKET, PRIMARY_SOCKET],
        }
    }

    pub(super) fn ask(&self, request: &Request) -> Reply {
        let [first, second] = self.usual.map(Path::new);
        match (&self.chosen, request) {
            (Some(chosen), _) => client::call(&[chosen], request),
            (None, Request::Status { .. } | Request::Doctor | Request::PlutoStatus) => {
                client::call(&[first, second, STANDBY_SOCKET.as_ref()], request)
            }
            (None, _) => client::call(&[first, second], request),
        }
    }

    /// A connection to a primary that is running already.
    pub(super) fn connect_now(&self) -> Option<UnixStream> {
        match &self.chosen {
            Some(chosen) => UnixStream::connect(chosen).ok(),
            None => self
                .usual
                .iter()
                .find_map(|it| UnixStream::connect(it).ok()),
        }
    }

    pub(super) fn show(&self, request: &Request) -> Outcome {
        print(self.ask(request)?)
    }

    /// Asks until the request succeeds, and gives the last reason if the time is up first.
    pub(super) fn insist(&self, request: &Request, time: Duration) -> Outcome {
        let start = Instant::now();
        loop {
            match self.ask(request) {
                Err(_) if start.elapsed() < time => sleep(POLL),
                reply => return print(reply?),
            }
        }
    }

    pub(super) fn wait_until_up(&self, name: String, seconds: u64) -> Outcome {
        self.insist(&Request::IsUp(name), Duration::from_secs(seconds))
    }
}
