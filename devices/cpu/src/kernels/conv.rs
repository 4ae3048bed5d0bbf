//! Convolution, as a product that reads each window of a channels-last image where it lies.

use std::sync::Arc;

use stepwell_components::kernel::Resize;
use stepwell_components::task::Io;
use stepwell_components::{DType, Dims, Layout, Result, byte_size, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{AxisWindow, Conv};

use super::window::{Geometry, taps_on_input};
use super::{depthwise, winograd};
use crate::InstructionSet;
use crate::copy::{BoxCopy, Side};
use crate::head::{Head, Launch, Plan};
use crate::matrix::Matrix;
use crate::nest::{Nest, channels_last, in_order};
use crate::product::{Axis, Packed, Packing, Product, Rows, Run, Start, Stowed, Weights};

struct ConvHead {
    isa: InstructionSet,
    op: Conv,
    filters: Filters,
    is_stowed: bool,
    has_bias: bool,
}

enum Filters {
    /// Constants that a product takes.
    Packed(Arc<Packed>),
    /// Those of a depthwise convolution, or any that are not constant.
    Plain(Weights),
}

pub(super) fn head(
    isa: InstructionSet,
    op: &Conv,
    request: &KernelRequest<'_>,
) -> Result<Box<dyn Head>> {
    let constant = request.constants[1]
        .and_then(|tensor| Some((tensor, as_matrices(isa, op, tensor.shape())?)));
    let is_stowed = constant.is_some_and(|(tensor, _)| Stowed::of(tensor).is_some());
    let filters = match constant {
        Some((tensor, (packing, rows))) => {
            Filters::Packed(Packed::shared(isa, request, (tensor, packing), rows)?)
        }
        None => Filters::Plain(Weights::new(request, 1, |shape| {
            (shape.len() > 2).then(|| packing(isa, op, shape))
        })?),
    };
    Ok(Box::new(ConvHead {
        isa,
        op: op.clone(),
        filters,
        is_stowed,
        has_bias: request.dtypes.len() > 2,
    }))
}

/// Where `weights` of this shape have the matrices that a product takes, and how its rows lie.
pub(super) fn as_matrices(
    isa: InstructionSet,
    op: &Conv,
    weights: &[usize],
) -> Option<(Packing, Rows)> {
    let is_product = weights.len() > 2 && !is_depthwise(op, weights);
    (is_product && weights[0].is_multiple_of(op.groups)).then(|| {
        let rows = if elements(&weights[2..]) == 1 { Rows::Contiguous } else { Rows::Gathered };
        (packing(isa, op, weights), rows)
    })
}

fn is_depthwise(op: &Conv, weights: &[usize]) -> bool {
    op.groups > 1 && weights[..2] == [op.groups, 1]
}

/// Depth is the tap and then the input channel. A column is an output channel.
fn packing(isa: InstructionSet, op: &Conv, weights: &[usize]) -> Packing {
    let (channels, taps) = (weights[1], elements(&weights[2..]));
    let groups = if is_depthwise(op, weights) { 1 } else { op.groups };
    let (depth, columns) = (
        Axis::nested((taps, 1), (channels, taps)),
        Axis::strided(weights[0] / groups, channels * taps),
    );
    Packing::new(isa, depth, columns).repeated(groups)
}

impl Head for ConvHead {
    fn kept_input(&self) -> Option<usize> {
        self.is_stowed.then_some(1)
    }

    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (input, filter) = (resize.input(0), resize.input(1).shape);
        let windows = self.op.resolve(input.shape, filter)?;
        let (isa, has_bias, packing) =
            (self.isa, self.has_bias, packing(self.isa, &self.op, filter));
        match &self.filters {
            Filters::Packed(filters) if self.op.groups == 1 => {
                let filter = winograd::Filter { isa, direct: filters, has_bias };
                if let Some(plan) = filter.plan(resize, shape, &windows)? {
                    return Ok(plan);
                }
            }
            Filters::Plain(weights) if is_depthwise(&self.op, filter) => {
                let (geometry, filter) =
                    (Geometry::new(&windows)?, (packing, weights.clone(), has_bias));
                return Ok(depthwise::plan(isa, resize, shape, geometry, filter));
            }
            _ => {}
        }

        let image = Image::new(resize, &windows)?;
        let (groups, channels, width) = (self.op.groups, filter[1], packing.columns.length);
        let sizes: Dims =
            [shape[0]].into_iter().chain(windows.iter().map(|window| window.output)).collect();
        let steps =
            windows.iter().zip(&image.strides[2..]).map(|(window, stride)| window.stride * stride);
        let starts = Nest::new(
            &sizes,
            &in_order(sizes.len()),
            &[[image.strides[0]].into_iter().chain(steps).collect()],
        );
        let (runs, rows) = (image.runs(&windows, channels), elements(&sizes));
        let (order, padded) = (channels_last(shape.len()), image.padded_length());
        let groups = Groups { count: groups, channels, rows, width, has_bias };
        match &self.filters {
            Filters::Packed(filters) => {
                let product =
                    filters.for_runs(&runs)?.times(starts, &runs).threaded(resize, groups.count);
                let workspace = product.workspace() + padded;
                let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
                    let (scratch, rest) = workspace.split_at_mut(product.workspace());
                    let pixels = image.get(io.input(0), rest);
                    groups.for_each(io, pixels, output, |operands, result, column| {
                        product.run((io.stream(), scratch), operands, result, (tail, (0, column)));
                    });
                };
                Ok(Plan { order, row_axes: 1, workspace, run: Box::new(run) })
            }
            Filters::Plain(weights) => {
                let product =
                    Product::new(isa, packing, starts, runs).threaded(resize, groups.count);
                let (workspace, weights) = (weights.workspace(&packing) + padded, weights.clone());
                let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
                    let mut workspace = &mut *workspace;
                    let packed = weights.get(&packing, io.input(1), &mut workspace);
                    let pixels = image.get(io.input(0), workspace);
                    groups.for_each(io, pixels, output, |(left, group, start), result, column| {
                        let operands = (left, packing.matrix(packed, group), start);
                        product.run(io.stream(), operands, result, (tail, (0, column)));
                    });
                };
                Ok(Plan { order, row_axes: 1, workspace, run: Box::new(run) })
            }
        }
    }
}

/// The groups of a convolution, each of which is a product of `rows` by `width`.
struct Groups {
    count: usize,
    channels: usize,
    rows: usize,
    width: usize,
    has_bias: bool,
}

impl Groups {
    /// Calls `multiply((left, group, start), result, first_column)` for each group.
    fn for_each(
        &self,
        io: &Io<'_>,
        pixels: &[f32],
        output: &mut [f32],
        mut multiply: impl FnMut((&[f32], usize, Start<'_>), Matrix<'_>, usize),
    ) {
        let mut output = Matrix::new(output, self.rows, self.count * self.width);
        for group in 0..self.count {
            let columns = group * self.width..(group + 1) * self.width;
            let start = if self.has_bias {
                Start::Bias(&io.input(2)[columns.clone()])
            } else {
                Start::Zero
            };
            let operands = (&pixels[group * self.channels..], group, start);
            multiply(operands, output.part(0..self.rows, columns), group * self.width);
        }
    }
}

/// The taps along one axis that reach the input from some position. The others add only zeros.
fn live_taps(window: &AxisWindow) -> std::ops::Range<usize> {
    let first = taps_on_input(window, window.output - 1).start;
    first..taps_on_input(window, 0).end.max(first)
}

/// The input as the product reads it: in place, or copied into the workspace with its padding.
struct Image {
    strides: Dims,
    /// The padding that is left out at the start of each spatial axis, since no live tap reads it.
    skipped: Dims,
    padded: Option<Padded>,
}

struct Padded {
    copy: BoxCopy,
    length: usize,
    /// For each spatial axis, the runs of zeros at its two ends.
    borders: Vec<BoxCopy>,
}

impl Image {
    fn new(resize: &mut Resize<'_>, windows: &[AxisWindow]) -> Result<Self> {
        let input = resize.accept(0);
        let (mut shape, mut lead, mut skipped) =
            (Dims::from_slice(input.shape), Dims::new(), Dims::new());
        for (size, window) in shape[2..].iter_mut().zip(windows) {
            let taps = live_taps(window);
            let skip = (taps.start * window.dilation).min(window.before);
            let reach = (window.output - 1) * window.stride
                + taps.end.saturating_sub(1) * window.dilation
                + 1;
            *size = reach.max(window.before + window.input) - skip;
            lead.push(window.before - skip);
            skipped.push(skip);
        }
        let from = input.strides();
        if shape[..] == *input.shape && (shape[1] == 1 || from[1] == 1) {
            return Ok(Self { strides: from, skipped, padded: None });
        }

        let length = byte_size(DType::F32, &shape)? / size_of::<f32>();
        let strides = Layout::packed(&shape, &channels_last(shape.len())).strides(&shape);
        let corner = lead.iter().zip(&strides[2..]).map(|(lead, stride)| lead * stride).sum();
        let copy = BoxCopy::new(input.shape, Side(0, from), Side(corner, strides.clone()));
        let mut borders = Vec::new();
        for (axis, &lead) in (2..).zip(&lead) {
            let end = lead + input.shape[axis];
            for (start, size) in
                [(0, lead), (end, shape[axis] - end)].into_iter().filter(|&(_, size)| size > 0)
            {
                let mut sizes = shape.clone();
                sizes[axis] = size;
                let zero = Side(0, Dims::from_elem(0, shape.len()));
                borders.push(BoxCopy::new(
                    &sizes,
                    zero,
                    Side(start * strides[axis], strides.clone()),
                ));
            }
        }
        Ok(Self { strides, skipped, padded: Some(Padded { copy, length, borders }) })
    }

    fn padded_length(&self) -> usize {
        self.padded.as_ref().map_or(0, |padded| padded.length)
    }

    /// One run of `channels` for each live tap.
    fn runs(&self, windows: &[AxisWindow], channels: usize) -> Vec<Run> {
        let mut runs = vec![Run { offset: 0, depth: 0, length: channels }];
        for ((window, stride), skipped) in windows.iter().zip(&self.strides[2..]).zip(&self.skipped)
        {
            let spread = |run: Run| {
                live_taps(window).map(move |tap| Run {
                    offset: run.offset + (tap * window.dilation - skipped) * stride,
                    depth: run.depth * window.taps + tap * channels,
                    length: channels,
                })
            };
            runs = runs.into_iter().flat_map(spread).collect();
        }
        runs
    }

    fn get<'a>(&self, input: &'a [f32], workspace: &'a mut [f32]) -> &'a [f32] {
        let Some(padded) = &self.padded else { return input };
        padded.borders.iter().for_each(|border| border.run(&[0.0], workspace));
        padded.copy.run(input, workspace);
        workspace
    }
}
