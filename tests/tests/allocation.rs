//! A step on a cached plan allocates nothing.
#![expect(unsafe_code, reason = "a counting allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use stepwell::ops::{self, Binary, Lane, Unary};
use stepwell::{DType, Engine, Graph, Session, SessionOptions, Tensor, TensorMut, files};
use stepwell_benches::graphs;
use stepwell_tests::{function, graph, noise};

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Takes turns over `feeds`, with the first output bound. Only the first rounds may allocate.
#[track_caller]
fn assert_settles(session: &mut Session, feeds: &[Vec<Tensor>]) {
    let (model, mut buffer) = (session.model().clone(), vec![0f32; 1 << 22]);
    let mut round = || {
        let before = ALLOCATIONS.get();
        for feed in feeds {
            let inputs =
                model.inputs().iter().zip(feed).map(|(port, tensor)| (&*port.name, tensor.view()));
            let name = &*model.outputs()[0].name;
            session
                .run_into(inputs, [(name, TensorMut::new(&mut buffer))])
                .unwrap()
                .get(name)
                .unwrap();
        }
        ALLOCATIONS.get() - before
    };
    let counts: Vec<usize> = (0..6).map(|_| round()).collect();
    assert!(ALLOCATIONS.get() > 0, "the counter does not work");
    assert_eq!(counts[4..], [0, 0]);
}

fn sessions(graph: Graph) -> [Session; 2] {
    let model = Engine::new().model(graph);
    [1, 2].map(|threads| {
        model
            .session_with(SessionOptions { threads: Some(threads), ..SessionOptions::default() })
            .unwrap()
    })
}

#[test]
fn layers_on_alternating_shapes() {
    let network = function(|builder, x| {
        let [filter, dense] =
            [&[24, 8, 3, 3][..], &[24, 70]].map(|shape| builder.constant(noise(shape, 1)));
        let window = ops::Window { padding: ops::Padding::SameUpper, ..ops::Window::default() };
        let x = builder.apply(ops::Conv { window, groups: 1 }, &[x, filter])?;
        let x = builder.apply(Unary::Relu, &[x])?;
        let x = builder.apply(ops::Transpose::To(vec![0, 2, 3, 1]), &[x])?;
        let x = builder.apply(ops::MatMul, &[x, dense])?;
        builder.apply(ops::Softmax { lane: Lane::Along(1), log: false }, &[x])
    });
    for mut session in sessions(network) {
        assert_settles(
            &mut session,
            &[vec![noise(&[1, 8, 40, 40], 2)], vec![noise(&[2, 8, 9, 9], 3)]],
        );
    }
}

#[test]
fn branches_on_data_and_loops() {
    let branching = function(|builder, x| {
        let zero = builder.scalar(0f32);
        let is_negative = builder.apply(ops::Compare::Less, &[x, zero])?;
        Ok(builder.branch(is_negative, |builder, when| {
            Ok(vec![builder.apply(if when { Unary::Neg } else { Unary::Exp }, &[x])?])
        })?[0])
    });
    for mut session in
        sessions(branching).into_iter().chain(sessions(graphs::counted_loop(50).unwrap()))
    {
        assert_settles(
            &mut session,
            &[vec![Tensor::vector(&[-1f32])], vec![Tensor::vector(&[1f32])]],
        );
    }
}

#[test]
fn carried_state() {
    let sum = graph([("x", DType::F32), ("sum", DType::F32)], |builder, [x, sum]| {
        Ok(vec![builder.apply(Binary::Add, &[x, sum])?])
    });
    for mut session in sessions(sum) {
        session.carry("y", "sum").unwrap();
        let x = noise(&[16], 0);
        session.run([("x", x.view()), ("sum", x.view())]).unwrap();
        assert_settles(&mut session, &[vec![x]]);
    }
}

#[test]
#[ignore = "needs the folder that make_models.py writes, in STEPWELL_MODELS"]
fn real_models() {
    let folders = std::fs::read_dir(std::env::var("STEPWELL_MODELS").unwrap()).unwrap();
    for folder in folders.map(|entry| entry.unwrap().path()) {
        let model = Engine::new().load(folder.join("model.onnx")).unwrap();
        let cases = (0..)
            .map(|number| folder.join(format!("test_data_set_{number}")))
            .take_while(|case| case.exists());
        let read = |case: std::path::PathBuf| {
            let input = |index| {
                files::read_tensors(case.join(format!("input_{index}.pb"))).unwrap().remove(0).1
            };
            (0..model.inputs().len()).map(input).collect::<Vec<_>>()
        };
        let feeds: Vec<_> = cases.map(read).collect();
        let options = SessionOptions { threads: Some(1), ..SessionOptions::default() };
        assert_settles(&mut model.session_with(options.clone()).unwrap(), &feeds);

        for feed in feeds {
            let mut session = model.session_with(options.clone()).unwrap();
            stepwell_tests::run(&mut session, &feed.iter().collect::<Vec<_>>());
            let memory = session.memory();
            println!("{}: arena {} for {} live", folder.display(), memory.arena, memory.peak_live);
            assert!(memory.arena * 10 <= memory.peak_live * 11);
        }
    }
}

#[test]
fn a_training_step_does_not_allocate() {
    for name in ["train_batch_norm", "train_decoder"] {
        let folder = format!("{}/mindir/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        let read =
            |number| files::read_tensors(format!("{folder}/test_data_set_0/input_{number}.npy"));
        let feed = [0, 1].map(|number| read(number).unwrap().remove(0).1).into();
        let model = Engine::new().load(format!("{folder}/model.mindir")).unwrap();
        assert_settles(&mut model.session().unwrap(), &[feed]);
    }
}
