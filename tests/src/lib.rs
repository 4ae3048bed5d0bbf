//! What the tests of Stepwell's public interface share.

use std::sync::Arc;

use stepwell::bevy_ecs::{self, prelude::Resource};
use stepwell::extend::{DTypes, Effect, Io, KernelMod, Operator, Resize, Shapes, TensorInfo};
use stepwell::ops::rules;
use stepwell::{DType, Engine, Graph, GraphBuilder, Port, Result, Session, SessionOptions};
use stepwell::{Tensor, TensorView, ValueId};

/// Builds a graph whose inputs have any shape. Its outputs are `y`, then `y1`, `y2` and so on.
pub fn graph<const N: usize>(
    inputs: [(&str, DType); N],
    body: impl FnOnce(&mut GraphBuilder, [ValueId; N]) -> Result<Vec<ValueId>>,
) -> Graph {
    let mut builder = GraphBuilder::new();
    let inputs = inputs.map(|(name, dtype)| builder.declare_input(Port::new(name, dtype, None)));
    for (index, value) in body(&mut builder, inputs).unwrap().into_iter().enumerate() {
        builder.output(&if index == 0 { "y".into() } else { format!("y{index}") }, value).unwrap();
    }
    builder.finish()
}

/// Builds a graph from the `f32` input `x` to the output `y`.
pub fn function(body: impl FnOnce(&mut GraphBuilder, ValueId) -> Result<ValueId>) -> Graph {
    graph([("x", DType::F32)], |builder, [x]| Ok(vec![body(builder, x)?]))
}

/// A session with the default options.
pub fn session(graph: Graph) -> Session {
    Engine::new().model(graph).session().unwrap()
}

/// Options with fusion off, so that each node is a kernel.
pub fn unfused() -> SessionOptions {
    SessionOptions { optimize: false, ..SessionOptions::default() }
}

/// An `f32` tensor.
pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

/// Seeded values between -1 and 1.
pub fn noise(shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    floats(
        shape,
        &(0..shape.iter().product()).map(|_: usize| 2.0 * random.f32() - 1.0).collect::<Vec<_>>(),
    )
}

/// Runs a step on inputs in the model's order, and copies its outputs.
pub fn try_run(session: &mut Session, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let model = session.model().clone();
    let inputs =
        model.inputs().iter().zip(inputs).map(|(port, tensor)| (&*port.name, tensor.view()));
    session.run(inputs)?.iter().map(|(_, view): (_, TensorView<'_>)| view.to_tensor()).collect()
}

/// As [`try_run`], for a step that must succeed.
pub fn run(session: &mut Session, inputs: &[&Tensor]) -> Vec<Tensor> {
    try_run(session, inputs).unwrap()
}

/// Checks that a graph gives exactly `expected`, both optimised and not.
#[track_caller]
pub fn assert_gives(graph: Graph, inputs: &[&Tensor], expected: &[Tensor]) {
    let model = Engine::new().model(graph);
    for options in [unfused(), SessionOptions::default()] {
        let optimize = options.optimize;
        assert_eq!(
            run(&mut model.session_with(options).unwrap(), inputs),
            expected,
            "optimize: {optimize}"
        );
    }
}

/// Checks that two tensors agree to within rounding.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.shape(), expected.shape());
    for (a, b) in actual.as_slice::<f32>().unwrap().iter().zip(expected.as_slice::<f32>().unwrap())
    {
        assert!((a - b).abs() <= 1e-5 + 1e-4 * b.abs(), "{a} differs from {b}");
    }
}

/// The operators of the kernels that the session's current plans launch.
pub fn launched(session: &mut Session) -> Vec<String> {
    use stepwell::world::{Op, Segment};
    let world = session.world().unwrap();
    let mut segments: Vec<&Segment> = world.query::<&Segment>().iter(world).collect();
    segments.sort_by_key(|segment| segment.position());
    let kernels = segments.iter().flat_map(|segment| segment.launches());
    kernels.map(|&kernel| world.get::<Op>(kernel).unwrap().name().to_owned()).collect()
}

/// What a test's systems have seen.
#[derive(Resource, Default)]
pub struct Log(pub Vec<String>);

/// An engine with `plugin`, whose sessions have a [`Log`].
pub fn logging(plugin: impl FnOnce(&mut Engine)) -> Engine {
    let mut engine = Engine::new().with_plugin(plugin);
    engine.add_setup(|world| _ = world.init_resource::<Log>());
    engine
}

/// The lines of the session's [`Log`].
pub fn log(session: &mut Session) -> Vec<String> {
    session.world().unwrap().resource::<Log>().0.clone()
}

/// Where a [`Probe`] calls back from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// Its shape rule.
    Infer,
    /// Its kernel's resize.
    Resize,
    /// Its task.
    Launch,
}

/// An operator that copies its input, and calls a function at each [`Moment`].
#[derive(Clone)]
pub struct Probe {
    call: Arc<dyn Fn(Moment) -> Result + Send + Sync>,
    /// What it claims to do besides.
    pub effect: Effect,
    /// How long it claims to take.
    pub nanos: usize,
}

impl Probe {
    /// A pure, light one.
    pub fn new(call: impl Fn(Moment) -> Result + Send + Sync + 'static) -> Self {
        Self { call: Arc::new(call), effect: Effect::Pure, nanos: 0 }
    }

    /// An engine that has its kernel.
    pub fn engine() -> Engine {
        let mut engine = Engine::new();
        engine.backend("cpu").add_kernel(|probe: &Self, _| Ok(probe.kernel()));
        engine
    }

    /// Its kernel.
    pub fn kernel(&self) -> KernelMod {
        let probe = self.clone();
        KernelMod::from_fn(move |resize| probe.resize(resize))
    }

    fn resize(&self, resize: &mut Resize<'_>) -> Result {
        (self.call)(Moment::Resize)?;
        resize.report(self.nanos);
        let call = Arc::clone(&self.call);
        resize.launch(move |io: &mut Io<'_>| {
            io.output::<u8>().copy_from_slice(io.input(0));
            call(Moment::Launch)
        })
    }
}

impl PartialEq for Probe {
    fn eq(&self, _: &Self) -> bool {
        false
    }
}

impl std::fmt::Debug for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Probe")
    }
}

impl Operator for Probe {
    fn name(&self) -> &str {
        "Probe"
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        rules::one(inputs[0])
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        (self.call)(Moment::Infer)?;
        rules::give(outputs, inputs[0].shape)
    }

    fn effect(&self) -> Effect {
        self.effect
    }
}
