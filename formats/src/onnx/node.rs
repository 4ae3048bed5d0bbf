//! One node, as an operator's rule sees it.

use std::ops::Deref;

use stepwell_components::op::Op;
use stepwell_components::{DType, Result, error};
use stepwell_graph::ops::Cast;
use stepwell_graph::{GraphBuilder, ValueId};

use super::Attributes;
use super::bundle::Bundle;
use super::reader::Reader;

/// A node of an ONNX model, and the graph that its rule adds to.
pub struct OnnxNode<'a, 'm> {
    /// The graph so far.
    pub builder: &'a mut GraphBuilder,
    pub(super) reader: &'a mut Reader<'m>,
    pub(super) attributes: Attributes<'m>,
    pub(super) inputs: Vec<Option<Bundle>>,
}

impl<'m> Deref for OnnxNode<'_, 'm> {
    type Target = Attributes<'m>;

    fn deref(&self) -> &Self::Target {
        &self.attributes
    }
}

impl OnnxNode<'_, '_> {
    /// Input `index`, if it is given.
    pub fn optional(&self, index: usize) -> Option<ValueId> {
        self.bundle(index).ok().map(|bundle| bundle.data)
    }

    /// Input `index`.
    pub fn input(&self, index: usize) -> Result<ValueId> {
        Ok(self.bundle(index)?.data)
    }

    /// The inputs from number `first` up to the last that is given.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<ValueId>> {
        Ok(self.bundles_from(first)?.iter().map(|bundle| bundle.data).collect())
    }

    pub(super) fn bundle(&self, index: usize) -> Result<Bundle> {
        let input = self.inputs.get(index).copied().flatten();
        input.ok_or_else(|| error!(Format, "input {index} is missing"))
    }

    pub(super) fn bundles_from(&self, first: usize) -> Result<Vec<Bundle>> {
        let end = self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        (first..end).map(|index| self.bundle(index)).collect()
    }

    /// The type of a value.
    pub fn dtype(&self, value: ValueId) -> DType {
        self.builder.graph().value(value).dtype
    }

    /// Adds a node, and returns its first output.
    pub fn apply(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> Result<ValueId> {
        self.builder.apply(op, inputs)
    }

    /// Adds a node on this node's own inputs, and returns its first output.
    pub fn forward(&mut self, op: impl Into<Op>) -> Result<ValueId> {
        self.apply(op, &self.inputs_from(0)?)
    }

    /// As [`forward`](Self::forward), and returns all the outputs.
    pub fn forward_many(&mut self, op: impl Into<Op>) -> Result<Vec<ValueId>> {
        Ok(self.builder.apply_many(op, &self.inputs_from(0)?)?.into_vec())
    }

    /// `value`, as `dtype`.
    pub fn cast(&mut self, value: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(value) == dtype { Ok(value) } else { self.apply(Cast(dtype), &[value]) }
    }

    /// A scalar constant of the same type as `like`.
    pub fn number(&mut self, number: f32, like: ValueId) -> Result<ValueId> {
        let scalar = self.builder.scalar(number);
        self.cast(scalar, self.dtype(like))
    }

    /// A list that was the attribute `name` before opset `since`, and is input `index` from then.
    pub fn list(&mut self, name: &str, since: i64, index: usize) -> Result<Option<ValueId>> {
        if self.opset() >= since {
            return Ok(self.optional(index));
        }
        Ok(self.ints(name)?.map(|values| self.builder.integers(values)))
    }
}

/// The value of an attribute or input that must be there.
pub(super) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(Format, "'{name}' is missing"))
}
