//! What a name of a MindIR function stands for while it is read.
//!
//! Only tensors reach the graph. Tuples, closures and ordering tokens are resolved here.

use std::rc::Rc;

use stepwell_components::{DType, Result, Tensor, bail, ensure};

use super::memory::Place;

/// Groups share their items, so a few nodes could otherwise make one that no walk gets through.
const MAX_GROUP_DEPTH: usize = 32;
pub(super) const MAX_GROUP_SIZE: usize = 1 << 16;

/// A number that is known when the model is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Number {
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    /// A scalar that loses nothing on its way to `dtype`.
    pub fn tensor(self, dtype: DType) -> Tensor {
        match self {
            Self::Bool(flag) => Tensor::scalar(flag),
            Self::Int(int) => Tensor::scalar(int),
            Self::Float(float) if dtype == DType::F32 => Tensor::scalar(float as f32),
            Self::Float(float) => Tensor::scalar(float),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    /// Also a number that is known only when the model runs, or a list of open length.
    Tensor(Place),
    Number(Number),
    Text(Rc<str>),
    Group(Rc<Group>),
    /// An omitted argument.
    None,
    /// Nodes are read in an order that honours the tokens, so a token holds nothing.
    Token,
    /// What is an error to use, with the reason.
    Unusable(Rc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Tuple,
    /// This function, with its first arguments.
    Closure(usize),
    /// A condition, the closure for when it holds, and the one for when it does not.
    Choice,
}

#[derive(Debug)]
pub(super) struct Group {
    pub kind: Kind,
    pub items: Vec<Value>,
    depth: usize,
    size: usize,
}

impl Value {
    pub fn group(kind: Kind, items: Vec<Self>) -> Result<Self> {
        let depth = |item: &Self| if let Self::Group(group) = item { group.depth } else { 0 };
        let depth = 1 + items.iter().map(depth).max().unwrap_or(0);
        let size = 1 + items.iter().map(Self::size).sum::<usize>();
        ensure!(depth <= MAX_GROUP_DEPTH, Unsupported, "tuples nest over {MAX_GROUP_DEPTH} deep");
        ensure!(size <= MAX_GROUP_SIZE, Unsupported, "a tuple has over {MAX_GROUP_SIZE} items");
        Ok(Self::Group(Rc::new(Group { kind, items, depth, size })))
    }

    pub fn tuple(items: Vec<Self>) -> Result<Self> {
        Self::group(Kind::Tuple, items)
    }

    /// The number of values that a walk visits.
    pub fn size(&self) -> usize {
        if let Self::Group(group) = self { group.size } else { 1 }
    }

    pub fn as_tuple(&self) -> Option<&[Self]> {
        match self {
            Self::Group(group) if group.kind == Kind::Tuple => Some(&group.items),
            _ => None,
        }
    }

    pub fn is_callable(&self) -> bool {
        matches!(self, Self::Group(group) if group.kind != Kind::Tuple)
    }

    pub fn is_numeric(&self) -> bool {
        matches!(self, Self::Tensor(_) | Self::Number(_))
    }

    /// Whether the two are one and the same, and not a group.
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tensor(a), Self::Tensor(b)) => a == b,
            (Self::Number(a), Self::Number(b)) => a == b,
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::None, Self::None) | (Self::Token, Self::Token) => true,
            _ => false,
        }
    }

    /// The kind and the items of two groups that have the same form.
    pub fn zip<'v>(
        &'v self,
        other: &'v Self,
    ) -> Option<(Kind, impl Iterator<Item = (&'v Self, &'v Self)>)> {
        let (Self::Group(a), Self::Group(b)) = (self, other) else { return None };
        (a.kind == b.kind && a.items.len() == b.items.len())
            .then(|| (a.kind, a.items.iter().zip(&b.items)))
    }

    /// This value with each tensor in it replaced.
    pub fn map_tensors(&self, replace: &mut impl FnMut(Place) -> Result<Self>) -> Result<Self> {
        match self {
            Self::Tensor(place) => replace(*place),
            Self::Group(group) => {
                let items = group.items.iter().map(|item| item.map_tensors(replace));
                Self::group(group.kind, items.collect::<Result<_>>()?)
            }
            other => Ok(other.clone()),
        }
    }

    /// The error for finding this value in place of what is `wanted`.
    pub fn refuse<T>(&self, wanted: &str) -> Result<T> {
        let found = match self {
            Self::Unusable(reason) => bail!(Unsupported, "{reason}"),
            Self::Tensor(_) => bail!(Unsupported, "expected {wanted}, got a computed tensor"),
            Self::Number(_) => "a number",
            Self::Text(_) => "a string",
            Self::Group(_) if self.is_callable() => "a function",
            Self::Group(_) => "a tuple",
            Self::None => "nothing",
            Self::Token => "an ordering token",
        };
        bail!(Format, "expected {wanted}, got {found}")
    }
}
