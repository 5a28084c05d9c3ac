//! The binaries of released versions, built from this repository's own history.

use super::host;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

/// A commit whose saved state every later version must resume.
#[derive(Clone, Copy)]
pub struct Release(&'static str);

impl Release {
    /// It knows state format 1 only.
    pub const FIRST: Self = Self("fcb3d7c");

    /// Builds it, unless the lab has it already. A test calls this before it enters the lab.
    pub fn binary(self) -> PathBuf {
        let binary = host::cache().join(format!("ikeep-{}", self.0));
        if binary.exists() {
            return binary;
        }
        fs::create_dir_all(host::cache()).unwrap();
        let lock = File::create(binary.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !binary.exists() {
            let work = tempfile::tempdir().unwrap();
            // Speed is beside the point here, and a light optimisation builds in a fraction of the time.
            let script = r#"set -e; git archive "$1" | tar -xC "$2"; cd "$2"
                CARGO_TARGET_DIR=target CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo build --release --locked --bin ikeep \
                    --config profile.release.package.aws-lc-sys.opt-level=0
                cp target/release/ikeep "$3.new"; mv "$3.new" "$3""#;
            let mut build = Command::new("sh");
            build
                .args(["-c", script, "build", self.0])
                .arg(work.path())
                .arg(&binary);
            let output = build.current_dir(host::checkout()).output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.success(),
                "building {}, which takes a clone with its history:\n{errors}",
                self.0
            );
        }
        binary
    }
}
