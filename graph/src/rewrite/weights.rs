//! Lets a device keep large constants in its own form, in place of the plain one.

use std::sync::Arc;

use stepwell_components::op::Reads;
use stepwell_components::{DType, Result, Tensor};

use crate::ops::{Binary, Identity, Transpose};
use crate::{Graph, Node};

/// Smaller constants are not worth the trouble, and stay as they are.
const LEAST_BYTES: usize = 64 << 10;

/// One read of a constant's elements.
#[derive(Clone, Copy, Debug)]
pub struct Use<'a> {
    /// The node that reads them.
    pub node: &'a Node,
    /// Which of its inputs they are.
    pub input: usize,
    /// Whether they are a matrix that is transposed on the way.
    pub is_transposed: bool,
    /// Whether the node's result is then multiplied by something that is constant, or is made of
    /// constants and shapes. Such a factor may yet be folded into the elements.
    pub is_scaled: bool,
}

impl Graph {
    /// Shows each large `f32` constant to `stow`, with all its uses, in the order of the first.
    /// `stow` may return the same tensor in another [`Storage`](stepwell_components::Storage).
    /// The old one is dropped at once, so that few weights are ever in memory twice.
    pub fn stow_constants(
        &mut self,
        stow: impl FnMut(&Tensor, &[Use<'_>]) -> Result<Option<Tensor>>,
    ) -> Result {
        self.with_fixed_weights(|graph| graph.stow_each(stow))
    }

    fn stow_each(
        &mut self,
        mut stow: impl FnMut(&Tensor, &[Use<'_>]) -> Result<Option<Tensor>>,
    ) -> Result {
        let is_large = |tensor: &Arc<Tensor>| {
            tensor.dtype() == DType::F32 && tensor.byte_size() >= LEAST_BYTES
        };
        // For each value that shows such a constant, which one, and whether it is transposed.
        let mut sources: Vec<_> = (self.values.iter().enumerate())
            .map(|(index, value)| {
                value.constant.as_ref().filter(|c| is_large(c)).map(|_| (index, false))
            })
            .collect();
        let is_scaled = self.scaled_values();
        let (mut uses, mut order) = (vec![Vec::new(); sources.len()], Vec::new());
        for node in &self.nodes {
            for (input, (value, reads)) in node.reads().enumerate() {
                let Some((source, is_transposed)) = sources[value.index()] else { continue };
                let constant = self.values[source].constant.as_ref();
                let swaps = constant.is_some_and(|constant| swaps_axes(node, constant));
                if swaps || node.op.is::<Identity>() {
                    sources[node.outputs[0].index()] = Some((source, is_transposed != swaps));
                } else if reads != Reads::Shape {
                    order.extend(uses[source].is_empty().then_some(source));
                    let is_scaled = node.outputs.iter().any(|output| is_scaled[output.index()]);
                    uses[source].push(Use { node, input, is_transposed, is_scaled });
                }
            }
        }
        for source in order {
            let constant = self.values[source].constant.as_mut().expect("sources are constants");
            if let Some(stowed) = stow(constant, &uses[source])? {
                *constant = Arc::new(stowed);
            }
        }
        Ok(())
    }

    /// Which values are multiplied by a fixed factor, perhaps after a fixed shift.
    fn scaled_values(&self) -> Vec<bool> {
        let mut is_fixed: Vec<_> =
            self.values.iter().map(|value| value.constant.is_some()).collect();
        for node in &self.nodes {
            let fixed = node.is_pure() && node.needs().all(|input| is_fixed[input.index()]);
            node.outputs.iter().for_each(|output| is_fixed[output.index()] = fixed);
        }
        let mut is_scaled = vec![false; self.values.len()];
        for node in self.nodes.iter().rev() {
            if let (Some(&op @ (Binary::Mul | Binary::Add)), &[a, b]) =
                (node.op.downcast(), &node.inputs[..])
                && (op == Binary::Mul || is_scaled[node.outputs[0].index()])
            {
                is_scaled[a.index()] |= is_fixed[b.index()];
                is_scaled[b.index()] |= is_fixed[a.index()];
            }
        }
        is_scaled
    }
}

/// Whether `node` transposes its input, which has the rank of `matrix`, as a matrix.
pub(super) fn swaps_axes(node: &Node, matrix: &Tensor) -> bool {
    let permutation =
        node.op.downcast::<Transpose>().map(|op| op.permutation(matrix.shape().len()));
    permutation.is_some_and(|axes| axes.is_ok_and(|axes| axes[..] == [1, 0]))
}
