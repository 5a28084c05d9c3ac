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

/// A thread that does its work in order. It starts with the first piece.
#[derive(Default)]
struct Worker(Option<mpsc::Sender<Work>>);

impl Worker {
    fn start(&mut self, results: &UnboundedSender<Done>, work: Work) {
        let queue = self.0.get_or_insert_with(|| {
            let ((queue, jobs), results) = (mpsc::channel::<Work>(), results.clone());
            // If no thread can start, the queue closes and the fallback below does the work.
            let _ = thread::Builder::new().spawn(move || {
                let _ = rustix::process::setpriority_process(None, NICENESS);
                jobs.iter().try_for_each(|job| results.send(job()))
            });
            queue
        });
        if let Err(SendError(job)) = queue.send(work) {
            self.0 = None;
            let _ = results.send(job());
        }
    }
}

/// The queues are bounded by the engine's limits on half-open SAs and on peers.
pub struct Workers {
    agreements: Worker,
    /// A signature takes far less time than a large MODP group, and must not wait behind a flood of those.
    signatures: Worker,
    resolver: Resolver,
    sender: UnboundedSender<Done>,
    results: UnboundedReceiver<Done>,
}

impl Workers {
    pub fn new() -> Self {
        let (sender, results) = unbounded_channel();
        Self {
            agreements: Worker::default(),
            signatures: Worker::default(),
            resolver: Resolver::new(),
            sender,
            results,
        }
    }

    pub fn agree(&mut self, ticket: IkeSpi, agreement: Agreement) {
        self.agreements.start(
            &self.sender,
            Box::new(move || {
                let agreed = agreement.run();
                Done(Box::new(move || Input::Agreed { ticket, agreed }))
            }),
        );
    }

    pub fn compute(&mut self, job: Job) {
        self.signatures.start(
            &self.sender,
            Box::new(move || {
                let computed = job.run();
                Done(Box::new(move || Input::Computed(computed)))
            }),
        );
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
