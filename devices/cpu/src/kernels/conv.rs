//! Convolution, as a product that reads each window of a channels-last image where it lies.

mod image;
mod planar;

use std::sync::Arc;

use stepwell_components::kernel::Resize;
use stepwell_components::task::Io;
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{AxisWindow, Conv};

pub(super) use self::image::Image;
use super::window::Geometry;
use super::{depthwise, winograd};
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Packed, Product, Start, Stowed, Weights};
use crate::weights::{filter_matrices, filter_packing, is_depthwise};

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
        .and_then(|tensor| Some((tensor, filter_matrices(isa, op, tensor.shape())?)));
    let is_stowed = constant.is_some_and(|(tensor, _)| Stowed::of(tensor).is_some());
    let filters = match constant {
        Some((tensor, (packing, rows))) => {
            Filters::Packed(Packed::shared(isa, request, (tensor, packing), rows)?)
        }
        None => Filters::Plain(Weights::new(request, 1, |shape| {
            (shape.len() > 2).then(|| filter_packing(isa, op, shape))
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

impl Head for ConvHead {
    fn kept_input(&self) -> Option<usize> {
        self.is_stowed.then_some(1)
    }

    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (input, filter) = (resize.input(0), resize.input(1).shape);
        let windows = self.op.resolve(input.shape, filter)?;
        let (isa, has_bias, packing) =
            (self.isa, self.has_bias, filter_packing(self.isa, &self.op, filter));
        if self.op.groups == 1 && !self.is_stowed && planar::suits(resize, &windows) {
            return Ok(planar::plan(isa, resize, shape, has_bias));
        }
        match &self.filters {
            Filters::Packed(filters) if self.op.groups == 1 => {
                let filter = winograd::Filter { isa, direct: filters, has_bias };
                if let Some(attempt) = filter.plan(resize, shape, &windows)? {
                    let layout = Layout::packed(input.shape, &channels_last(shape.len()));
                    let direct =
                        self.direct(resize, shape, layout.strides(input.shape), &windows)?;
                    resize.require(0, layout);
                    return Ok(attempt.or_else(direct));
                }
            }
            Filters::Plain(weights) if is_depthwise(&self.op, filter) => {
                let geometry = Geometry::new(&windows)?;
                if depthwise::planar::suits(resize, &geometry) {
                    return Ok(depthwise::planar::plan(isa, resize, shape, (geometry, has_bias)));
                }
                let filter = (packing, weights.clone(), has_bias);
                return Ok(depthwise::plan(isa, resize, shape, geometry, filter));
            }
            _ => {}
        }
        let strides = resize.accept(0).strides();
        self.direct(resize, shape, strides, &windows)
    }
}

impl ConvHead {
    /// Plans one product for each group, on an input that has these `strides`.
    fn direct(
        &self,
        resize: &mut Resize<'_>,
        shape: &[usize],
        strides: Dims,
        windows: &[AxisWindow],
    ) -> Result<Plan> {
        let (isa, has_bias, filter) = (self.isa, self.has_bias, resize.input(1).shape);
        let (packing, image) =
            (filter_packing(isa, &self.op, filter), Image::new(resize, strides, windows)?);
        let (groups, channels, width) = (self.op.groups, filter[1], packing.columns.length);
        let (starts, runs) = (image.starts(shape[0], windows), image.runs(windows, channels));
        let (rows, order, padded) =
            (elements(shape) / shape[1], channels_last(shape.len()), image.workspace());
        let groups = Groups { count: groups, channels, rows, width, has_bias };
        match &self.filters {
            Filters::Packed(filters) => {
                let product =
                    filters.for_runs(&runs)?.times(starts, &runs).threaded(resize, groups.count);
                let workspace = product.workspace() + padded;
                let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
                    let (scratch, rest) = workspace.split_at_mut(product.workspace());
                    let pixels = image.get(io.stream(), io.input(0), rest);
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
                    let pixels = image.get(io.stream(), io.input(0), workspace);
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
