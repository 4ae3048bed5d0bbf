//! Has NVRTC compile every kernel, which needs no GPU.

use std::sync::{Arc, LazyLock};

use stepwell_components::op::Op;
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::*;

use super::*;
use crate::compiler::Compiler;
use crate::source::{Source, Variant};

/// Each operator, with its inputs' types. `None` stands for the type that is being tried.
fn operators() -> Vec<(Op, Vec<Option<DType>>)> {
    use Binary::*;
    use Unary::*;
    let mut all = Vec::new();
    let mut add = |op: Op, own: usize, others: &[DType]| {
        all.push((
            op,
            std::iter::repeat_n(None, own).chain(others.iter().copied().map(Some)).collect(),
        ));
    };
    #[rustfmt::skip]
    let unary = [
        Abs, Neg, Sign, Relu, Square, LeakyRelu(0.1), HardSigmoid(0.2, 0.5), HardSwish,
        Clip(f32::NEG_INFINITY, 6.0), Sigmoid, Silu, Gelu, GeluTanh, Softplus, Tanh, Erf, Exp, Log,
        Sqrt, Reciprocal, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Expm1,
        Log1p, Floor, Ceil, Round,
    ];
    #[rustfmt::skip]
    let binary = [
        Add, Sub, Mul, Div, Pow, Mod, Fmod, Max, Min, LogAddExp, BitAnd, BitOr, BitXor, ShiftLeft,
        ShiftRight,
    ];
    unary.into_iter().for_each(|op| add(op.into(), 1, &[]));
    binary.into_iter().for_each(|op| add(op.into(), 2, &[]));
    for op in [Compare::Equal, Compare::NotEqual, Compare::Less, Compare::LessOrEqual] {
        add(op.into(), 2, &[]);
    }
    DType::ALL.iter().for_each(|&to| add(Cast(to).into(), 1, &[]));
    for reduction in
        [Reduction::Sum, Reduction::Mean, Reduction::Prod, Reduction::Max, Reduction::Min]
    {
        add(Reduce { reduction, axes: ReduceAxes::Spatial, keep_dims: true }.into(), 1, &[]);
    }
    for pooling in [Pooling::Max, Pooling::Mean, Pooling::PaddedMean, Pooling::Sum] {
        add(
            Pool { pooling, taps: vec![2], window: Window::default(), round_up: false }.into(),
            1,
            &[],
        );
    }
    let (lane, [x, y]) = (Lane::Along(-1), [0, 1].map(Term::Input));
    let tail = Chain(vec![Link::Binary(Add, x, y), Link::Unary(Gelu, Term::Result(0))]);
    let fused = |head: Op, head_inputs| Fused { head, head_inputs, tail: tail.clone() }.into();
    for flag in [false, true] {
        add(Softmax { lane, log: flag }.into(), 1, &[]);
        add(fused(Normalize { lane, center: flag, epsilon: 0.0 }.into(), 1), 2, &[]);
        add(Triangle { upper: flag }.into(), 1, &[DType::I64]);
        for last in [false, true] {
            add(ArgExtreme { largest: flag, axis: 0, keep_dims: true, last }.into(), 1, &[]);
        }
    }
    add(fused(MatMul.into(), 2), 3, &[]);
    add(fused(Conv { window: Window::default(), groups: 1 }.into(), 3), 4, &[]);
    add(Attention { scale: 1.0, transpose_key: false, zero_nan: false }.into(), 5, &[]);
    for interpolation in [Interpolation::Nearest(Neighbour::Down), Interpolation::Linear] {
        let (coordinates, axes, fit) = (Coordinates::Asymmetric, Vec::new(), Fit::Stretch);
        let op = Resample {
            interpolation,
            coordinates,
            axes,
            fit,
            antialias: false,
            exclude_outside: false,
        };
        add(op.into(), 1, &[DType::F32, DType::F32, DType::I64]);
    }
    add(Range.into(), 3, &[]);
    all.push((Where.into(), vec![Some(DType::Bool), None, None]));
    for index in [DType::I32, DType::I64].map(Some) {
        all.push((Gather(0).into(), vec![None, index]));
        let layer = Recurrent::new(Cell::Plain, Direction::Forward);
        all.push((layer.into(), vec![None, None, None, None, index, None]));
    }
    all
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel_for_sm_90() {
    let (backend, weights) = (backend(Precision::Full), &Arc::default());
    for (op, inputs) in operators() {
        let request = |&tried: &DType| {
            let dtypes: &Vec<_> = &inputs.iter().map(|dtype| dtype.unwrap_or(tried)).collect();
            let constants = &vec![None; dtypes.len()];
            op.dtypes(dtypes)
                .and_then(|_| backend.kernel(&op, &KernelRequest { dtypes, constants, weights }))
        };
        let made = DType::ALL.iter().filter_map(|dtype| request(dtype).ok()).count();
        assert!(made > 0 || op.downcast().is_some_and(|Cast(to)| to.is_narrow()), "{op:?}");
    }
    LazyLock::force(&copy::PUBLISHERS);
    let deep = Variant { source: LazyLock::force(&copy::COPIES)[0][1], rank: 64 };
    let usual = Source::all().into_iter().map(|source| Variant { source, rank: Variant::RANK });
    let variants: Vec<_> = usual.chain([deep]).collect();
    let images = Compiler::new(90, None).unwrap().compile_all(&variants).unwrap();
    assert!(
        images.len() > 700 && images.iter().all(|image| image.starts_with(b"\x7fELF")),
        "{}",
        images.len()
    );
}
