//! Turns what exporters put around a convolution, or in its place, into one plain convolution.

use stepwell_components::Result;

use super::Editor;
use crate::compose::Expr;
use crate::ops::{Conv, ConvTranspose, Pad, PadMode, Padding, Reshape, Transpose, Window};
use crate::{Node, ValueId};

/// Moves a padding with zeros into the convolution after it. Exports from TensorFlow have one
/// before most, often on the other side of a transpose.
pub(super) fn absorb_padding(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let Some(conv) = node.op.downcast::<Conv>() else { return Ok(None) };
    let (transpose, padded) = match editor.made_by::<Transpose>(node.inputs[0]) {
        Some((transpose, inputs)) => (Some(transpose.clone()), inputs[0]),
        None => (None, node.inputs[0]),
    };
    let Some((input, pads)) = zero_padding(editor, padded) else { return Ok(None) };
    let Some(padding) = widened(&conv.window.padding, &pads, transpose.as_ref()) else {
        return Ok(None);
    };
    let mut inputs = node.inputs.clone();
    inputs[0] = transpose.map_or(Ok(input), |transpose| editor.apply(transpose, &[input]))?;
    let window = Window { padding, ..conv.window.clone() };
    editor.apply(Conv { window, ..*conv }, &inputs).map(Some)
}

/// The input and the pads, if `value` is that input within a constant border of zeros.
fn zero_padding(editor: &Editor, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
    let (Pad(PadMode::Constant), &[input, pads, fill]) = editor.made_by(value)? else {
        return None;
    };
    let pads = editor.graph().constant(pads)?.integers().ok()?;
    let pads = pads.iter().map(|&pad| u16::try_from(pad).ok().map(usize::from));
    (editor.scalar(fill, 1)? == 0.0).then_some(input).zip(pads.collect())
}

/// `padding` with `pads` added, if those are only on the axes that become spatial.
fn widened(padding: &Padding, pads: &[usize], transpose: Option<&Transpose>) -> Option<Padding> {
    let (Padding::Explicit(own), rank @ 3..) = (padding, pads.len() / 2) else { return None };
    let axes = transpose.map_or(Ok((0..rank).collect()), |op| op.permutation(rank)).ok()?;
    let along = |axes: &[usize]| -> Vec<usize> {
        pads.chunks(rank)
            .flat_map(|side| axes.iter().filter_map(|&at| side.get(at)))
            .copied()
            .collect()
    };
    let mut spatial = along(&axes[2..]);
    let fits = pads.len() == 2 * rank && [0, spatial.len()].contains(&own.len());
    spatial.iter_mut().zip(own).for_each(|(pad, own)| *pad = pad.saturating_add(*own));
    (fits && along(&axes[..2]) == [0; 4]).then_some(Padding::Explicit(spatial))
}

/// One spatial axis of a transposed convolution whose stride divides its taps.
struct Phases {
    stride: i64,
    /// The taps that reach each output.
    taps: i64,
    /// What is cut from the start and from the end of the full result.
    crop: [i64; 2],
}

/// Computes a transposed convolution as a plain one with a set of filters for each phase of the
/// stride, whose results are then interleaved. No output is summed in memory that way, and along
/// one axis of a channels-last result the interleaving is a view.
pub(super) fn untranspose(editor: &mut Editor, node: &Node) -> Result<Option<ValueId>> {
    let Some(axes) = phases(editor, node) else { return Ok(None) };
    let list = |of: fn(&Phases) -> i64| axes.iter().map(of).collect::<Vec<_>>();
    let (rank, strides) = (axes.len() as i64, list(|axis| axis.stride));
    let spatial: Vec<i64> = (2..2 + rank).collect();
    let pads = axes.iter().chain(&axes).map(|axis| axis.taps as usize - 1).collect();
    let window = Window { padding: Padding::Explicit(pads), ..Window::default() };
    editor.compose(|graph| {
        let [input, weights] = [0, 1].map(|index| graph.value(node.inputs[index]));
        let (channels, phases) = (weights.dim(1), strides.iter().product::<i64>());
        let mut operands = vec![input, phase_filters(weights, &axes)];
        operands.extend(
            node.inputs.get(2).map(|&bias| graph.value(bias).expand((phases, channels)).flatten()),
        );
        let sums = graph.apply(Conv { window, groups: 1 }, &operands);

        let (batch, sizes) = (sums.dim(0), sums.dims_after(1));
        let reshaped = |value, shape| graph.apply(Reshape::ToLiteral, &[value, shape]);
        let pixels = sums.transpose([&[0], &spatial[..], &[1]].concat());
        let split = reshaped(pixels, graph.list((batch, sizes, &strides[..], channels)));
        let pairs = (1..=rank).flat_map(|axis| [axis, axis + rank]);
        let paired = split.transpose([vec![0], pairs.collect(), vec![2 * rank + 1]].concat());
        let sizes = sizes * graph.list(&strides[..]);
        let full = reshaped(paired, graph.list((batch, sizes, channels)))
            .transpose([vec![0, rank + 1], (1..=rank).collect()].concat());
        let ends = sizes - graph.list(&list(|axis| axis.crop[1])[..]);
        Ok(Some(full.slice(&spatial[..], &list(|axis| axis.crop[0])[..], ends).id()))
    })
}

fn phases(editor: &Editor, node: &Node) -> Option<Vec<Phases>> {
    let op = node.op.downcast::<ConvTranspose>().filter(|op| op.groups == 1)?;
    let weights =
        editor.graph().constant(node.inputs[1]).filter(|_| editor.is_f32(node.inputs[1]))?;
    let has_plain_bias = node.inputs.get(2).is_none_or(|&bias| {
        editor
            .graph()
            .constant(bias)
            .is_some_and(|bias| weights.shape().get(1..2) == Some(bias.shape()))
    });
    let is_explicit =
        matches!(op.window.padding, Padding::Explicit(_)) && op.output_shape.is_empty();
    // The sizes stand for any: only the attributes are read.
    let windows = op.resolve(&vec![1 << 24; weights.shape().len()], weights.shape()).ok()?;
    let axis = |(index, window): (usize, &crate::ops::AxisWindow)| {
        let after =
            window.after.checked_sub(op.output_padding.get(index).map_or(0, |&extra| extra))?;
        (window.dilation == 1 && window.taps.is_multiple_of(window.stride)).then(|| Phases {
            stride: window.stride as i64,
            taps: (window.taps / window.stride) as i64,
            crop: [window.before as i64, after as i64],
        })
    };
    let suits =
        has_plain_bias && is_explicit && windows.len() <= 3 && !weights.shape().contains(&0);
    suits.then(|| windows.iter().enumerate().map(axis).collect())?
}

/// From `[inputs, outputs, taps..]` to `[phases and outputs, inputs, taps of a phase..]`, reversed.
fn phase_filters<'c>(weights: Expr<'c>, axes: &[Phases]) -> Expr<'c> {
    let rank = axes.len() as i64;
    let split: Vec<i64> = axes.iter().flat_map(|axis| [axis.taps, axis.stride]).collect();
    let every_other = |first: i64| (0..rank).map(move |axis| first + 2 * axis);
    let order: Vec<i64> = every_other(3).chain([1, 0]).chain(every_other(2)).collect();
    let taps: Vec<i64> = axes.iter().map(|axis| axis.taps).collect();
    let filters = weights.reshape((weights.dims_before(2), &split[..])).transpose(order);
    let [starts, ends, steps] = [-1, i64::MIN, -1].map(|bound| vec![bound; axes.len()]);
    let spatial: Vec<i64> = (2..2 + rank).collect();
    filters.reshape((-1, weights.dim(0), &taps[..])).slice_by(
        &spatial[..],
        &starts[..],
        &ends[..],
        &steps[..],
    )
}
