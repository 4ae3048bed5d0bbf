//! Plans, their keys, and the cache of those that are not current.
//!
//! A segment's current plan is in the components of its kernels and tensors. A cached one is a
//! snapshot of those components, and becomes current by trading places with them.

use std::ops::Range;

use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
use stepwell_components::entities::{Outputs, Shape, Value, Workspace};
use stepwell_components::kernel::Resized;
use stepwell_components::memory::{Address, Slot, SlotUse};
use stepwell_components::program::Site;
use stepwell_components::task::{Fork, Tasks};
use stepwell_components::{Layout, Result};

use crate::runtime::{Present, missing};

/// The cache is searched in order, so it is bounded in entries as well as in bytes.
const MOST_PLANS: usize = 512;

/// How many keys that were used once are remembered.
const SEEN_KEYS: usize = 1024;

/// A run of a plan's launches whose streams run side by side.
#[derive(Clone)]
pub(crate) struct PlannedFork {
    pub launches: Range<usize>,
    pub fork: Fork,
    /// Its kernels, in the fork's order.
    pub members: Vec<Entity>,
}

/// The part of a plan that belongs to no kernel or tensor.
#[derive(Clone, Default)]
pub(crate) struct Plan {
    pub site: Site,
    /// No other plan of the session has the same.
    pub id: u64,
    /// The shapes, layouts and steering values of the imports. See [`push_key`].
    pub key: Vec<u64>,
    /// False while it is being made, and if that failed.
    pub is_complete: bool,
    /// Whether it has been wanted twice, which earns it a place in the cache.
    pub is_reused: bool,
    pub launches: Vec<Entity>,
    /// Their estimated time, which is endless if one of them gave none.
    pub nanos: usize,
    pub forks: Vec<PlannedFork>,
    /// The bytes that each slot that it writes must have.
    pub reservations: Vec<(Slot, usize)>,
    /// What it does with each slot, if the session has an accelerator.
    pub uses: Vec<SlotUse>,
    pub arena_bytes: usize,
    pub peak_live_bytes: usize,
}

/// Adds one import to a key: the number of words that follow, then those.
#[inline]
pub(crate) fn push_key(key: &mut Vec<u64>, shape: &Shape, layout: &Layout, value: &[u8]) {
    let start = key.len();
    key.push(0);
    if let Some(dims) = shape.get() {
        let strides = layout.explicit_strides();
        key.push((dims.len() << 8 | strides.len()) as u64);
        key.extend(dims.iter().chain(strides).map(|&size| size as u64));
        key.extend(
            value
                .chunks(8)
                .map(|bytes| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte))),
        );
    }
    key[start] = (key.len() - start - 1) as u64;
}

/// The words of each import in a key.
pub(crate) fn key_parts(mut key: &[u64]) -> impl Iterator<Item = &[u64]> {
    std::iter::from_fn(move || {
        let length = *key.split_off_first()?;
        key.split_off(..length as usize)
    })
}

type KernelState = (Resized, Tasks, Workspace);
type TensorState = (Shape, Layout, Value, Address);

/// What planning wrote to some kernels and their outputs.
pub(crate) struct Snapshot {
    kernels: Vec<KernelState>,
    tensors: Vec<TensorState>,
}

impl Snapshot {
    fn bytes(&self) -> usize {
        let tasks = self.kernels.iter().map(|(_, tasks, _)| tasks.heap_bytes());
        let values = self.tensors.iter().filter_map(|(_, _, value, _)| value.0.as_ref());
        let values = values.map(|value| size_of_val(&**value) + value.bytes().len());
        size_of_val(&self.kernels[..])
            + size_of_val(&self.tensors[..])
            + tasks.chain(values).sum::<usize>()
    }
}

/// The components that plans are made of.
#[derive(SystemParam)]
pub(crate) struct Planned<'w, 's> {
    kernels: Query<
        'w,
        's,
        (&'static Outputs, &'static mut Resized, &'static mut Tasks, &'static mut Workspace),
    >,
    pub tensors: Query<
        'w,
        's,
        (&'static mut Shape, &'static mut Layout, &'static mut Value, &'static mut Address),
    >,
}

impl Planned<'_, '_> {
    pub(crate) fn snapshot(&self, kernels: &[Entity]) -> Result<Snapshot> {
        let mut snapshot = Snapshot {
            kernels: Vec::with_capacity(kernels.len()),
            tensors: Vec::with_capacity(kernels.len()),
        };
        for &kernel in kernels {
            let (outputs, resized, tasks, workspace) = self.kernels.get(kernel).present()?;
            snapshot.kernels.push((resized.clone(), tasks.clone(), *workspace));
            for output in &outputs.0 {
                let (shape, layout, value, address) = self.tensors.get(output.tensor).present()?;
                snapshot.tensors.push((shape.clone(), layout.clone(), value.clone(), *address));
            }
        }
        Ok(snapshot)
    }

    /// Exchanges the components with `snapshot`. Those that are equal are not marked as changed.
    pub(crate) fn exchange(&mut self, kernels: &[Entity], snapshot: &mut Snapshot) -> Result {
        fn swap_unequal<T: PartialEq>(mut component: Mut<'_, T>, saved: &mut T) {
            if *component != *saved {
                std::mem::swap(&mut *component, saved);
            }
        }
        let mut tensors = snapshot.tensors.iter_mut();
        for (&kernel, saved) in kernels.iter().zip(&mut snapshot.kernels) {
            let (outputs, resized, mut tasks, workspace) =
                self.kernels.get_mut(kernel).present()?;
            swap_unequal(resized, &mut saved.0);
            std::mem::swap(&mut *tasks, &mut saved.1);
            swap_unequal(workspace, &mut saved.2);
            for output in &outputs.0 {
                let (shape, layout, value, address) =
                    self.tensors.get_mut(output.tensor).present()?;
                let saved = tensors.next().ok_or_else(missing)?;
                swap_unequal(shape, &mut saved.0);
                swap_unequal(layout, &mut saved.1);
                swap_unequal(value, &mut saved.2);
                swap_unequal(address, &mut saved.3);
            }
        }
        Ok(())
    }
}

/// A plan that is not current.
pub(crate) struct Cached {
    segment: Entity,
    pub plan: Plan,
    pub snapshot: Snapshot,
    bytes: usize,
}

/// The plans of all of a session's segments, least recently used first.
pub(crate) struct PlanCache {
    limit: usize,
    bytes: usize,
    entries: Vec<(u64, Box<Cached>)>,
    seen: Vec<u64>,
    hasher: ahash::RandomState,
}

impl PlanCache {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            bytes: 0,
            entries: Vec::new(),
            seen: Vec::new(),
            hasher: ahash::RandomState::new(),
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.limit);
    }

    /// Whether a plan of so many kernels could fit at all.
    pub(crate) fn could_hold(&self, kernels: usize) -> bool {
        kernels.max(1) * size_of::<(KernelState, TensorState)>() <= self.limit
    }

    /// Notes that `key` is being planned, and returns whether it was before.
    pub(crate) fn note(&mut self, segment: Entity, key: &[u64]) -> bool {
        let hash = self.hasher.hash_one((segment, key));
        self.seen.resize(SEEN_KEYS, 0);
        std::mem::replace(&mut self.seen[hash as usize % SEEN_KEYS], hash) == hash
    }

    pub(crate) fn take(&mut self, segment: Entity, key: &[u64]) -> Option<Box<Cached>> {
        let hash = self.hasher.hash_one((segment, key));
        let matches = |(found, cached): &(u64, Box<Cached>)| {
            *found == hash && cached.segment == segment && cached.plan.key == key
        };
        let (_, cached) = self.entries.remove(self.entries.iter().rposition(matches)?);
        self.bytes -= cached.bytes;
        Some(cached)
    }

    pub(crate) fn keep(&mut self, segment: Entity, plan: Plan, snapshot: Snapshot) {
        self.put_back(Box::new(Cached { segment, plan, snapshot, bytes: 0 }));
    }

    /// Stores an entry, which may hold another plan of its segment than when it was taken.
    pub(crate) fn put_back(&mut self, mut cached: Box<Cached>) {
        let plan = &cached.plan;
        let lists = size_of_val(&plan.key[..])
            + size_of_val(&plan.launches[..])
            + size_of_val(&plan.reservations[..])
            + size_of_val(&plan.uses[..]);
        cached.bytes = size_of::<Cached>() + lists + cached.snapshot.bytes();
        if cached.bytes > self.limit {
            return;
        }
        self.bytes += cached.bytes;
        self.entries.push((self.hasher.hash_one((cached.segment, &cached.plan.key[..])), cached));
        while self.bytes > self.limit || self.entries.len() > MOST_PLANS {
            self.bytes -= self.entries.remove(0).1.bytes;
        }
    }
}
