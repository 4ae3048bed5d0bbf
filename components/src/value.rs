//! Sequences and optionals, and the tensors that hold them.

use crate::entities::Name;
use crate::port::{Dim, Form, Port};
use crate::{DType, MAX_RANK, Result, Tensor, TensorView, bail, byte_size, ensure, error};

/// What an input or an output of any [`Form`] holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A tensor, optional or not.
    Tensor(Tensor),
    /// Tensors of one element type and any shapes, optional or not.
    Sequence(Vec<Tensor>),
    /// An optional with nothing in it.
    Absent,
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<Vec<Tensor>> for Value {
    fn from(items: Vec<Tensor>) -> Self {
        Self::Sequence(items)
    }
}

impl Port {
    /// The ports that hold the rest of this one's value: a sequence's shapes, and then whether an
    /// optional is present.
    pub fn parts(&self) -> impl Iterator<Item = Self> + use<> {
        let part = |suffix, dtype, dims| {
            let name = format!("{}#{suffix}", self.name).into();
            Self { name, dtype, dims: Some(dims), form: Form::Part }
        };
        let shapes = || part("shapes", DType::I64, vec![Dim::Any, MAX_RANK.into()]);
        let presence = || part("present", DType::Bool, Vec::new());
        self.form
            .is_sequence()
            .then(shapes)
            .into_iter()
            .chain(self.form.is_optional().then(presence))
    }

    /// The tensors that give `value` to this input, each with the name of its port.
    pub fn split(&self, value: &Value) -> Result<Vec<(Name, Tensor)>> {
        let (name, form) = (&self.name, self.form);
        let mut tensors = match (value, form.is_sequence()) {
            (Value::Tensor(tensor), false) => vec![tensor.clone()],
            (Value::Sequence(items), true) => self.lay_out(items)?,
            (Value::Absent, true) if form.is_optional() => self.lay_out(&[])?,
            (Value::Absent, false) if form.is_optional() => vec![Tensor::zeros(self.dtype, &[0])?],
            _ => bail!(Invalid, "input '{name}': expected {form}"),
        };
        tensors.push(Tensor::scalar(!matches!(value, Value::Absent)));
        Ok([name.clone()]
            .into_iter()
            .chain(self.parts().map(|part| part.name))
            .zip(tensors)
            .collect())
    }

    fn lay_out(&self, items: &[Tensor]) -> Result<Vec<Tensor>> {
        let (mut bytes, mut table) = (Vec::new(), Vec::new());
        for item in items {
            self.check(item.dtype(), item.shape())?;
            bytes.extend_from_slice(item.bytes());
            let sizes = item.shape().iter().map(|&size| size as i64);
            table.extend(sizes.chain([-1; MAX_RANK]).take(MAX_RANK));
        }
        let elements = Tensor::from_bytes(self.dtype, &[bytes.len() / self.dtype.size()], &bytes)?;
        Ok(vec![elements, Tensor::new(&[items.len(), MAX_RANK], &table)?])
    }

    /// Undoes [`split`](Self::split). `find` gives the tensor of a port by its name.
    pub fn join<'a>(&self, find: impl Fn(&str) -> Result<TensorView<'a>>) -> Result<Value> {
        let parts = self.parts().map(|part| find(&part.name)?.integers());
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if self.form.is_optional() && parts[parts.len() - 1][..] == [0] {
            return Ok(Value::Absent);
        }
        let data = find(&self.name)?.to_tensor()?;
        if !self.form.is_sequence() {
            return Ok(data.into());
        }
        let (mut rest, mut items) = (data.bytes(), Vec::new());
        for row in parts[0].chunks(MAX_RANK) {
            let shape: Vec<usize> = row.iter().map_while(|&size| size.try_into().ok()).collect();
            let bytes = rest.split_off(..byte_size(self.dtype, &shape)?);
            let bytes =
                bytes.ok_or_else(|| error!(Invalid, "'{}' has too few elements", self.name))?;
            items.push(Tensor::from_bytes(self.dtype, &shape, bytes)?);
        }
        ensure!(rest.is_empty(), Invalid, "'{}' has too many elements", self.name);
        Ok(items.into())
    }
}
