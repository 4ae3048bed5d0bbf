//! One vector routine for each elementwise `f32` operator, over a rectangle of elements.
#![expect(unsafe_code, reason = "an operand may be the result itself, so these take raw pointers")]

use stepwell_graph::ops::{Binary, Link, Unary};

use super::scalar::Number;
use crate::InstructionSet;
use crate::simd::{Floats, Select, Simd, SimdBase, SimdFloat};
use crate::simd::{dispatch, for_each_vector, load, math, splat, store};

/// An operand: rows that are `stride` apart, each contiguous or else one value repeated.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub first: *const f32,
    pub stride: usize,
    pub repeats: bool,
}

/// What a routine works on.
pub(super) struct Patch {
    pub rows: usize,
    pub columns: usize,
    pub result: *mut f32,
    pub stride: usize,
    pub operands: [Plane; 2],
}

/// # Safety
/// The patch's result must be writable and its operands readable, for all its rows and columns.
/// An operand may overlap the result only by being exactly the same rectangle.
pub(super) type Routine = unsafe fn(InstructionSet, &Link, &Patch);

/// # Safety
/// As for [`Routine`].
#[inline(always)]
unsafe fn map<S: Simd>(simd: S, patch: &Patch, function: impl Fn(Floats<S>) -> Floats<S>) {
    let &Patch { rows, columns, result, stride, operands: [x, _] } = patch;
    for row in 0..rows {
        // SAFETY: every access is within `columns` of the start of a row of the patch.
        unsafe {
            let (to, from) = (result.add(row * stride), x.first.add(row * x.stride));
            if x.repeats {
                let value = function(splat(simd, *from));
                for_each_vector!(S, columns, |at, count| { store(simd, value, to.add(at), count) });
            } else {
                for_each_vector!(S, columns, |at, count| {
                    store(simd, function(load(simd, from.add(at), count)), to.add(at), count);
                });
            }
        }
    }
}

/// # Safety
/// As for [`Routine`].
#[inline(always)]
unsafe fn zip<S: Simd>(
    simd: S,
    patch: &Patch,
    function: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
) {
    let &Patch { rows, columns, result, stride, operands: [a, b] } = patch;
    macro_rules! rows {
        ($a_repeats:literal, $b_repeats:literal) => {
            for row in 0..rows {
                // SAFETY: every access is within `columns` of the start of a row of the patch.
                unsafe {
                    let to = result.add(row * stride);
                    let (a, b) = (a.first.add(row * a.stride), b.first.add(row * b.stride));
                    for_each_vector!(S, columns, |at, count| {
                        let a =
                            if $a_repeats { splat(simd, *a) } else { load(simd, a.add(at), count) };
                        let b =
                            if $b_repeats { splat(simd, *b) } else { load(simd, b.add(at), count) };
                        store(simd, function(a, b), to.add(at), count);
                    });
                }
            }
        };
    }
    match (a.repeats, b.repeats) {
        (false, false) => rows!(false, false),
        (false, true) => rows!(false, true),
        (true, false) => rows!(true, false),
        (true, true) => rows!(true, true),
    }
}

/// The routine of operators that have no vector form.
///
/// # Safety
/// As for [`Routine`].
unsafe fn by_element(_: InstructionSet, link: &Link, patch: &Patch) {
    for (row, column) in
        (0..patch.rows).flat_map(|row| (0..patch.columns).map(move |column| (row, column)))
    {
        let offset = |plane: &Plane| row * plane.stride + if plane.repeats { 0 } else { column };
        // SAFETY: the element is in the patch.
        unsafe {
            let [a, b] = patch.operands.map(|plane| *plane.first.add(offset(&plane)));
            *patch.result.add(row * patch.stride + column) = match *link {
                Link::Unary(op, _) => f32::unary(op, a),
                Link::Binary(op, ..) => f32::binary(op, a, b).unwrap_or(f32::NAN),
            };
        }
    }
}

/// The routine for `link`, and its rough cost in cycles a vector.
pub(super) fn select(link: &Link) -> (Routine, usize) {
    macro_rules! routine {
        ($cost:literal, $walk:ident, $pattern:pat, |$simd:ident, $($x:ident),+| $body:expr) => {{
            unsafe fn routine(isa: InstructionSet, link: &Link, patch: &Patch) {
                #[inline(always)]
                unsafe fn generic<S: Simd>($simd: S, link: &Link, patch: &Patch) {
                    #[allow(irrefutable_let_patterns, reason = "most operators have no attributes")]
                    if let $pattern = *link {
                        // SAFETY: the caller keeps the contract of `Routine`.
                        unsafe { $walk($simd, patch, #[inline(always)] |$($x),+| $body) }
                    }
                }
                // SAFETY: as above.
                dispatch!(isa, simd => unsafe { generic(simd, link, patch) })
            }
            (routine as Routine, $cost)
        }};
    }
    match *link {
        Link::Unary(op, _) => match op {
            Unary::Abs => routine!(1, map, _, |simd, x| x.abs()),
            Unary::Neg => routine!(1, map, _, |simd, x| -x),
            Unary::Relu => routine!(1, map, _, |simd, x| math::relu(simd, x)),
            Unary::Square => routine!(1, map, _, |simd, x| x * x),
            Unary::Floor => routine!(1, map, _, |simd, x| x.floor()),
            Unary::Ceil => routine!(1, map, _, |simd, x| x.ceil()),
            Unary::Round => routine!(1, map, _, |simd, x| x.round_ties_even()),
            Unary::Sqrt => routine!(5, map, _, |simd, x| x.sqrt()),
            Unary::Reciprocal => routine!(3, map, _, |simd, x| splat(simd, 1.0) / x),
            Unary::Exp => routine!(7, map, _, |simd, x| math::exp(simd, x)),
            Unary::Sigmoid => routine!(9, map, _, |simd, x| math::sigmoid(simd, x)),
            Unary::Silu => routine!(9, map, _, |simd, x| math::gated(simd, x, x)),
            Unary::Tanh => routine!(13, map, _, |simd, x| math::tanh(simd, x)),
            Unary::Erf => routine!(13, map, _, |simd, x| math::erf(simd, x)),
            Unary::Gelu => routine!(9, map, _, |simd, x| math::gelu(simd, x)),
            Unary::GeluTanh => routine!(11, map, _, |simd, x| math::gelu_tanh(simd, x)),
            Unary::LeakyRelu(_) => {
                routine!(1, map, Link::Unary(Unary::LeakyRelu(slope), _), |simd, x| {
                    x.simd_lt(0.0).select(x * slope, x)
                })
            }
            Unary::HardSigmoid(..) => {
                routine!(2, map, Link::Unary(Unary::HardSigmoid(alpha, beta), _), |simd, x| {
                    math::min::<S>(math::relu(simd, x.mul_add(alpha, beta)), splat(simd, 1.0))
                })
            }
            Unary::Sign | Unary::Softplus | Unary::Log | Unary::Sin | Unary::Cos => {
                (by_element, 400)
            }
        },
        Link::Binary(op, ..) => match op {
            Binary::Add => routine!(1, zip, _, |simd, a, b| a + b),
            Binary::Sub => routine!(1, zip, _, |simd, a, b| a - b),
            Binary::Mul => routine!(1, zip, _, |simd, a, b| a * b),
            Binary::Div => routine!(3, zip, _, |simd, a, b| a / b),
            Binary::Max => routine!(1, zip, _, |simd, a, b| math::max::<S>(a, b)),
            Binary::Min => routine!(1, zip, _, |simd, a, b| math::min::<S>(a, b)),
            Binary::Pow | Binary::Mod | Binary::Fmod => (by_element, 800),
        },
    }
}
