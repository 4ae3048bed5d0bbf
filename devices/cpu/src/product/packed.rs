//! Constant right operands, each packed once in the form that multiplies fastest.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use stepwell_components::device::{SerialStream, Stream};
use stepwell_components::kernel::Resize;
use stepwell_components::{Buffer, DType, Result, byte_size};

use super::crossed::{CrossedProduct, Format};
use super::thin::{self, ThinProduct};
use super::{Axis, Packing, Product, Run, STRIP_ROWS, Start};
use crate::InstructionSet;
use crate::copy::copy_rectangle;
use crate::head::Tail;
use crate::matrix::Matrix;
use crate::nest::{Grid, Nest};

/// The columns that are packed together: whole panels of every form.
pub(crate) const BLOCK: usize = 64;

/// The columns of each block of a matrix.
pub(crate) fn blocks(columns: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..columns).step_by(BLOCK).map(move |first| first..columns.min(first + BLOCK))
}

/// How the rows that a matrix multiplies will lie, which limits its forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rows {
    /// Each is one run.
    Contiguous,
    /// Each is several runs, which cover the depth.
    Gathered,
    /// Their runs are short, or leave some of the depth out.
    Scattered,
}

/// What is stored of each weight. Models that were trained in a narrow type are often exported
/// wider, and half the bytes then lose nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    Full,
    Bf16,
    /// The digits of an `f16`. Whether its range suffices shows only when a column is scaled.
    F16,
}

impl Precision {
    /// The least that holds the digits of all `values`.
    fn of(values: &[f32]) -> Self {
        let mut bits = 0;
        for values in values.chunks(1024) {
            bits = values.iter().fold(bits, |bits, value| bits | value.to_bits());
            if bits & 0x1FFF != 0 {
                return Self::Full;
            }
        }
        if bits & 0xFFFF == 0 { Self::Bf16 } else { Self::F16 }
    }
}

#[derive(Clone, Copy)]
enum Form {
    Plain(Packing),
    Crossed(Format),
    /// Each column is contiguous.
    Thin {
        depth: usize,
        columns: usize,
    },
}

impl Form {
    fn length(&self) -> usize {
        match self {
            Self::Plain(packing) => packing.matrix_length(),
            Self::Crossed(format) => format.length(),
            Self::Thin { depth, columns } => depth * columns,
        }
    }
}

/// Some matrices of one size, ready to multiply. Every bit of them can be had back.
pub(crate) struct Packed {
    isa: InstructionSet,
    form: Form,
    floats: Buffer,
    sizes: [usize; 3],
    /// The matrices that were made from these, by name.
    derived: Mutex<Vec<(&'static str, Arc<Packed>)>>,
}

impl Packed {
    /// Packs the matrices that `packing` finds in `source`.
    pub(crate) fn of(
        isa: InstructionSet,
        packing: &Packing,
        source: &[f32],
        rows: Rows,
    ) -> Result<Self> {
        let mut spare = Vec::new();
        Self::new(isa, packing.sizes(), (rows, Precision::of(source)), |matrix, columns, block| {
            packing.read_block(source, (matrix, columns), block, &mut spare);
        })
    }

    /// Packs what `fill(matrix, columns, block)` gives: for each depth, a row of [`BLOCK`] floats
    /// that starts with those columns. `precision` holds them all.
    pub(crate) fn new(
        isa: InstructionSet,
        [count, depth, columns]: [usize; 3],
        (rows, precision): (Rows, Precision),
        mut fill: impl FnMut(usize, Range<usize>, &mut [f32]),
    ) -> Result<Self> {
        let mut plain = Packing::new(isa, Axis::strided(depth, BLOCK), Axis::strided(columns, 1));
        plain.is_paired =
            precision == Precision::Bf16 && rows == Rows::Contiguous && depth.is_multiple_of(2);
        let crossed = |precision| {
            Format::if_faster(isa, (depth, columns), precision, rows == Rows::Gathered)
                .filter(|_| rows != Rows::Scattered)
        };
        let wider = (precision == Precision::F16).then_some(Precision::Full);
        let forms = [precision].into_iter().chain(wider).filter_map(crossed).map(Form::Crossed);
        let thin = thin::suits(isa, depth, columns).then_some(Form::Thin { depth, columns });

        let mut block = Buffer::zeroed(byte_size(DType::F32, &[depth, BLOCK])?)?;
        let block: &mut [f32] = bytemuck::cast_slice_mut(&mut block);
        for form in forms.chain(thin).chain([Form::Plain(plain)]) {
            let mut floats = Buffer::lasting(byte_size(DType::F32, &[count, form.length()])?)?;
            let matrices = bytemuck::cast_slice_mut(&mut floats).chunks_mut(form.length().max(1));
            let is_packed = matrices.enumerate().all(|(matrix, target)| match form {
                Form::Crossed(format) => {
                    format.pack(isa, block, target, |columns, block| fill(matrix, columns, block))
                }
                Form::Thin { .. } => {
                    fill(matrix, 0..columns, block);
                    let (from, to) = (Grid::dense(BLOCK), Grid::dense(depth).transposed());
                    copy_rectangle((&*block, from), (target, to), depth, columns);
                    true
                }
                Form::Plain(packing) => {
                    for columns in blocks(columns) {
                        let target = &mut target[packing.floats(depth, columns.start)..];
                        fill(matrix, columns.clone(), block);
                        packing.with_columns(Axis::strided(columns.len(), 1)).pack(block, target);
                    }
                    true
                }
            });
            if is_packed {
                let sizes = [count, depth, columns];
                return Ok(Self { isa, form, floats, sizes, derived: Mutex::default() });
            }
        }
        unreachable!("any matrix has a plain form")
    }

    /// The number of matrices, their depth and their columns.
    pub(crate) fn sizes(&self) -> [usize; 3] {
        self.sizes
    }

    /// The matrices called `name` that `make` derives from these, once.
    pub(crate) fn derived(
        &self,
        name: &'static str,
        make: impl FnOnce() -> Result<Self>,
    ) -> Result<Arc<Self>> {
        let mut derived = self.derived.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, found)) = derived.iter().find(|(own, _)| *own == name) {
            return Ok(Arc::clone(found));
        }
        let made = Arc::new(make()?);
        derived.push((name, Arc::clone(&made)));
        Ok(made)
    }

    /// The same matrices in a form that can skip the depths that `runs` leave out, if there are
    /// any.
    pub(crate) fn for_runs(self: &Arc<Self>, runs: &[Run]) -> Result<Arc<Self>> {
        let is_whole = runs.iter().map(|run| run.length).sum::<usize>() == self.sizes[1];
        if is_whole || !matches!(self.form, Form::Crossed(_)) {
            return Ok(Arc::clone(self));
        }
        let copy =
            |matrix, columns, block: &mut [f32]| self.unpack((matrix, columns), (block, BLOCK));
        self.derived("partial", || {
            Self::new(self.isa, self.sizes, (Rows::Scattered, Precision::Full), copy)
        })
    }

    /// Matrix number `index`, and those after it, which a product fetches ahead.
    fn matrices_from(&self, index: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.floats)[index * self.form.length()..]
    }

    /// Gives back some `columns` of a matrix, as rows that are `pitch` apart.
    pub(crate) fn unpack(
        &self,
        (matrix, mut columns): (usize, Range<usize>),
        (target, pitch): (&mut [f32], usize),
    ) {
        let (floats, origin) = (self.matrices_from(matrix), columns.start);
        let width = match self.form {
            Form::Plain(Packing { width, .. }) | Form::Crossed(Format { width, .. }) => width,
            Form::Thin { .. } => BLOCK,
        };
        while !columns.is_empty() {
            let part = columns.start..columns.end.min((columns.start + 1).next_multiple_of(width));
            // With no depth, there is nothing to write to.
            let target = (target.get_mut(part.start - origin..).unwrap_or_default(), pitch);
            columns.start = part.end;
            match &self.form {
                Form::Plain(packing) => packing.unpack(floats, part, target),
                Form::Crossed(format) => format.unpack(floats, part, target),
                &Form::Thin { depth, .. } => {
                    let from = Grid::dense(depth).transposed().at(0, part.start);
                    copy_rectangle(
                        (floats, from),
                        (target.0, Grid::dense(pitch)),
                        depth,
                        part.len(),
                    );
                }
            }
        }
    }

    /// Plans a product with rows that start at the elements of `starts`, and are made of `runs`.
    pub(crate) fn times(self: &Arc<Self>, starts: Nest, runs: &[Run]) -> PackedProduct {
        let method = match self.form {
            Form::Plain(packing) => {
                Method::Plain(Product::new(self.isa, packing, starts, runs.iter().copied()))
            }
            Form::Crossed(format) => {
                Method::Crossed(CrossedProduct::new(self.isa, format, starts, runs))
            }
            Form::Thin { depth, columns } => {
                Method::Thin(ThinProduct::new(self.isa, [depth, columns], starts, runs))
            }
        };
        PackedProduct { right: Arc::clone(self), method }
    }
}

enum Method {
    Plain(Product),
    Crossed(CrossedProduct),
    Thin(ThinProduct),
}

/// A product of known sizes with one of the matrices of a [`Packed`].
pub(crate) struct PackedProduct {
    right: Arc<Packed>,
    method: Method,
}

impl PackedProduct {
    /// Shares the product between the threads. The task runs it `repeats` times.
    pub(crate) fn threaded(self, resize: &mut Resize<'_>, repeats: usize) -> Self {
        let method = match self.method {
            Method::Plain(product) => Method::Plain(product.threaded(resize, repeats)),
            Method::Crossed(product) => Method::Crossed(product.threaded(resize, repeats)),
            Method::Thin(product) => Method::Thin(product.threaded(resize, repeats)),
        };
        Self { method, ..self }
    }

    /// The floats of workspace that [`run`](Self::run) takes, in whole vectors.
    pub(crate) fn workspace(&self) -> usize {
        match &self.method {
            Method::Plain(_) | Method::Thin(_) => 0,
            Method::Crossed(product) => product.workspace(),
        }
    }

    /// As [`Product::run`], with matrix number `matrix` on the right.
    pub(crate) fn run(
        &self,
        (stream, workspace): (&dyn Stream, &mut [f32]),
        (left, matrix, start): (&[f32], usize, Start<'_>),
        result: Matrix<'_>,
        tail: (&Tail<'_>, (usize, usize)),
    ) {
        let operands = (left, self.right.matrices_from(matrix), start);
        match &self.method {
            Method::Plain(product) => product.run(stream, operands, result, tail),
            Method::Thin(product) => product.run(stream, operands, result, tail),
            Method::Crossed(product) => product.run((stream, workspace), operands, result, tail),
        }
    }

    /// Multiplies by each of `matrices` on this thread, and sets the results side by side. The rows
    /// for a matrix start `step` floats after those for the one before.
    pub(crate) fn run_each(
        &self,
        workspace: &mut [f32],
        (left, step): (&[f32], usize),
        matrices: Range<usize>,
        mut result: Matrix<'_>,
    ) {
        let (rows, columns) = (result.rows(), self.right.sizes[2]);
        if let Method::Plain(product) = &self.method
            && rows <= STRIP_ROWS
        {
            return product.run_each((left, step, self.right.matrices_from(0)), matrices, result);
        }
        for (index, matrix) in matrices.enumerate() {
            let part = result.part(0..rows, index * columns..(index + 1) * columns);
            let operands = (&left[matrix * step..], matrix, Start::Zero);
            self.run((&SerialStream, workspace), operands, part, (&Tail::default(), (0, 0)));
        }
    }
}
