//! Products and convolutions with constant weights, against the same in `f64` or done plainly.

use stepwell::cpu::InstructionSet;
use stepwell::ops::{self, Binary, Lane, Transpose, Unary};
use stepwell::{DType, Engine, Graph, SessionOptions, Tensor, bf16, f16};
use stepwell_tests::{assert_close, floats, function, graph, noise, run, unfused};

use crate::accuracy::with_constant_and_input;

fn values(tensor: &Tensor) -> &[f32] {
    tensor.as_slice().unwrap()
}

/// A matrix of noise, with `change(row, column, value)` in place of each value.
fn matrix(shape: [usize; 2], seed: u64, change: impl Fn(usize, usize, f32) -> f32) -> Tensor {
    let plain = noise(&shape, seed);
    let changed = values(&plain).iter().enumerate();
    let changed = changed.map(|(at, &value)| change(at / shape[1], at % shape[1], value));
    floats(&shape, &changed.collect::<Vec<_>>())
}

/// The error of each element of `product`, in units of the sum of the sizes of its terms.
fn errors(left: &Tensor, right: &Tensor, product: &Tensor) -> Vec<f64> {
    let (depth, columns) = (right.shape()[0], right.shape()[1]);
    let (left, right, product) = (values(left), values(right), values(product));
    let error = |(at, &got): (usize, &f32)| {
        let terms = (0..depth).map(|k| {
            f64::from(left[at / columns * depth + k]) * f64::from(right[k * columns + at % columns])
        });
        let (exact, size) = terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
        (f64::from(got) - exact).abs() / size.max(f64::MIN_POSITIVE)
    };
    product.iter().enumerate().map(error).collect()
}

/// The root mean square of those.
fn relative_error(left: &Tensor, right: &Tensor, product: &Tensor) -> f64 {
    let errors = errors(left, right, product);
    (errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64).sqrt()
}

fn engines() -> impl Iterator<Item = Engine> {
    InstructionSet::available().map(|isa| Engine::new().with_instruction_set(isa))
}

#[test]
fn constant_weights_are_as_accurate_as_the_plain_product() {
    type Change = fn(usize, usize, f32) -> f32;
    let cases: [(&str, Change, Change); 8] = [
        ("noise", |_, _, x| x, |_, _, w| w),
        ("positive rows", |_, _, x| x.max(0.0), |_, _, w| w / 50.0),
        ("positive operands", |_, _, x| x + 5.0, |_, _, w| w + 1.0),
        (
            "sparse rows",
            |row, k, x| if row % 3 > 0 && k % 11 != row % 11 { 0.0 } else { x },
            |_, _, w| w,
        ),
        ("outliers", |_, k, x| if k % 97 == 5 { x * 1e3 } else { x }, |_, _, w| w),
        ("f16", |_, _, x| x, |_, _, w| f16::from_f32(w / 8.0).into()),
        ("bf16", |_, _, x| x, |_, _, w| bf16::from_f32(w).into()),
        (
            "every scale",
            |row, _, x| x * 10f32.powi(row as i32 % 7 * 5 - 14),
            |_, column, w| w * 10f32.powi(2 - column as i32 % 17),
        ),
    ];
    for [rows, depth, columns] in
        [[1, 331, 250], [13, 769, 95], [43, 128, 193], [7, 1540, 64], [75, 200, 96], [6, 211, 3]]
    {
        for (name, change_left, change_right) in cases {
            let left = matrix([rows, depth], 0, change_left);
            let right = matrix([depth, columns], 1, change_right);
            for engine in engines() {
                let [packed, plain] = with_constant_and_input(&engine, ops::MatMul, &left, &right)
                    .map(|product| relative_error(&left, &right, &product));
                // One row of the plain product is summed in blocks, which is better still.
                let bound = (3.0 * plain).max(f64::from(f32::EPSILON) / 2.0);
                assert!(packed <= bound, "{name}, depth {depth}: {packed:e} against {plain:e}");
            }
        }
    }
}

#[test]
fn large_features_with_small_weights_spoil_no_result() {
    type Change = fn(usize, usize, f32) -> f32;
    fn scale(depth: usize) -> f32 {
        10f32.powi((depth * 7 % 11) as i32 - 4)
    }
    // Depths 5 and 105 meet in one step.
    let huge: Change = |_, k, x| if k % 100 == 5 { x * 1e7 } else { x };
    let cases: [(&str, Change, Change); 7] = [
        ("a folded scaler", |_, k, x| x * scale(k), |k, _, w| w / scale(k)),
        ("a few scaled", huge, |k, _, w| if k % 100 == 5 { w / 1e7 } else { w }),
        ("ignored", huge, |k, _, w| if k % 100 == 5 { 0.0 } else { w }),
        ("ignored by one", huge, |k, column, w| if k % 100 == 5 && column == 77 { 0.0 } else { w }),
        ("pruned", huge, |k, column, w| if (k + column) % 4 == 0 { w } else { 0.0 }),
        (
            "blocks",
            |_, k, x| x * scale(k / 50),
            |k, column, w| w * f32::from(k / 50 == column / 50),
        ),
        ("a permutation", huge, |k, column, _| f32::from(k * 7 % 300 == column)),
    ];
    for (name, change_left, change_right) in cases {
        let (left, right) = (matrix([9, 300], 0, change_left), matrix([300, 300], 1, change_right));
        for engine in engines() {
            let [packed, plain] = with_constant_and_input(&engine, ops::MatMul, &left, &right)
                .map(|product| errors(&left, &right, &product).into_iter().fold(0.0, f64::max));
            assert!(packed <= 2.0 * plain, "{name}: {packed:e} against {plain:e}");
        }
    }
}

#[test]
fn one_hot_rows_and_small_integers_give_exact_results() {
    let one_hot = matrix([30, 300], 0, |row, k, _| f32::from(k == row * 10));
    let [counts, small] = [[30, 300], [300, 300]]
        .map(|shape| matrix(shape, 2, |_, _, x| (x * 8.0).floor() * 2.0 + 1.0));
    for (left, right) in [(one_hot, noise(&[300, 300], 1)), (counts, small)] {
        for engine in engines() {
            let [product, _] = with_constant_and_input(&engine, ops::MatMul, &left, &right);
            assert!(errors(&left, &right, &product).iter().all(|&error| error == 0.0));
        }
    }
}

#[test]
fn integer_products_are_exact_on_both_sides_of_what_16_bits_hold() {
    let (rows, depth, columns) = (13, 24, 37);
    let left = Tensor::new(&[rows, depth], &vec![u8::MAX; rows * depth]).unwrap();
    for pair in [[64, 64], [65, 64], [-64, -64], [-64, -65], [127, -128], [-128, -128]] {
        // Only the last column has the pair, at its end.
        let mut right = vec![1i8; depth * columns];
        [right[(depth - 1) * columns - 1], right[depth * columns - 1]] = pair;
        let graph = graph([("x", DType::U8)], |builder, [x]| {
            let right = builder.constant(Tensor::new(&[depth, columns], &right)?);
            let inputs = [x, right, builder.scalar(0u8), builder.scalar(0i8)];
            Ok(vec![builder.apply(ops::IntegerProduct::MatMul, &inputs)?])
        });
        let mut row = vec![255 * depth as i32; columns];
        row[columns - 1] += 255 * (i32::from(pair[0]) + i32::from(pair[1]) - 2);
        for engine in engines() {
            let sums = run(&mut engine.model(graph.clone()).session().unwrap(), &[&left]);
            assert_eq!(sums[0].as_slice::<i32>().unwrap(), row.repeat(rows), "{pair:?}");
        }
    }
}

#[test]
fn values_that_are_not_finite_spread_as_in_the_plain_product() {
    let special = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 1e37, 1e-40];
    let left = matrix([21, 800], 0, |row, k, x| match row {
        5 => 0.0,
        6 => x * 1e-25,
        _ if row % 2 == 1 && k == row * 37 => special[row / 2 % 5],
        _ => x,
    });
    let with_zeros =
        |k: usize, column: usize, w| if column == 3 || (k + column) % 900 == 37 { 0.0 } else { w };
    let with_infinity = |k, column, w| if (k, column) == (7, 70) { f32::INFINITY } else { w };
    for right in [matrix([800, 130], 1, with_zeros), matrix([800, 130], 1, with_infinity)] {
        for engine in engines() {
            let [packed, plain] = with_constant_and_input(&engine, ops::MatMul, &left, &right);
            for (packed, plain) in values(&packed).chunks(130).zip(values(&plain).chunks(130)) {
                let finite = plain.iter().filter(|x| x.is_finite());
                let size = finite.fold(0.0, |size, x| x.abs().max(size));
                for (&got, &wanted) in packed.iter().zip(plain) {
                    let is_same = got == wanted || got.is_nan() && wanted.is_nan();
                    let is_close = wanted != 0.0 && (got - wanted).abs() <= 1e-5 * size;
                    assert!(is_same || is_close, "{got} for {wanted}");
                }
            }
        }
    }
}

#[test]
fn a_row_does_not_depend_on_its_neighbours_or_on_the_threads() {
    let layer = function(|builder, x| {
        let weights = builder.constant(noise(&[1000, 161], 1));
        builder.apply(ops::MatMul, &[x, weights])
    });
    // Sparse rows are multiplied another way, and break up the tiles of the others.
    let batch =
        matrix([301, 1000], 2, |row, k, x| if row % 7 == 1 && k % 20 > 0 { 0.0 } else { x });
    let model = Engine::new().model(layer);
    let on = |threads, x: &Tensor| {
        let options = SessionOptions { threads: Some(threads), ..Default::default() };
        run(&mut model.session_with(options).unwrap(), &[x]).remove(0)
    };
    let together = on(1, &batch);
    [2, 5].into_iter().for_each(|threads| assert_eq!(on(threads, &batch), together));
    let alone = on(2, &floats(&[1, 1000], &values(&batch)[77_000..78_000]));
    assert_eq!(values(&alone), &values(&together)[77 * 161..78 * 161]);
}

#[test]
fn a_mapped_convolution_does_not_depend_on_the_threads() {
    // Whole bands for each thread, one band for all, 1-D tiles, and a volume of flat images.
    for (image, filters) in [
        (&[1, 32, 40, 40][..], &[32, 32, 3, 3][..]),
        (&[1, 100, 16, 16], &[100, 100, 3, 3]),
        (&[1, 128, 10, 10], &[128, 128, 3, 3]),
        (&[2, 16, 3, 20, 24], &[9, 16, 1, 3, 3]),
    ] {
        let pads = filters[2..].iter().map(|taps| taps / 2).collect::<Vec<_>>().repeat(2);
        let window = ops::Window { padding: ops::Padding::Explicit(pads), ..Default::default() };
        let model = Engine::new().model(function(|builder, x| {
            let weights = builder.constant(noise(filters, 1));
            builder.apply(ops::Conv { window, groups: 1 }, &[x, weights])
        }));
        let on = |threads| {
            let options = SessionOptions { threads: Some(threads), ..Default::default() };
            run(&mut model.session_with(options).unwrap(), &[&noise(image, 0)])
        };
        let alone = on(1);
        assert!([2, 3, 4, 16].into_iter().all(|threads| on(threads) == alone), "{image:?}");
    }
}

#[test]
fn convolutions_with_constant_filters_agree_with_direct_ones() {
    let mut random = fastrand::Rng::with_seed(1);
    for (case, isa) in InstructionSet::available().cycle().take(60).enumerate() {
        // Every third case is 3 by 3 with stride 1, and one in five has taps that read only
        // padding.
        let is_square = case % 3 == 0;
        let mut pick = |usual: usize, range| if is_square { usual } else { random.usize(range) };
        let (taps, stride, groups) = ([pick(3, 1..4), pick(3, 1..4)], pick(1, 1..3), pick(1, 1..3));
        let (channels, filters) = (random.usize(32..110), random.usize(32..140));
        let size =
            if case % 5 == 1 { [1, 5] } else { [random.usize(13..30), random.usize(13..30)] };
        let pads = vec![1, random.usize(..3), random.usize(1..3), random.usize(..3)];
        let (strides, padding) = (vec![stride; 2], ops::Padding::Explicit(pads));
        let conv =
            ops::Conv { window: ops::Window { strides, padding, dilations: vec![] }, groups };
        let x = noise(&[random.usize(1..3), channels * groups, size[0], size[1]], 0);
        let weights = noise(&[filters * groups, channels, taps[0], taps[1]], 1);
        let engine = Engine::new().with_instruction_set(isa);
        let [fast, direct] = with_constant_and_input(&engine, conv, &x, &weights);
        let size = values(&direct).iter().fold(0.0, |size, x| x.abs().max(size));
        for (got, wanted) in values(&fast).iter().zip(values(&direct)) {
            assert!((got - wanted).abs() <= 1e-5 * size, "case {case}: {got} for {wanted}");
        }
    }
}

fn convolution(strides: [usize; 2], dilation: usize, pads: [usize; 4], groups: usize) -> ops::Conv {
    let (dilations, padding) = (vec![1, dilation], ops::Padding::Explicit(pads.into()));
    ops::Conv { window: ops::Window { strides: strides.into(), dilations, padding }, groups }
}

#[test]
fn an_infinity_reaches_only_the_windows_that_have_it() {
    for (taps, size) in [([3, 3], [21, 22]), ([1, 7], [1, 201]), ([1, 3], [1, 201])] {
        let mut x = noise(&[1, 33, size[0], size[1]], 0);
        x.as_mut_slice().unwrap()[size[0] * size[1] * 5 / 2] = f32::INFINITY;
        for engine in engines() {
            let (conv, weights) =
                (convolution([1, 1], 1, [0; 4], 1), noise(&[35, 33, taps[0], taps[1]], 1));
            let [fast, direct] = with_constant_and_input(&engine, conv, &x, &weights);
            let infinite = values(&fast).iter().filter(|x| x.is_infinite());
            assert_eq!(infinite.count(), 35 * taps[0] * taps[1]);
            for (got, wanted) in values(&fast).iter().zip(values(&direct)) {
                assert!(got == wanted || (got - wanted).abs() < 1e-4, "{got} for {wanted}");
            }
        }
    }
}

#[test]
fn a_depthwise_convolution_is_a_dense_one_with_diagonal_filters() {
    let mut random = fastrand::Rng::with_seed(2);
    for engine in engines().collect::<Vec<_>>().iter().cycle().take(150) {
        let (channels, taps) = (random.usize(2..90), [random.usize(1..4), random.usize(1..11)]);
        let (strides, dilation) =
            ([random.usize(1..3), random.usize(1..4)], [1, 1, 2][random.usize(..3)]);
        let pads = [(); 4].map(|()| random.usize(..5));
        let x = noise(&[2, channels, random.usize(3..6), random.usize(19..45)], 0);
        let (own, count) = (noise(&[channels, 1, taps[0], taps[1]], 1), taps[0] * taps[1]);
        let dense = matrix([channels, channels * count], 0, |filter, at, _| {
            if at / count == filter { values(&own)[filter * count + at % count] } else { 0.0 }
        });
        let dense = dense.reshape(&[channels, channels, taps[0], taps[1]]).unwrap();
        let [depthwise, _] = with_constant_and_input(
            engine,
            convolution(strides, dilation, pads, channels),
            &x,
            &own,
        );
        let [_, direct] =
            with_constant_and_input(engine, convolution(strides, dilation, pads, 1), &x, &dense);
        assert_close(&depthwise, &direct);
    }
}

/// The first output of `graph`, fused and not, on each instruction set.
fn fused_and_not(graph: &Graph, inputs: &[&Tensor]) -> Vec<[Tensor; 2]> {
    let both = |engine: Engine| {
        let model = engine.model(graph.clone());
        [SessionOptions::default(), unfused()]
            .map(|options| run(&mut model.session_with(options).unwrap(), inputs).remove(0))
    };
    engines().map(both).collect()
}

#[test]
fn finishing_in_registers_changes_no_bit() {
    let conv = |groups| convolution([1, 1], 1, [1; 4], groups).into();
    let cases: [(stepwell::extend::Op, &[usize], &[usize]); 4] = [
        (ops::MatMul.into(), &[19, 21], &[21, 21]),
        (ops::MatMul.into(), &[19, 803], &[803, 803]),
        (conv(1), &[2, 37, 17, 19], &[37, 37, 3, 3]),
        (conv(37), &[2, 37, 17, 19], &[37, 1, 3, 3]),
    ];
    for (head, shape, weights) in cases {
        for last in [Unary::Relu, Unary::Clip(-0.5, 2.0), Unary::Tanh] {
            let block = function(|builder, x| {
                let (weights, other) =
                    (builder.constant(noise(weights, 1)), builder.constant(noise(shape, 2)));
                let sum = builder.apply(head.clone(), &[x, weights])?;
                let sum = builder.apply(Binary::Add, &[sum, other])?;
                let sum = builder.apply(Binary::Add, &[x, sum])?;
                let active = builder.apply(last, &[sum])?;
                builder.apply(Binary::Mul, &[active, other])
            });
            for [fused, plain] in fused_and_not(&block, &[&noise(shape, 0)]) {
                assert!(fused == plain, "{head:?} with {last:?}");
            }
        }
    }
}

#[test]
fn attention_that_zeroes_bad_weights_still_passes_on_a_bad_value() {
    let inputs = ["query", "key", "value", "mask"].map(|name| (name, DType::F32));
    let attention = graph(inputs, |builder, operands| {
        let [query, key, value, mask] =
            operands.map(|operand| builder.apply(Transpose::To(vec![0, 1]), &[operand]).unwrap());
        let scores = builder.apply(ops::MatMul, &[query, key])?;
        let masked = builder.apply(Binary::Add, &[scores, mask])?;
        let weights =
            builder.apply(ops::Softmax { lane: Lane::Along(-1), log: false }, &[masked])?;
        let (is_nan, zero) =
            (builder.apply(ops::Compare::NotEqual, &[weights, weights])?, builder.scalar(0f32));
        let guarded = builder.apply(ops::Where, &[is_nan, zero, weights])?;
        Ok(vec![builder.apply(ops::MatMul, &[guarded, value])?])
    });
    let mask = matrix([20, 90], 0, |row, key, x| match (row, key) {
        (3, _) => f32::NEG_INFINITY,
        (5, 80) => f32::NAN,
        _ => x,
    });
    let value =
        matrix([90, 8], 3, |key, column, x| if (key, column) == (7, 2) { f32::NAN } else { x });
    let operands = [&noise(&[20, 8], 1), &noise(&[8, 90], 2), &value, &mask];
    for [fused, plain] in fused_and_not(&attention, &operands) {
        for (got, wanted) in values(&fused).iter().zip(values(&plain)) {
            assert!(
                got.is_nan() && wanted.is_nan() || (got - wanted).abs() < 1e-5,
                "{got} for {wanted}"
            );
        }
    }
}

#[test]
fn long_attention_agrees_with_its_parts() {
    let inputs = ["query", "key", "value", "mask"].map(|name| (name, DType::F32));
    let attention = graph(inputs, |builder, [query, key, value, mask]| {
        let (order, swap) = (Transpose::To(vec![0, 1, 2]), Transpose::To(vec![0, 2, 1]));
        let [query, value] =
            [builder.apply(order.clone(), &[query])?, builder.apply(order, &[value])?];
        let key = builder.apply(swap, &[key])?;
        let scores = builder.apply(ops::MatMul, &[query, key])?;
        let masked = builder.apply(Binary::Add, &[scores, mask])?;
        let weights =
            builder.apply(ops::Softmax { lane: Lane::Along(-1), log: false }, &[masked])?;
        Ok(vec![builder.apply(ops::MatMul, &[weights, value])?])
    });
    let mask =
        matrix([131, 805], 0, |row, key, x| if key > 7 * row { f32::NEG_INFINITY } else { x });
    let operands = [noise(&[2, 131, 65], 1), noise(&[2, 805, 65], 2), noise(&[2, 805, 63], 3)];
    let results = fused_and_not(&attention, &[&operands[0], &operands[1], &operands[2], &mask]);
    // The last instruction set is the portable one, whose products are all plain.
    let [_, plain] = &results[results.len() - 1];
    results.iter().flatten().for_each(|result| assert_close(result, plain));
}
