//! Work that would hold up the main thread: slow key exchanges, signatures and DNS.

use std::net::IpAddr;
use std::sync::mpsc::{self, SendError};
use std::thread;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::resolver::Resolver;
use crate::crypto::Agreement;
use crate::ike::{Input, Job, JournalId};
use crate::wire::IkeSpi;

/// So that, on one processor too, a storm of handshakes yields to probes and to whack.
const NICENESS: i32 = 10;

/// An [`Input`] that can cross threads.
pub struct Done(Box<dyn FnOnce() -> Input<'static> + Send>);

type Work = Box<dyn FnOnce() -> Done + Send>;

impl Done {
    pub fn into_input(self) -> Input<'static> {
        self.0()
    }
}

/// The queues are bounded by the engine's limits on half-open SAs and on peers.
pub struct Workers {
    /// The thread starts with the first job.
    jobs: Option<mpsc::Sender<Work>>,
    resolver: Resolver,
    sender: UnboundedSender<Done>,
    results: UnboundedReceiver<Done>,
}

impl Workers {
    pub fn new() -> Self {
        let (sender, results) = unbounded_channel();
        Self {
            jobs: None,
            resolver: Resolver::new(),
            sender,
            results,
        }
    }

    pub fn agree(&mut self, ticket: IkeSpi, agreement: Agreement) {
        self.start(Box::new(move || {
            let agreed = agreement.run();
            Done(Box::new(move || Input::Agreed { ticket, agreed }))
        }));
    }

    pub fn compute(&mut self, job: Job) {
        self.start(Box::new(move || {
            let computed = job.run();
            Done(Box::new(move || Input::Computed(computed)))
        }));
    }

    fn start(&mut self, work: Work) {
        let queue = self.jobs.get_or_insert_with(|| {
            let (queue, jobs) = mpsc::channel::<Work>();
            let results = self.sender.clone();
            // If no thread can start, the queue closes and the fallback below does the work.
            let _ = thread::Builder::new().spawn(move || {
                let _ = rustix::process::setpriority_process(None, NICENESS);
                jobs.iter().try_for_each(|job| results.send(job()))
            });
            queue
        });
        if let Err(SendError(job)) = queue.send(work) {
            self.jobs = None;
            let _ = self.sender.send(job());
        }
    }

    pub fn locate(&mut self, peer: JournalId, name: Box<str>, local: Option<IpAddr>) {
        self.resolver.locate(peer, name, local);
    }

    /// Cancelling loses nothing.
    pub async fn next(&mut self) -> Option<Done> {
        tokio::select! {
            done = self.results.recv() => done,
            Some((peer, found)) = self.resolver.next() => {
                Some(Done(Box::new(move || Input::Located { peer, found })))
            }
        }
    }
}
