//! The xfrm interfaces of route-based tunnels. One lasts for as long as any tunnel names it.

use std::collections::{BTreeMap, BTreeSet};

use crate::ike::outbox::{Outbox, Stage};
use crate::ike::{
    Cause, FoundInterface, Interface, InterfaceId, InterfaceSetting, KernelOp, Mtu, Wrapping,
};

/// Any length will do to compare two wrappings.
const ETHERNET_MTU: u32 = 1500;

struct Entry {
    interface: Interface,
    /// How many tunnels name it.
    users: usize,
    /// The bulkiest that its children have had in this process, so that the MTU does not go back and forth.
    wrapping: Option<Wrapping>,
    down: bool,
    refused: bool,
}

#[derive(Default)]
pub struct Interfaces {
    all: BTreeMap<InterfaceId, Entry>,
    /// Those that the kernel may not have as it should.
    unsettled: BTreeSet<InterfaceId>,
}

impl Interfaces {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The settings given last count.
    pub fn hold(&mut self, interface: &Interface) {
        let id = InterfaceId::of(&interface.name);
        let entry = self.all.entry(id).or_insert_with(|| Entry {
            interface: interface.clone(),
            users: 0,
            wrapping: None,
            down: false,
            refused: false,
        });
        entry.interface.clone_from(interface);
        entry.users += 1;
        self.unsettled.insert(id);
    }

    pub fn release(&mut self, id: InterfaceId) {
        if let Some(entry) = self.all.get_mut(&id) {
            entry.users = entry.users.saturating_sub(1);
            self.unsettled.insert(id);
        }
    }

    /// A child of the interface sends in this way.
    pub fn note_wrapping(&mut self, id: InterfaceId, wrapping: Wrapping) {
        let is_bulkier = |old: Wrapping| wrapping.room_in(ETHERNET_MTU) < old.room_in(ETHERNET_MTU);
        if let Some(entry) = self.all.get_mut(&id)
            && entry.wrapping.is_none_or(is_bulkier)
        {
            entry.wrapping = Some(wrapping);
            self.unsettled.insert(id);
        }
    }

    /// It is tried again after the next dump.
    pub fn note_refused(&mut self, id: InterfaceId) {
        if let Some(entry) = self.all.get_mut(&id) {
            entry.refused = true;
        }
    }

    pub fn reconcile(&mut self, found: &[FoundInterface]) {
        let found: BTreeMap<_, _> = found.iter().map(|it| (it.id, it.up)).collect();
        for (id, entry) in &mut self.all {
            let up = found.get(id).copied();
            entry.down = up == Some(false);
            if std::mem::take(&mut entry.refused) || up.is_none() {
                self.unsettled.insert(*id);
            }
        }
    }

    /// An interface that its operator has taken down is left so.
    pub fn fault(&self, id: InterfaceId) -> Option<Cause> {
        let entry = self.all.get(&id).filter(|it| it.down)?;
        let name = entry.interface.name.clone();
        Some(Cause::InterfaceDown { name })
    }

    pub fn settle(&mut self, out: &mut Outbox) {
        for id in std::mem::take(&mut self.unsettled) {
            let Some(entry) = self.all.get(&id) else {
                continue;
            };
            let name = entry.interface.name.clone();
            let mtu = (entry.interface.mtu.map(Mtu::Fixed)).or(entry.wrapping.map(Mtu::Fitted));
            let op = match entry.users {
                0 => KernelOp::RemoveInterface(name),
                _ => KernelOp::SetInterface(Box::new(InterfaceSetting { name, mtu })),
            };
            out.kernel(Stage::Policies, op);
            if entry.users == 0 {
                self.all.remove(&id);
            }
        }
    }
}
