//! Convolutions. Both gradients are convolutions too, and so run on the same products.

use stepwell_components::{Result, bail, ensure};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Conv, ConvTranspose, Padding, Window};

use super::products::sum_per_channel;
use super::{Key, Node, Table, channels_first, span};

pub(super) fn register(table: &mut Table<'_>) {
    table
        .one("Conv2D Conv3D", |node| Ok(Setup::classic(node)?.forward(node.operands()?, None)))
        .one("Conv2DBackpropInput Conv2DTranspose", |node| classic_input_gradient(node, 0, 1))
        .one("Conv3DBackpropInput", |node| classic_input_gradient(node, 1, 0))
        .one("Conv2DBackpropFilter", |node| classic_weight_gradient(node, 0, 1))
        .one("Conv3DBackpropFilter", |node| classic_weight_gradient(node, 1, 0))
        .one("Conv1DExt Conv2DExt Conv3DExt", |node| {
            Ok(Setup::listed(node, 1, [3, 4, 5, 6])?.forward(node.operands()?, node.optional(2)?))
        })
        .one("ConvTranspose2D", |node| Setup::listed(node, 1, [3, 4, 7, 6])?.transposed(node, 5))
        .one("Convolution", |node| {
            let setup = Setup::listed(node, 1, [3, 4, 5, 8])?;
            if node.flag(6)? {
                setup.transposed(node, 7)
            } else {
                Ok(setup.forward(node.operands()?, node.optional(2)?))
            }
        })
        .many("ConvolutionGrad", |node| {
            let (setup, [dy, x, weights]) =
                (Setup::listed(node, 2, [4, 5, 6, 9])?, node.operands()?);
            let (taps, sizes) = (node.sizes(2)?, node.sizes(1)?);
            let (by_input, by_weights) = match node.flag(7)? {
                true => (
                    setup.forward([dy, weights], None),
                    setup.weight_gradient([x, dy], &node.sizes(0)?, &taps)?,
                ),
                false => (
                    setup.input_gradient(
                        [dy, weights],
                        (&sizes, node.shape(1)?),
                        &node.sizes(0)?,
                        &taps,
                    )?,
                    setup.weight_gradient([dy, x], &sizes, &taps)?,
                ),
            };
            Ok(vec![by_input, by_weights, sum_per_channel(node, dy)?])
        });
}

fn classic_input_gradient<'c>(node: &Node<'c>, dy: usize, weights: usize) -> Result<Expr<'c>> {
    let (operands, sizes) = ([node.operand(dy)?, node.operand(weights)?], node.result_sizes()?);
    let (input, taps) = ((&sizes[..], node.list(2)?), node.sizes(weights)?);
    Setup::classic(node)?.input_gradient(operands, input, &node.sizes(dy)?, &taps)
}

fn classic_weight_gradient<'c>(node: &Node<'c>, dy: usize, x: usize) -> Result<Expr<'c>> {
    let operands = [node.operand(dy)?, node.operand(x)?];
    Setup::classic(node)?.weight_gradient(operands, &node.sizes(x)?, &node.ints(2)?)
}

/// A setting for each of the last `count` axes. A file lists one for all, or more than those.
pub(super) fn per_axis(node: &Node<'_>, key: impl Into<Key>, count: usize) -> Result<Vec<usize>> {
    let (key, mut values) = (key.into(), Vec::new());
    for value in node.ints(key)? {
        ensure!((0..1 << 24).contains(&value), Invalid, "{key} cannot be {value}");
        values.push(value as usize);
    }
    match values[..] {
        [all] => Ok(vec![all; count]),
        _ if values.len() >= count => Ok(values.split_off(values.len() - count)),
        _ => bail!(Invalid, "{key} should have {count} values, but is {values:?}"),
    }
}

/// The padding of a classic primitive. Its `pads` have the start and the end of each axis in turn.
pub(super) fn classic_padding(
    node: &Node<'_>,
    mode: impl Into<Key>,
    pads: &'static str,
    count: usize,
) -> Result<Padding> {
    Ok(match node.option(mode, &["pad", "same", "valid"])? {
        "same" => Padding::SameUpper,
        "valid" => Padding::default(),
        _ => {
            let pads = per_axis(node, pads, 2 * count)?;
            Padding::Explicit(
                pads.iter().step_by(2).chain(pads.iter().skip(1).step_by(2)).copied().collect(),
            )
        }
    })
}

/// The number of axes after batch and channel of the input at `position`.
pub(super) fn spatial_axes(node: &Node<'_>, position: usize) -> Result<usize> {
    let rank = node.rank(position)?;
    ensure!(
        (3..=5).contains(&rank),
        Unsupported,
        "expected a batch of 1 to 3 spatial axes, got rank {rank}"
    );
    Ok(rank as usize - 2)
}

struct Setup {
    /// It lists a stride and a dilation for every spatial axis.
    window: Window,
    groups: usize,
}

/// A window along one axis.
struct Reach {
    stride: i64,
    span: i64,
    before: i64,
    after: i64,
}

impl Setup {
    fn classic(node: &Node<'_>) -> Result<Self> {
        let count = spatial_axes(node, 0)?;
        if count == 2 {
            channels_first(node, "format")?;
        }
        let (strides, dilations) =
            (per_axis(node, "stride", count)?, per_axis(node, "dilation", count)?);
        let window = Window {
            strides,
            dilations,
            padding: classic_padding(node, "pad_mode", "pad", count)?,
        };
        Ok(Self { window, groups: per_axis(node, "group", 1)?[0] })
    }

    /// From the positions of a function-style primitive's weights, and of its stride, padding,
    /// dilation and groups.
    fn listed(
        node: &Node<'_>,
        weights: usize,
        [stride, padding, dilation, groups]: [usize; 4],
    ) -> Result<Self> {
        let count = spatial_axes(node, weights)?;
        let (strides, dilations) =
            (per_axis(node, stride, count)?, per_axis(node, dilation, count)?);
        let window = Window {
            strides,
            dilations,
            padding: Padding::Explicit(per_axis(node, padding, count)?.repeat(2)),
        };
        Ok(Self { window, groups: per_axis(node, groups, 1)?[0] })
    }

    fn forward<'c>(&self, [x, weights]: [Expr<'c>; 2], bias: Option<Expr<'c>>) -> Expr<'c> {
        let op = Conv { window: self.window.clone(), groups: self.groups };
        x.graph().apply(op, &[x, weights].into_iter().chain(bias).collect::<Vec<_>>())
    }

    fn transposed<'c>(self, node: &Node<'c>, output_padding: usize) -> Result<Expr<'c>> {
        let output_padding = per_axis(node, output_padding, self.window.strides.len())?;
        let op = ConvTranspose {
            window: self.window,
            groups: self.groups,
            output_padding,
            output_shape: Vec::new(),
        };
        let inputs: Vec<_> = node.operands::<2>()?.into_iter().chain(node.optional(2)?).collect();
        Ok(node.graph.apply(op, &inputs))
    }

    /// The window on each spatial axis, given the sizes of the input and of the weights.
    fn reaches(&self, sizes: &[i64], taps: &[i64]) -> Result<Vec<Reach>> {
        let Window { strides, dilations, padding } = &self.window;
        let (count, is_small) = (strides.len(), |taps: &i64| (1..1 << 24).contains(taps));
        let fits =
            sizes.len() == count + 2 && taps.len() == count + 2 && taps[2..].iter().all(is_small);
        ensure!(
            fits && !strides.contains(&0),
            Invalid,
            "weights {taps:?} do not fit an input of {sizes:?}"
        );
        let reach = |axis: usize| {
            let (stride, size) = (strides[axis] as i64, sizes[axis + 2]);
            let span = (taps[axis + 2] - 1) * dilations[axis] as i64 + 1;
            let [before, after] = match padding {
                Padding::Explicit(pads) => {
                    [axis, count + axis].map(|at| pads.get(at).map_or(0, |&pad| pad as i64))
                }
                _ => {
                    let is_known = size > 0 || stride == 1 || span == 1;
                    ensure!(
                        is_known,
                        Unsupported,
                        "'same' padding with a stride needs a fixed image size here"
                    );
                    let total = (span - 1 - (size.max(1) - 1) % stride).max(0);
                    [total / 2, total - total / 2]
                }
            };
            Ok(Reach { stride, span, before, after })
        };
        (0..count).map(reach).collect()
    }

    /// The transposed convolution of `dy`, which has `results`, to an input of `sizes` or `shape`.
    fn input_gradient<'c>(
        &self,
        [dy, weights]: [Expr<'c>; 2],
        (sizes, shape): (&[i64], Expr<'c>),
        results: &[i64],
        taps: &[i64],
    ) -> Result<Expr<'c>> {
        let count = self.window.strides.len();
        let fits = results.len() == count + 2 && sizes.len() == count + 2;
        ensure!(fits, Invalid, "a gradient of {results:?} does not fit {sizes:?}");
        let spread = |pads, output_padding| {
            let window = Window { padding: Padding::Explicit(pads), ..self.window.clone() };
            let op = ConvTranspose {
                window,
                groups: self.groups,
                output_padding,
                output_shape: Vec::new(),
            };
            dy.graph().apply(op, &[dy, weights])
        };
        // Where a size is open, it computes all that the input could have, and then cuts that.
        if sizes[2..].iter().chain(&results[2..]).any(|&size| size < 0) {
            let list = |values: &[usize]| {
                dy.graph().list(&Vec::from_iter(values.iter().map(|&value| value as i64))[..])
            };
            let spare: Vec<_> =
                self.window.strides.iter().map(|stride| stride.saturating_sub(1)).collect();
            let (whole, wanted) = (spread(Vec::new(), spare.clone()), shape.slice(0, 2, i64::MAX));
            let starts = match &self.window.padding {
                Padding::Explicit(pads) => list(pads.get(..count).unwrap_or(&vec![0; count])),
                _ => (whole.dims_after(1) - list(&spare) - wanted).max(0) / 2,
            };
            return Ok(whole.slice(&span(2, 2 + count as i64)[..], starts, starts + wanted));
        }
        let (mut pads, mut output_padding) = (vec![0; 2 * count], Vec::new());
        for (axis, reach) in self.reaches(sizes, taps)?.iter().enumerate() {
            let covered =
                (results[axis + 2] - 1).saturating_mul(reach.stride).saturating_add(reach.span);
            let missing = (sizes[axis + 2] + reach.before).saturating_sub(covered);
            (pads[axis], pads[count + axis]) = (reach.before as usize, (-missing).max(0) as usize);
            output_padding.push(missing.max(0) as usize);
        }
        Ok(spread(pads, output_padding))
    }

    /// Convolves the input with `dy`, with the batch as their channels. Stride and dilation swap.
    fn weight_gradient<'c>(
        &self,
        [dy, x]: [Expr<'c>; 2],
        sizes: &[i64],
        taps: &[i64],
    ) -> Result<Expr<'c>> {
        let reaches = self.reaches(sizes, taps)?;
        let pads =
            reaches.iter().map(|reach| reach.before).chain(reaches.iter().map(|reach| reach.after));
        let padding = Padding::Explicit(pads.map(|pad| pad as usize).collect());
        let (strides, dilations) = (self.window.dilations.clone(), self.window.strides.clone());
        let swapped = Self { window: Window { strides, dilations, padding }, groups: self.groups };

        let rank = sizes.len() as i64;
        let swap = |x: Expr<'c>| x.transpose([vec![1, 0], span(2, rank)].concat());
        let images = match self.groups as i64 {
            1 => swap(x),
            groups => {
                let grouped = x.reshape((x.dim(0), groups, taps[1], x.dims_after(1)));
                let grouped = grouped.transpose([vec![2, 1, 0], span(3, rank + 1)].concat());
                grouped.reshape((taps[1], -1, x.dims_after(1)))
            }
        };
        let whole = swap(swapped.forward([images, swap(dy)], None));
        Ok(whole.slice([0; 0], &vec![0; taps.len()][..], taps))
    }
}
