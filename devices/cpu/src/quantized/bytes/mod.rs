//! Products of 8-bit integers: MatMul and convolution.
//!
//! The inner loop multiplies unsigned bytes by signed ones, as they are. The zero points are taken
//! out afterwards, through the sums of the rows and of the columns:
//! `sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)`.

mod operands;
mod packing;
mod tile;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::TensorInfo;
use stepwell_components::task::Io;
use stepwell_components::{Buffer, DType, Layout, Result, byte_size, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::IntegerProduct;

use self::operands::Operands;
use self::packing::{Packing, QUAD};
use self::tile::{Columns, Sink, Strip};
use super::convert::bounds;
use super::tiling::{BAND_ROWS, Tiling, even_runs};
use crate::InstructionSet;
use crate::head::{self, Head, Launch, Plan};
use crate::matrix::{Matrix, share};
use crate::product::find_starts;
use crate::simd::{Simd, dispatch};

/// The rows that a tail takes together, few enough for the first-level cache.
const STRIP_ROWS: usize = 48;

/// A constant right operand, packed.
struct Weights {
    words: Buffer,
    /// Whether it saves a pass, since its [pairs fit](Packing::pairs_fit).
    pairs_fit: bool,
}

#[derive(Clone)]
struct Kernel {
    isa: InstructionSet,
    op: IntegerProduct,
    /// The packed right operand, if it is a constant.
    weights: Option<Arc<Weights>>,
    /// The number of inputs, which says how far the sums are taken.
    inputs: usize,
    has_integer_bias: bool,
}

impl Kernel {
    fn new(isa: InstructionSet, op: &IntegerProduct, request: &KernelRequest<'_>) -> Result<Self> {
        let pairs_help = tile::passes(isa, true) < tile::passes(isa, false);
        let pack = |constant: &Arc<_>| {
            let (packing, count) = operands::packing(isa, op, &TensorInfo::from(&**constant))?;
            let pack = || {
                let words = packing.to_buffer(constant.bytes(), count)?;
                let pairs_fit = pairs_help && packing.pairs_fit(cast_slice(&words));
                Ok(Weights { words, pairs_fit })
            };
            Some(request.weights.get_or_prepare(constant, (packing, count, pairs_help), pack))
        };
        let weights =
            request.constants[1].filter(|it| !it.bytes().is_empty()).and_then(pack).transpose()?;
        let has_integer_bias = request.dtypes.get(6) == Some(&DType::I32);
        Ok(Self { isa, op: op.clone(), weights, inputs: request.dtypes.len(), has_integer_bias })
    }

    fn pairs_fit(&self) -> bool {
        self.weights.as_ref().is_some_and(|weights| weights.pairs_fit)
    }

    fn passes(&self) -> usize {
        tile::passes(self.isa, self.pairs_fit())
    }

    fn job(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Job> {
        let (packing, _) = operands::packing(self.isa, &self.op, resize.input(1))
            .expect("the shape rule checks the rank");
        let operands = match &self.op {
            IntegerProduct::MatMul => Operands::of_matmul(resize, shape, &packing)?,
            IntegerProduct::Conv(conv) => Operands::of_conv(resize, conv, &packing)?,
        };
        let (starts, (order, row_axes)) = (&operands.starts, &operands.order);
        let rows = starts.rows() * starts.columns();
        let nanos = byte_size(DType::U8, &[packing.length()])?.saturating_mul(rows.max(4))
            / (7 * self.isa.lanes());
        let sizes = (rows, packing.columns.0, packing.width);
        let row_bytes = starts.column_stride(0).saturating_mul(self.passes());
        let tiling = Tiling::new(resize, sizes, row_bytes, nanos);
        let columns = order[order.len() - row_axes..].iter().map(|&axis| shape[axis]).product();
        let size = (elements(shape) / columns, columns);
        Ok(Job { kernel: self.clone(), packing, operands, tiling, rows, size })
    }
}

pub(super) fn head(
    isa: InstructionSet,
    op: &IntegerProduct,
    request: &KernelRequest<'_>,
) -> Result<Box<dyn Head>> {
    Ok(Box::new(Kernel::new(isa, op, request)?))
}

impl Head for Kernel {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let job = self.job(resize, shape)?;
        let ((order, row_axes), workspace) = (job.operands.order.clone(), job.workspace());
        let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
            job.run(io, output, cast_slice_mut(workspace), |strip, (row, column), part| {
                let is_scaled = job.kernel.inputs > IntegerProduct::SUMS;
                let mut sink = if is_scaled { Sink::Reals(part) } else { Sink::Sums(part) };
                tile::multiply(job.kernel.isa, strip, &mut sink);
                tail.apply(row, column, part);
            });
        };
        Ok(Plan { order, row_axes, workspace, run: Box::new(run) })
    }
}

pub(super) fn kernel(
    isa: InstructionSet,
    op: &IntegerProduct,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    let kernel = Kernel::new(isa, op, request)?;
    let Some(&dtype) = request.dtypes.get(8) else { return Ok(head::kernel(Box::new(kernel))) };
    Ok(KernelMod::from_fn(move |resize| {
        let shape = resize.output(0).shape;
        if shape.contains(&0) {
            return Ok(());
        }
        let job = kernel.job(resize, shape)?;
        resize.set_layout(0, Layout::packed(shape, &job.operands.order.0));
        resize.workspace::<i32>(job.workspace())?;
        resize.launch(move |io| {
            let (output, workspace, bits) =
                (io.output::<u8>(), io.workspace(), io.input::<u8>(8)[0]);
            let zero = if dtype == DType::I8 { (bits as i8).into() } else { i32::from(bits) };
            let bounds = bounds(dtype).map(|bound| bound - zero as f32);
            job.run(io, output, workspace, |strip, _, part| {
                tile::multiply(isa, strip, &mut Sink::Codes(part, bounds, zero));
            });
            Ok(())
        })
    }))
}

/// A kernel at known sizes.
struct Job {
    kernel: Kernel,
    packing: Packing,
    operands: Operands,
    tiling: Tiling,
    /// Of each product.
    rows: usize,
    /// The rows and columns of the whole result.
    size: (usize, usize),
}

/// What every panel needs of some rows.
struct Band {
    starts: [usize; BAND_ROWS],
    sums: [i32; BAND_ROWS],
}

impl Job {
    /// Words for the columns, for the right operand unless it is packed, for the left, and for its
    /// halves if there are two passes.
    fn workspace_parts(&self) -> [usize; 4] {
        let right = if self.kernel.weights.is_some() { 0 } else { self.packing.length() };
        let left = &self.operands.left;
        let halves = if self.kernel.passes() == 2 { left.length / QUAD * 2 } else { 0 };
        [4 * self.packing.padded_columns(), right, left.workspace().div_ceil(QUAD), halves]
    }

    fn workspace(&self) -> usize {
        self.workspace_parts().iter().sum()
    }

    /// Calls `compute(strip, corner, part)` for each part of `output`.
    fn run<T: Send>(
        &self,
        io: &Io<'_>,
        output: &mut [T],
        mut workspace: &mut [i32],
        compute: impl Fn(&Strip<'_>, (usize, usize), &mut Matrix<'_, T>) + Sync,
    ) {
        let (packing, Operands { left, products, runs: (runs, quads), .. }) =
            (&self.packing, &self.operands);
        let [tables, packed, copied, halves] = self
            .workspace_parts()
            .map(|length| workspace.split_off_mut(..length).expect("it fits"));
        let (left, zero) = left.get(io.input(0), io.input(2)[0], cast_slice_mut(copied));
        let by_pass = self.split(left, cast_slice_mut(halves));
        let mut output = Matrix::new(output, self.size.0, self.size.1);
        for product in 0..products.as_ref().map_or(1, |nest| nest.rows() * nest.columns()) {
            let offset = |at| products.as_ref().map_or(0, |nest| nest.offset(at, product));
            let [first, matrix, top, side] = std::array::from_fn(offset);
            let (panels, sums) = packing.split(match &self.kernel.weights {
                Some(weights) => &cast_slice(&weights.words)[matrix * packing.length()..],
                None => {
                    let length = packing.taps * packing.channels.0 * packing.columns.0;
                    packing.pack(&io.input(1)[matrix * length..], packed);
                    packed
                }
            });
            let (left, tables) = (&left[first..], &mut *tables);
            let (columns, has_zeros) =
                dispatch!(self.kernel.isa, _simd => self.columns(io, matrix, (zero, sums), tables));
            let enter = |rows| self.band(rows, has_zeros.then_some((left, zero)));
            let mut result = output.part(top..top + self.rows, side..side + packing.columns.0);
            self.tiling.run(
                io.stream(),
                (&mut result, &mut []),
                enter,
                |band, rows, span, mut part, _| {
                    let panel = &panels[span.start * packing.quads()..];
                    let length = packing.width * packing.quads();
                    let next = &panel[panel.len().min(length)..panel.len().min(2 * length)];
                    let strips = even_runs(rows.len(), STRIP_ROWS);
                    let count = strips.len();
                    for (index, own) in strips.enumerate() {
                        let strip = Strip {
                            left: by_pass.map(|left| &left[first..]),
                            rows: &band.starts[own.clone()],
                            row_sums: if has_zeros { &band.sums[own.clone()] } else { &[] },
                            runs,
                            quads: *quads,
                            panel,
                            pairs_fit: self.kernel.pairs_fit(),
                            columns: columns.starting_at(span.start),
                            upcoming: &next[share(next.len(), count, index)],
                        };
                        let corner = (top + rows.start + own.start, side + span.start);
                        compute(&strip, corner, &mut part.part(own, 0..span.len()));
                    }
                },
            );
        }
    }

    /// The left operand as a [`Strip`] takes it: split into `halves`, unless that is empty.
    fn split<'a>(&self, left: &'a [u8], halves: &'a mut [u16]) -> [&'a [u8]; 2] {
        if halves.is_empty() {
            return [left; 2];
        }
        let (evens, odds) = halves.split_at_mut(halves.len() / 2);
        let places = evens.iter_mut().zip(&mut *odds).zip(left.as_chunks().0);
        dispatch!(self.kernel.isa, _simd => for ((even, odd), &pair) in places {
            let pair = u16::from_le_bytes(pair);
            (*even, *odd) = (pair & 0xFF, pair >> 8);
        });
        [cast_slice(evens), cast_slice(odds)]
    }

    /// Finds the starts of `rows`, and their sums if it is given the left operand and its zero.
    fn band(&self, rows: Range<usize>, left: Option<(&[u8], u8)>) -> Band {
        let mut band = Band { starts: [0; BAND_ROWS], sums: [0; BAND_ROWS] };
        find_starts(&self.operands.starts, rows.clone(), &mut band.starts);
        if let Some((left, zero)) = left {
            let ((runs, quads), rows) =
                (&self.operands.runs, band.sums.iter_mut().zip(&band.starts[..rows.len()]));
            dispatch!(self.kernel.isa, _simd => for (sum, start) in rows {
                for run in runs {
                    for &byte in &left[start + run..][..quads * QUAD] {
                        *sum = sum.wrapping_add(i32::from(byte) - i32::from(zero));
                    }
                }
            });
        }
        band
    }

    /// Fills `tables` for the columns of one right operand, given the left's zero and the columns'
    /// sums. Also tells whether any column's zero is not 0.
    #[inline(always)]
    fn columns<'a>(
        &self,
        io: &Io<'_>,
        matrix: usize,
        (left_zero, sums): (u8, &[i32]),
        tables: &'a mut [i32],
    ) -> (Columns<'a>, bool) {
        let (integers, reals) = tables.split_at_mut(2 * sums.len());
        let (offsets, zeros) = integers.split_at_mut(sums.len());
        let (scales, biases) = cast_slice_mut::<_, f32>(reals).split_at_mut(sums.len());
        let (count, flip) =
            (self.packing.columns.0, if self.packing.is_unsigned { 0x80 } else { 0 });
        let own = (matrix, count);
        spread(io.input::<u8>(3), own, zeros, |zero| i32::from((zero ^ flip) as i8));
        match self.kernel.has_integer_bias {
            true => spread(io.input::<i32>(6), own, offsets, |bias| bias),
            false => offsets.fill(0),
        }
        for (offset, sum) in offsets.iter_mut().zip(sums) {
            *offset = offset.wrapping_sub(sum.wrapping_mul(left_zero.into()));
        }
        if self.kernel.inputs > IntegerProduct::SUMS {
            let is_quantized = self.kernel.inputs == IntegerProduct::CODES;
            let (left, result) =
                (io.input::<f32>(4)[0], if is_quantized { io.input(7)[0] } else { 1.0 });
            spread(io.input::<f32>(5), own, scales, |right| left * right / result);
            match self.kernel.has_integer_bias {
                true => biases.fill(0.0),
                false => spread(io.input::<f32>(6), own, biases, |bias| bias / result),
            }
        }
        let has_zeros = zeros[..count].iter().fold(0, |all, zero| all | zero) != 0;
        (Columns { offsets, zeros, scales, biases }, has_zeros)
    }
}

/// Fills a table from one number, or from the `count` of all matrices or of this one.
#[inline(always)]
fn spread<A: Pod, B: Pod>(
    from: &[A],
    (matrix, count): (usize, usize),
    to: &mut [B],
    map: impl Fn(A) -> B,
) {
    if let &[single] = from {
        return to.fill(map(single));
    }
    let (used, padding) = to.split_at_mut(count);
    for (to, &from) in used.iter_mut().zip(&from[matrix * count % from.len()..]) {
        *to = map(from);
    }
    padding.fill(B::zeroed());
}
