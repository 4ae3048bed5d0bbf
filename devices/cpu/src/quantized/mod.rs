//! The kernels of quantised models.

mod blocks;
mod bytes;
mod chain;
mod convert;
mod gguf;
mod tiling;

use stepwell_components::Result;
use stepwell_components::op::Op;
use stepwell_graph::ops::{BlockMatMul, DecodeGguf, IntegerProduct};
use stepwell_graph::{Backend, KernelRequest};

use crate::InstructionSet;
use crate::head::{self, Head};

pub(crate) fn register(backend: &mut Backend, isa: InstructionSet) {
    convert::register(backend, isa);
    backend
        .add_kernel(|op: &DecodeGguf, _| Ok(gguf::kernel(op.format)))
        .add_kernel(move |op, _| Ok(chain::kernel(isa, op)))
        .add_kernel(move |op, request| bytes::kernel(isa, op, request))
        .add_kernel(move |op, request| Ok(head::kernel(blocks::head(isa, op, request)?)));
}

/// Whether `op` is a product that can take a tail, when its result is `f32`.
pub(crate) fn is_head(op: &Op) -> bool {
    op.is::<IntegerProduct>() || op.is::<BlockMatMul>()
}

/// The head of such an operator.
pub(crate) fn head(
    isa: InstructionSet,
    op: &Op,
    request: &KernelRequest<'_>,
) -> Option<Result<Box<dyn Head>>> {
    let bytes = op.downcast().map(|op| bytes::head(isa, op, request));
    bytes.or_else(|| op.downcast().map(|op| blocks::head(isa, op, request)))
}
