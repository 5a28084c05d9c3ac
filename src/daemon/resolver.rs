//! Looks up peers' names, each on a thread of its own, so that none waits for another's answer.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::task::{AbortHandle, JoinSet};

use super::clock;
use crate::ike::{JournalId, Time};
use crate::net;

/// Lookups at a time. Names whose last lookup failed get only half of them, so that any number of
/// those leaves room for the names that answer.
const THREADS: usize = 256;
/// A peer that has not been looked for in this long is connected or gone.
const MEMORY: Duration = Duration::from_secs(120);

type Addresses = Result<Vec<IpAddr>, String>;

/// A peer has at most one lookup, waiting or running.
pub struct Resolver {
    peers: BTreeMap<JournalId, Search>,
    lookups: JoinSet<(JournalId, Addresses)>,
    threads: Arc<Semaphore>,
    threads_for_failed: Arc<Semaphore>,
    next_sweep: Time,
}

/// The attempts to reach one peer.
#[derive(Default)]
struct Search {
    name: Box<str>,
    local: Option<IpAddr>,
    asked: Option<Time>,
    lookup: Option<AbortHandle>,
    failed: bool,
    /// The addresses that have had their turn in this round.
    tried: Vec<IpAddr>,
}

impl Resolver {
    pub fn new() -> Self {
        Self {
            peers: BTreeMap::new(),
            lookups: JoinSet::new(),
            threads: Arc::new(Semaphore::new(THREADS)),
            threads_for_failed: Arc::new(Semaphore::new(THREADS / 2)),
            next_sweep: Time(0),
        }
    }

    pub fn locate(&mut self, peer: JournalId, name: Box<str>, local: Option<IpAddr>) {
        let now = clock::now();
        let is_recent = |it: &Search| it.asked.is_some_and(|at| now.since(at) < MEMORY);
        if self.next_sweep <= now {
            self.next_sweep = now + MEMORY;
            self.peers.retain(|_, search| is_recent(search));
        }
        let search = self.peers.entry(peer).or_default();
        if search.name != name || !is_recent(search) {
            *search = Search::default();
            search.name = name.clone();
        }
        (search.local, search.asked) = (local, Some(now));
        if search.lookup.is_none() {
            let limits = [
                search.failed.then(|| self.threads_for_failed.clone()),
                Some(self.threads.clone()),
            ];
            let lookup = async move { (peer, look_up(name, limits).await) };
            search.lookup = Some(self.lookups.spawn(lookup));
        }
    }

    /// A peer, and the local and remote address at which to call it. Cancelling loses nothing.
    pub async fn next(&mut self) -> Option<(JournalId, Result<(IpAddr, IpAddr), String>)> {
        loop {
            if let Ok((task, (peer, addresses))) = self.lookups.join_next_with_id().await?
                && let Some(search) = self.peers.get_mut(&peer)
                && search.lookup.take_if(|it| it.id() == task).is_some()
            {
                search.failed = addresses.is_err();
                return Some((peer, addresses.and_then(|it| search.take_turn(&it))));
            }
        }
    }
}

impl Search {
    /// The engine asks again only if the last address did not work, so each gets a turn. They are
    /// told apart by value, since DNS may give them in another order each time.
    fn take_turn(&mut self, addresses: &[IpAddr]) -> Result<(IpAddr, IpAddr), String> {
        self.tried.retain(|it| addresses.contains(it));
        let mut untried = addresses.to_vec();
        untried.retain(|it| !self.tried.contains(it));
        let (local, remote) = net::route(&untried, self.local).or_else(|_| {
            self.tried.clear();
            net::route(addresses, self.local)
        })?;
        self.tried.push(remote);
        Ok((local, remote))
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        self.lookup.iter().for_each(AbortHandle::abort);
    }
}

async fn look_up(name: Box<str>, limits: [Option<Arc<Semaphore>>; 2]) -> Addresses {
    let mut permits = Vec::new();
    for limit in limits.into_iter().flatten() {
        permits.push(limit.acquire_owned().await);
    }
    let (sender, answer) = oneshot::channel();
    let cannot = |why: &dyn std::error::Error| format!("cannot look up a name: {why}");
    let lookup = move || {
        let _ = sender.send(net::resolve(&name));
        drop(permits);
    };
    thread::Builder::new()
        .spawn(lookup)
        .map_err(|it| cannot(&it))?;
    answer.await.map_err(|it| cannot(&it))?
}
