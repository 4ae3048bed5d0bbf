//! What a node says besides its inputs.

use std::cell::Cell;
use std::path::Path;

use stepwell_components::{DType, Result, Tensor, bail, ensure, error};

use super::{proto, tensor};

/// No [count](Attributes::count) is larger, so that a product of two cannot overflow.
const LARGEST_COUNT: i64 = 1 << 24;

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
    SparseTensor = 11,
    Type = 13,
}

/// What an attribute of any name holds.
#[derive(Clone, Debug)]
pub enum AttributeValue<'m> {
    /// A tensor, or one or a list of `i64` or `f32`.
    Numbers(Tensor),
    /// A string.
    Text(&'m str),
}

/// An attribute under the name that its node gives it, which inside a function may not be its own.
pub(super) type Named<'m> = (&'m str, &'m proto::Attribute);

/// A node's attributes, with its opset and the outputs that it wants.
///
/// An attribute that the rule neither reads nor [ignores](Self::ignore) is refused, since leaving
/// it out could give a wrong answer.
pub struct Attributes<'m> {
    /// Each with whether it has been read.
    list: Vec<(Named<'m>, Cell<bool>)>,
    outputs: &'m [String],
    opset: i64,
    /// The model's file, for external data.
    path: Option<&'m Path>,
}

impl<'m> Attributes<'m> {
    pub(super) fn new(
        list: Vec<Named<'m>>,
        outputs: &'m [String],
        opset: i64,
        path: Option<&'m Path>,
    ) -> Self {
        let list = list.into_iter().map(|named| (named, Cell::new(false))).collect();
        Self { list, outputs, opset, path }
    }

    pub(super) fn refuse_unread(&self) -> Result {
        match self.list.iter().find(|(_, is_read)| !is_read.get()) {
            Some(((name, _), _)) => bail!(Unsupported, "attribute '{name}' is not supported"),
            None => Ok(()),
        }
    }

    /// The version of the node's domain that the model imports.
    pub fn opset(&self) -> i64 {
        self.opset
    }

    /// The number of outputs that the node lists.
    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    /// Whether output `index` has a name.
    pub fn wants(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    /// Accepts attributes that do not change the result.
    pub fn ignore(&self, names: &[&str]) {
        let named = self.list.iter().filter(|((name, _), _)| names.contains(name));
        named.for_each(|(_, is_read)| is_read.set(true));
    }

    fn get(&self, name: &str, kind: Kind) -> Result<Option<&'m proto::Attribute>> {
        self.ignore(&[name]);
        let found = self.list.iter().find_map(|&((own, found), _)| (own == name).then_some(found));
        let fits = found.is_none_or(|found| found.kind == kind as i32);
        ensure!(fits, Format, "attribute '{name}' should be of type {kind:?}");
        Ok(found)
    }

    /// An integer attribute.
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.get(name, Kind::Int)?.map(|attribute| attribute.int))
    }

    /// An integer attribute that has a default.
    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// An integer attribute from 1 to 2^24. Without a default, it must be there.
    pub fn count(&self, name: &str, default: Option<i64>) -> Result<i64> {
        let count = super::node::required(name, self.int(name)?.or(default))?;
        ensure!((1..=LARGEST_COUNT).contains(&count), Format, "'{name}' cannot be {count}");
        Ok(count)
    }

    /// An integer attribute that stands for yes or no.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// An integer attribute that stands for an element type.
    pub fn dtype_or(&self, name: &str, default: DType) -> Result<DType> {
        self.int(name)?.map_or(Ok(default), tensor::dtype)
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.get(name, Kind::Float)?.map(|attribute| attribute.float))
    }

    /// A float attribute that has a default.
    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.get(name, Kind::Ints)?.map(|attribute| &attribute.ints[..]))
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Result<Option<&'m [f32]>> {
        Ok(self.get(name, Kind::Floats)?.map(|attribute| &attribute.floats[..]))
    }

    /// A string attribute.
    pub fn text(&self, name: &str) -> Result<Option<&'m str>> {
        self.get(name, Kind::String)?.map(|attribute| utf8(name, &attribute.text)).transpose()
    }

    /// What a string attribute stands for among `choices`, of which the first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.text(name)?;
        let found = choices.iter().find(|(own, _)| text.is_none_or(|text| text == *own));
        let unknown = || error!(Format, "'{name}' cannot be '{}'", text.unwrap_or_default());
        Ok(found.ok_or_else(unknown)?.1)
    }

    /// An attribute that is a list of strings. It is empty if left out.
    pub fn texts(&self, name: &str) -> Result<Vec<&'m str>> {
        let texts = self.get(name, Kind::Strings)?.into_iter().flat_map(|list| &list.texts);
        texts.map(|text| utf8(name, text)).collect()
    }

    /// A tensor attribute.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let message = self.get(name, Kind::Tensor)?.and_then(|found| found.tensor.as_deref());
        message.map(|message| tensor::read(message, self.path)).transpose()
    }

    /// A sparse tensor attribute, made dense.
    pub fn sparse_tensor(&self, name: &str) -> Result<Option<Tensor>> {
        let message = self.get(name, Kind::SparseTensor)?.and_then(|found| found.sparse.as_deref());
        message.map(|message| tensor::read_sparse(message, self.path)).transpose()
    }

    /// Every attribute, for a rule that hands them on. One that is neither numbers nor a string is
    /// refused.
    pub fn attributes(&self) -> Result<Vec<(&'m str, AttributeValue<'m>)>> {
        const KINDS: [Kind; 6] =
            [Kind::Float, Kind::Int, Kind::String, Kind::Tensor, Kind::Floats, Kind::Ints];
        let read = |&((name, attribute), _): &(Named<'m>, _)| {
            self.ignore(&[name]);
            let numbers = match KINDS.into_iter().find(|&kind| kind as i32 == attribute.kind) {
                Some(Kind::String) => {
                    return Ok((name, AttributeValue::Text(utf8(name, &attribute.text)?)));
                }
                Some(Kind::Float) => Tensor::scalar(attribute.float),
                Some(Kind::Int) => Tensor::scalar(attribute.int),
                Some(Kind::Floats) => Tensor::vector(&attribute.floats),
                Some(Kind::Ints) => Tensor::vector(&attribute.ints),
                Some(_) => super::node::required(name, self.tensor(name)?)?,
                None => bail!(Unsupported, "attribute '{name}' is not supported"),
            };
            Ok((name, AttributeValue::Numbers(numbers)))
        };
        self.list.iter().map(read).collect()
    }

    pub(super) fn subgraph(&self, name: &str) -> Result<Option<&'m proto::Graph>> {
        Ok(self.get(name, Kind::Graph)?.and_then(|attribute| attribute.graph.as_deref()))
    }

    pub(super) fn graph(&self, name: &str) -> Result<&'m proto::Graph> {
        super::node::required(name, self.subgraph(name)?)
    }

    pub(super) fn declared_type(&self, name: &str) -> Result<Option<&'m proto::Type>> {
        Ok(self.get(name, Kind::Type)?.and_then(|attribute| attribute.declared.as_deref()))
    }
}

fn utf8<'m>(name: &str, bytes: &'m [u8]) -> Result<&'m str> {
    str::from_utf8(bytes).map_err(|_| error!(Format, "attribute '{name}' is not UTF-8"))
}
