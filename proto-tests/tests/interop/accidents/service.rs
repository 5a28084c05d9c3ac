//! A process that is started again whenever it ends, as systemd and the kubelet do.

use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use proto_tests::lab::{self, Pod, Process};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

/// As in the systemd units.
const RESTART_DELAY: Duration = Duration::from_secs(1);

pub struct Service {
    name: &'static str,
    command: String,
    pub pod: Pod,
    /// Whether each start is in a new container, with an empty /run.
    contained: bool,
    pub process: Option<Process>,
    due: Instant,
    pub starts: usize,
    /// The pipe that is its standard error, and the file to which its reader copies that.
    pipe: File,
    log: File,
    reading: bool,
}

impl Service {
    pub fn new(name: &'static str, command: &str, pod: Pod, contained: bool) -> Self {
        let path = pod.node.host_path().join(format!("{name}.pipe"));
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        let mut options = File::options();
        let options = options.read(true).write(true);
        let pipe = options.custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
        Self {
            name,
            command: command.into(),
            pod,
            contained,
            process: None,
            due: Instant::now(),
            starts: 0,
            pipe: pipe.unwrap(),
            log: File::create(lab::logs().join(format!("{name}.log"))).unwrap(),
            reading: true,
        }
    }

    /// Reads its log, notices its end, and starts it when that is due. It never blocks.
    pub fn supervise(&mut self) {
        if self.reading {
            let mut text = Vec::new();
            // This ends with an error once the pipe is empty.
            let _ = self.pipe.read_to_end(&mut text);
            text.retain(|byte| *byte != 0);
            self.log.write_all(&text).unwrap();
        }
        if self.process.take_if(|it| !it.is_running()).is_some() {
            self.due = Instant::now() + RESTART_DELAY;
            if self.contained {
                self.pod = self.pod.restarted();
            }
        }
        if self.process.is_none() && Instant::now() >= self.due {
            // At a high priority, its reactions do not depend on what other scenarios are doing.
            let line = format!(
                "exec nice -n -15 {} 2>/host/{}.pipe",
                self.command, self.name
            );
            let shell = self.pod.command("sh -c").arg(line);
            self.process = Some(shell.spawn(&format!("{}-stdout", self.name)));
            self.starts += 1;
        }
    }

    /// Stops reading its log, and fills the pipe as a day's lines would.
    pub fn stall_log(&mut self) {
        self.reading = false;
        for size in [4096, 1] {
            while self.pipe.write(&vec![0; size]).is_ok() {}
        }
    }

    pub fn read_log_again(&mut self) {
        self.reading = true;
    }
}
