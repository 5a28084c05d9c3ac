//! Shares the machine's two processors between scenarios, those of other processes included.
//!
//! A bench is a guest, or on a host with ESP just the right to load one processor. It holds one
//! of two machine-wide slots, seats several scenarios, and closes when it has stood empty.

use super::guest::Guest;
use super::{host, sleep};
use std::fs::File;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

const SLOTS: usize = 2;
/// After this long, a bench seats no more scenarios while another process waits for a slot.
const TURN: Duration = Duration::from_secs(120);
pub(super) const SEATS: u32 = 6;

struct Bench {
    guest: Option<Mutex<Guest>>,
    opened: Instant,
    /// `None` once it has closed.
    taken: Mutex<Option<u32>>,
}

/// Room for one scenario, given back on drop.
pub(super) struct Seat {
    bench: Arc<Bench>,
    weight: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn lock_file(name: &str) -> File {
    File::create(host::cache().join(name)).unwrap()
}

impl Bench {
    /// Closes after a second without a scenario: long enough for the next test to sit down.
    fn wait_until_closed(&self) {
        let mut empty = 0;
        while empty < 5 {
            sleep(0.2);
            let mut taken = lock(&self.taken);
            empty = if taken.unwrap_or(0) == 0 {
                empty + 1
            } else {
                0
            };
            if empty == 5 {
                *taken = None;
            }
        }
    }
}

impl Seat {
    /// Waits for `weight` seats on one bench; if `exclusive`, for an otherwise idle machine.
    /// Light scenarios overtake heavy ones, so that no bench idles while it empties for one.
    pub fn take(weight: u32, exclusive: bool) -> Self {
        loop {
            if let Some(seat) = Self::try_take(weight, exclusive) {
                return seat;
            }
            sleep(0.2);
        }
    }

    pub fn on_host() -> Self {
        let (guest, opened, taken) = (None, Instant::now(), Mutex::new(None));
        let bench = Arc::new(Bench {
            guest,
            opened,
            taken,
        });
        Self { bench, weight: 0 }
    }

    fn try_take(weight: u32, exclusive: bool) -> Option<Self> {
        static BENCHES: Mutex<Vec<Arc<Bench>>> = Mutex::new(Vec::new());
        let mut benches = lock(&BENCHES);
        benches.retain(|bench| lock(&bench.taken).is_some());
        if exclusive {
            return benches
                .is_empty()
                .then(|| Self::on_new_bench(all_slots(), SEATS));
        }
        if benches.is_empty() {
            let seat = Self::on_new_bench(vec![next_slot()], weight);
            benches.push(seat.bench.clone());
            return Some(seat);
        }
        benches.sort_by_cached_key(|bench| *lock(&bench.taken));
        if let Some(seat) = benches.iter().find_map(|bench| Self::on(bench, weight)) {
            return Some(seat);
        }
        let most = std::env::var("IKEEP_LAB_SLOTS").map_or(SLOTS, |n| n.parse().unwrap());
        if benches.len() >= most {
            return None;
        }
        let seat = Self::on_new_bench(vec![free_slot()?], weight);
        benches.push(seat.bench.clone());
        Some(seat)
    }

    fn on(bench: &Arc<Bench>, weight: u32) -> Option<Self> {
        if bench.opened.elapsed() > TURN && lock_file("turn.lock").try_lock().is_err() {
            return None;
        }
        let mut taken = lock(&bench.taken);
        *taken = Some(taken.filter(|taken| taken + weight <= SEATS)? + weight);
        let bench = bench.clone();
        Some(Self { bench, weight })
    }

    fn on_new_bench(slots: Vec<File>, weight: u32) -> Self {
        let (opened, bench) = mpsc::channel();
        std::thread::spawn(move || {
            let bench = Arc::new(Bench {
                guest: host::needs_guest().then(|| Mutex::new(Guest::boot())),
                opened: Instant::now(),
                taken: Mutex::new(Some(weight)),
            });
            opened.send(bench.clone()).unwrap();
            bench.wait_until_closed();
            drop(slots);
        });
        let bench = bench.recv().expect("the guest did not start");
        Self { bench, weight }
    }

    /// Starts a shell script, named by its path under the results directory.
    pub fn start(&self, script: &str) {
        match &self.bench.guest {
            Some(guest) => {
                // A guest that has just booted has been seen to miss a new file at its first look.
                let path = format!("{}/{script}", super::guest::RESULTS);
                lock(guest).send(&format!(
                    "for _ in 1 2 3 4 5; do [ -r {path} ] && break; sleep 1; done; sh {path}"
                ));
            }
            None => {
                let mut shell = Command::new("sh");
                shell.arg(host::results().join(script));
                std::thread::spawn(move || shell.status());
            }
        }
    }

    /// The console's text, if the guest has died.
    pub fn crash(&self) -> Option<String> {
        let mut guest = lock(self.bench.guest.as_ref()?);
        if guest.is_running() {
            return None;
        }
        *lock(&self.bench.taken) = None;
        Some(guest.console())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if let Some(taken) = lock(&self.bench.taken).as_mut() {
            *taken -= self.weight;
        }
    }
}

fn unlocked_slot() -> Option<File> {
    (0..SLOTS)
        .map(|slot| lock_file(&format!("slot{slot}.lock")))
        .find(|slot| slot.try_lock().is_ok())
}

/// A slot that nobody holds or waits for.
fn free_slot() -> Option<File> {
    let turn = lock_file("turn.lock");
    turn.try_lock().ok()?;
    unlocked_slot()
}

/// Queues for a slot. Whoever holds turn.lock is next.
fn next_slot() -> File {
    let turn = lock_file("turn.lock");
    turn.lock().unwrap();
    loop {
        if let Some(slot) = unlocked_slot() {
            return slot;
        }
        sleep(0.2);
    }
}

fn all_slots() -> Vec<File> {
    let turn = lock_file("turn.lock");
    turn.lock().unwrap();
    (0..SLOTS)
        .map(|slot| lock_file(&format!("slot{slot}.lock")))
        .inspect(|slot| slot.lock().unwrap())
        .collect()
}
