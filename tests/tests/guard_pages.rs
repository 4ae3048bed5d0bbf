//! Kernels on operands that touch a page that cannot be accessed, first at their start and then at
//! their end. One that strays by a byte kills the process, so these have one of their own.
#![cfg(unix)]
#![expect(unsafe_code, reason = "maps pages")]

use stepwell::cpu::InstructionSet;
use stepwell::extend::Op;
use stepwell::ops::{self, Binary, Cast, IntegerProduct, Lane, Padding, Transpose, Unary, Window};
use stepwell::{DType, Engine, Graph, GraphBuilder, Port, Result, SessionOptions};
use stepwell::{Tensor, TensorMut, TensorView, ValueId};
use stepwell_tests::{noise, run};

/// A multiple of any system's page.
const GUARD: usize = 1 << 16;

/// A copy of `bytes` beside a guard. It is never unmapped, which a test can afford.
fn guarded(bytes: &[u8], at_end: bool) -> &'static mut [u8] {
    let (inner, kind) = (bytes.len().next_multiple_of(GUARD), libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the mapping is new, and the slice is the part of it that was made accessible.
    let pages = unsafe {
        let first =
            libc::mmap(std::ptr::null_mut(), inner + 2 * GUARD, libc::PROT_NONE, kind, -1, 0);
        assert_ne!(first, libc::MAP_FAILED);
        let inside = first.byte_add(GUARD);
        assert_eq!(libc::mprotect(inside, inner, libc::PROT_READ | libc::PROT_WRITE), 0);
        std::slice::from_raw_parts_mut(inside.cast::<u8>(), inner)
    };
    let copy = &mut pages[if at_end { inner - bytes.len() } else { 0 }..][..bytes.len()];
    copy.copy_from_slice(bytes);
    copy
}

/// Checks that what `body` builds gives the same on guarded `inputs` as on ordinary ones.
fn check(inputs: &[Tensor], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Result<ValueId>) {
    let names: Vec<String> = (0..inputs.len()).map(|index| index.to_string()).collect();
    let graph = build(&names, inputs, body);
    for (isa, at_end) in InstructionSet::available().flat_map(|isa| [(isa, false), (isa, true)]) {
        let model = Engine::new().with_instruction_set(isa).model(graph.clone());
        let options = SessionOptions { threads: Some(2), ..SessionOptions::default() };
        let mut session = model.session_with(options).unwrap();
        let expected = run(&mut session, &inputs.iter().collect::<Vec<_>>()).remove(0);
        let views = inputs.iter().map(|input| {
            TensorView::strided(input.dtype(), input.shape(), &[], guarded(input.bytes(), at_end))
                .unwrap()
        });
        let output = guarded(&vec![0; expected.bytes().len()], at_end);
        let buffer = TensorMut::from_bytes(expected.dtype(), output).unwrap();
        session.run_into(names.iter().zip(views), [("y", buffer)]).unwrap();
        assert!(output == expected.bytes(), "{inputs:?} on {isa}");
    }
}

fn build(
    names: &[String],
    inputs: &[Tensor],
    body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Result<ValueId>,
) -> Graph {
    let mut builder = GraphBuilder::new();
    let ports =
        names.iter().zip(inputs).map(|(name, input)| Port::new(&**name, input.dtype(), None));
    let values: Vec<_> = ports.map(|port| builder.declare_input(port)).collect();
    let result = body(&mut builder, &values).unwrap();
    builder.output("y", result).unwrap();
    builder.finish()
}

fn check_op(op: impl Into<Op>, shapes: &[&[usize]]) {
    let inputs: Vec<_> = shapes.iter().map(|shape| noise(shape, 0)).collect();
    check(&inputs, |builder, inputs| builder.apply(op, inputs));
}

#[test]
fn elementwise_kernels_and_those_along_an_axis() {
    for width in [1, 7, 17, 33, 131] {
        let (matrix, row) = (&[5, width][..], &[width][..]);
        check_op(Unary::Gelu, &[matrix]);
        check_op(Binary::Add, &[matrix, row]);
        check_op(Binary::Mul, &[matrix, &[5, 1]]);
        check_op(Transpose::To(vec![1, 0]), &[&[19, width]]);
        for dtype in [DType::F16, DType::BF16, DType::I8, DType::I64] {
            check_op(Cast(dtype), &[matrix]);
        }
        for axis in [0, 1] {
            check_op(ops::Softmax { lane: Lane::Along(axis), log: false }, &[matrix]);
            check_op(ops::Concat(axis), &[matrix, matrix]);
        }
        check_op(ops::Normalize { lane: Lane::From(1), epsilon: 1e-5, center: true }, &[matrix]);
    }
}

#[test]
fn products_with_their_tails() {
    for [rows, depth, columns] in [[1, 7, 5], [3, 331, 67], [13, 769, 95], [37, 129, 193]] {
        let (left, right) = (noise(&[rows, depth], 0), noise(&[depth, columns], 1));
        check_op(ops::MatMul, &[left.shape(), right.shape()]);
        check(&[left, noise(&[rows, columns], 2)], |builder, inputs| {
            let weights = builder.constant(right);
            let product = builder.apply(ops::MatMul, &[inputs[0], weights])?;
            builder.apply(Binary::Add, &[product, inputs[1]])
        });

        let codes = |dtype, shape: &[usize]| {
            let bytes: Vec<u8> = (0..shape[0] * shape[1]).map(|at| (at * 37) as u8).collect();
            Tensor::from_bytes(dtype, shape, &bytes).unwrap()
        };
        check(&[codes(DType::U8, &[rows, depth])], |builder, inputs| {
            let weights = builder.constant(codes(DType::I8, &[depth, columns]));
            let zeros = [builder.scalar(3u8), builder.scalar(0i8)];
            builder.apply(IntegerProduct::MatMul, &[inputs[0], weights, zeros[0], zeros[1]])
        });
    }
}

#[test]
fn attention() {
    for [queries, keys, width] in [[1, 33, 17], [19, 7, 64], [37, 131, 5]] {
        let inputs = [[2, queries, width], [2, keys, width], [1, queries, keys]]
            .map(|shape| noise(&shape, 0));
        check(&inputs, |builder, inputs| {
            let op = ops::Attention { scale: 0.5, transpose_key: true, zero_nan: false };
            builder.apply(op, &[0, 1, 1, 1, 1, 2].map(|index| inputs[index]))
        });
    }
}

/// The operands are channels-last, which is what these kernels read and write without a copy.
#[test]
fn convolutions() {
    let cases = [(3, 7, 3, 1), (33, 35, 1, 1), (64, 65, 3, 1), (37, 37, 3, 37), (35, 35, 5, 35)];
    for ((from, to, taps, groups), stride) in
        cases.into_iter().flat_map(|case| [(case, 1), (case, 2)])
    {
        for pad in [0, taps / 2] {
            let padding = Padding::Explicit(vec![pad; 4]);
            let window = Window { strides: vec![stride; 2], padding, ..Window::default() };
            check(&[noise(&[1, 19, 23, from], 0)], |builder, inputs| {
                let weights = builder.constant(noise(&[to, from / groups, taps, taps], 1));
                let image = builder.apply(Transpose::To(vec![0, 3, 1, 2]), inputs)?;
                let result = builder.apply(ops::Conv { window, groups }, &[image, weights])?;
                builder.apply(Transpose::To(vec![0, 2, 3, 1]), &[result])
            });
        }
    }
}
