//! Kernels against the CPU's, at the sizes where they change their ways. ONNX's node tests and the
//! random graphs have the small cases.

use stepwell::cuda::Precision;
use stepwell::extend::Op;
use stepwell::ops::*;
use stepwell::{DType, Engine, GraphBuilder, Port, Result, Tensor, ValueId};
use stepwell_tests::{function, noise, run};

use crate::{assert_agrees, options};

const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// Checks `body` on noise of these shapes, as `dtype`.
#[track_caller]
fn check(
    dtype: DType,
    shapes: &[&[usize]],
    body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Result<ValueId>,
) {
    let mut builder = GraphBuilder::new();
    let mut input = |(number, shape): (usize, &&[usize])| {
        let dims = shape.iter().map(|&size| size.into()).collect();
        let given = builder.declare_input(Port::new(format!("x{number}"), DType::F32, Some(dims)));
        let factor = builder.scalar(if dtype.is_float() { 1f32 } else { 100.0 });
        let scaled = builder.apply(Binary::Mul, &[given, factor]).unwrap();
        builder.apply(Cast(dtype), &[scaled]).unwrap()
    };
    let values: Vec<_> = shapes.iter().enumerate().map(&mut input).collect();
    let result = body(&mut builder, &values).unwrap();
    builder.output("y", result).unwrap();
    let inputs: Vec<_> = (0..).zip(shapes).map(|(seed, shape)| noise(shape, seed)).collect();
    println!("{dtype} {shapes:?}");
    assert_agrees(builder.finish(), &Vec::from_iter(&inputs));
}

#[track_caller]
fn check_op(dtype: DType, shapes: &[&[usize]], op: impl Into<Op>) {
    check(dtype, shapes, |builder, inputs| builder.apply(op, inputs));
}

#[test]
#[ignore = "needs a GPU"]
fn small_products_take_any_strides_and_their_tail() {
    let cases: [[&[usize]; 3]; 7] = [
        [&[32, 384], &[384, 96], &[96]],
        [&[2, 5, 1540], &[1540, 20], &[5, 1]],
        [&[1, 7], &[7, 3], &[4, 1, 3]],
        [&[3, 1, 9, 12], &[2, 12, 8], &[]],
        [&[8], &[2, 8, 36], &[36]],
        [&[2, 11, 8], &[8], &[11]],
        [&[3, 0], &[0, 4], &[4]],
    ];
    for (dtype, shapes, transposes) in FLOATS
        .into_iter()
        .flat_map(|dtype| cases.map(|case| (dtype, case)))
        .flat_map(|(dtype, case)| [0, 1].map(|flag| (dtype, case, flag == 1)))
    {
        let mut stored = shapes[1].to_vec();
        let last = stored.len().saturating_sub(2);
        if transposes {
            stored[last..].reverse();
        }
        check(dtype, &[shapes[0], &stored, shapes[2]], |builder, x| {
            let right =
                if transposes { builder.apply(Transpose::Matrices, &x[1..2])? } else { x[1] };
            let product = builder.apply(MatMul, &[x[0], right])?;
            let sum = builder.apply(Binary::Add, &[x[2], product])?;
            builder.apply(Unary::Gelu, &[sum])
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_products_go_to_the_library() {
    for dtype in FLOATS {
        check(dtype, &[&[2, 130, 512], &[512, 520], &[520]], |builder, x| {
            let product = builder.apply(MatMul, &x[..2])?;
            builder.apply(Binary::Add, &[product, x[2]])
        });
    }
    for dtype in [DType::F32, DType::F16] {
        check(dtype, &[&[3, 301, 299], &[3, 259, 301]], |builder, x| {
            let [a, b] = [0, 1].map(|index| builder.apply(Transpose::Matrices, &[x[index]]));
            builder.apply(MatMul, &[a?, b?])
        });
    }
    check(DType::F32, &[&[2, 256, 3, 192], &[2, 3, 192, 256]], |builder, x| {
        let heads = builder.apply(Transpose::To(vec![0, 2, 1, 3]), &x[..1])?;
        builder.apply(MatMul, &[heads, x[1]])
    });
}

#[test]
#[ignore = "needs a GPU"]
fn products_keep_all_of_f32_unless_tf32_is_allowed() {
    let identity: Vec<f32> = (0..512 * 512).map(|at| f32::from(u8::from(at % 513 == 0))).collect();
    let graph = function(|builder, x| {
        let identity = builder.constant(Tensor::new(&[512, 512], &identity)?);
        builder.apply(MatMul, &[x, identity])
    });
    let x = noise(&[512, 512], 0);
    let product = |precision| {
        let model = Engine::new().with_cuda_precision(precision).model(graph.clone());
        run(&mut model.session_with(options()).unwrap(), &[&x]).remove(0)
    };
    assert_eq!(product(Precision::Full), x);
    let rough = product(Precision::Tf32);
    let pairs = rough.as_slice::<f32>().unwrap().iter().zip(x.as_slice::<f32>().unwrap());
    assert!(pairs.into_iter().all(|(a, b)| (a - b).abs() <= b.abs() / 1024.0));
}

#[test]
#[ignore = "needs a GPU"]
fn convolutions_take_any_padding() {
    let window = |stride, pads: &[usize]| Window {
        strides: vec![stride; pads.len() / 2],
        padding: Padding::Explicit(pads.into()),
        ..Window::default()
    };
    for dtype in FLOATS {
        let conv = |window, groups| Conv { window, groups };
        check_op(dtype, &[&[2, 16, 20, 20], &[24, 16, 3, 3], &[24]], conv(window(1, &[1; 4]), 1));
        check_op(dtype, &[&[1, 3, 16, 16], &[8, 3, 3, 3]], conv(window(2, &[0, 0, 1, 1]), 1));
        check_op(dtype, &[&[1, 8, 30], &[8, 1, 5], &[8]], conv(window(1, &[4, 0]), 8));
        check_op(dtype, &[&[1, 4, 5, 5, 5], &[6, 2, 2, 2, 2]], conv(window(1, &[3; 6]), 2));
        for (pads, extra) in [([1, 1, 1, 1], 1), ([0, 2, 1, 0], 0), ([0; 4], 3)] {
            let op = ConvTranspose {
                window: window(2, &pads),
                groups: 2,
                output_padding: vec![extra; 2],
                output_shape: Vec::new(),
            };
            check_op(dtype, &[&[1, 8, 6, 7], &[8, 3, 3, 3], &[6]], op);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_takes_any_number_of_tiles() {
    for (dtype, [queries, keys, depth, width]) in [
        (DType::F32, [32, 32, 32, 32]),
        (DType::F32, [1, 100, 64, 64]),
        (DType::F32, [37, 70, 150, 140]),
        (DType::F32, [5, 0, 8, 8]),
        (DType::F32, [700, 130, 8, 8]),
        (DType::F16, [20, 40, 80, 80]),
    ] {
        let shapes: [&[usize]; 4] =
            [&[2, 3, queries, depth], &[2, 1, keys, depth], &[2, 3, keys, width], &[queries, keys]];
        check(dtype, &shapes, |builder, x| {
            let op = Attention { scale: 0.3, transpose_key: true, zero_nan: false };
            builder.apply(op, &[x[0], x[1], x[1], x[2], x[2], x[3]])
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn reductions_take_any_axes_and_lengths() {
    let cases: [(&[usize], &[i64]); 6] = [
        (&[70_000], &[0]),
        (&[3, 20_000], &[1]),
        (&[9000, 5], &[0]),
        (&[300, 3], &[1]),
        (&[4, 33, 5, 70], &[1, 3]),
        (&[2, 0, 3], &[1]),
    ];
    for (shape, axes) in cases {
        for (dtype, reduction) in [
            (DType::F32, Reduction::Max),
            (DType::F64, Reduction::Mean),
            (DType::I32, Reduction::Sum),
            (DType::I8, Reduction::Min),
        ] {
            check(dtype, &[shape], |builder, x| {
                let axes = builder.integers(axes);
                builder.apply(
                    Reduce { reduction, axes: ReduceAxes::Listed, keep_dims: false },
                    &[x[0], axes],
                )
            });
        }
        for last in [false, true].into_iter().filter(|_| !shape.contains(&0)) {
            check_op(
                DType::I32,
                &[shape],
                ArgExtreme { largest: last, axis: axes[0], keep_dims: true, last },
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lanes_take_any_length() {
    for shape in [&[3, 1][..], &[5, 384], &[2, 3000], &[1100, 300], &[2, 40, 7]] {
        for flag in [false, true] {
            let lane = Lane::Along(1);
            check_op(DType::F32, &[shape], Softmax { lane, log: flag });
            check(
                if flag { DType::F32 } else { DType::F16 },
                &[shape, &shape[1..]],
                |builder, x| {
                    let normal =
                        builder.apply(Normalize { lane, center: flag, epsilon: 1e-5 }, &x[..1])?;
                    builder.apply(Binary::Mul, &[normal, x[1]])
                },
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_and_deep_tensors_are_walked_whole() {
    check_op(DType::F32, &[&[1500, 1001], &[1001]], Binary::Sub);
    check_op(DType::I16, &[&[2, 1, 3, 1, 2, 1, 2], &[2, 1, 3, 1, 2, 1]], Binary::Mul);
    check_op(DType::U8, &[&[700, 3, 600]], Transpose::Reverse);
    check_op(DType::F32, &[&[2, 5][..]; 19], Concat(1));
}
