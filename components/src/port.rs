//! The declarations of a model's inputs and outputs.

use std::fmt;

use crate::entities::Name;
use crate::{DType, Result, ensure};

/// One declared dimension of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Exactly this size.
    Fixed(usize),
    /// Any size. Models reuse one name for different sizes, so names are not enforced.
    Named(Name),
    /// Any size.
    Any,
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Any => f.write_str("?"),
        }
    }
}

/// What kind of value an input or an output is.
///
/// A graph has only tensors, so the other forms have more [ports](Port::parts) than their own.
/// That of a sequence holds the elements of all its items, end to end. A table of `i64` holds a row
/// for each item: its shape, and then -1 up to [`MAX_RANK`](crate::MAX_RANK). An optional has a
/// `bool` that tells whether it is present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A tensor.
    Tensor,
    /// A list of tensors of one element type.
    Sequence,
    /// A tensor or nothing.
    OptionalTensor,
    /// A sequence or nothing.
    OptionalSequence,
    /// A tensor that completes an earlier port. Models do not list these.
    Part,
}

impl Form {
    /// The form with these two properties.
    pub fn new(is_sequence: bool, is_optional: bool) -> Self {
        match (is_sequence, is_optional) {
            (false, false) => Self::Tensor,
            (true, false) => Self::Sequence,
            (false, true) => Self::OptionalTensor,
            (true, true) => Self::OptionalSequence,
        }
    }

    /// Whether this is a sequence, optional or not.
    pub fn is_sequence(self) -> bool {
        matches!(self, Self::Sequence | Self::OptionalSequence)
    }

    /// Whether the value may be absent.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::OptionalTensor | Self::OptionalSequence)
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tensor | Self::Part => "a tensor",
            Self::Sequence => "a sequence",
            Self::OptionalTensor => "an optional tensor",
            Self::OptionalSequence => "an optional sequence",
        })
    }
}

/// The declaration of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name that callers use.
    pub name: Name,
    /// The element type.
    pub dtype: DType,
    /// The declared shape, if there is one. It is enforced for inputs only.
    pub dims: Option<Vec<Dim>>,
    /// What kind of value it is. Only a plain tensor has a declared shape.
    pub form: Form,
}

impl Port {
    /// The declaration of a plain tensor.
    pub fn new(name: impl Into<Name>, dtype: DType, dims: Option<Vec<Dim>>) -> Self {
        Self { name: name.into(), dtype, dims, form: Form::Tensor }
    }

    /// Checks a tensor against the declaration.
    #[inline]
    pub fn check(&self, dtype: DType, shape: &[usize]) -> Result {
        let allows =
            |(dim, size): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
        let fits =
            |dims: &Vec<Dim>| dims.len() == shape.len() && dims.iter().zip(shape).all(allows);
        let fits = dtype == self.dtype && self.dims.as_ref().is_none_or(fits);
        ensure!(fits, Invalid, "input '{}': expected {self}, got {dtype} {shape:?}", self.name);
        Ok(())
    }
}

/// Shows the type and shape, such as `f32 [batch, 3]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.form.is_sequence() || self.form.is_optional() {
            return write!(f, "{} of {}", self.form, self.dtype);
        }
        let Some(dims) = &self.dims else { return write!(f, "{} of any shape", self.dtype) };
        let dims: Vec<String> = dims.iter().map(Dim::to_string).collect();
        write!(f, "{} [{}]", self.dtype, dims.join(", "))
    }
}
