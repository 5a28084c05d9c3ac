//! Starting Submariner's programs takes seconds of an emulated processor. If all scenarios did it at
//! once, the figures would measure the queue, and calls to the engines would time out.

use proto_tests::lab;
use std::fs::File;

const AT_ONCE: usize = 2;

/// The right to keep the processor busy, until it is dropped.
pub struct Turn {
    _lock: File,
}

impl Turn {
    pub fn take() -> Self {
        // A guest writes to an overlay of its own, so each guest has its own locks.
        let open = |name: &str| File::create(crate::api::home().join(name)).unwrap();
        let queue = open("queue.lock");
        queue.lock().unwrap();
        loop {
            let mut locks = (0..AT_ONCE).map(|it| open(&format!("turn{it}.lock")));
            if let Some(lock) = locks.find(|it| it.try_lock().is_ok()) {
                return Self { _lock: lock };
            }
            lab::sleep(0.3);
        }
    }
}
