//! Elementwise kernels: chains of vector routines for `f32`, and scalar loops for other types.

mod casts;
pub(crate) mod chain;
mod narrow;
pub(crate) mod program;
mod routines;
pub(crate) mod scalar;
mod typed;

use stepwell_components::{DType, Rounding};
use stepwell_graph::Backend;
use stepwell_graph::ops::{
    Binary, BitCast, Cast, Chain, Compare, Link, Narrow, Term, Unary, Where,
};

use crate::InstructionSet;
use crate::head::require_f32;

pub(crate) fn register(backend: &mut Backend, isa: InstructionSet) {
    let (a, b) = (Term::Input(0), Term::Input(1));
    backend
        .add_kernel(move |op: &Chain, request| {
            require_f32(request).map(|()| chain::kernel(isa, op))
        })
        .add_kernel(move |&op: &Unary, request| match request.dtypes[0] {
            DType::F32 => Ok(chain::single_kernel(isa, Link::Unary(op, a))),
            dtype => Ok(typed::unary(op, dtype)),
        })
        .add_kernel(move |&op: &Binary, request| match request.dtypes[0] {
            DType::F32 => Ok(chain::single_kernel(isa, Link::Binary(op, a, b))),
            dtype => Ok(typed::binary(op, dtype)),
        })
        .add_kernel(|&op: &Compare, request| Ok(typed::compare(op, request.dtypes[0])))
        .add_kernel(|_: &Where, request| Ok(typed::select(request.dtypes[1])))
        .add_kernel(|&BitCast(to): &BitCast, _| Ok(typed::bit_cast(to)))
        .add_kernel(|&op: &Narrow, request| narrow::cast(request.dtypes[0], op))
        .add_kernel(|&Cast(to): &Cast, request| match request.dtypes[0] {
            from if from.is_narrow() || to.is_narrow() => {
                narrow::cast(from, Narrow { to, saturate: true, rounding: Rounding::Up })
            }
            from => Ok(typed::cast(from, to)),
        });
}
