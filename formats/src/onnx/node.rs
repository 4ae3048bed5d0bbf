//! One node, as an operator's rule sees it.

use std::cell::RefCell;

use stepwell_components::op::Op;
use stepwell_components::{DType, Result, Tensor, bail, ensure, error};
use stepwell_graph::ops::Cast;
use stepwell_graph::{GraphBuilder, ValueId};

use super::proto;
use super::reader::Reader;

/// ONNX's numbers for the kinds of attribute.
#[derive(Clone, Copy, Debug)]
enum Kind {
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

/// A node of an ONNX model, and the graph that its rule adds to.
///
/// An attribute that the rule neither reads nor [ignores](Self::ignore) is refused, since leaving
/// it out could give a wrong answer.
pub struct OnnxNode<'a, 'm> {
    /// The graph so far.
    pub builder: &'a mut GraphBuilder,
    pub(super) reader: &'a mut Reader<'m>,
    node: &'m proto::Node,
    inputs: Vec<Option<ValueId>>,
    opset: i64,
    unread: RefCell<Vec<&'m str>>,
}

impl<'a, 'm> OnnxNode<'a, 'm> {
    pub(super) fn new(
        reader: &'a mut Reader<'m>,
        builder: &'a mut GraphBuilder,
        node: &'m proto::Node,
        inputs: Vec<Option<ValueId>>,
        opset: i64,
    ) -> Self {
        let unread =
            RefCell::new(node.attributes.iter().map(|attribute| &attribute.name[..]).collect());
        Self { builder, reader, node, inputs, opset, unread }
    }

    pub(super) fn refuse_unread_attributes(self) -> Result {
        match self.unread.into_inner().first() {
            Some(name) => bail!(Unsupported, "attribute '{name}' is not supported"),
            None => Ok(()),
        }
    }

    /// The version of the node's domain that the model imports.
    pub fn opset(&self) -> i64 {
        self.opset
    }

    /// The number of outputs that the node lists.
    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Input `index`, if it is given.
    pub fn optional(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    /// Input `index`.
    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is missing"))
    }

    /// The inputs from number `first` up to the last that is given.
    pub fn inputs_from(&self, first: usize) -> Result<Vec<ValueId>> {
        let end = self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        (first..end).map(|index| self.input(index)).collect()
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

    /// `value`, as `dtype`.
    pub fn cast(&mut self, value: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(value) == dtype { Ok(value) } else { self.apply(Cast(dtype), &[value]) }
    }

    /// A scalar constant of the same type as `like`.
    pub fn number(&mut self, number: f32, like: ValueId) -> Result<ValueId> {
        let scalar = self.builder.scalar(number);
        self.cast(scalar, self.dtype(like))
    }

    /// Accepts attributes that do not change the result.
    pub fn ignore(&self, names: &[&str]) {
        self.unread.borrow_mut().retain(|name| !names.contains(name));
    }

    fn attribute(&self, name: &str, kind: Kind) -> Result<Option<&'m proto::Attribute>> {
        self.ignore(&[name]);
        let found = self.node.attributes.iter().find(|attribute| attribute.name == name);
        ensure!(
            found.is_none_or(|found| found.kind == kind as i32),
            Format,
            "attribute '{name}' should be of type {kind:?}"
        );
        Ok(found)
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, Kind::Int)?.map(|attribute| attribute.int))
    }

    /// An integer attribute that stands for yes or no.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.attribute(name, Kind::Float)?.map(|attribute| attribute.float))
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.attribute(name, Kind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Result<Option<&'m [f32]>> {
        Ok(self.attribute(name, Kind::Floats)?.map(|attribute| &attribute.floats[..]))
    }

    /// A string attribute.
    pub fn text(&self, name: &str) -> Result<Option<&'m str>> {
        self.attribute(name, Kind::String)?.map(|attribute| utf8(name, &attribute.text)).transpose()
    }

    /// An attribute that is a list of strings. It is empty if left out.
    pub fn texts(&self, name: &str) -> Result<Vec<&'m str>> {
        self.attribute(name, Kind::Strings)?
            .into_iter()
            .flat_map(|attribute| &attribute.texts)
            .map(|text| utf8(name, text))
            .collect()
    }

    /// A tensor attribute.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let message =
            self.attribute(name, Kind::Tensor)?.and_then(|attribute| attribute.tensor.as_deref());
        message.map(|message| self.reader.read_tensor(message)).transpose()
    }

    pub(super) fn graph(&self, name: &str) -> Result<&'m proto::Graph> {
        required(
            name,
            self.attribute(name, Kind::Graph)?.and_then(|attribute| attribute.graph.as_deref()),
        )
    }

    /// A list that was the attribute `name` before opset `since`, and is input `index` from then.
    pub fn list(&mut self, name: &str, since: i64, index: usize) -> Result<Option<ValueId>> {
        if self.opset >= since {
            return Ok(self.optional(index));
        }
        Ok(self.ints(name)?.map(|values| self.builder.integers(values)))
    }
}

/// The value of an attribute or input that must be there.
pub(super) fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| error!(Format, "'{name}' is missing"))
}

fn utf8<'m>(name: &str, bytes: &'m [u8]) -> Result<&'m str> {
    str::from_utf8(bytes).map_err(|_| error!(Format, "attribute '{name}' is not UTF-8"))
}
