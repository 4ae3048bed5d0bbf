//! Runs in `f32` what a device cannot run on floats of 16 bits.

use stepwell_components::{DType, Result};

use crate::ops::Cast;
use crate::{Graph, Target, Targets, ValueId};

impl Graph {
    /// Puts casts around each node on `f16` or `bf16` that no target has a kernel for. Results
    /// are still rounded to the model's type after each node.
    pub fn widen(&mut self, targets: Targets<'_>) -> Result {
        if !self.values.iter().any(|value| value.dtype.is_half()) {
            return Ok(());
        }
        self.edit(|editor, node| {
            let dtype = |value: &ValueId| editor.graph().value(*value).dtype;
            let (given, wanted): (Vec<_>, Vec<_>) =
                (node.inputs.iter().map(dtype).collect(), node.outputs.iter().map(dtype).collect());
            let refuses = |target: Target<'_>| target.refuses(&node.op, given.iter().copied());
            let is_refused = || targets.device.is_none_or(refuses) && refuses(targets.host);
            if !(node.is_pure() && given.iter().any(|dtype| dtype.is_half()) && is_refused()) {
                return Ok(Some(node));
            }
            let mut inputs = node.inputs.clone();
            for (input, _) in inputs.iter_mut().zip(given).filter(|(_, dtype)| dtype.is_half()) {
                *input = editor.apply(Cast(DType::F32), &[*input])?;
            }
            let position = editor.graph().nodes.len();
            editor.apply(node.op.clone(), &inputs)?;
            let results = editor.graph().nodes[position].outputs.clone();
            for ((&output, result), dtype) in node.outputs.iter().zip(results).zip(wanted) {
                let rounded = editor.apply(Cast(dtype), &[result])?;
                editor.replace(output, rounded);
            }
            Ok(None)
        })
    }
}
