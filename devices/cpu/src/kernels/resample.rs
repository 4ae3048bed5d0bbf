//! Resize, as one pass for each axis that changes. The result keeps the input's order of axes.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use stepwell_components::device::Stream;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{ALIGNMENT, Dims, Layout, Result, byte_size, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::kernels::Taps;
use stepwell_graph::ops::{AxisScale, Coordinates, Resample};

use crate::InstructionSet;
use crate::copy::with_size;
use crate::head::require_f32;
use crate::simd::{
    Bytes, Floats, Simd, SimdBase, SimdFloat, dispatch, for_each_vector, read, splat, write,
};

pub(super) fn kernel(
    isa: InstructionSet,
    op: &Resample,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    if !op.only_copies() {
        require_f32(request)?;
    }
    let op = op.clone();
    Ok(KernelMod::from_fn(move |resize| plan(isa, &op, resize)))
}

fn plan(isa: InstructionSet, op: &Resample, resize: &mut Resize<'_>) -> Result {
    let (input, shape, mut axes) =
        (resize.input(0), resize.output(0).shape, op.resolve(resize.inputs())?);
    if shape.contains(&0) {
        return Ok(());
    }
    if axes.is_empty() {
        resize.view(0, input.layout.clone(), 0);
        return Ok(());
    }
    let order = input.layout.order(input.shape);
    resize.require(0, Layout::packed(input.shape, &order));
    resize.set_layout(0, Layout::packed(shape, &order));

    // An inner axis costs the most for each element, so it goes where the tensor is smallest.
    let depth = |scaled: &AxisScale| order.iter().take_while(|&&axis| axis != scaled.axis).count();
    axes.sort_by_key(|scaled| match scaled.output > scaled.input {
        false => depth(scaled),
        true => usize::MAX - depth(scaled),
    });
    let mut sizes: Dims = order.iter().map(|&axis| input.shape[axis]).collect();
    let mut passes = Vec::new();
    for scaled in axes {
        let (taps, depth) = (Taps::new(op, &scaled)?, depth(&scaled));
        sizes[depth] = scaled.output;
        let (bytes, inner) = (byte_size(input.dtype, &sizes)?, elements(&sizes[depth + 1..]));
        let nanos = (bytes / if inner == 1 { 16 } else { 64 }).saturating_mul(taps.count);
        let blocks = resize.split(nanos, elements(&sizes[..=depth]));
        let windows = if inner == 1 { windows(&taps.sources, scaled.output, isa) } else { vec![] };
        passes.push(Pass { isa, scaled, taps, inner, bytes, blocks, windows });
    }
    let between = passes[..passes.len() - 1].iter().map(|pass| pass.bytes);
    let half = between.max().unwrap_or(0).next_multiple_of(ALIGNMENT);
    resize.workspace::<u8>(half * (passes.len() - 1).min(2))?;

    let size = input.dtype.size();
    let fill = if let Coordinates::Crop(fill) = op.coordinates { fill } else { 0.0 };
    resize.launch(move |io| {
        let (output, (mut next, mut previous)) =
            (io.output::<u8>(), io.workspace::<u8>().split_at_mut(half));
        for (number, pass) in passes.iter().enumerate() {
            let source = if number == 0 { io.input(0) } else { &*previous };
            let target = if number + 1 == passes.len() { &mut *output } else { &mut *next };
            pass.run(io.stream(), (size, fill), source, &mut target[..pass.bytes]);
            std::mem::swap(&mut next, &mut previous);
        }
        Ok(())
    })
}

/// For each tap of each vector of outputs, where a vector of inputs starts that has all its
/// sources. It is empty unless there always is one, as on an axis that grows.
fn windows(sources: &[u32], outputs: usize, isa: InstructionSet) -> Vec<u32> {
    let window = |sources: &[u32]| {
        let first = *sources.iter().min()?;
        sources.iter().all(|source| source - first < isa.lanes() as u32).then_some(first)
    };
    let vectors = sources.chunks(outputs).flat_map(|tap| tap.chunks(isa.lanes()));
    vectors.map(window).collect::<Option<_>>().unwrap_or_default()
}

/// Resizes the middle axis of slabs whose rows have `inner` elements.
struct Pass {
    isa: InstructionSet,
    scaled: AxisScale,
    taps: Taps,
    inner: usize,
    /// The size of its result.
    bytes: usize,
    blocks: usize,
    /// See [`windows`].
    windows: Vec<u32>,
}

impl Pass {
    /// Elements have `size` bytes, and are `f32` if any is weighted or takes `fill`.
    fn run(&self, stream: &dyn Stream, (size, fill): (usize, f32), from: &[u8], to: &mut [u8]) {
        let (AxisScale { input, output, .. }, row) = (self.scaled, self.inner * size);
        if self.inner == 1 {
            stream.for_each_run(self.blocks, to, output * size, |first, to| {
                let from = &from[first * input * size..];
                if size == 4 {
                    let (from, to) = (cast_slice(from), cast_slice_mut(to));
                    dispatch!(self.isa, simd => self.mix_elements(simd, from, to));
                } else {
                    with_size!(size, T => self.copy_elements::<T>(cast_slice(from), cast_slice_mut(to)));
                }
            });
        } else {
            stream.for_each_run(self.blocks, to, row, |first, to| {
                let (mut slab, mut index) = (first / output, first % output);
                dispatch!(self.isa, simd => for to in to.chunks_exact_mut(row) {
                    let from = &from[slab * input * row..];
                    if self.taps.weights.is_empty() {
                        to.copy_from_slice(&from[self.taps.sources[index] as usize * row..][..row]);
                    } else {
                        self.mix_rows(simd, index, cast_slice(from), cast_slice_mut(to));
                    }
                    (slab, index) = if index + 1 < output { (slab, index + 1) } else { (slab + 1, 0) };
                });
            });
        }
        for &index in &self.taps.outside {
            for slab in to.chunks_exact_mut(output * row) {
                cast_slice_mut(&mut slab[index * row..][..row]).fill(fill);
            }
        }
    }

    fn copy_elements<T: Pod>(&self, from: &[T], to: &mut [T]) {
        for (from, to) in from.chunks(self.scaled.input).zip(to.chunks_mut(self.scaled.output)) {
            to.iter_mut().zip(&self.taps.sources).for_each(|(to, &at)| *to = from[at as usize]);
        }
    }

    /// Computes row number `index` of a slab.
    #[inline(always)]
    fn mix_rows<S: Simd>(&self, simd: S, index: usize, slab: &[f32], row: &mut [f32]) {
        let (Taps { count, sources, weights, .. }, inner) = (&self.taps, self.inner);
        // The taps of a kernel come in pairs.
        for pair in (0..*count).step_by(2) {
            let [a, b] = [pair, pair + 1].map(|tap| tap * self.scaled.output + index);
            let [first, second] = [a, b].map(|at| &slab[sources[at] as usize * inner..][..inner]);
            let (a, b) = (splat(simd, weights[a]), splat(simd, weights[b]));
            for_each_vector!(S, inner, |at, count| {
                let sum = if pair == 0 { splat(simd, 0.0) } else { read(simd, row, at, count) };
                let sum = read(simd, first, at, count).mul_add(a, sum);
                write(simd, read(simd, second, at, count).mul_add(b, sum), row, at, count);
            });
        }
    }

    /// Resizes contiguous lines. Without weights, the elements may be any 32 bits.
    #[inline(always)]
    fn mix_elements<S: Simd>(&self, simd: S, from: &[f32], to: &mut [f32]) {
        let (AxisScale { input, output, .. }, lanes) = (self.scaled, Floats::<S>::LEN);
        let (Taps { sources, weights, .. }, vectors) = (&self.taps, output.div_ceil(lanes));
        if self.windows.is_empty() && weights.is_empty() {
            return self.copy_elements(from, to);
        }
        for (line, to) in from.chunks(input).zip(to.chunks_mut(output)) {
            for_each_vector!(S, output, |at, count| {
                let mut sum = splat(simd, 0.0);
                for tap in 0..self.taps.count {
                    let places =
                        read(simd, cast_slice(sources), tap * output + at, count).to_bits();
                    let values = match self.windows.get(tap * vectors + at / lanes) {
                        Some(&first) => {
                            let window = read(simd, line, first as usize, input - first as usize);
                            window.swizzle_dyn(
                                ((places - first) * 0x0404_0404 + 0x0302_0100).to_bytes(),
                            )
                        }
                        None => Floats::<S>::from_fn(
                            simd,
                            #[inline(always)]
                            |lane| line[places[lane] as usize],
                        ),
                    };
                    sum = match weights.is_empty() {
                        true => values,
                        false => values.mul_add(read(simd, weights, tap * output + at, count), sum),
                    };
                }
                write(simd, sum, to, at, count);
            });
        }
    }
}
