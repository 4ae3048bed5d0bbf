//! One vector routine for each elementwise `f32` operator, over a rectangle of elements.
#![expect(unsafe_code, reason = "an operand may be the result itself, so these take raw pointers")]

use stepwell_components::Result;
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::{Binary, Link, Unary};

use super::scalar::Number;
use crate::InstructionSet;
use crate::simd::{Floats, Select, Simd, SimdBase, SimdFloat};
use crate::simd::{at_most, dispatch, for_each_vector, load, math, splat, store, with_token};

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
    pub operands: [Plane; 3],
}

/// # Safety
/// The patch's result must be writable and its operands readable, for all its rows and columns.
/// An operand may overlap the result only by being exactly the same rectangle.
pub(super) type Routine = unsafe fn(InstructionSet, &Link, &Patch);

/// # Safety
/// As for [`Routine`].
#[inline(always)]
unsafe fn map<S: Simd>(simd: S, patch: &Patch, function: impl Fn(Floats<S>) -> Floats<S>) {
    let &Patch { rows, columns, result, stride, operands: [x, ..] } = patch;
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

/// Fills `$patch` with `$function` of the planes, in a loop of its own for each choice of those
/// that repeat. The function that it stands in must have the contract of a [`Routine`].
macro_rules! by_repeats {
    ($S:ty, $simd:ident, $patch:ident, $function:expr, [$next:ident $(, $rest:ident)*] $($known:tt)*) => {
        if $next.repeats {
            by_repeats!($S, $simd, $patch, $function, [$($rest),*] $($known)* $next true)
        } else {
            by_repeats!($S, $simd, $patch, $function, [$($rest),*] $($known)* $next false)
        }
    };
    ($S:ty, $simd:ident, $patch:ident, $function:expr, [] $($plane:ident $repeats:literal)+) => {{
        let &Patch { rows, columns, result, stride, .. } = $patch;
        for row in 0..rows {
            // SAFETY: every access is within `columns` of the start of a row of the patch.
            unsafe {
                let to = result.add(row * stride);
                $(let $plane = $plane.first.add(row * $plane.stride);)+
                for_each_vector!($S, columns, |at, count| {
                    $(let $plane = if $repeats { splat($simd, *$plane) } else { load($simd, $plane.add(at), count) };)+
                    store($simd, $function($($plane),+), to.add(at), count);
                });
            }
        }
    }};
}

/// # Safety
/// As for [`Routine`].
#[inline(always)]
unsafe fn zip<S: Simd>(
    simd: S,
    patch: &Patch,
    function: impl Fn(Floats<S>, Floats<S>) -> Floats<S>,
) {
    let [a, b, _] = patch.operands;
    by_repeats!(S, simd, patch, function, [a, b]);
}

/// The routine of a product and the sum after it. It rounds twice, as the two would.
///
/// # Safety
/// As for [`Routine`].
pub(super) unsafe fn multiply_add(isa: InstructionSet, _: &Link, patch: &Patch) {
    #[inline(always)]
    unsafe fn on_patch<S: Simd>(simd: S, patch: &Patch) {
        let [a, b, c] = patch.operands;
        by_repeats!(S, simd, patch, a_times_b_plus_c::<S>, [a, b, c]);
    }
    #[inline(always)]
    fn a_times_b_plus_c<S: Simd>(a: Floats<S>, b: Floats<S>, c: Floats<S>) -> Floats<S> {
        a * b + c
    }
    // SAFETY: the caller keeps the contract of `Routine`.
    dispatch!(isa, simd => unsafe { on_patch(simd, patch) })
}

/// The routine of operators that have no vector form.
///
/// # Safety
/// As for [`Routine`].
unsafe fn by_element(_: InstructionSet, link: &Link, patch: &Patch) {
    for row in 0..patch.rows {
        // SAFETY: every access is within `columns` of the start of a row of the patch.
        unsafe {
            let to = patch.result.add(row * patch.stride);
            let [a, b, _] = patch
                .operands
                .map(|plane| (plane.first.add(row * plane.stride), usize::from(!plane.repeats)));
            for column in 0..patch.columns {
                let (a, b) = (*a.0.add(column * a.1), *b.0.add(column * b.1));
                *to.add(column) = match *link {
                    Link::Binary(Binary::Pow, ..) => a.powf(b),
                    Link::Binary(op, ..) => f32::binary(op, a, b).unwrap_or(f32::NAN),
                    Link::Unary(op, _) => f32::unary(op, a),
                };
            }
        }
    }
}

/// Sets a task that applies `function` to input 0 and input `SECOND`, each as long as the output
/// or one value. It is one function with nothing to look up, because a tiny kernel is mostly calls.
#[inline(always)]
fn launch_flat<S: Simd, const SECOND: usize>(
    simd: S,
    resize: &mut Resize<'_>,
    function: impl Fn(Floats<S>, Floats<S>) -> Floats<S> + Copy + Send + Sync + 'static,
) -> Result {
    resize.launch(move |io| {
        simd.vectorize(
            #[inline(always)]
            move || {
                let (operands, result) =
                    ([io.source::<f32>(0), io.source(SECOND)], io.output::<f32>());
                let (length, result) = (result.len(), result.as_mut_ptr());
                let [a, b] = operands.map(
                    #[inline(always)]
                    |operand| {
                        let (first, own) = operand.map_or((result.cast_const(), length), |data| {
                            (data.as_ptr(), data.len())
                        });
                        assert!(own == length || own == 1);
                        (first, own < length)
                    },
                );
                for_each_vector!(S, length, |at, count| {
                    // SAFETY: an operand that does not repeat has `length` floats.
                    unsafe {
                        let a =
                            if a.1 { splat(simd, *a.0) } else { load(simd, a.0.add(at), count) };
                        let b =
                            if b.1 { splat(simd, *b.0) } else { load(simd, b.0.add(at), count) };
                        store(simd, function(a, b), result.add(at), count);
                    }
                });
                Ok(())
            },
        )
    })
}

/// The ways to run one operator.
#[derive(Clone, Copy)]
pub(super) struct Routines {
    pub patch: Routine,
    /// See [`launch_flat`]. An operator with no vector form has none.
    pub flat: Option<fn(InstructionSet, &Link, &mut Resize<'_>) -> Result>,
    /// The rough cost of a vector.
    pub cycles: usize,
}

const BY_ELEMENT: Routines = Routines { patch: by_element, flat: None, cycles: 600 };

/// The routines of `link`. Each row below gives an operator's cost, its arity, a pattern that
/// binds its attributes, and its value on vectors.
pub(super) fn select(link: &Link) -> Routines {
    macro_rules! routine {
        ($cycles:literal, map, $pattern:pat, |$simd:ident, $x:ident| $body:expr) => {
            routine!(@ $cycles, map, 0, $pattern, $simd, ($x), ($x, _), $body)
        };
        ($cycles:literal, zip, $pattern:pat, |$simd:ident, $a:ident, $b:ident| $body:expr) => {
            routine!(@ $cycles, zip, 1, $pattern, $simd, ($a, $b), ($a, $b), $body)
        };
        (@ $cycles:literal, $walk:ident, $second:literal, $pattern:pat, $simd:ident,
            ($($own:pat),+), ($($both:pat),+), $body:expr) => {{
            #[allow(irrefutable_let_patterns, reason = "most operators have no attributes")]
            #[inline(always)]
            unsafe fn on_patch<S: Simd>($simd: S, link: &Link, patch: &Patch) {
                let $pattern = *link else { unreachable!() };
                // SAFETY: the caller keeps the contract of `Routine`.
                unsafe { $walk($simd, patch, #[inline(always)] |$($own),+| $body) }
            }
            #[allow(irrefutable_let_patterns, reason = "as above")]
            fn flat<S: Simd>($simd: S, link: &Link, resize: &mut Resize<'_>) -> Result {
                let $pattern = *link else { unreachable!() };
                launch_flat::<S, $second>($simd, resize, #[inline(always)] move |$($both),+| $body)
            }
            unsafe fn patch(isa: InstructionSet, link: &Link, patch: &Patch) {
                // SAFETY: the caller keeps the contract of `Routine`.
                dispatch!(isa, simd => unsafe { on_patch(simd, link, patch) })
            }
            Routines {
                patch,
                flat: Some(|isa, link, resize| with_token!(isa, simd => flat(simd, link, resize))),
                cycles: $cycles,
            }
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
                    at_most(simd, math::relu(simd, x.mul_add(alpha, beta)), 1.0)
                })
            }
            Unary::HardSwish => {
                routine!(2, map, _, |simd, x| { x * x.mul_add(1.0 / 6.0, 0.5).max(0.0).min(1.0) })
            }
            Unary::Clip(..) => {
                routine!(2, map, Link::Unary(Unary::Clip(low, high), _), |simd, x| {
                    math::min::<S>(math::max::<S>(x, splat(simd, low)), splat(simd, high))
                })
            }
            Unary::Sign => routine!(1, map, _, |simd, x| x
                .abs()
                .simd_gt(0.0)
                .select(splat(simd, 1.0).copysign(x), x.abs())),
            Unary::Log => routine!(12, map, _, |simd, x| math::log(simd, x)),
            Unary::Softplus => routine!(22, map, _, |simd, x| math::softplus(simd, x)),
            Unary::Sin => routine!(10, map, _, |simd, x| math::sine::<S, 0>(simd, x)),
            Unary::Cos => routine!(10, map, _, |simd, x| math::sine::<S, 1>(simd, x)),
            Unary::Expm1 => routine!(22, map, _, |simd, x| {
                let half = math::tanh(simd, x * 0.5);
                x.simd_lt(0.5).select((half + half) / (-half + 1.0), math::exp(simd, x) - 1.0)
            }),
            _ => BY_ELEMENT,
        },
        Link::Binary(op, ..) => match op {
            Binary::Add => routine!(1, zip, _, |simd, a, b| a + b),
            Binary::Sub => routine!(1, zip, _, |simd, a, b| a - b),
            Binary::Mul => routine!(1, zip, _, |simd, a, b| a * b),
            Binary::Div => routine!(3, zip, _, |simd, a, b| a / b),
            Binary::Max => routine!(1, zip, _, |simd, a, b| math::max::<S>(a, b)),
            Binary::Min => routine!(1, zip, _, |simd, a, b| math::min::<S>(a, b)),
            _ => BY_ELEMENT,
        },
    }
}
