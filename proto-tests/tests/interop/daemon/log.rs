//! Whatever reads the daemon's log stops reading.

use ikeep::control::{PLUTO_SOCKET, Request, client};
use proto_tests::lab::Signal::SIGTERM;
use proto_tests::lab::{self, Engine, Options, PATIENCE, Pod};
use std::fs::File;
use std::io::{BufRead, BufReader};

/// Together far more than the pipe and the daemon's queue hold.
const LINES: usize = 400;

fn provoke_long_lines(pod: &Pod) {
    let request = Request::Route("n".repeat(8000));
    for _ in 0..LINES {
        let refusal = client::call(&[&pod.path(PLUTO_SOCKET)], &request).unwrap_err();
        assert!(refusal.contains("no connection"), "{refusal}");
    }
}

#[test]
fn the_daemon_carries_on_counts_what_it_drops_and_still_stops() {
    Options::native().run(|lab| {
        let pod = Pod::new(&lab.node(1, 1), Engine::Ikeep);
        pod.command("mkfifo /run/log").ok();
        let run = pod.command("sh -c").arg("exec pluto 2>/run/log");
        let mut daemon = run.spawn("pluto");
        let reader = BufReader::new(File::open(pod.path("/run/log")).unwrap());
        let status = || pod.command("ikeep status").output().text();
        lab::wait_until("it answers", PATIENCE, || status().contains("no standby"));
        provoke_long_lines(&pod);
        assert!(status().contains("log lines were dropped"));

        let (mut lines, mut arrived) = (reader.lines().map(Result::unwrap), 0);
        let notice = lines.find(|line| {
            arrived += usize::from(line.contains("no connection"));
            line.contains("lines were dropped")
        });
        let dropped = format!(" {} lines were dropped", LINES - arrived);
        assert!(notice.unwrap().contains(&dropped));
        lab::wait_until("the warning goes", PATIENCE, || {
            !status().contains("dropped")
        });

        provoke_long_lines(&pod);
        assert!(daemon.stop(SIGTERM).success());
    });
}
