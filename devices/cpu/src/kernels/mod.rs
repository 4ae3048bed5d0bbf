//! The kernels of the operators that are not elementwise, by family.

mod attention;
mod conv;
mod conv_transpose;
mod depthwise;
mod extremes;
mod fourier;
mod index;
mod lanes;
mod matmul;
mod movement;
mod narrow_groups;
mod normalize;
mod plain;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod resample;
mod scatter;
mod select;
mod softmax;
mod top_k;
mod window;
mod winograd;

use stepwell_components::op::{Op, Operator};
use stepwell_components::{Result, bail};
use stepwell_graph::ops::{Conv, ConvTranspose, Fused, MatMul, Normalize};
use stepwell_graph::{Backend, KernelRequest};

use crate::head::{self, Head};
use crate::{InstructionSet, quantized};

/// The kernel that resizes with `$plan::<T>(resize, $op)`, where `T` is the type of input 0.
macro_rules! typed_kernel {
    ($request:expr, $op:expr, $plan:ident) => {
        stepwell_components::with_element!($request.dtypes[0], T => {
            KernelMod::from_fn(move |resize| $plan::<T>(resize, $op))
        })
    };
}
use typed_kernel;

pub(crate) fn register(backend: &mut Backend, isa: InstructionSet) {
    movement::register(backend);
    index::register(backend);
    scatter::register(backend);
    select::register(backend);
    fourier::register(backend);
    pool::register(backend, isa);
    reduce::register(backend, isa);
    backend
        .add_kernel(random::kernel)
        .add_kernel(move |op, request| attention::kernel(isa, op, request))
        .add_kernel(move |op, request| softmax::kernel(isa, op, request))
        .add_kernel(move |op, request| recurrent::kernel(isa, op, request))
        .add_kernel(move |op, request| resample::kernel(isa, op, request))
        .add_kernel(top_k::kernel)
        .add_kernel(move |op: &Fused, request| {
            let (dtypes, constants) =
                (&request.dtypes[..op.head_inputs], &request.constants[..op.head_inputs]);
            let head = make_head(isa, &op.head, &KernelRequest { dtypes, constants, ..*request })?;
            Ok(head::fused_kernel(isa, head, op))
        });
    add_head::<MatMul>(backend, isa);
    add_head::<Conv>(backend, isa);
    add_head::<ConvTranspose>(backend, isa);
    add_head::<Normalize>(backend, isa);
    plain::register(backend);
}

/// Whether the kernel of `op` can apply a chain to its result.
pub(crate) fn takes_tail(op: &Op) -> bool {
    op.is::<MatMul>()
        || op.is::<Conv>()
        || op.is::<ConvTranspose>()
        || op.is::<Normalize>()
        || quantized::is_head(op)
}

fn add_head<T: Operator + Clone>(backend: &mut Backend, isa: InstructionSet) {
    backend.add_kernel(move |op: &T, request| {
        Ok(head::kernel(make_head(isa, &op.clone().into(), request)?))
    });
}

fn make_head(isa: InstructionSet, op: &Op, request: &KernelRequest<'_>) -> Result<Box<dyn Head>> {
    if let Some(head) = quantized::head(isa, op, request) {
        return head;
    }
    head::require_f32(request)?;
    if op.is::<MatMul>() {
        matmul::head(isa, request)
    } else if let Some(op) = op.downcast() {
        match request.constants[1]
            .is_some_and(|weights| narrow_groups::suits(isa, op, weights.shape()))
        {
            true => narrow_groups::head(isa, op, request),
            false => conv::head(isa, op, request),
        }
    } else if let Some(op) = op.downcast() {
        conv_transpose::head(isa, op, request)
    } else if let Some(op) = op.downcast() {
        Ok(normalize::head(isa, op))
    } else {
        bail!(Unsupported, "the CPU cannot fuse a chain with it")
    }
}
