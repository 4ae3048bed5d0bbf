//! Cuts a set of inputs into batches along their first axis.

use std::num::NonZeroUsize;

use stepwell::{Dim, Port, Result, Tensor, TensorView, bail, ensure};

use crate::inputs::Named;

/// The shape of a full batch, and that of a short last one.
type Shapes = [Vec<usize>; 2];

/// A set of inputs, of which each step takes the next rows.
pub(crate) struct Batches<'a> {
    size: usize,
    count: usize,
    /// Each input, with its shapes if it is cut.
    inputs: Vec<(&'a str, &'a Tensor, Option<Shapes>)>,
}

impl<'a> Batches<'a> {
    /// One batch of everything.
    pub(crate) fn whole(set: &'a Named) -> Self {
        let inputs = set.iter().map(|(name, tensor)| (&name[..], tensor, None)).collect();
        Self { size: 0, count: 1, inputs }
    }

    /// Cuts the inputs among `ports` that have the most rows. Any other must be a scalar, or have
    /// the fixed size that its port declares.
    pub(crate) fn new(set: &'a Named, ports: &[&Port], size: NonZeroUsize) -> Result<Self> {
        let (size, mut batches) = (size.get(), Self::whole(set));
        let port = |name: &str| ports.iter().find(|port| *port.name == *name);
        let rows_of = |name, tensor: &Tensor| port(name).and(tensor.shape().first().copied());
        let rows = set.iter().filter_map(|(name, tensor)| rows_of(name, tensor)).max().unwrap_or(0);
        let mut is_fixed = false;
        for (name, tensor, shapes) in &mut batches.inputs {
            let Some(own) = rows_of(name, tensor) else { continue };
            let declared = port(name).and_then(|port| port.dims.as_ref()?.first());
            if own == rows {
                is_fixed |= matches!(declared, Some(Dim::Fixed(_)));
                *shapes =
                    Some([size, rows % size].map(|size| [&[size], &tensor.shape()[1..]].concat()));
            } else if declared != Some(&Dim::Fixed(own)) {
                bail!(Invalid, "input '{name}' has {own} rows, but another has {rows}");
            }
        }
        let count = if is_fixed { rows / size } else { rows.div_ceil(size) };
        ensure!(count > 0, Invalid, "the inputs have {rows} rows, too few for a batch of {size}");
        if is_fixed && rows % size > 0 {
            eprintln!("the model's batch is fixed, so the last {} rows are left out", rows % size);
        }
        Ok(Self { size, count, ..batches })
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The inputs of batch `number`, which are not copied.
    pub(crate) fn get(&self, number: usize) -> Result<Vec<(&str, TensorView<'_>)>> {
        let mut views = Vec::new();
        for (name, tensor, shapes) in &self.inputs {
            let Some([full, last]) = shapes else {
                views.push((*name, tensor.view()));
                continue;
            };
            let (rows, first) = (tensor.shape()[0], number * self.size);
            let (shape, row) =
                (if rows - first < self.size { last } else { full }, tensor.bytes().len() / rows);
            let bytes = &tensor.bytes()[first * row..][..shape[0] * row];
            views.push((name, TensorView::strided(tensor.dtype(), shape, &[], bytes)?));
        }
        Ok(views)
    }
}
