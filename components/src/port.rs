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

/// The declaration of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name that callers use.
    pub name: Name,
    /// The element type.
    pub dtype: DType,
    /// The declared shape, if there is one. It is enforced for inputs only.
    pub dims: Option<Vec<Dim>>,
}

impl Port {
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
        let Some(dims) = &self.dims else { return write!(f, "{} of any shape", self.dtype) };
        let dims: Vec<String> = dims.iter().map(Dim::to_string).collect();
        write!(f, "{} [{}]", self.dtype, dims.join(", "))
    }
}
