//! The daemon's end of the control socket. Each client has a task of its own, which hands whole
//! requests to the daemon's loop, so a slow client delays nobody.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::http;
use super::protocol::{Reply, Request, Unframed, frame_reply, unframe};

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: usize = 16 * 1024;
const CLIENT_TIME: Duration = Duration::from_secs(30);
/// The pause after `accept` fails, which it does for as long as descriptors are short.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A request that waits for its reply. Dropping it hangs up on the client.
pub struct Call {
    pub request: Request,
    reply: oneshot::Sender<Reply>,
}

impl Call {
    /// Never blocks. The reply is written once the caller yields to the runtime.
    pub fn answer(self, reply: Reply) {
        // The client may have gone.
        let _ = self.reply.send(reply);
    }
}

/// The control socket and the metrics endpoint. Dropping it closes both.
pub struct Server {
    calls: mpsc::Receiver<Call>,
    daemon: Daemon,
    listeners: JoinSet<()>,
    socket: Option<Bound>,
}

struct Bound {
    path: PathBuf,
    /// The file's device and inode.
    identity: (u64, u64),
    acceptor: AbortHandle,
    /// The file is gone and cannot be made again, and the log has said so.
    is_lost: bool,
}

impl Default for Server {
    fn default() -> Self {
        let (sender, calls) = mpsc::channel(MAX_CLIENTS);
        Self {
            calls,
            daemon: Daemon(sender),
            listeners: JoinSet::new(),
            socket: None,
        }
    }
}

impl Server {
    /// Opens the control socket, in place of a stale one but never of a live one.
    pub fn listen(&mut self, path: &Path) -> io::Result<()> {
        let named = |error: io::Error| {
            let text = format!("cannot open the control socket {}: {error}", path.display());
            io::Error::new(error.kind(), text)
        };
        let listener = bind(path).map_err(named)?;
        let file = fs::metadata(path).map_err(named)?;
        let acceptor = accept(listener, file.uid(), self.daemon.clone());
        let bound = Bound {
            path: path.into(),
            identity: (file.dev(), file.ino()),
            acceptor: self.listeners.spawn(acceptor),
            is_lost: false,
        };
        if let Some(old) = self.socket.replace(bound) {
            old.acceptor.abort();
        }
        while self.listeners.try_join_next().is_some() {}
        Ok(())
    }

    pub fn path(&self) -> Option<&Path> {
        self.socket.as_ref().map(|it| it.path.as_path())
    }

    /// Makes the control socket again if its file was deleted or replaced.
    pub fn repair(&mut self) {
        let Some(bound) = &mut self.socket else {
            return;
        };
        if fs::metadata(&bound.path).is_ok_and(|it| (it.dev(), it.ino()) == bound.identity) {
            return;
        }
        let (path, was_lost) = (
            bound.path.clone(),
            std::mem::replace(&mut bound.is_lost, true),
        );
        match self.listen(&path) {
            Ok(()) => tracing::warn!("{} was deleted, and is made again", path.display()),
            Err(error) if !was_lost => tracing::error!("{error}"),
            Err(_) => {}
        }
    }

    /// `/metrics` and `/healthz` arrive as `Request::Metrics` and `Request::Health`.
    pub fn listen_http(&mut self, address: SocketAddr) -> io::Result<()> {
        let listener = http::bind(address).map_err(|error| {
            let text = format!("cannot serve metrics on {address}: {error}");
            io::Error::new(error.kind(), text)
        })?;
        self.listeners
            .spawn(http::accept(listener, self.daemon.clone()));
        Ok(())
    }

    /// Safe to cancel. Never ready if nothing listens.
    pub async fn next(&mut self) -> Call {
        self.calls.recv().await.expect("the server holds a sender")
    }
}

/// The way from a client's task to the daemon's loop.
#[derive(Clone)]
pub(super) struct Daemon(mpsc::Sender<Call>);

impl Daemon {
    pub(super) async fn ask(&self, request: Request) -> Option<Reply> {
        let (reply, answer) = oneshot::channel();
        self.0.send(Call { request, reply }).await.ok()?;
        answer.await.ok()
    }
}

/// The tasks of a listener's clients. At the limit the oldest makes room, so that clients that
/// stall cannot lock others out.
pub(super) struct Clients {
    tasks: VecDeque<AbortHandle>,
    limit: usize,
}

impl Clients {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            tasks: VecDeque::new(),
            limit,
        }
    }

    pub(super) async fn admit(
        &mut self,
        client: impl Future<Output = Option<()>> + Send + 'static,
    ) {
        self.tasks.retain(|task| !task.is_finished());
        if self.tasks.len() >= self.limit
            && let Some(oldest) = self.tasks.pop_front()
        {
            oldest.abort();
        }
        let task = tokio::spawn(timeout(CLIENT_TIME, client));
        self.tasks.push_back(task.abort_handle());
        // A burst must not push out clients that have had no turn yet.
        tokio::task::yield_now().await;
    }
}

fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Some(parent) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(parent)?;
    }
    let address = SockAddr::unix(path)?;
    if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
        match unix_socket()?.connect(&address) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            _ => {
                let text = "another daemon (ikeep or Libreswan) listens there; stop it first";
                return Err(io::Error::new(ErrorKind::AddrInUse, text));
            }
        }
    }
    let socket = unix_socket()?;
    socket.bind(&address)?;
    // Nobody can connect before `listen`, so the mode is in place in time.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(1024)?;
    UnixListener::from_std(socket.into())
}

fn unix_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

async fn accept(listener: UnixListener, owner: u32, daemon: Daemon) {
    let mut clients = Clients::new(MAX_CLIENTS);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => clients.admit(serve(stream, owner, daemon.clone())).await,
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(mut stream: UnixStream, owner: u32, daemon: Daemon) -> Option<()> {
    let uid = stream.peer_cred().ok()?.uid();
    if uid != 0 && uid != owner {
        return None;
    }
    let mut bytes = Vec::with_capacity(1024);
    let reply = loop {
        if stream.read_buf(&mut bytes).await.ok()? == 0 {
            return None;
        }
        match unframe(&bytes) {
            Unframed::Whole(request) => break daemon.ask(request).await?,
            Unframed::Incomplete { .. } if bytes.len() < MAX_REQUEST => {}
            Unframed::Incomplete { .. } => break Err("the request is too long".into()),
            Unframed::NotUnderstood(error) => {
                break Err(format!(
                    "the daemon, ikeep {}, does not know this request; restart it if ikeep has \
                     been upgraded ({error})",
                    env!("CARGO_PKG_VERSION")
                ));
            }
            Unframed::Foreign => {
                break Err("the daemon is another version of ikeep; restart it".into());
            }
        }
    };
    stream.write_all(&frame_reply(&reply)).await.ok()
}
