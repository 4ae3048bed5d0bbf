//! Carried state.

use stepwell::ops::{self, Attention, Binary, Concat};
use stepwell::{DType, Dim, Engine, Graph, GraphBuilder, Session, SessionOptions, Tensor, files};
use stepwell_tests::{assert_close, floats, graph, launched, noise, run, session, try_run};

/// Adds `x` to `sum`, and fails if `index` is not 0.
fn accumulator() -> Session {
    let mut builder = GraphBuilder::new();
    let (x, index) =
        (builder.input("x", DType::F32, ["width"]), builder.input("index", DType::I64, [1]));
    let sum = builder.input("sum", DType::F32, ["width"]);
    let total = builder.apply(Binary::Add, &[sum, x]).unwrap();
    let one = builder.constant(floats(&[1], &[1.0]));
    let checked = builder.apply(ops::Gather(0), &[one, index]).unwrap();
    [("total", total), ("before", sum), ("checked", checked)]
        .iter()
        .for_each(|(name, value)| builder.output(name, *value).unwrap());
    let mut session = session(builder.finish());
    session.carry("total", "sum").unwrap();
    session
}

fn add(session: &mut Session, values: &[f32]) -> Vec<f32> {
    run(session, &[&Tensor::vector(values), &Tensor::vector(&[0i64])])[0]
        .as_slice()
        .unwrap()
        .to_vec()
}

#[test]
fn state_starts_at_zero_and_is_updated_once_a_step() {
    let mut session = accumulator();
    assert_eq!(session.state("sum").unwrap(), None);
    assert_eq!(add(&mut session, &[1.0, 2.0]), [1.0, 2.0]);
    let outputs = run(&mut session, &[&Tensor::vector(&[1f32, 1.0]), &Tensor::vector(&[0i64])]);
    assert_eq!(outputs[..2], [Tensor::vector(&[2f32, 3.0]), Tensor::vector(&[1f32, 2.0])]);
    session.trim();
    session.pin("x").unwrap();
    assert_eq!(add(&mut session, &[1.0, 1.0]), [3.0, 4.0]);
    session.reset_state().unwrap();
    assert_eq!(add(&mut session, &[5.0]), [5.0]);
}

#[test]
fn a_failed_step_leaves_the_state_even_if_it_was_given_another() {
    let mut session = accumulator();
    add(&mut session, &[1.0]);
    let (x, bad) = (Tensor::vector(&[10f32]), Tensor::vector(&[5i64]));
    assert!(try_run(&mut session, &[&x, &bad]).is_err());
    assert!(try_run(&mut session, &[&x, &bad, &x]).is_err());
    assert_eq!((add(&mut session, &[1.0]), session.total_steps()), (vec![2.0], 2));
    assert_eq!(run(&mut session, &[&x, &Tensor::vector(&[0i64]), &x])[0], Tensor::vector(&[20f32]));
}

#[test]
fn saved_state_restores_whole_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let (path, wrong) = (folder.path().join("state"), folder.path().join("wrong"));
    let mut first = accumulator();
    add(&mut first, &[1.0, 2.0]);
    first.save_state(&path).unwrap();
    assert_eq!(
        files::read_safetensors(&path).unwrap(),
        [("sum".to_owned(), Tensor::vector(&[1f32, 2.0]))]
    );

    let mut second = accumulator();
    second.restore_state(&path).unwrap();
    files::write_safetensors(&wrong, &[("sum", &Tensor::vector(&[1i32]))]).unwrap();
    let message = second.restore_state(&wrong).unwrap_err().to_string();
    assert!(message.ends_with("input 'sum': expected f32 [width], got i32 [1]"), "{message}");
    assert_eq!(add(&mut second, &[1.0, 1.0]), [2.0, 3.0]);
}

#[test]
fn an_output_carried_once_is_kept() {
    let both = graph([("x", DType::F32), ("kept", DType::F32)], |builder, [x, kept]| {
        Ok(vec![builder.apply(Binary::Add, &[x, kept])?, x])
    });
    let (mut session, [one, two]) = (session(both), [1f32, 2.0].map(Tensor::scalar));
    session.carry_once("y1", "kept").unwrap();
    assert!(
        try_run(&mut session, &[&one]).unwrap_err().to_string().contains("give it a first value")
    );
    run(&mut session, &[&one, &two]);
    for _ in 0..2 {
        assert_eq!(run(&mut session, &[&two]), [Tensor::scalar(3f32), one.clone()]);
    }
}

#[test]
fn carries_are_checked() {
    let mut session = accumulator();
    assert_eq!(
        session.carry("checked", "index").unwrap_err().to_string(),
        "cannot carry 'checked' of f32 to 'index' of i64"
    );
    assert_eq!(
        session.carry("checked", "sum").unwrap_err().to_string(),
        "'checked' or 'sum' is carried already"
    );
}

/// One head of attention over a cache of [1, 2, time, 8].
fn decoder() -> Graph {
    let mut builder = GraphBuilder::new();
    let dims = |time: &str| [Dim::Fixed(1), 2.into(), time.into(), 8.into()];
    let (new, past) = (
        builder.input("new", DType::F32, dims("tokens")),
        builder.input("past", DType::F32, dims("time")),
    );
    let present = builder.apply(Concat(-2), &[past, new]).unwrap();
    let attention = Attention { scale: 0.3, transpose_key: true, zero_nan: false };
    let y = builder.apply(attention, &[new, present, present, present, present]).unwrap();
    builder.output("y", y).and(builder.output("present", present)).unwrap();
    builder.finish()
}

#[test]
fn a_cache_grows_in_place_to_1024_tokens() {
    let (model, options) =
        (Engine::new().model(decoder()), SessionOptions { threads: Some(1), ..Default::default() });
    let (mut carried, mut copying) =
        (model.session_with(options).unwrap(), model.session().unwrap());
    carried.carry("present", "past").unwrap();
    let (mut past, mut address) = (noise(&[1, 2, 0, 8], 0), None);
    for step in 0..1020 {
        let new = noise(&[1, 2, if step == 0 { 5 } else { 1 }, 8], step);
        let outputs = carried.run([("new", new.view())]).unwrap();
        let present = outputs.get("present").unwrap().bytes().as_ptr();
        assert_eq!(*address.get_or_insert(present), present);
        let mut expected = run(&mut copying, &[&new, &past]);
        assert_close(&outputs.get("y").unwrap().to_tensor().unwrap(), &expected[0]);
        past = expected.remove(1);
    }
    assert_eq!(carried.state("past").unwrap(), Some(past));
    assert_eq!(carried.memory().moved, 0);
    assert!(carried.memory().arena < 8192, "the cache was staged");
    assert_eq!(launched(&mut carried)[..2], ["Append", "Attention"]);
}

#[test]
fn a_cache_keeps_its_contents_when_it_outgrows_its_room() {
    let mut session = session(decoder());
    session.carry("present", "past").unwrap();
    let (past, new) = (noise(&[1, 2, 2000, 8], 0), noise(&[1, 2, 1, 8], 1));
    run(&mut session, &[&new, &past]);
    let before = session.state("past").unwrap().unwrap();
    let long = noise(&[1, 2, 2100, 8], 2);
    let expected = run(&mut stepwell_tests::session(decoder()), &[&long, &before]);
    assert_eq!(run(&mut session, &[&long])[1], expected[1]);
    assert_eq!(session.memory().moved, before.bytes().len());
}
