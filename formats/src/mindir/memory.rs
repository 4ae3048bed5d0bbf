//! MindIR's mutable tensors, as chains of the graph's immutable values.
//!
//! Each tensor has a [`Place`]. A primitive that works in place gives the place a new value, which
//! later nodes read. So every ordering that tokens ask for becomes a data edge, which fusion,
//! streams and the planner honour like any other.

use std::rc::Rc;

use ahash::{AHashMap, AHashSet};
use stepwell_components::{DType, Result, error};
use stepwell_graph::ops::Cast;
use stepwell_graph::{GraphBuilder, ValueId};

use super::value::Value;

/// A tensor's identity. Later places are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Place(usize);

/// The sizes that the file declares, with -1 for an open one, unless even the rank is open.
pub(super) type Sizes = Option<Rc<[i64]>>;

/// What the places that were written hold now. None is for one that changed through an alias.
pub(super) type Writes = AHashMap<Place, Option<ValueId>>;

struct Entry {
    first: ValueId,
    sizes: Sizes,
    /// The places that may share its memory in MindSpore.
    aliases: Vec<Place>,
}

#[derive(Default)]
pub(super) struct Memory {
    entries: Vec<Entry>,
    pub writes: Writes,
    /// How many places all writes so far have changed.
    pub changes: usize,
}

impl Memory {
    pub fn add(&mut self, first: ValueId, sizes: Sizes) -> Place {
        self.entries.push(Entry { first, sizes, aliases: Vec::new() });
        Place(self.entries.len() - 1)
    }

    /// The place that the next tensor will get.
    pub fn next(&self) -> Place {
        Place(self.entries.len())
    }

    /// Starts a place again, as each turn of a loop does.
    pub fn rebind(&mut self, place: Place, value: ValueId) {
        self.entries[place.0].first = value;
        self.writes.remove(&place);
    }

    /// What a place held, given the `writes` of that time.
    pub fn held(&self, writes: &Writes, place: Place) -> Option<ValueId> {
        writes.get(&place).copied().unwrap_or(Some(self.entries[place.0].first))
    }

    pub fn read(&self, place: Place) -> Result<ValueId> {
        self.held(&self.writes, place).ok_or_else(changed_through_alias)
    }

    pub fn write(&mut self, place: Place, value: ValueId) {
        let (mut seen, mut pending) = (AHashSet::from([place]), vec![place]);
        while let Some(next) = pending.pop() {
            self.writes.insert(next, (next == place).then_some(value));
            let aliases = &self.entries[next.0].aliases;
            self.changes += 1 + aliases.len();
            pending.extend(aliases.iter().filter(|&&alias| seen.insert(alias)));
        }
    }

    /// Notes that `place` may be `source` or a view of it, so that a write to one spoils the other.
    pub fn alias(&mut self, place: Place, source: &Value) {
        if let &Value::Tensor(source) = source {
            self.entries[place.0].aliases.push(source);
            self.entries[source.0].aliases.push(place);
        }
    }

    /// The same for what control flow passes on. Values that start as one constant stay apart.
    pub fn pass_on(&mut self, builder: &GraphBuilder, place: Place, source: &Value) {
        let is_constant = |&source: &Place| {
            !self.writes.contains_key(&source)
                && builder.graph().constant(self.entries[source.0].first).is_some()
        };
        if !matches!(source, Value::Tensor(source) if is_constant(source)) {
            self.alias(place, source);
        }
    }

    /// The sizes of a tensor or a number.
    pub fn sizes(&self, value: &Value) -> Sizes {
        match value {
            Value::Tensor(place) => self.entries[place.0].sizes.clone(),
            _ => Some(Rc::new([])),
        }
    }

    /// Opens those sizes of `place` that differ from the ones of `other`. Returns whether any did.
    pub fn widen(&mut self, place: Place, other: &Value) -> bool {
        let (other, own) = (self.sizes(other), &mut self.entries[place.0].sizes);
        let common = own.as_ref().zip(other).filter(|(own, other)| own.len() == other.len());
        let common = common.map(|(own, other)| {
            own.iter().zip(&*other).map(|(&a, &b)| if a == b { a } else { -1 }).collect()
        });
        std::mem::replace(own, common.clone()) != common
    }

    /// The type that holds either of two tensors or numbers. A number takes a tensor's.
    pub fn dtype(&self, builder: &GraphBuilder, a: &Value, b: &Value) -> DType {
        match (a, b) {
            (Value::Tensor(place), _) | (_, Value::Tensor(place)) => {
                builder.graph().value(self.entries[place.0].first).dtype
            }
            (Value::Number(a), _) if a.dtype().is_float() => a.dtype(),
            (_, Value::Number(b)) => b.dtype(),
            _ => DType::Bool,
        }
    }

    /// A tensor as it was at `writes`, or a number as a constant of `dtype`.
    pub fn lower(
        &self,
        builder: &mut GraphBuilder,
        writes: &Writes,
        value: &Value,
        dtype: DType,
    ) -> Result<ValueId> {
        match value {
            Value::Tensor(place) => self.held(writes, *place).ok_or_else(changed_through_alias),
            Value::Number(number) => {
                let constant = builder.constant(number.tensor(dtype));
                let is_typed = builder.graph().value(constant).dtype == dtype;
                if is_typed { Ok(constant) } else { builder.apply(Cast(dtype), &[constant]) }
            }
            other => other.refuse("a tensor"),
        }
    }
}

fn changed_through_alias() -> stepwell_components::Error {
    error!(Unsupported, "a tensor is read after it was changed in place through a view or an alias")
}
