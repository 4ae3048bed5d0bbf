//! Products with weights of 2, 4 or 8 bits that are scaled block by block. The weights stay that
//! narrow in memory.

mod floats;
mod integers;
mod weights;

use stepwell_components::kernel::Resize;
use stepwell_components::{Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::BlockMatMul;

use self::weights::Weights;
use crate::InstructionSet;
use crate::head::{Head, Launch, Plan};
use crate::matrix::Matrix;
use crate::nest::in_order;
use crate::simd::{Floats, MAX_LANES, Simd, SimdBase, read, write};

struct BlockHead {
    isa: InstructionSet,
    weights: Weights,
}

pub(super) fn head(
    isa: InstructionSet,
    &op: &BlockMatMul,
    request: &KernelRequest<'_>,
) -> Result<Box<dyn Head>> {
    Ok(Box::new(BlockHead { isa, weights: Weights::new(op, isa.panel_width(), request)? }))
}

impl Head for BlockHead {
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan> {
        let (columns, weights) = (shape[shape.len() - 1], self.weights.clone());
        let size = (elements(shape) / columns, columns);
        let plan = if weights.op.rounds_input { integers::plan } else { floats::plan };
        let (workspace, run) = plan(self.isa, resize, weights, size);
        Ok(Plan { order: in_order(shape.len()), row_axes: 1, workspace, run })
    }
}

/// The floats of workspace, and the task.
type Task = (usize, Box<dyn Fn(Launch<'_>) + Send + Sync>);

/// Writes a tile to `result` from row `top` on, but for the columns that it lacks.
#[inline(always)]
fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: [[Floats<S>; VECTORS]; ROWS],
    result: &mut Matrix<'_>,
    top: usize,
) {
    let (lanes, columns) = (Floats::<S>::LEN, result.columns());
    // Through memory, so that no index into the sums is left open.
    let mut spilled = [[[0.0; MAX_LANES]; VECTORS]; ROWS];
    for (vector, sum) in spilled.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        write(simd, *sum, vector, 0, lanes);
    }
    for (row, vectors) in (top..).zip(&spilled) {
        for (at, vector) in (0..columns).step_by(lanes).zip(vectors) {
            write(simd, read(simd, vector, 0, lanes), result.row(row), at, columns - at);
        }
    }
}
