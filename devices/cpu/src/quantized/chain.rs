//! A chain between quantised tensors. Its real numbers never leave the first-level cache.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::task::Io;
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::ops::{Coding, QuantizedChain};

use super::convert::{decode, encode};
use crate::InstructionSet;
use crate::elementwise::chain::align_operand;
use crate::elementwise::program::{Operand, Program};
use crate::matrix::Matrix;
use crate::nest::{Grid, Nest, result_order, tiles};
use crate::parts::for_each_part;

/// The elements that are converted at a time.
const TILE: usize = 2048;

struct Kernel {
    isa: InstructionSet,
    program: Program,
    op: QuantizedChain,
}

pub(super) fn kernel(isa: InstructionSet, op: &QuantizedChain) -> KernelMod {
    let kernel = Arc::new(Kernel { isa, program: Program::new(isa, &op.chain), op: op.clone() });
    KernelMod::from_fn(move |resize| plan(Arc::clone(&kernel), resize))
}

fn plan(kernel: Arc<Kernel>, resize: &mut Resize<'_>) -> Result {
    let (shape, size) = (resize.output(0).shape, resize.output(0).dtype.size());
    let (order, count, inputs) =
        (result_order(shape, resize.inputs()), elements(shape), resize.inputs().len());
    resize.set_layout(0, Layout::packed(shape, &order));
    let strides: SmallVec<Dims, 3> =
        (0..inputs).map(|index| align_operand(resize, index, shape, &order)).collect();
    let nest = Nest::new(shape, &order, &strides);
    let blocks = resize.split(kernel.program.nanos(count) + count / 8, count / TILE);
    let (share, room) = (count.div_ceil(blocks).next_multiple_of(TILE), (inputs + 1) * TILE);
    resize.workspace::<f32>(blocks * room)?;
    resize.launch(move |io| {
        let parts = io.output::<u8>().chunks_mut(share * size).zip(io.workspace().chunks_mut(room));
        let io = &*io;
        for_each_part(io.stream(), parts.enumerate(), |(block, (output, scratch))| {
            let start = block * share;
            nest.for_each_patch(start..start + output.len() / size, |first, rows, columns| {
                for [top, left, height, width] in tiles(rows, columns, TILE) {
                    let to = &mut output[(first - start + top * columns + left) * size..];
                    let grid = |index| nest.grid(index, first).at(top, left);
                    kernel.run(
                        io,
                        grid,
                        (height, width),
                        scratch,
                        &mut to[..height * width * size],
                    );
                }
            });
        });
        Ok(())
    })
}

impl Kernel {
    /// Computes one tile, which `grid` finds in each input.
    fn run(
        &self,
        io: &Io<'_>,
        grid: impl Fn(usize) -> Grid,
        (rows, columns): (usize, usize),
        scratch: &mut [f32],
        output: &mut [u8],
    ) {
        let (result, scratch) = scratch.split_at_mut(TILE);
        let mut operands = [Operand::default(); QuantizedChain::MAX_INPUTS];
        for (index, (coding, tile)) in
            self.op.inputs.iter().zip(scratch.chunks_mut(TILE)).enumerate()
        {
            let Grid { first, down, across } = grid(index);
            let (repeats, width) = (across == 0, if across == 0 { 1 } else { columns });
            let (data, stride) = match *coding {
                None => (&io.input::<f32>(index)[first..], down),
                Some(coding) if down == 0 || down == width || rows == 1 => {
                    let length = if down == 0 { width } else { rows * width };
                    self.decode(coding, &io.input(index)[first..], &mut tile[..length]);
                    (&*tile, down.min(width))
                }
                Some(coding) => {
                    for (row, reals) in tile.chunks_mut(width).take(rows).enumerate() {
                        self.decode(coding, &io.input(index)[first + row * down..], reals);
                    }
                    (&*tile, width)
                }
            };
            operands[index] = Operand { data: Some(data), stride, repeats };
        }
        let operands = &operands[..self.op.inputs.len()];
        let Some(Coding { is_signed, scale, zero }) = self.op.result else {
            return self
                .program
                .apply(&mut Matrix::new(cast_slice_mut(output), rows, columns), operands);
        };
        self.program.apply(&mut Matrix::new(result, rows, columns), operands);
        match is_signed {
            true => encode(
                self.isa,
                result,
                cast_slice_mut(output),
                (scale, zero as i8),
                [-128.0, 127.0],
            ),
            false => encode(self.isa, result, output, (scale, zero), [0.0, 255.0]),
        }
    }

    fn decode(&self, Coding { is_signed, scale, zero }: Coding, codes: &[u8], reals: &mut [f32]) {
        match is_signed {
            true => decode(self.isa, cast_slice(codes), reals, (scale, zero as i8)),
            false => decode(self.isa, codes, reals, (scale, zero)),
        }
    }
}
