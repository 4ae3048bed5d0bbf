//! Transposed convolution: a product gives each input pixel's contribution through every tap,
//! and those are then added where they land.

use stepwell_components::kernel::Resize;
use stepwell_components::{DType, Result, byte_size, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::ConvTranspose;

use super::window::{Geometry, require_channels_last};
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan, Tail};
use crate::matrix::Matrix;
use crate::nest::channels_last;
use crate::product::{Axis, Packing, Product, Start, Weights};
use crate::simd::{Simd, SimdBase, dispatch, for_each_vector, read, write};

/// The contributions that are computed before they are added, few enough to stay in cache.
const BATCH_FLOATS: usize = 96 << 10;

struct TransposedHead {
    isa: InstructionSet,
    op: ConvTranspose,
    weights: Weights,
    has_bias: bool,
}

pub(super) fn head(
    isa: InstructionSet,
    op: &ConvTranspose,
    request: &KernelRequest<'_>,
) -> Result<Box<dyn Head>> {
    let weights = Weights::new(request, 1, |shape| {
        (shape.len() > 2).then(|| packing(isa, op.groups, shape))
    })?;
    Ok(Box::new(TransposedHead {
        isa,
        op: op.clone(),
        weights,
        has_bias: request.dtypes.len() > 2,
    }))
}

/// Depth is the input channel. A column is a tap and then an output channel.
fn packing(isa: InstructionSet, groups: usize, weights: &[usize]) -> Packing {
    let (channels, taps) = (weights[1], elements(&weights[2..]));
    let depth = Axis::strided(weights[0] / groups, channels * taps);
    Packing::new(isa, depth, Axis::nested((taps, 1), (channels, taps))).repeated(groups)
}

impl Head for TransposedHead {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (input, filter, isa) = (resize.input(0).shape, resize.input(1).shape, self.isa);
        let geometry = Geometry::new(&self.op.resolve(input, filter)?)?.reversed();
        let (groups, weights, has_bias) = (self.op.groups, self.weights.clone(), self.has_bias);
        let (packing, depth, channels) = (packing(isa, groups, filter), input[1], shape[1]);
        require_channels_last(resize);

        let (pixels, columns) = (input[0] * geometry.output_pixels(), packing.columns.length);
        let batch = (BATCH_FLOATS / columns).max(48).min(pixels);
        let product =
            Product::plain(isa, packing, batch, depth).threaded(resize, groups * pixels / batch);
        let workspace = weights.workspace(&packing) + byte_size(DType::U8, &[batch, columns])?;

        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            let mut workspace = &mut *workspace;
            let packed = weights.get(&packing, io.input(1), &mut workspace);
            match has_bias {
                true => output
                    .chunks_exact_mut(channels)
                    .for_each(|pixel| pixel.copy_from_slice(io.input(2))),
                false => output.fill(0.0),
            }
            for (first, group) in (0..pixels)
                .step_by(batch)
                .flat_map(|first| (0..groups).map(move |group| (first, group)))
            {
                let rows = batch.min(pixels - first);
                let left = &io.input::<f32>(0)[first * depth + group * packing.depth.length..];
                let operands = (left, packing.matrix(packed, group), Start::Zero);
                product.run(
                    io.stream(),
                    operands,
                    Matrix::new(workspace, rows, columns),
                    (&Tail::default(), (0, 0)),
                );
                let parts = (&workspace[..rows * columns], channels / groups);
                let (target, geometry) =
                    ((&mut output[group * channels / groups..], channels), &geometry);
                dispatch!(isa, simd => scatter(simd, geometry, first, parts, target));
            }
            let rows = output.len() / channels;
            tail.apply(0, 0, &mut Matrix::new(output, rows, channels));
        };
        Ok(Plan { order: channels_last(shape.len()), row_axes: 1, workspace, run: Box::new(run) })
    }
}

/// Adds the `parts`, of `width` channels each, of the input pixels from number `first` on.
#[inline(always)]
fn scatter<S: Simd>(
    simd: S,
    geometry: &Geometry,
    first: usize,
    (parts, width): (&[f32], usize),
    (output, stride): (&mut [f32], usize),
) {
    let mut window = geometry.window(first);
    for parts in parts.chunks_exact(geometry.taps() * width) {
        window.for_each_tap(
            #[inline(always)]
            |pixel, tap| {
                let (from, to) =
                    (&parts[tap * width..][..width], &mut output[pixel * stride..][..width]);
                for_each_vector!(S, width, |at, count| {
                    write(
                        simd,
                        read(simd, to, at, count) + read(simd, from, at, count),
                        to,
                        at,
                        count,
                    );
                });
            },
        );
        window.advance(1);
    }
}
