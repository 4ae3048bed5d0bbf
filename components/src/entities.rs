//! The components of kernel and tensor entities that no other module defines.
//!
//! A kernel has [`Name`], [`Origin`], [`Op`](crate::op::Op), [`Inputs`], [`Outputs`], [`Rate`],
//! [`Guard`], [`StreamId`], [`KernelMod`](crate::kernel::KernelMod),
//! [`Resized`](crate::kernel::Resized), [`Workspace`] and [`Tasks`](crate::task::Tasks).
//!
//! A tensor has [`Name`], [`DType`](crate::DType), [`Shape`], [`Layout`](crate::Layout),
//! [`Value`], [`Device`](crate::device::Device), [`Address`] and [`Lifetime`], and may be marked
//! as [`Input`], [`Output`], [`Constant`], [`State`] or [`Summary`].

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use bevy_ecs::component::Component;
use bevy_ecs::entity::Entity;
use smallvec::SmallVec;

use crate::memory::Address;
use crate::op::Reads;
use crate::{Dims, Tensor};

/// The name that the model gives a node or a tensor.
#[derive(Component, Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

impl<T: Into<Arc<str>>> From<T> for Name {
    fn from(name: T) -> Self {
        Self(name.into())
    }
}

impl Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

/// A node of the model as it was written, before any rewrite.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceNode {
    /// Its name.
    pub name: Name,
    /// Its operator, as the model's format calls it.
    pub operator: Name,
}

/// The nodes that a kernel came from. Errors name the first.
#[derive(Component, Clone, Debug, PartialEq, Eq)]
pub struct Origin(pub SmallVec<SourceNode, 1>);

impl Origin {
    /// The origin of a kernel that stands for one node.
    pub fn new(name: impl Into<Name>, operator: impl Into<Name>) -> Self {
        Self([SourceNode { name: name.into(), operator: operator.into() }].into())
    }

    /// Attributes `error` to the first node, and names the others that were fused with it.
    #[cold]
    pub fn blame(&self, error: crate::Error) -> crate::Error {
        let Some((first, fused)) = self.0.split_first() else { return error };
        let mut operator = first.operator.to_string();
        for (index, node) in fused.iter().enumerate() {
            let lead = if index == 0 { ", fused with" } else { "," };
            operator += &format!("{lead} {} '{}'", node.operator, node.name);
        }
        error.in_node(&first.name, operator)
    }
}

/// One use of a tensor by a kernel. `T` is an entity in a world, and an index in a program.
#[derive(Clone, Copy, Debug)]
pub struct Operand<T = Entity> {
    /// The tensor.
    pub tensor: T,
    /// How the kernel reads it. Outputs say [`Reads::Data`].
    pub reads: Reads,
    /// Whether the memory planner places it, as opposed to its having a slot of its own.
    pub planned: bool,
    /// Whether no later kernel reads its memory.
    pub last_use: bool,
}

/// The tensors that a kernel reads.
#[derive(Component, Clone, Debug)]
pub struct Inputs(pub SmallVec<Operand, 2>);

/// The tensors that a kernel writes.
#[derive(Component, Clone, Debug)]
pub struct Outputs(pub SmallVec<Operand, 1>);

/// When a kernel's result can change. What never changes is folded at load, and has no kernel.
#[derive(Component, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// Nothing reads its elements, so only the shapes of its outputs are inferred.
    ShapeOnly,
    /// With shapes and steering values. It is evaluated on the host when a plan is made.
    PerShape,
    /// With every step. Only these are launched.
    PerStep,
}

/// The side of a switch that a kernel or a loop is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch<T = Entity> {
    /// The switch's boolean result. It has no value while the switch is itself skipped.
    pub gate: T,
    /// The result that takes this side.
    pub when: bool,
}

/// The branch that must be taken for a kernel to run, if it is inside an `If`.
#[derive(Component, Clone, Copy, Debug)]
pub struct Guard(pub Option<Branch>);

/// The stream of a kernel. Independent branches of a fork have different ones.
#[derive(Component, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamId(pub u32);

/// The memory that a kernel uses only while it runs.
#[derive(Component, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workspace(pub Address);

/// A tensor's dimensions under its segment's current plan. They are unknown before the first
/// plan, and on a branch that is not taken.
#[derive(Component, Clone, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    dims: Dims,
    known: bool,
}

impl Shape {
    /// The size of each axis, if known.
    #[inline]
    pub fn get(&self) -> Option<&[usize]> {
        self.known.then_some(&self.dims)
    }

    /// The size of each axis, or none if unknown.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// Sets the dimensions, and returns whether they changed.
    #[inline]
    pub fn set(&mut self, dims: Option<&[usize]>) -> bool {
        let (known, dims) = (dims.is_some(), dims.unwrap_or_default());
        let mut changed = std::mem::replace(&mut self.known, known) != known;
        if self.dims.len() != dims.len() {
            self.dims.resize(dims.len(), 0);
            changed = true;
        }
        // Shapes are too short for calls of `memcmp` and `memcpy` to pay.
        for (old, &new) in self.dims.iter_mut().zip(dims) {
            changed |= std::mem::replace(old, new) != new;
        }
        changed
    }
}

/// The elements of a tensor that plans depend on: a constant, a per-shape result, or a steering
/// value as it was when a plan was last made from it.
#[derive(Component, Clone, Debug, Default, PartialEq)]
pub struct Value(pub Option<Arc<Tensor>>);

impl Value {
    /// Whether this is the value of a gate that takes the side `when`.
    #[inline]
    pub fn takes(&self, when: bool) -> bool {
        self.0.as_ref().is_some_and(|gate| gate.bytes() == [u8::from(when)])
    }
}

/// The positions, among its segment's kernels, of a tensor's writer and its last reader.
#[derive(Component, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    /// The writer.
    pub first: u32,
    /// The last reader.
    pub last: u32,
}

/// Marks an input of the model.
#[derive(Component, Clone, Copy, Debug)]
pub struct Input;

/// Marks an output of the model.
#[derive(Component, Clone, Copy, Debug)]
pub struct Output;

/// Marks a weight or a folded value.
#[derive(Component, Clone, Copy, Debug)]
pub struct Constant;

/// Marks an input that is carried over from the previous step.
#[derive(Component, Clone, Copy, Debug)]
pub struct State;

/// Marks a pinned intermediate tensor.
#[derive(Component, Clone, Copy, Debug)]
pub struct Summary;
