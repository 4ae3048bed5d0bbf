//! The kernel of elementwise `f32` operators and chains of them.

use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;
use stepwell_components::device::Stream;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::TensorInfo;
use stepwell_components::{Dims, Layout, Result, elements};
use stepwell_graph::ops::rules::broadcast_strides;
use stepwell_graph::ops::{Chain, Link};

use super::program::{Operand, Program};
use super::routines;
use crate::InstructionSet;
use crate::matrix::Matrix;
use crate::nest::{Nest, result_order};

/// Blocks start at multiples of this many elements, so that no two share a cache line.
const GRAIN: usize = 64;

/// One value for each input of a chain, on the stack.
pub(crate) type PerInput<T> = SmallVec<T, 20>;

const _: () = assert!(Chain::MAX_INPUTS <= 20);

/// Up to this many elements, calls and planning cost more than the arithmetic.
const TINY: usize = 2048;

pub(super) fn kernel(isa: InstructionSet, chain: &Chain) -> KernelMod {
    let program = Arc::new(Program::new(isa, chain));
    KernelMod::from_fn(move |resize| launch_strided(resize, Arc::clone(&program)))
}

/// The kernel of one operator, whose `link` reads the inputs in order.
pub(super) fn single_kernel(isa: InstructionSet, link: Link) -> KernelMod {
    let flat = routines::select(&link).flat;
    // Tiny kernels never need it, and should not pay for it at load.
    let program = LazyLock::new(move || Arc::new(Program::new(isa, &Chain(vec![link]))));
    KernelMod::from_fn(move |resize| {
        let count = elements(resize.output(0).shape);
        let is_flat = |input: &TensorInfo<'_>| {
            input.layout.is_dense() && [count, 1].contains(&elements(input.shape))
        };
        let Some(flat) = flat.filter(|_| count <= TINY && resize.inputs().iter().all(is_flat))
        else {
            return launch_strided(resize, Arc::clone(&program));
        };
        // The planner takes an input over only if it is as large as the output.
        (0..resize.inputs().len()).for_each(|input| resize.may_overwrite(input));
        resize.report(5 + count / 16);
        flat(isa, &link, resize)
    })
}

fn launch_strided(resize: &mut Resize<'_>, program: Arc<Program>) -> Result {
    let (walk, count) = (Walk::new(resize, &program, None, 0), resize.inputs().len());
    resize.launch(move |io| {
        let inputs: PerInput<_> = (0..count).map(|index| io.source(index)).collect();
        walk.run(&program, io.stream(), &inputs, io.output());
        Ok(())
    })
}

/// Takes input `index` in a layout whose innermost axis, when it is broadcast to `shape` and
/// walked in `order`, has stride 0 or 1. Returns its strides over `shape`.
pub(crate) fn align_operand(
    resize: &mut Resize<'_>,
    index: usize,
    shape: &[usize],
    order: &[usize],
) -> Dims {
    let input = resize.accept(index);
    let strides = broadcast_strides(input.shape, &input.strides(), shape.len());
    if order.iter().rfind(|&&axis| shape[axis] > 1).is_none_or(|&innermost| strides[innermost] <= 1)
    {
        return strides;
    }
    let own_axes: Dims =
        order.iter().filter_map(|axis| axis.checked_sub(shape.len() - input.shape.len())).collect();
    let layout = Layout::packed(input.shape, &own_axes);
    let strides = broadcast_strides(input.shape, &layout.strides(input.shape), shape.len());
    resize.require(index, layout);
    strides
}

/// How a chain passes over its operands.
pub(crate) struct Walk {
    nest: Nest,
    blocks: usize,
}

impl Walk {
    /// The chain reads the kernel's inputs from number `first_input` on. If the kernel computes
    /// one more to put ahead of them, `leading` has the order to walk in and that one's strides.
    pub(crate) fn new(
        resize: &mut Resize<'_>,
        program: &Program,
        leading: Option<(Dims, Dims)>,
        first_input: usize,
    ) -> Self {
        let (shape, inputs) = (resize.output(0).shape, resize.inputs());
        let in_place = leading.is_none();
        let (order, leading) = match leading {
            Some((order, strides)) => (order, Some(strides)),
            None => (result_order(shape, inputs), None),
        };
        let layout = Layout::packed(shape, &order);
        let mut strides: SmallVec<Dims, 4> = leading.into_iter().collect();
        for (index, input) in inputs.iter().enumerate().skip(first_input) {
            strides.push(align_operand(resize, index, shape, &order));
            if in_place && input.shape == shape && *input.layout == layout {
                resize.may_overwrite(index);
            }
        }
        resize.set_layout(0, layout);
        let count = elements(shape);
        Self {
            nest: Nest::new(shape, &order, &strides),
            blocks: resize.split(program.nanos(count), count / GRAIN),
        }
    }

    /// An input of `None` lies in `output`.
    pub(crate) fn run(
        &self,
        program: &Program,
        stream: &dyn Stream,
        inputs: &[Option<&[f32]>],
        output: &mut [f32],
    ) {
        let nest = &self.nest;
        stream.for_each_run(self.blocks, output, GRAIN, |grain, output| {
            let start = grain * GRAIN;
            nest.for_each_patch(start..start + output.len(), |first, rows, columns| {
                let operands = inputs.iter().enumerate().map(|(index, input)| Operand {
                    data: input.map(|data| &data[nest.offset(index, first)..]),
                    stride: nest.row_stride(index),
                    repeats: nest.column_stride(index) == 0,
                });
                let mut result = Matrix::new(&mut output[first - start..], rows, columns);
                program.apply(&mut result, &operands.collect::<PerInput<_>>());
            });
        });
    }
}
