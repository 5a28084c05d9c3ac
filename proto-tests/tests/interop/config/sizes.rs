//! The memory that the largest files take, whatever their shape.

use nix::sys::resource::{UsageWho, getrusage};
use proto_tests::lab::{self, Options};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};

const LIMIT: usize = 16 << 20;
const MOST_TIMES_THE_LIMIT: usize = 8;

/// Writes the head and then pieces up to the limit. It never holds the text, because a child's peak
/// memory starts from its parent's.
fn fill(path: &std::path::Path, head: &str, piece: &dyn Fn(usize) -> String) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    let mut size = 0;
    for text in [head.to_owned()].into_iter().chain((0..).map(piece)) {
        size += text.len();
        if size > LIMIT {
            return;
        }
        file.write_all(text.as_bytes()).unwrap();
    }
}

/// One of 65,536 tunnels that fill the file.
fn tunnel(n: usize) -> String {
    let (high, low) = (n >> 8, n & 255);
    let text = format!(
        "[tunnels.t{n}]\npeer = '198.18.{high}.{low}'\npsk_file = 'key'\ninitiate = true\n\
         local_subnets = ['192.168.0.0/24']\nremote_subnets = ['10.{high}.{low}.0/24']\n\
         ike_proposals = ['aes256gcm16-ecp256']\nesp_lifetime = '1h'\ndpd_delay = 30\n"
    );
    format!("{text:255}\n")
}

#[test]
fn a_file_at_the_limit_takes_a_small_multiple_of_its_size() {
    Options::native().run(|_| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("key"), lab::PSK).unwrap();
        let check = |name: &str, head: &str, piece: &dyn Fn(usize) -> String, sound: bool| {
            let path = folder.path().join(name);
            fill(&path, head, piece);
            let mut command = Command::new(lab::ikeep_binary());
            command
                .arg("check")
                .arg(&path)
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            let start = std::time::Instant::now();
            assert_eq!(
                command.status().unwrap().code(),
                Some(i32::from(!sound)),
                "{name}"
            );
            let peak = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as usize * 1024;
            lab::figure(format!(
                "{name}: {:.1?}; the peak so far is {} MiB",
                start.elapsed(),
                peak >> 20
            ));
            assert!(peak <= MOST_TIMES_THE_LIMIT * LIMIT, "{name}");
            fs::remove_file(path).unwrap();
        };
        let same = |text: &str| {
            let text = text.repeat(4096 / text.len());
            move |_| text.clone()
        };
        let list = "[tunnels.a]\nlocal_subnets = [";
        check("blank-lines", "#", &same("\n"), true);
        check("one-list", list, &same("1,"), false);
        check("deep-lists", list, &same("["), false);
        check("deep-tables", "a = ", &same("{a="), false);
        check("deep-key", "", &same("a."), false);
        check("one-key-again", "[tunnels.a]\n", &same("peer=1\n"), false);
        check(
            "unknown-keys",
            "[tunnels.a]\n",
            &|n| format!("k{n}=1\n"),
            false,
        );
        check("headings", "", &|n| format!("[tunnels.{n}]\n"), false);
        let long = "'::',".repeat(60_000);
        check(
            "long-lists",
            "",
            &|n| format!("[tunnels.{n}]\nlocal_subnets=[{long}]\n"),
            false,
        );
        check("one-record.secrets", "", &same("@a "), false);
        check("records.secrets", "", &same(": PSK 'a'\n"), false);
        check("tunnels", "", &tunnel, true);
    });
}
