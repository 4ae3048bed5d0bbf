//! An operator whose resize and launch cost what the benchmark asks for, as those of a device
//! that searches for a variant would.

use std::hint::black_box;

use stepwell::extend::{DTypes, KernelMod, Operator, Shapes, TensorInfo};
use stepwell::ops::{Binary, rules};
use stepwell::{DType, Engine, Graph, Result};

use crate::graphs::around;

/// Adds to its input a number that takes some rounds of work to find at resize, and some more at
/// launch. A round takes about a nanosecond, and uses one thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weighted {
    /// The rounds at resize.
    pub resize: usize,
    /// The rounds at launch.
    pub launch: usize,
}

impl Operator for Weighted {
    fn name(&self) -> &str {
        "Weighted"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        rules::arity(inputs, 1..=1)?;
        rules::one(rules::exact_type(inputs[0], DType::F32)?)
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        rules::give(outputs, inputs[0].shape)
    }
}

fn work(rounds: usize, start: u64) -> u64 {
    (0..rounds).fold(black_box(start), |state, _| {
        (state ^ state >> 29).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    })
}

/// Registers the kernel of [`Weighted`].
pub fn plugin(engine: &mut Engine) {
    engine.backend("cpu").add_kernel(|&op: &Weighted, _| {
        Ok(KernelMod::from_fn(move |resize| {
            let found = work(op.resize, resize.input(0).shape[0] as u64);
            resize.report(op.launch);
            resize.launch(move |io| {
                let added = (work(op.launch, found) % 100) as f32 / 7.0;
                io.output::<f32>()
                    .iter_mut()
                    .zip(io.input::<f32>(0))
                    .for_each(|(y, x)| *y = x + added);
                Ok(())
            })
        }))
    });
}

/// The sum of some chains, each of `length` kernels.
pub fn branches(count: usize, length: usize, op: Weighted) -> Result<Graph> {
    around(|builder, x| {
        let ends =
            (0..count).map(|_| (0..length).try_fold(x, |value, _| builder.apply(op, &[value])));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        ends[1..].iter().try_fold(ends[0], |sum, &end| builder.apply(Binary::Add, &[sum, end]))
    })
}
