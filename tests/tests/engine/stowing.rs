//! That weights which a model keeps only in packed form lose nothing.

use stepwell::cpu::InstructionSet;
use stepwell::ops::{self, Transpose};
use stepwell::{DType, Engine, Graph, Tensor, bf16, f16};
use stepwell_tests::{floats, function, graph, noise, run, unfused};

/// Noise in which a few columns are tiny, and some values are zeros of either sign.
fn weights(shape: &[usize], round: fn(f32) -> f32) -> Tensor {
    let plain = noise(shape, 1);
    let change = |(at, &value): (usize, &f32)| match at % shape[shape.len() - 1] {
        _ if at % 1009 == 0 => value * 0.0,
        5 => round(value * 1e-39),
        6 => round(value * 1e-6),
        _ => round(value / 8.0),
    };
    floats(shape, &plain.as_slice().unwrap().iter().enumerate().map(change).collect::<Vec<_>>())
}

const ROUNDINGS: [fn(f32) -> f32; 4] = [
    |x| x,
    |x| bf16::from_f32(x).into(),
    |x| f16::from_f32(x).into(),
    |x| f32::from(f16::from_f32(x)) * 512.0,
];

fn applying(op: impl Into<stepwell::extend::Op>, weights: &Tensor) -> Graph {
    function(|builder, x| {
        let weights = builder.constant(weights.clone());
        builder.name(weights, "weights");
        builder.apply(op, &[x, weights])
    })
}

#[test]
fn pinning_a_packed_weight_gives_back_every_bit() {
    let conv = ops::Conv { window: ops::Window::default(), groups: 2 };
    for (isa, round) in
        InstructionSet::available().flat_map(|isa| ROUNDINGS.map(|round| (isa, round)))
    {
        let [dense, thin, filters] =
            [&[802, 131][..], &[9001, 2], &[130, 41, 7]].map(|shape| weights(shape, round));
        for (graph, weights, x) in [
            (applying(ops::MatMul, &dense), &dense, noise(&[3, 802], 0)),
            (applying(ops::MatMul, &thin), &thin, noise(&[3, 9001], 0)),
            (applying(conv.clone(), &filters), &filters, noise(&[1, 82, 9], 0)),
        ] {
            let model = Engine::new().with_instruction_set(isa).model(graph);
            let mut session = model.session().unwrap();
            let before = run(&mut session, &[&x]).remove(0);
            session.pin("weights").unwrap();
            let after = session.run([("x", x.view())]).unwrap();
            assert_eq!(after.get("y").unwrap().to_tensor().unwrap(), before);
            assert!(after.get("weights").unwrap().to_tensor().unwrap() == *weights, "on {isa}");
        }
    }
}

#[test]
fn a_tied_embedding_is_read_from_the_last_layer() {
    for (isa, round) in
        InstructionSet::available().flat_map(|isa| ROUNDINGS.map(|round| (isa, round)))
    {
        let table = weights(&[333, 200], round);
        let tied = graph([("ids", DType::I64)], |builder, [ids]| {
            let table = builder.constant(table.clone());
            let rows = builder.apply(ops::Gather(0), &[table, ids])?;
            let last_layer = builder.apply(Transpose::To(vec![1, 0]), &[table])?;
            Ok(vec![rows, builder.apply(ops::MatMul, &[rows, last_layer])?])
        });
        let model = Engine::new().with_instruction_set(isa).model(tied);
        let (ids, all) = (Tensor::vector(&[0i64, 17, 64, -1]), table.as_slice::<f32>().unwrap());
        let rows = [0, 17, 64, 332].map(|row| &all[row * 200..][..200]).concat();
        let mut session = model.session().unwrap();
        let results = run(&mut session, &[&ids]);
        assert_eq!(results[0], floats(&[4, 200], &rows));
        let plain = run(&mut model.session_with(unfused()).unwrap(), &[&ids]);
        let logits = [&results, &plain].map(|results| results[1].as_slice::<f32>().unwrap());
        let size = logits[1].iter().fold(0.0, |size, x| x.abs().max(size));
        assert!(logits[0].iter().zip(logits[1]).all(|(a, b)| (a - b).abs() <= 1e-5 * size));
        assert!(session.run([("ids", Tensor::vector(&[333i64]).view())]).is_err());
    }
}
