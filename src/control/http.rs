//! The metrics and health endpoints. Anyone who reaches the port may ask, so the daemon computes
//! each answer at most once a second, and a request can do nothing but pick one.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::protocol::Request;
use super::server::{ACCEPT_PAUSE, Clients, Daemon};

const MAX_HEAD: usize = 8 * 1024;
const MAX_CLIENTS: usize = 16;
const FRESH: Duration = Duration::from_secs(1);

struct Page {
    status: &'static str,
    body: String,
}

struct Cached {
    request: Request,
    last: Mutex<Option<(Instant, Arc<Page>)>>,
}

struct Site {
    daemon: Daemon,
    metrics: Cached,
    health: Cached,
}

pub(super) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // A rolling update runs two standbys at once.
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    socket.listen(128)
}

pub(super) async fn accept(listener: TcpListener, daemon: Daemon) {
    let cached = |request| Cached {
        request,
        last: Mutex::default(),
    };
    let site = Arc::new(Site {
        daemon,
        metrics: cached(Request::Metrics),
        health: cached(Request::Health),
    });
    let mut clients = Clients::new(MAX_CLIENTS);
    loop {
        match listener.accept().await {
            Ok((stream, _)) => clients.admit(serve(stream, site.clone())).await,
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(mut stream: TcpStream, site: Arc<Site>) -> Option<()> {
    let mut head = Vec::with_capacity(MAX_HEAD);
    while !head.ends_with(b"\r\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() >= MAX_HEAD || stream.read_buf(&mut head).await.ok()? == 0 {
            return None;
        }
    }
    let mut words = head.split(|byte| matches!(byte, b' ' | b'?'));
    let (method, path) = (words.next()?, words.next()?);
    let page = match (method, path) {
        (b"GET" | b"HEAD", b"/metrics") => site.metrics.get(&site.daemon).await?,
        (b"GET" | b"HEAD", b"/healthz") => site.health.get(&site.daemon).await?,
        (b"GET" | b"HEAD", b"/livez") => Page::new("200 OK", "ok\n".into()),
        _ => Page::new("404 Not Found", "GET /metrics, /healthz or /livez\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        page.status,
        page.body.len()
    );
    stream.write_all(head.as_bytes()).await.ok()?;
    if method != b"HEAD" {
        stream.write_all(page.body.as_bytes()).await.ok()?;
    }
    Some(())
}

impl Page {
    fn new(status: &'static str, body: String) -> Arc<Self> {
        Arc::new(Self { status, body })
    }
}

impl Cached {
    async fn get(&self, daemon: &Daemon) -> Option<Arc<Page>> {
        let mut last = self.last.lock().await;
        if let Some((made, page)) = &*last
            && made.elapsed() < FRESH
        {
            return Some(page.clone());
        }
        let page = match daemon.ask(self.request.clone()).await? {
            Ok(body) => Page::new("200 OK", body),
            Err(why) => Page::new("503 Service Unavailable", why + "\n"),
        };
        *last = Some((Instant::now(), page.clone()));
        Some(page)
    }
}
