//! Memory, threads and files over a long life. They belong to the whole process, so these tests
//! have one of their own and take turns. The ignored ones are the same at full length.
#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use stepwell::ops::{Binary, Gather, MatMul, Unary};
use stepwell::{DType, Engine, ErrorKind, Model, Session, SessionOptions, Strategy, Tensor};
use stepwell_tests::{floats, graph, noise, run};

const WIDTH: usize = 32;

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

/// `y` is the size of `x` with its columns reversed, and `y1` is `total` plus row `at` of that.
fn reverser() -> Model {
    let inputs = [("x", DType::F32), ("at", DType::I64), ("total", DType::F32)];
    Engine::new().model(graph(inputs, |builder, [x, at, total]| {
        let flip = (0..WIDTH * WIDTH).map(|at| f32::from(at / WIDTH + at % WIDTH == WIDTH - 1));
        let flip = builder.constant(floats(&[WIDTH, WIDTH], &flip.collect::<Vec<_>>()));
        let reversed = builder.apply(MatMul, &[x, flip])?;
        let size = builder.apply(Unary::Abs, &[reversed])?;
        let row = builder.apply(Gather(0), &[size, at])?;
        Ok(vec![size, builder.apply(Binary::Add, &[total, row])?])
    }))
}

/// A session, and what its state should be.
struct Subject {
    session: Session,
    total: Vec<f32>,
    random: fastrand::Rng,
    /// How many steps succeeded, failed and were cancelled.
    outcomes: [usize; 3],
}

impl Subject {
    fn new(model: &Model, number: usize) -> Self {
        let strategy = [Strategy::Auto, Strategy::Step, Strategy::Pipeline][number % 3];
        let (threads, plan_cache_bytes) = (Some(1 + number % 2), 64 << 10);
        let options = SessionOptions { strategy, threads, plan_cache_bytes, ..Default::default() };
        let mut session = model.session_with(options).unwrap();
        session.carry("y1", "total").unwrap();
        let (zeros, at) = (floats(&[1, WIDTH], &[0.0; WIDTH]), Tensor::scalar(0i64));
        run(&mut session, &[&zeros, &at, &Tensor::vector(&[0f32; WIDTH])]);
        let random = fastrand::Rng::with_seed(number as u64);
        Self { session, total: vec![0.0; WIDTH], random, outcomes: [0; 3] }
    }

    fn step(&mut self) {
        let most = [4, 40, 400][self.random.usize(..3)];
        let (rows, phase) = (self.random.usize(..most), self.random.usize(..7));
        let at = self.random.usize(..=rows + rows / 8);
        let values: Vec<f32> =
            (0..rows * WIDTH).map(|at| ((at + phase) % 7) as f32 - 3.0).collect();
        let (x, index) = (floats(&[rows, WIDTH], &values), Tensor::scalar(at as i64));
        match self.session.run([("x", x.view()), ("at", index.view())]) {
            Ok(outputs) => {
                let reversed = values.chunks(WIDTH).flat_map(|row| row.iter().rev());
                let expected: Vec<f32> = reversed.map(|value| value.abs()).collect();
                self.total
                    .iter_mut()
                    .zip(&expected[at * WIDTH..][..WIDTH])
                    .for_each(|(sum, y)| *sum += y);
                let output = |name| outputs.get(name).unwrap().as_slice::<f32>().unwrap();
                assert!(output("y") == expected && output("y1") == self.total);
                self.outcomes[0] += 1;
            }
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                self.session.cancel_token().reset();
                self.outcomes[2] += 1;
            }
            Err(error) => {
                assert!(at >= rows && error.kind() == ErrorKind::Invalid, "{error}");
                self.outcomes[1] += 1;
            }
        }
    }
}

/// Eight sessions on four threads, while a fifth cancels them. Returns the resident KiB after each
/// tenth of the steps.
fn soak(steps: usize) -> Vec<usize> {
    let (model, is_done) = (reverser(), AtomicBool::new(false));
    let mut subjects: Vec<Subject> = (0..8).map(|number| Subject::new(&model, number)).collect();
    let tokens: Vec<_> = subjects.iter().map(|subject| subject.session.cancel_token()).collect();
    let work = |pair: &mut [Subject]| {
        let tenth = |_| {
            (0..steps / 40).for_each(|step| pair[step % 2].step());
            resident_kib()
        };
        (0..10).map(tenth).collect::<Vec<_>>()
    };
    let resident = std::thread::scope(|scope| {
        scope.spawn(|| {
            for token in tokens.iter().cycle().take_while(|_| !is_done.load(Relaxed)) {
                token.cancel();
                std::thread::sleep(Duration::from_micros(500));
            }
        });
        let threads: Vec<_> =
            subjects.chunks_mut(2).map(|pair| scope.spawn(|| work(pair))).collect();
        let results: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        is_done.store(true, Relaxed);
        results.into_iter().map(Result::unwrap).next().unwrap()
    });
    assert!(subjects.iter().all(|subject| !subject.outcomes.contains(&0)));
    resident
}

fn assert_flat_after_soak(steps: usize) {
    let _turn = take_turn();
    let resident = soak(steps);
    println!("resident KiB: {resident:?}");
    assert!(resident[9] <= resident[2] + 1024, "{resident:?}");
}

#[test]
fn answers_stay_right_and_memory_flat_through_failures_and_cancellations() {
    assert_flat_after_soak(20_000);
}

#[test]
#[ignore = "a million steps"]
fn a_million_steps() {
    assert_flat_after_soak(1_000_000);
}

fn assert_nothing_leaks(rounds: usize) {
    let _turn = take_turn();
    let round = || {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/examples/tiny.onnx");
        let options = SessionOptions { strategy: Strategy::Pipeline, ..Default::default() };
        let mut session = Engine::new().load(path).unwrap().session_with(options).unwrap();
        run(&mut session, &[&noise(&[3000, 4], 0), &noise(&[3000, 8], 0)]);
    };
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    (0..50).for_each(|_| round());
    let (before, threads, files) =
        (resident_kib(), count("/proc/self/task"), count("/proc/self/fd"));
    (0..rounds).for_each(|_| round());
    println!("resident KiB: {before}, then {}", resident_kib());
    assert!(resident_kib() <= before + 1024);
    // The test harness may start the next test's thread meanwhile.
    assert!(count("/proc/self/task") <= threads + 2 && count("/proc/self/fd") == files);
}

#[test]
fn loading_and_dropping_leaks_nothing() {
    assert_nothing_leaks(300);
}

#[test]
#[ignore = "ten thousand rounds"]
fn ten_thousand_loads() {
    assert_nothing_leaks(10_000);
}

#[test]
fn trim_gives_back_what_a_huge_input_took() {
    let _turn = take_turn();
    let mut session = reverser().session().unwrap();
    let mut step = |rows: usize| {
        // A broadcast row, so that the input itself takes no memory.
        let (shape, row, at) = ([rows, WIDTH], noise(&[WIDTH], 0), Tensor::scalar(0i64));
        let x = stepwell::TensorView::strided(DType::F32, &shape, &[0, 1], row.bytes()).unwrap();
        session.run([("x", x), ("at", at.view()), ("total", row.view())]).unwrap();
        let peak = resident_kib();
        session.trim();
        (peak, resident_kib())
    };
    step(2000);
    let (before, _) = step(10);
    // Allocators tend to keep what is freed after a large block has been.
    for rows in [200_000, 100_000, 2_000_000, 150_000] {
        let (peak, after) = step(rows);
        assert!(
            peak > before + 10_000 && after <= before + before / 10,
            "{before}, {peak}, {after}"
        );
    }
}
