//! The daemon's part: it gives an engine its inputs, and carries out the actions in order.

use ikeep::ike::*;
use ikeep::wire::{Datagram, Exchange, Header};

use super::trace::describe_op;

use super::{Arrival, Fate, OpKind, World};

impl World {
    pub fn input(&mut self, node: usize, input: Input<'_>) {
        let unauthenticated = matches!(input, Input::Agreed { .. });
        self.step(node, input, unauthenticated);
    }

    /// Hands over a datagram at once. A `forged` one must change nothing.
    pub fn deliver(&mut self, path: Path, bytes: &[u8], forged: bool) {
        let Some((node, local)) = self.inside(path.local) else {
            return self.network.stray.push((path, bytes.to_vec()));
        };
        let header = match Datagram::classify(local.port(), bytes) {
            Datagram::Ike(message) => Header::parse(message).ok(),
            _ => None,
        };
        if !self.nodes[node].listens(local) || !self.nodes[node].runs() {
            return;
        }
        if let Some(header) = header {
            let forged = if forged { " (forged)" } else { "" };
            let describe = super::wiretap::describe_header;
            self.note(node, || format!("gets {}{forged}", describe(&header)));
        }
        let early = [Exchange::IKE_SA_INIT, Exchange::IKE_INTERMEDIATE];
        let opening = header.is_some_and(|it| early.contains(&it.exchange) && !it.response);
        let path = Path { local, ..path };
        let (at, process) = (self.now, self.nodes[node].process);
        let header = header.filter(|_| !forged && self.nodes[node].engine.is_some());
        (self.arrivals).extend(header.map(|header| Arrival {
            at,
            header,
            receiver: (node, process),
        }));
        self.step(node, Input::Datagram { path, bytes }, forged || opening);
        // A standby has no PSK, so the answer to IKE_AUTH is of no use until the primary is back.
        let usable =
            |it: &Header| it.exchange != Exchange::IKE_AUTH || self.nodes[node].is_primary();
        if let Some(header) = header.filter(|it| it.response && usable(it))
            && self.nodes[node].process == process
            && self.traffic.excuses.answered(&header)
        {
            self.probe();
        }
    }

    /// Gives the engine fresh counters, as the daemon does before it shows a status.
    pub fn measure(&mut self, node: usize) {
        let sas = self.nodes[node].kernel.sas.iter();
        let usages = sas.map(|(id, sa)| (*id, Some(sa.usage))).collect();
        self.input(node, Input::Usage(usages));
    }

    fn step(&mut self, node: usize, input: Input<'_>, unauthenticated: bool) {
        if let Input::Kernel(event) = &input {
            self.note(node, || format!("kernel says {event:?}"));
        }
        if let Some(engine) = &mut self.nodes[node].engine {
            engine.handle(self.now, input);
            self.carry_out(node, unauthenticated);
        } else {
            self.step_foreign(node, input);
        }
    }

    pub(super) fn carry_out(&mut self, node: usize, unauthenticated: bool) {
        let host = &mut self.nodes[node];
        let mut actions = Vec::new();
        while !matches!(actions.last(), Some(Action::Dump))
            && let Some(action) = host.engine.as_mut().and_then(Engine::poll_action)
        {
            actions.push(action);
        }
        if let Some(tamper) = &mut host.tamper {
            tamper(&mut actions);
        }
        let (mut lasting, mut next) = (false, Vec::new());
        for action in actions {
            let changes = matches!(action, Action::Save(_) | Action::Kernel(_));
            assert!(
                !(changes && unauthenticated),
                "invariant 7: an unauthenticated packet caused {action:?}"
            );
            if changes || matches!(action, Action::Send { .. }) {
                lasting = true;
                if self.crashes(node) {
                    return;
                }
            }
            next.extend(self.perform(node, action));
        }
        if lasting && self.crashes(node) {
            return;
        }
        // A dump, which is last, has to be the very next input.
        next.sort_by_key(|input| !matches!(input, Input::Dump(_)));
        for input in next {
            self.input(node, input);
        }
        self.check_saved(node);
        if lasting {
            self.check_step(node);
        }
    }

    fn crashes(&mut self, node: usize) -> bool {
        let planned = &mut self.nodes[node].crash;
        if let Some(crash) = planned.take_if(|crash| crash.after == 0) {
            self.restart(node, crash.down, crash.standby);
            return true;
        }
        planned.iter_mut().for_each(|crash| crash.after -= 1);
        false
    }

    /// Returns an input that the engine gets as soon as its actions are done.
    fn perform(&mut self, node: usize, action: Action) -> Option<Input<'static>> {
        let host = &mut self.nodes[node];
        match action {
            Action::Save(commit) => {
                let count = commit.changes.len();
                host.store.commit(commit);
                self.note(node, || format!("saves {count} records"));
            }
            Action::Kernel(op) => return self.change_kernel(node, op),
            Action::Send { path, bytes } => {
                let refused = !host.has_address || host.firewalled;
                self.send(node, path, &bytes, refused);
                let error = "Operation not permitted".into();
                return refused.then_some(Input::SendFailed { path, bytes, error });
            }
            Action::HoldEsp(spi) => drop(self.traffic.excuses.held.insert(spi)),
            Action::ReleaseEsp(spi) => drop(self.traffic.excuses.held.remove(&spi)),
            Action::Listen(listener) => drop(host.listeners.insert(listener)),
            Action::Unlisten(listener) => {
                host.listeners.remove(&listener);
                host.held.remove(&listener);
                self.probe();
            }
            Action::Measure(ids) => {
                let usage = |id| (id, host.kernel.sas.get(&id).map(|sa| sa.usage));
                let usages = ids.into_iter().map(usage).collect();
                self.answer(node, Input::Usage(usages));
            }
            Action::Dump => return Some(Input::Dump(host.kernel.dump())),
            Action::Locate {
                peer,
                host: to,
                local,
            } => {
                let remote = match to {
                    Host::Address(address) => Some(address),
                    Host::Name(name) => super::topology::resolve(&name),
                    Host::Any => None,
                };
                let found = (remote.filter(|_| host.has_address))
                    .map(|remote| (local.unwrap_or(host.address), remote))
                    .ok_or_else(|| "no route".into());
                self.answer(node, Input::Located { peer, found });
            }
            Action::Agree { ticket, agreement } => {
                let agreed = agreement.run();
                self.answer(node, Input::Agreed { ticket, agreed });
            }
            Action::Compute(job) => self.answer(node, Input::Computed(job.run())),
            Action::Report(event) => {
                self.note(node, || {
                    let name = event.connection.as_deref().unwrap_or("-");
                    format!("logs {name}: {}", event.kind)
                });
                if let EventKind::Inconsistency(error) = event.kind {
                    panic!("node {node}: {error}");
                }
                self.nodes[node].events.push(event);
            }
        }
        None
    }

    fn change_kernel(&mut self, node: usize, op: KernelOp) -> Option<Input<'static>> {
        self.note(node, || describe_op(&op));
        self.check_op(node, &op);
        let covered = self.covered(node);
        self.launch_stragglers(node);
        if let Err(error) = self.nodes[node].kernel.apply(op.clone()) {
            let refuses = &self.nodes[node].kernel.refuses;
            return Some(Input::Refused {
                unsupported: refuses.contains(&OpKind::of(&op)),
                op,
                error: error.into(),
            });
        }
        if let KernelOp::AddSa(add) = &op {
            self.traffic.excuses.installed(add.0.id.spi);
        }
        self.check_still_covered(node, &covered);
        self.probe();
        None
    }

    fn send(&mut self, node: usize, path: Path, bytes: &[u8], refused: bool) {
        let mut fate = Fate::Pass;
        match Datagram::classify(path.local.port(), bytes) {
            Datagram::Keepalive => self.keepalives += 1,
            Datagram::Esp => panic!("the engine sent a datagram without the marker"),
            Datagram::Ike(message) => {
                let store = &self.nodes[node].store;
                let seen = self.wiretap.read(self.now, node, path, message, store);
                self.note(node, || format!("sends {seen} to {}", path.remote));
                self.check_send(&seen);
                if let Some(rule) = &mut self.network.rule {
                    fate = rule(&seen);
                }
                self.seen.push(seen);
            }
        }
        if !refused {
            self.transmit(node, path, bytes, fate);
        }
    }
}
