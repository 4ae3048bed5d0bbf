//! A session: one world, for one stream of calls.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bevy_ecs::world::World;
use smallvec::SmallVec;
use stepwell_components::accelerator::{DeviceTensor, RawStream};
use stepwell_components::device::Device;
use stepwell_components::entities::Name;
use stepwell_components::program::{Carry, CarryMode};
use stepwell_components::{
    Error, Result, Tensor, TensorMut, TensorView, bail, ensure, error, machine_bytes,
};
use stepwell_systems::{Bindings, CancelToken, MemoryReport, ResizeActor, Results, Scheduler};
use stepwell_systems::{NotBrief, Settings, Statistics, Strategy};

use crate::Model;
use crate::model::{Shared, Variant};

/// How a session runs. Set the fields that matter, and take the rest from `Default`.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    /// Where it runs. The default is the CPU, which also runs what another has no kernel for.
    pub device: Device,
    /// The stream to run on, if the device is an accelerator. The default is one of its own.
    pub stream: Option<RawStream>,
    /// The most threads that a step uses, the caller's included. The default is one a core.
    pub threads: Option<usize>,
    /// Whether constants are folded and operators fused. The default is yes.
    pub optimize: bool,
    /// How new plans are made.
    pub strategy: Strategy,
    /// The most bytes of plans to keep for shapes that may come again. The default is 32 MiB.
    pub plan_cache_bytes: usize,
    /// The most bytes of tensors, not counting weights. The default is what the machine or the
    /// process's control group has.
    pub memory_limit: Option<usize>,
    /// The seed of random operators. The default differs for each session.
    pub seed: Option<u64>,
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            device: Device::new(stepwell_cpu::NAME, 0),
            stream: None,
            threads: None,
            optimize: true,
            strategy: Strategy::Auto,
            plan_cache_bytes: 32 << 20,
            memory_limit: None,
            seed: None,
        }
    }
}

/// Runs a model, one step at a time, with its own memory, plans and state.
///
/// After a step fails or is cancelled, the session still works and its state is as it was.
pub struct Session {
    pub(crate) scheduler: Scheduler,
    pub(crate) model: Model,
    pub(crate) variant: Variant,
    /// The value of each thawed weight, for steps that are not given one.
    pub(crate) thawed: Vec<Arc<Tensor>>,
    /// Whether `variant` has changed since the scheduler was built.
    pub(crate) is_stale: bool,
    settings: Settings,
    token: CancelToken,
}

fn build(model: &Model, variant: &Variant, settings: &Settings) -> Result<Scheduler> {
    let (engine, program) = (&model.0.engine, model.program(variant, &settings.devices)?);
    let mut scheduler = Scheduler::new(&program, settings, &engine.extensions)?;
    engine.setups.iter().for_each(|setup| setup(scheduler.world()));
    Ok(scheduler)
}

impl Session {
    pub(crate) fn new(model: Model, options: SessionOptions) -> Result<Self> {
        let mut devices = vec![options.device.clone()];
        if *options.device.name != *stepwell_cpu::NAME {
            devices.insert(0, Device::new(stepwell_cpu::NAME, 0));
        }
        let open = |device| model.0.engine.runtimes().get(&device).map(|runtime| (device, runtime));
        let settings = Settings {
            devices: devices.into_iter().map(open).collect::<Result<_>>()?,
            stream: options.stream,
            threads: options.threads,
            strategy: options.strategy,
            plan_cache_bytes: options.plan_cache_bytes,
            memory_limit: options.memory_limit.unwrap_or_else(machine_bytes),
            seed: options.seed.unwrap_or_else(|| ahash::RandomState::new().hash_one(())),
        };
        let variant = Variant {
            device: options.device,
            optimize: options.optimize,
            pins: Vec::new(),
            carries: model.graph().updates().collect(),
            thawed: Vec::new(),
        };
        let mut scheduler = build(&model, &variant, &settings)?;
        let token = scheduler.interrupt().token.clone();
        let mut session = Self {
            scheduler,
            model,
            variant,
            thawed: Vec::new(),
            is_stale: false,
            settings,
            token,
        };
        session.reset_state()?;
        Ok(session)
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Runs one step. Inputs are read where they lie, and outputs stay valid until the next use
    /// of the session.
    #[inline]
    pub fn run<'a, N: AsRef<str>>(
        &'a mut self,
        inputs: impl IntoIterator<Item = (N, TensorView<'a>)>,
    ) -> Result<Outputs<'a>> {
        self.run_into(inputs, [] as [(&str, TensorMut<'a>); 0])
    }

    /// Runs one step, and writes some outputs to the caller's memory. If the step fails, that
    /// memory holds arbitrary values.
    #[inline]
    pub fn run_into<'a, N: AsRef<str>, M: AsRef<str>>(
        &'a mut self,
        inputs: impl IntoIterator<Item = (N, TensorView<'a>)>,
        outputs: impl IntoIterator<Item = (M, TensorMut<'a>)>,
    ) -> Result<Outputs<'a>> {
        let mut inputs = inputs.into_iter().fuse().enumerate();
        // A weight among the inputs can change the program, so that is settled before any is bound.
        let mut settled = SmallVec::<_, 32>::new();
        if self.model.0.first_fixed_weight < self.model.0.inputs.list.len() {
            for (position, (name, value)) in &mut inputs {
                settled
                    .push((self.thaw(self.model.0.inputs.find(name.as_ref(), position)?), value));
            }
        }
        self.step(Some(1), |model, bindings| {
            settled.iter().try_for_each(|&(index, value)| bindings.input(index, value))?;
            for (position, (name, value)) in inputs {
                bindings.input(model.0.inputs.find(name.as_ref(), position)?, value)?;
            }
            for (position, (name, buffer)) in outputs.into_iter().enumerate() {
                bindings.output(model.0.outputs.find(name.as_ref(), position)?, buffer)?;
            }
            Ok(())
        })
    }

    /// Runs one step if it is brief, for a thread that must not be held up. Otherwise gives `None`
    /// within that time, and leaves the state as it was.
    ///
    /// A step is brief if its kernels should take under 0.1 ms in all, and it has the plans of the
    /// step before, which was brief too. One with a loop, an added system, a kernel that
    /// [reports](crate::extend::Resize::report) no time, or a device to wait for never is.
    #[inline]
    pub fn run_if_brief<'a>(
        &'a mut self,
        inputs: &[(&str, TensorView<'a>)],
    ) -> Result<Option<Outputs<'a>>> {
        let indices = self.settle_inputs(inputs.iter().map(|&(name, _)| name))?;
        if self.is_stale || !self.scheduler.was_brief() {
            return Ok(None);
        }
        let outcome = self.step(Some(1), |_, bindings| {
            bindings.keep_brief();
            inputs
                .iter()
                .zip(&indices)
                .try_for_each(|(&(_, value), &index)| bindings.input(index, value))
        });
        match outcome {
            Err(error) if NotBrief::caused(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// The positions of these inputs. A weight among them can change the program.
    #[inline]
    fn settle_inputs<'n>(
        &mut self,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<SmallVec<usize, 32>> {
        let mut indices = SmallVec::new();
        for (position, name) in names.enumerate() {
            indices.push(self.thaw(self.model.0.inputs.find(name, position)?));
        }
        Ok(indices)
    }

    /// Runs one step with some inputs and outputs in the accelerator's memory. Each output is
    /// written densely at the start of its buffer.
    ///
    /// On a [stream](SessionOptions::stream) of the caller's, this returns before the step has run,
    /// unless an output goes to the host or a kernel checks its data.
    pub fn run_on_device<'a>(
        &'a mut self,
        from_host: &[(&str, TensorView<'a>)],
        inputs: &[(&str, DeviceTensor<'a>)],
        outputs: &[(&str, DeviceTensor<'a>)],
    ) -> Result<Outputs<'a>> {
        for (position, (name, buffer)) in outputs.iter().enumerate() {
            let mut others = inputs.iter().chain(&outputs[..position]);
            if let Some((other, _)) = others.find(|(_, other)| other.span().overlaps(buffer.span()))
            {
                bail!(Invalid, "the buffer of output '{name}' overlaps '{other}'");
            }
        }
        let names =
            from_host.iter().map(|&(name, _)| name).chain(inputs.iter().map(|&(name, _)| name));
        let indices = self.settle_inputs(names)?;
        self.step(Some(1), |model, bindings| {
            let mut indices = indices.into_iter();
            for (&(_, value), index) in from_host.iter().zip(&mut indices) {
                bindings.input(index, value)?;
            }
            for (&(_, value), index) in inputs.iter().zip(indices) {
                bindings.device_input(index, value)?;
            }
            outputs.iter().enumerate().try_for_each(|(position, &(name, buffer))| {
                bindings.device_output(model.0.outputs.find(name, position)?, buffer)
            })
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.variant.device
    }

    /// The stream that the next step runs on, if the device is an accelerator.
    pub fn stream(&mut self) -> Result<Option<RawStream>> {
        Ok(self.scheduler()?.stream())
    }

    #[inline]
    pub(crate) fn step<'a>(
        &'a mut self,
        call: Option<u64>,
        bind: impl FnOnce(&Model, &mut Bindings<'_, 'a>) -> Result,
    ) -> Result<Outputs<'a>> {
        self.scheduler()?;
        let (model, thawed) = (&self.model, &self.thawed);
        let results = self.scheduler.step(call, |bindings| {
            bind(model, bindings)?;
            let mut defaults = (model.0.first_fixed_weight..).zip(thawed);
            defaults.try_for_each(|(index, value)| bindings.default_input(index, value.view()))
        })?;
        Ok(Outputs { results, model: &model.0, pins: &self.variant.pins })
    }

    /// The scheduler, rebuilt once for any number of changes to carries and pins.
    #[inline]
    pub(crate) fn scheduler(&mut self) -> Result<&mut Scheduler> {
        if self.is_stale {
            self.rebuild()?;
        }
        Ok(&mut self.scheduler)
    }

    #[cold]
    fn rebuild(&mut self) -> Result {
        let mut scheduler = build(&self.model, &self.variant, &self.settings)?;
        scheduler.continue_from(&mut self.scheduler)?;
        (self.scheduler, self.is_stale) = (scheduler, false);
        Ok(())
    }

    /// Feeds `output` back as `input` from each step to the next, without a copy. If the output
    /// is that input with more joined to it by `Concat`, it grows in place.
    ///
    /// The state starts as zeros of the input's declared shape, where an open size is 0 on the
    /// axis that grows, that of another input's dimension of the same name, or else 1. Giving the
    /// input to a step replaces the state.
    pub fn carry(&mut self, output: &str, input: &str) -> Result {
        self.add_carry(output, input, CarryMode::Swap)
    }

    /// Feeds `output` back as `input` after the next step, and then keeps that value, as the
    /// cache of an encoder must be.
    pub fn carry_once(&mut self, output: &str, input: &str) -> Result {
        self.add_carry(output, input, CarryMode::Once)
    }

    fn add_carry(&mut self, output: &str, input: &str, mode: CarryMode) -> Result {
        let model = &self.model.0;
        let carry = Carry {
            output: model.outputs.find(output, 0)?,
            input: model.inputs.find(input, 0)?,
            mode,
        };
        ensure!(
            carry.input < self.model.inputs().len(),
            Invalid,
            "cannot carry to the weight '{input}'"
        );
        let (from, to) =
            (model.outputs.list[carry.output].dtype, model.inputs.list[carry.input].dtype);
        ensure!(from == to, Invalid, "cannot carry '{output}' of {from} to '{input}' of {to}");
        let is_taken = |other: &Carry| other.output == carry.output || other.input == carry.input;
        ensure!(
            !self.variant.carries.iter().any(is_taken),
            Invalid,
            "'{output}' or '{input}' is carried already"
        );
        self.variant.carries.push(carry);
        self.is_stale = true;
        Ok(())
    }

    pub(crate) fn carried_inputs(&self) -> impl Iterator<Item = usize> {
        self.variant.carries.iter().map(|carry| carry.input)
    }

    /// Keeps the tensor called `name` readable among each step's [`Outputs`], whatever is fused
    /// around it. One in a loop shows the last iteration.
    pub fn pin(&mut self, name: &str) -> Result {
        ensure!(
            self.model.graph().find(name).is_some(),
            Invalid,
            "the model has no tensor '{name}'"
        );
        if !self.variant.pins.iter().any(|pin| **pin == *name) {
            self.variant.pins.push(name.into());
            self.is_stale = true;
        }
        Ok(())
    }

    /// Undoes [`pin`](Self::pin).
    pub fn unpin(&mut self, name: &str) {
        let count = self.variant.pins.len();
        self.variant.pins.retain(|pin| **pin != *name);
        self.is_stale |= self.variant.pins.len() < count;
    }

    /// The token that stops this session's steps.
    pub fn cancel_token(&self) -> CancelToken {
        self.token.clone()
    }

    /// Fails any step that is still running at `deadline`, between two kernels or iterations. A run
    /// of kernels that should take under 0.1 ms in all counts as one.
    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.scheduler.interrupt().deadline = deadline;
    }

    /// Has `check` called wherever the [deadline](Self::set_deadline) is looked at, on any of a
    /// step's threads. If it gives an error, the step fails with that.
    pub fn set_check(&mut self, check: impl Fn() -> Result + Send + Sync + 'static) {
        self.scheduler.interrupt().hook = Some(Arc::new(check));
    }

    /// Starts the random sequence again, from `seed`.
    pub fn set_seed(&mut self, seed: u64) {
        self.scheduler.set_random_position([seed, 0]);
    }

    /// Grows the arena to `bytes` now, so that no later step has to. [`memory`](Self::memory)
    /// tells what a session needed for its largest input.
    pub fn reserve(&mut self, bytes: usize) -> Result {
        self.scheduler()?.reserve(bytes)
    }

    /// Gives back the arena, the outputs and the cached plans. Carried state stays.
    pub fn trim(&mut self) {
        self.scheduler.trim();
    }

    /// Where the session's memory is.
    pub fn memory(&mut self) -> MemoryReport {
        self.scheduler.memory()
    }

    /// Counts of the scheduling work so far.
    pub fn statistics(&self) -> Statistics {
        self.scheduler.statistics()
    }

    /// The steps that have finished.
    pub fn total_steps(&self) -> u64 {
        self.scheduler.loop_count().total()
    }

    /// The thread on which [`Strategy::Pipeline`] infers and resizes. It starts on first need.
    pub fn resize_actor(&mut self) -> Result<ResizeActor> {
        self.scheduler()?.resize_actor()
    }

    /// The world. Changing the carries or pins spawns a new one, on which setups run again.
    pub fn world(&mut self) -> Result<&mut World> {
        Ok(self.scheduler()?.world())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("model", &self.model).finish_non_exhaustive()
    }
}

/// The outputs and pinned tensors of a step.
///
/// They are dense, except that an output that is an input lies as it was given, and a carried
/// cache that grows in place is strided.
#[derive(Clone, Copy)]
pub struct Outputs<'a> {
    pub(crate) results: Results<'a>,
    pub(crate) model: &'a Shared,
    pins: &'a [Name],
}

impl<'a> Outputs<'a> {
    /// The output or pinned tensor called `name`. For a sequence or an optional, use
    /// [`value`](Self::value): this shows only its elements, end to end.
    #[inline]
    pub fn get(&self, name: &str) -> Result<TensorView<'a>> {
        self.results.get(self.find(name)?).unwrap_or_else(|| Err(not_run(name)))
    }

    /// The same for the output at `position` among the [model's](Model::outputs).
    #[inline]
    pub fn at(&self, position: usize) -> Result<TensorView<'a>> {
        let found = (position < self.model.outputs.list.len()).then(|| self.results.get(position));
        found
            .flatten()
            .unwrap_or_else(|| Err(error!(Invalid, "the model has no output number {position}")))
    }

    /// Its shape. Unlike [`get`](Self::get), this copies nothing from an accelerator.
    pub fn shape(&self, name: &str) -> Result<&'a [usize]> {
        self.results.shape(self.find(name)?).ok_or_else(|| not_run(name))
    }

    #[inline]
    fn find(&self, name: &str) -> Result<usize> {
        match self.pins.iter().position(|pin| **pin == *name) {
            Some(position) => Ok(self.first_pin() + position),
            None => self.model.outputs.find(name, 0),
        }
    }

    fn listed(&self) -> impl Iterator<Item = (usize, &'a str)> + use<'a> {
        let outputs = self.model.outputs.listed().iter().map(|port| &port.name).enumerate();
        outputs.chain((self.first_pin()..).zip(self.pins)).map(|(index, name)| (index, &**name))
    }

    /// The names of the outputs in the model's order, then of the pinned tensors that were
    /// computed.
    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let results = self.results;
        self.listed().filter_map(move |(index, name)| results.shape(index).and(Some(name)))
    }

    /// The same, with their values. If an accelerator has failed, the call does too, and this
    /// leaves out what could not be copied from it.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, TensorView<'a>)> + use<'a> {
        let results = self.results;
        self.listed().filter_map(move |(index, name)| Some((name, results.get(index)?.ok()?)))
    }

    /// The new values of weights lie between the outputs and the pins.
    fn first_pin(&self) -> usize {
        self.model.outputs.list.len() + self.model.graph.updates().len()
    }
}

#[cold]
fn not_run(name: &str) -> Error {
    error!(Invalid, "'{name}' is in a branch or loop that did not run")
}

impl fmt::Debug for Outputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
