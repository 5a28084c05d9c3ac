//! A QEMU guest that sees this machine's files and runs shell lines.

use super::{host, sleep, uplink};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

/// Where the guest sees `host::results()`.
pub(super) const RESULTS: &str = "/run/results";

/// Without address randomisation the emulator can reuse the code that it has translated.
/// Linux drops a packet whose SA is deleted between its lookup and its encryption, under any
/// daemon; preemption would stretch those microseconds to a whole time slice.
const KERNEL_OPTIONS: &str = "quiet panic=-1 mitigations=off cryptomgr.notests norandmaps \
    init_on_alloc=0 audit=0 preempt=none";

/// No test needs these features, and they are slow to emulate. The benchmark keeps them, as a real node does.
const WITHOUT_EXTRAS: &str = "cgroup_disable=memory lsm=capability,yama hardened_usercopy=off \
    randomize_kstack_offset=off psi=0";

/// With this variable set, an emulated guest's clock goes by its instructions, at 4 ns each. Its times
/// then depend neither on the emulator's own work nor on the load of this machine.
pub const COUNT_INSTRUCTIONS: &str = "IKEEP_LAB_COUNT_INSTRUCTIONS";
const COUNTING: [&str; 2] = ["-icount", "shift=2"];

struct Board {
    options: &'static str,
    console: &'static str,
    emulated_cpu: &'static str,
}

const BOARD: Board = if cfg!(target_arch = "aarch64") {
    Board {
        options: "-machine virt,gic-version=max",
        console: "ttyAMA0",
        emulated_cpu: "cortex-a72",
    }
} else {
    Board {
        options: "-vga none",
        console: "ttyS0",
        // Five-level paging, byte-wise string copies and the checks of each access are slow to emulate.
        emulated_cpu: "max,-la57,-erms,-fsrm,-smap,-smep,-pku,-mpx",
    }
};

pub(super) struct Guest {
    qemu: Child,
    console: PathBuf,
}

impl Guest {
    /// QEMU dies with the calling thread, so that no way of ending the tests leaves it behind.
    pub fn boot() -> Self {
        static KVM: LazyLock<bool> = LazyLock::new(kvm_works);
        let mut guest = Self::launch(*KVM);
        assert!(
            guest.is_ready_within(Duration::from_secs(180)),
            "the guest did not boot:\n{}",
            guest.console()
        );
        guest
    }

    fn launch(kvm: bool) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let consoles = host::results().join("consoles");
        fs::create_dir_all(&consoles).unwrap();
        let console = consoles.join(format!("{}-{count}.log", std::process::id()));
        let output = File::create(&console).unwrap();
        let kernel = host::kernel();
        let is_timed = std::env::var_os(COUNT_INSTRUCTIONS).is_some();
        let extras = if is_timed { "" } else { WITHOUT_EXTRAS };

        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"])
            .arg(format!("qemu-system-{}", std::env::consts::ARCH))
            .args(BOARD.options.split(' '))
            .args(["-accel", if kvm { "kvm" } else { "tcg" }])
            .args(["-cpu", if kvm { "host" } else { BOARD.emulated_cpu }])
            // One processor: with two, QEMU 7.2 can crash a kernel that patches its own code.
            .args("-smp 1 -m 3G -display none -serial stdio -no-reboot".split(' '))
            .args(COUNTING.iter().filter(|_| is_timed && !kvm))
            .args(uplink::qemu_options())
            .arg("-kernel")
            .arg(kernel.join("image"))
            .arg("-initrd")
            .arg(host::initramfs())
            .arg("-append")
            .arg(format!(
                "console={} {KERNEL_OPTIONS} {extras}",
                BOARD.console
            ));
        for (tag, path, readonly) in [
            ("host", "/".into(), "on"),
            ("modules", kernel.join("usr/lib/modules"), "on"),
            ("results", host::results(), "off"),
        ] {
            qemu.arg("-virtfs").arg(format!(
                "local,mount_tag={tag},path={},readonly={readonly},security_model=none,multidevs=remap",
                path.display().to_string().replace(',', ",,")
            ));
        }
        qemu.stdin(Stdio::piped())
            .stdout(output.try_clone().unwrap())
            .stderr(output);
        Self {
            qemu: qemu.spawn().expect("starting QEMU"),
            console,
        }
    }

    fn is_ready_within(&mut self, limit: Duration) -> bool {
        let start = Instant::now();
        while self.is_running() && start.elapsed() < limit {
            let console = self.console();
            if console.contains("lab guest ready") {
                return true;
            }
            if console.contains("KVM internal error") {
                break;
            }
            sleep(0.05);
        }
        false
    }

    /// Starts a shell line in the background.
    pub fn send(&mut self, line: &str) {
        // A guest that has died shows in `is_running`.
        let _ = writeln!(self.qemu.stdin.as_ref().unwrap(), "{line}");
    }

    pub fn is_running(&mut self) -> bool {
        self.qemu.try_wait().unwrap().is_none()
    }

    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.console).unwrap_or_default()).into_owned()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}

/// Some virtual machines offer a /dev/kvm that cannot boot Linux, so try once per boot of the host.
fn kvm_works() -> bool {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let verdict = host::cache().join(format!("no-kvm-{}", boot.trim()));
    if verdict.exists() {
        return false;
    }
    let works = Guest::launch(true).is_ready_within(Duration::from_secs(10));
    if !works {
        fs::write(verdict, "").unwrap();
    }
    works
}
