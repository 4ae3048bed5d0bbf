//! Finds the first node that makes a NaN or an infinity.

use std::fmt::Write;

use ahash::{AHashMap, AHashSet};
use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;

use super::TensorStatistics;
use crate::world::{Inputs, Name, NodeOperand, Op, Origin, Outputs, Tensors, WatchedNode};
use crate::{DType, Engine, Error, Plugin, Result, TensorView, error, ops};

/// Fails a step at the first node that makes a NaN from inputs that have none, or an infinity
/// from finite inputs. The error names the node, and gives the statistics of its operands.
///
/// Three things are on purpose, and so are no finding: what a constant holds, a -inf on its way
/// to a softmax, as in an attention mask, and a NaN that the model itself tests for.
///
/// Every node is watched, so none is fused.
#[derive(Clone, Copy, Debug, Default)]
pub struct CheckFinite;

impl Plugin for CheckFinite {
    fn build(self, engine: &mut Engine) {
        engine.after_node(|_| true, check);
    }
}

fn check(
    In(node): In<WatchedNode>,
    tensors: Tensors<'_, '_>,
    mut intent: Intent<'_, '_>,
) -> Result {
    examine(&node, &tensors, &mut intent)?.map_or(Ok(()), Err)
}

/// The finding about `node`, if there is one.
pub(super) fn examine(
    node: &WatchedNode,
    tensors: &Tensors<'_, '_>,
    intent: &mut Intent<'_, '_>,
) -> Result<Option<Error>> {
    let source = node.source();
    if source.operator.starts_with("Constant") {
        return Ok(None);
    }
    for output in node.outputs() {
        let Some(made) = unless_finite(tensors.view(output.tensor)?)? else { continue };
        let given = node
            .inputs()
            .filter_map(|input| tensors.view(input.tensor).and_then(unless_finite).transpose());
        let given = given.collect::<Result<Vec<_>>>()?;
        let made_nan = made.nan > 0
            && given.iter().all(|input| input.nan == 0)
            && !intent.names().tested.contains(output.name);
        let made_infinity = given.is_empty()
            && (made.positive_inf > 0
                || made.negative_inf > 0 && !intent.names().masks.contains(output.name));
        if made_nan || made_infinity {
            let mut message = if made_nan { "made a NaN" } else { "made an infinity" }.to_owned();
            node.operands().try_for_each(|operand| describe(&mut message, operand, tensors))?;
            return Ok(Some(
                error!(NotFinite, "{message}").in_node(&source.name, &source.operator),
            ));
        }
    }
    Ok(None)
}

fn unless_finite(tensor: TensorView<'_>) -> Result<Option<TensorStatistics>> {
    // The memory of a strided tensor has more than its elements, so this only ever clears one.
    let is_clear = match tensor.dtype() {
        DType::F32 => {
            let values: &[f32] = bytemuck::cast_slice(tensor.bytes());
            values.iter().fold(true, |all, value| all & value.is_finite())
        }
        dtype => !dtype.is_float(),
    };
    if is_clear {
        return Ok(None);
    }
    Ok(Some(TensorStatistics::of(tensor)?).filter(|statistics| !statistics.is_finite()))
}

fn describe(text: &mut String, operand: NodeOperand<'_>, tensors: &Tensors<'_, '_>) -> Result {
    let (tensor, NodeOperand { side, slot, name, .. }) = (tensors.view(operand.tensor)?, operand);
    let (dtype, shape, statistics) =
        (tensor.dtype(), tensor.shape(), TensorStatistics::of(tensor)?);
    _ = write!(text, "\n  {side} {slot} '{name}': {dtype} {shape:?}, {statistics}");
    Ok(())
}

/// The tensors in which the model expects values that are not finite. They are known by name,
/// since the engine may keep several copies of one.
#[derive(Default)]
struct Expected {
    /// Those that reach a softmax without passing through a product.
    masks: AHashSet<Name>,
    /// Those that an `IsNaN` reads.
    tested: AHashSet<Name>,
}

/// Reads from the graph what the model does on purpose.
#[derive(SystemParam)]
pub(super) struct Intent<'w, 's> {
    kernels: Query<'w, 's, (&'static Op, &'static Origin, &'static Inputs, &'static Outputs)>,
    names: Query<'w, 's, &'static Name>,
    expected: Local<'s, Option<Expected>>,
}

impl Intent<'_, '_> {
    fn names(&mut self) -> &Expected {
        const ATTENTION_MASK: usize = 5;
        let Self { kernels, names, expected } = self;
        expected.get_or_insert_with(|| {
            let name = |tensor| names.get(tensor).ok();
            let (mut found, mut pending) = (Expected::default(), Vec::new());
            let mut made_from = AHashMap::<&Name, Vec<&Name>>::new();
            for (op, origin, inputs, outputs) in &*kernels {
                let inputs = inputs.0.iter().filter_map(|input| name(input.tensor));
                if op.is::<ops::Softmax>() {
                    pending.extend(inputs);
                } else if op.is::<ops::Attention>() {
                    pending.extend(inputs.skip(ATTENTION_MASK));
                } else if origin.0.iter().any(|node| node.operator.eq_ignore_ascii_case("IsNaN")) {
                    found.tested.extend(inputs.cloned());
                } else if !(op.is::<ops::MatMul>() || op.is::<ops::Conv>() || op.is::<ops::Fused>())
                {
                    for output in outputs.0.iter().filter_map(|output| name(output.tensor)) {
                        made_from.entry(output).or_default().extend(inputs.clone());
                    }
                }
            }
            while let Some(tensor) = pending.pop() {
                if let Some(inputs) = made_from.remove(tensor) {
                    found.masks.insert(tensor.clone());
                    pending.extend(inputs);
                }
            }
            found
        })
    }
}
