//! Matrix products.

use stepwell_components::op::{DTypes, Operator, Reads, Shapes, TensorInfo, Work};
use stepwell_components::{DType, Dims, Result, elements, ensure};

use super::rules::{self, arity, broadcast, float_type, numeric_type, one};

/// NumPy's `matmul`: leading axes broadcast, and a vector stands for a row or a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatMul;

fn product_shape(a: &[usize], b: &[usize]) -> Result<Dims> {
    let (a_batch, a_matrix) = a.split_at(a.len().saturating_sub(2));
    let (b_batch, b_matrix) = b.split_at(b.len().saturating_sub(2));
    let fits = !a.is_empty() && a_matrix.last() == b_matrix.first();
    ensure!(fits, Invalid, "expected matching inner sizes, got shapes {a:?} and {b:?}");
    let mut shape = Dims::from(a_batch);
    broadcast(&mut shape, b_batch)?;
    shape.extend(&a_matrix[..a_matrix.len() - 1]);
    shape.extend(&b_matrix[1..]);
    Ok(shape)
}

impl Operator for MatMul {
    fn name(&self) -> &str {
        "MatMul"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 2..=2)?;
        one(numeric_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        outputs.push(product_shape(inputs[0].shape, inputs[1].shape)?);
        Ok(())
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        let inner = inputs[0].shape.last().copied().unwrap_or(0);
        Work::traffic(self, inputs, outputs).with_sums(outputs[0].shape, inner)
    }
}

/// `(query, key, key shape, value, value shape, mask)` gives
/// `softmax(scale * query x key + mask) x value`. The mask may be left out.
///
/// The key and the value are read as if reshaped like the input after them, of which only the
/// shape is used. So heads that a model repeats with `Expand` and `Reshape` are never copied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The factor on the scores.
    pub scale: f32,
    /// Whether the last two axes of the key are swapped before the product.
    pub transpose_key: bool,
    /// Whether weights that are NaN, as in a fully masked row, become 0.
    pub zero_nan: bool,
}

impl Attention {
    /// The shape of the masked scores.
    pub fn scores(&self, inputs: &[TensorInfo<'_>]) -> Result<Dims> {
        for (what, index) in [("a query", 0), ("a key", 2), ("a value", 4)] {
            rules::rank(what, inputs[index].shape, 2..=usize::MAX)?;
        }
        let mut key = Dims::from(inputs[2].shape);
        if self.transpose_key {
            key.swap(inputs[2].shape.len() - 2, inputs[2].shape.len() - 1);
        }
        let mut scores = product_shape(inputs[0].shape, &key)?;
        inputs.get(5).map_or(Ok(()), |mask| broadcast(&mut scores, mask.shape))?;
        Ok(scores)
    }
}

impl Operator for Attention {
    fn name(&self) -> &str {
        "Attention"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        arity(inputs, 5..=6)?;
        one(float_type(inputs)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        for pair in inputs[1..5].chunks(2) {
            let (data, shape) = (pair[0].shape, pair[1].shape);
            ensure!(
                elements(data) == elements(shape),
                Invalid,
                "cannot read {data:?} as {shape:?}"
            );
        }
        outputs.push(product_shape(&self.scores(inputs)?, inputs[4].shape)?);
        Ok(())
    }

    fn reads(&self, input: usize) -> Reads {
        if matches!(input, 2 | 4) { Reads::Shape } else { Reads::Data }
    }

    fn work(&self, inputs: &[TensorInfo<'_>], outputs: &[TensorInfo<'_>]) -> Work {
        let scores = self.scores(inputs).unwrap_or_default();
        let widths = [&inputs[0], &outputs[0]].into_iter().filter_map(|tensor| tensor.shape.last());
        Work::traffic(self, inputs, outputs).with_sums(&scores, widths.sum())
    }
}
