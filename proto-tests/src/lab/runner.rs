//! Runs a scenario by executing the calling program again, inside the lab.

use super::seats::{SEATS, Seat};
use super::{Lab, guest, host, process, scale, sleep, uplink};
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

/// Set by lab/job to the scenario's results directory.
pub(super) const INSIDE: &str = "IKEEP_LAB_INSIDE";

/// Runs `scenario` as root on a kernel with ESP, in mount, network and process namespaces of its own.
///
/// The program is executed again for this: a test binary for the calling test alone, any other with
/// the same arguments. So call this once, first thing in the test or in `main`. Variables named
/// `IKEEP_*` are passed on. Logs are left in `target/lab/NAME`, and printed on failure.
pub fn run(scenario: impl FnOnce(&Lab)) {
    Options::default().run(scenario);
}

/// How much of the machine a scenario needs, and for how long.
#[derive(Clone, Copy)]
pub struct Options {
    seats: u32,
    exclusive: bool,
    native: bool,
    seconds: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seats: 2,
            exclusive: false,
            native: false,
            seconds: scale(300, 3600),
        }
    }
}

impl Options {
    /// For a scenario that mostly waits: six of them share a processor, rather than three.
    pub fn light() -> Self {
        Self {
            seats: 1,
            ..Self::default()
        }
    }

    /// For a scenario that keeps a processor busy, or asserts a short deadline: it gets one to itself.
    pub fn alone() -> Self {
        Self {
            seats: SEATS,
            ..Self::default()
        }
    }

    /// For timing: no other scenario runs on the machine meanwhile.
    pub fn exclusive() -> Self {
        Self {
            exclusive: true,
            ..Self::alone()
        }
    }

    /// For a scenario that needs no ESP: it runs on this machine's own kernel, and takes no seat,
    /// unless the run is to test the oldest kernel.
    pub fn native() -> Self {
        Self {
            native: !host::on_oldest_kernel(),
            ..Self::default()
        }
    }

    /// Changes the time after which the scenario is killed and fails.
    pub fn limit(self, seconds: u32) -> Self {
        Self { seconds, ..self }
    }

    /// See [`run`].
    pub fn run(self, scenario: impl FnOnce(&Lab)) {
        match env::var_os(INSIDE) {
            Some(results) => {
                scenario(&Lab::new());
                process::assert_nothing_panicked();
                fs::write(Path::new(&results).join("passed"), "").unwrap();
            }
            None => self.launch(),
        }
    }

    fn launch(self) {
        let (name, command) = invocation();
        let results = host::results().join(&name);
        let in_guest = host::needs_guest() && !self.native;
        let seen_inside = match in_guest {
            true => Path::new(guest::RESULTS).join(&name),
            false => results.clone(),
        };
        let seat = match self.native {
            true => Seat::on_host(),
            false => Seat::take(self.seats, self.exclusive),
        };
        let _ = fs::remove_dir_all(&results);
        fs::create_dir_all(&results).unwrap();
        let script = uplink::preamble(in_guest) + &self.script(&seen_inside, &command);
        fs::write(results.join("run"), script).unwrap();
        seat.start(&format!("{name}/run"));

        let status = self.follow(&seat, &results);
        if status.trim() != "0" || !results.join("passed").exists() {
            print_logs(&results);
            // The reason is repeated last, where a report that keeps only the end still has it.
            let output = fs::read(results.join("output.log")).unwrap_or_default();
            let output = String::from_utf8_lossy(&output);
            let lines = output.lines().skip_while(|it| !it.contains("panicked at"));
            let reason = lines.take(4).collect::<Vec<_>>().join("\n");
            panic!(
                "the scenario failed; its logs are in {}\n{reason}",
                results.display()
            );
        }
    }

    fn script(self, results: &Path, command: &[String]) -> String {
        let mut words = vec!["env".to_owned()];
        let passed_on = ["IKEEP_", "CARGO_TARGET_DIR", "CI", "RUST_BACKTRACE"];
        words.extend(
            env::vars()
                .filter(|(name, _)| passed_on.iter().any(|prefix| name.starts_with(prefix)))
                .map(|(name, value)| format!("{name}={value}")),
        );
        words.extend(["unshare", "--mount", "--net"].map(String::from));
        let paths = [&host::script("job"), results, &host::scratch()];
        words.extend(paths.map(|path| path.display().to_string()));
        words.push(self.seconds.to_string());
        words.extend_from_slice(command);

        let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
        let words: Vec<_> = words.iter().map(quote).collect();
        let directory = quote(&env::current_dir().unwrap().display().to_string());
        format!("cd {directory}; exec {}\n", words.join(" "))
    }

    /// Relays the scenario's output until it ends, and returns its exit status.
    fn follow(self, seat: &Seat, results: &Path) -> String {
        let start = std::time::Instant::now();
        let mut relayed = 0;
        loop {
            let status = fs::read_to_string(results.join("status"));
            let output = fs::read(results.join("output.log")).unwrap_or_default();
            let lines = output.iter().rposition(|byte| *byte == b'\n');
            let end = lines.map_or(0, |last| last + 1);
            for line in String::from_utf8_lossy(&output[relayed..end]).lines() {
                // The inner harness's summary would be counted as a second result.
                if !line.starts_with("test result:") {
                    println!("{line}");
                }
            }
            relayed = end;
            if let Ok(status) = status {
                return status;
            }
            if let Some(console) = seat.crash() {
                panic!("the guest died:\n{console}");
            }
            let overdue = start.elapsed().as_secs() > u64::from(self.seconds) + 60;
            assert!(!overdue, "the lab hangs; see {}", results.display());
            sleep(0.1);
        }
    }
}

/// The scenario's name, and the command that reaches it again.
fn invocation() -> (String, Vec<String>) {
    let program = env::current_exe().unwrap();
    let mut command = vec![program.display().to_string()];
    // The test harness names each test's thread after it.
    let name = match thread::current().name() {
        Some("main") => {
            command.extend(env::args().skip(1));
            program.file_name().unwrap().display().to_string()
        }
        Some(test) => {
            let flags = ["--exact", "--include-ignored", "--nocapture", "--quiet"];
            command.extend(flags.iter().chain(&[test]).map(|word| word.to_string()));
            test.replace("::", ".")
        }
        None => panic!("call the lab from the test's own thread"),
    };
    (name, command)
}

fn print_logs(results: &Path) {
    const TAIL: usize = 60;
    let entries = fs::read_dir(results).unwrap();
    let mut logs: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    logs.retain(|log| log.extension().is_some_and(|end| end == "log"));
    logs.retain(|log| !log.ends_with("output.log"));
    logs.sort();
    for log in logs {
        let bytes = fs::read(&log).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().collect();
        println!("---- the end of {}", log.display());
        println!("{}", lines[lines.len().saturating_sub(TAIL)..].join("\n"));
    }
}
