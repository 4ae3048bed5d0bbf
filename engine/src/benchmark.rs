//! Profiles a model's scheduling with criterion.

use std::time::Duration;

use criterion::Criterion;

use crate::observe::{StageClock, StageTimes};
use crate::{Engine, Graph, Inputs, Result, Session, SessionOptions, Stage, ensure};

/// Adds a group called `name` to `criterion`, with a figure for a whole step of `graph` on
/// `engine`, and one for each stage's share of a step, added systems included.
///
/// Steps take turns over `inputs`. Infer to Record have figures only if they keep firing, which
/// takes inputs of several shapes; to measure new plans and not cached ones, also set
/// `plan_cache_bytes` to 0. Each stage's figure includes one reading of the clock.
///
/// ```no_run
/// use stepwell::{Engine, Inputs, SessionOptions, Tensor, benchmark};
///
/// let engine = Engine::new();
/// let model = engine.load("model.onnx")?;
/// let inputs = [Inputs::from([("x", Tensor::vector(&[0.5f32; 16]))])];
/// let mut criterion = criterion::Criterion::default().configure_from_args();
/// let options = SessionOptions::default();
/// benchmark::stages(&mut criterion, "model", (&engine, model.graph()), &options, &inputs)?;
/// # Ok::<(), stepwell::Error>(())
/// ```
///
/// # Panics
/// If a step fails while it is measured, after each of `inputs` has run.
pub fn stages(
    criterion: &mut Criterion,
    name: &str,
    (engine, graph): (&Engine, &Graph),
    options: &SessionOptions,
    inputs: &[Inputs],
) -> Result {
    ensure!(!inputs.is_empty(), Invalid, "there are no inputs to run on");
    let open = |engine: Engine| {
        Stepper::warm(engine.model(graph.clone()).session_with(options.clone())?, inputs)
    };
    let (mut plain, mut timed) =
        (open(engine.clone())?, open(engine.clone().with_plugin(StageClock))?);

    let mut group = criterion.benchmark_group(name);
    group.bench_function("step", |bencher| bencher.iter(|| plain.step().expect("a step failed")));
    let round = timed.time(inputs.len() as u64)?;
    for stage in Stage::ALL.into_iter().filter(|&stage| round.firings(stage) > 0) {
        group.bench_function(format!("{stage:?}"), |bencher| {
            // Criterion rejects a time of zero, which a few steps that skip the stage would give.
            let mut time = |steps| timed.time(steps).expect("a step failed").time(stage);
            bencher.iter_custom(|steps| time(steps).max(Duration::from_nanos(1)));
        });
    }
    Ok(())
}

struct Stepper<'a> {
    session: Session,
    inputs: std::iter::Cycle<std::slice::Iter<'a, Inputs>>,
}

impl<'a> Stepper<'a> {
    /// Two rounds make and cache a plan for each of `inputs`.
    fn warm(session: Session, inputs: &'a [Inputs]) -> Result<Self> {
        let mut stepper = Self { session, inputs: inputs.iter().cycle() };
        (0..2 * inputs.len()).try_for_each(|_| stepper.step())?;
        Ok(stepper)
    }

    fn step(&mut self) -> Result {
        self.session.run(self.inputs.next().into_iter().flat_map(Inputs::iter)).map(drop)
    }

    fn time(&mut self, steps: u64) -> Result<StageTimes> {
        self.session.world()?.insert_resource(StageTimes::default());
        (0..steps).try_for_each(|_| self.step())?;
        Ok(self.session.world()?.resource::<StageTimes>().clone())
    }
}
