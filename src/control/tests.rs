//! The two ends of the control socket together.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::protocol::{frame, read_reply};
use super::*;

fn socket() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run/control");
    (folder, path)
}

/// Answers with far more than a socket's buffer holds.
fn serve(path: &Path) {
    let mut server = Server::default();
    server.listen(path).unwrap();
    tokio::spawn(async move {
        loop {
            server.next().await.answer(Ok("x".repeat(2 << 20)));
        }
    });
}

async fn call(path: &Path, request: Request) -> Reply {
    let path = path.to_owned();
    spawn_blocking(move || client::call(&[&path], &request))
        .await
        .unwrap()
}

#[tokio::test]
async fn clients_that_stall_or_never_read_do_not_keep_another_waiting() {
    let (_folder, path) = socket();
    serve(&path);
    let request = frame(&Request::Metrics);
    let stalled: Vec<_> = (0..200)
        .map(|n| {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream
                .write_all(&request[..n % (request.len() + 1)])
                .unwrap();
            stream
        })
        .collect();
    assert_eq!(call(&path, Request::Metrics).await.unwrap().len(), 2 << 20);
    // The newest of them is still connected, so nobody had to wait for its time to run out.
    assert!(stalled.last().unwrap().write_all(b"x").is_ok());
    assert!(stalled.first().unwrap().write_all(b"x").is_err());
}

#[tokio::test]
async fn a_request_past_the_limit_is_refused() {
    let (_folder, path) = socket();
    serve(&path);
    let reply = call(&path, Request::Route("n".repeat(40_000))).await;
    assert_eq!(reply.unwrap_err(), "the request is too long");
}

/// Sends what a client of another version might.
async fn call_with(path: &Path, request: Value) -> Reply {
    let mut stream = UnixStream::connect(path).unwrap();
    stream.write_all(&frame(&request)).unwrap();
    spawn_blocking(|| read_reply(stream))
        .await
        .unwrap()
        .unwrap()
}

#[tokio::test]
async fn another_versions_fields_are_passed_over_and_its_requests_are_refused_by_name() {
    let (_folder, path) = socket();
    serve(&path);
    let with_other_fields = json!({"Status": {"colour": true}});
    assert!(call_with(&path, with_other_fields).await.is_ok());
    let refusal = call_with(&path, json!({"Suspend": "office"}))
        .await
        .unwrap_err();
    assert!(refusal.contains("does not know") && refusal.contains("`Suspend`"));

    let later = frame(&json!({"success": false, "text_bytes": 2, "status": 3}));
    let reply = |text: &[u8]| read_reply(&[&later, text].concat()[..]);
    assert_eq!(reply(b"no").unwrap(), Err("no".into()));
    // Half of a status must not pass for all of it.
    assert!(reply(b"n").is_err());
}

#[tokio::test]
async fn a_stale_socket_is_replaced_and_a_live_one_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("control");
    let other = UnixListener::bind(&path).unwrap();
    let refusal = Server::default().listen(&path).unwrap_err();
    assert!(refusal.to_string().contains("another daemon"), "{refusal}");
    UnixStream::connect(&path).unwrap();

    drop(other);
    let early = call(&path, Request::Health);
    let (reply, ()) = tokio::join!(early, async { serve(&path) });
    assert!(reply.is_ok());
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
