//! Programs run on a node or in a pod.

use super::{Node, PATIENCE, Pod, host, wait_for};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

/// A scenario's directory for files that are kept with its results.
pub fn logs() -> PathBuf {
    host::scratch().join("logs")
}

fn log_path(name: &str) -> PathBuf {
    logs().join(name)
}

/// Opens for appending a file that is kept with the scenario's results.
pub(super) fn log_file(name: &str) -> File {
    let mut options = File::options();
    options.create(true).append(true);
    options.open(log_path(name)).unwrap()
}

pub(super) fn read_log(name: &str) -> String {
    String::from_utf8_lossy(&fs::read(log_path(name)).unwrap_or_default()).into_owned()
}

/// ikeep outlives a panic or an inconsistency of its engine, so a scenario might not notice one.
pub(super) fn assert_nothing_panicked() {
    for entry in fs::read_dir(log_path("")).unwrap() {
        let name = entry.unwrap().file_name().display().to_string();
        let log = read_log(&name);
        for sign in ["panicked", "internal inconsistency"] {
            assert!(!log.contains(sign), "{name} says {sign:?}");
        }
    }
}

/// Adds a line to the scenario's timeline, with the time of day that the daemons' logs use.
pub fn note(text: impl std::fmt::Display) {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    let (seconds, millis) = (now.as_secs(), now.subsec_millis());
    let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    let line = format!("{hour:02}:{minute:02}:{second:02}.{millis:03} {text}\n");
    log_file("lab.log").write_all(line.as_bytes()).unwrap();
}

#[derive(Clone)]
pub(super) enum Place {
    Bridge,
    Node(Node),
    Pod(Pod),
}

/// A command yet to be run.
#[must_use]
pub struct Run {
    place: Place,
    command: Command,
    input: String,
}

/// How a command ended.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output and standard error together.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

impl Run {
    /// `line` is split at white space; `arg` adds a word that holds some.
    pub(super) fn new(place: Place, line: &str) -> Self {
        const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program"));
        command.args(words).env_clear().env("PATH", PATH);
        Self {
            place,
            command,
            input: String::new(),
        }
    }

    pub fn arg(mut self, word: impl AsRef<OsStr>) -> Self {
        self.command.arg(word);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Text for standard input.
    pub fn input(mut self, text: impl Into<String>) -> Self {
        self.input = text.into();
        self
    }

    fn start(&mut self, stdout: Stdio, stderr: Stdio) -> Child {
        let command = &mut self.command;
        command.stdin(Stdio::piped()).stdout(stdout).stderr(stderr);
        let child = match &self.place {
            Place::Bridge => command.spawn(),
            Place::Node(node) => node.enter(|| command.spawn()),
            Place::Pod(pod) => pod.enter(|| command.spawn()),
        };
        let mut child = child.unwrap_or_else(|error| panic!("starting {command:?}: {error}"));
        // A program that ends without reading shows that in its status.
        let _ = child.stdin.take().unwrap().write_all(self.input.as_bytes());
        child
    }

    /// Runs it to its end, whatever its status.
    pub fn output(&mut self) -> Output {
        let child = self.start(Stdio::piped(), Stdio::piped());
        let output = child.wait_with_output().unwrap();
        Output {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Runs it, insists that it succeeds, and returns its standard output.
    #[track_caller]
    pub fn ok(&mut self) -> String {
        let output = self.output();
        let (command, text) = (&self.command, output.text());
        assert!(
            output.status.success(),
            "{command:?}: {}\n{text}",
            output.status
        );
        output.stdout
    }

    /// Starts it in the background, appending its output to `NAME.log` in the scenario's results.
    pub fn spawn(mut self, name: &str) -> Process {
        let log = format!("{name}.log");
        let child = self.start(log_file(&log).into(), log_file(&log).into());
        note(format_args!("{name} starts as process {}", child.id()));
        Process {
            child,
            log,
            _place: self.place,
        }
    }
}

/// A program in the background. Dropping it kills it.
pub struct Process {
    child: Child,
    log: String,
    _place: Place,
}

impl Process {
    /// Its number in the scenario's /proc.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        note(format_args!("{signal} to process {}", self.id()));
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let what = format!("the process behind {} ends", self.log);
        wait_for(&what, PATIENCE, || self.child.try_wait().unwrap())
    }

    /// Signals it and waits for its end. It must still have been running.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        assert!(
            self.is_running(),
            "it had ended by itself: see {}",
            self.log
        );
        self.signal(signal);
        self.wait()
    }

    /// All output under this name, that of earlier processes included.
    pub fn log(&self) -> String {
        read_log(&self.log)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
