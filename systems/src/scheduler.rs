//! Drives the schedules of one world through a step.
//!
//! A Bevy schedule has no back edge, and a run condition costs more than the system it skips. So
//! there are four schedules, and after each the systems say which is next.
#![expect(unsafe_code, reason = "lends callers' memory to the world for one step")]

use std::marker::PhantomData;
use std::sync::Arc;

use bevy_ecs::prelude::*;
use bevy_ecs::world::WorldId;
use stepwell_components::accelerator::{DeviceTensor, RawStream};
use stepwell_components::memory::{Address, Slot, SlotUse};
use stepwell_components::program::{Home, Program, Site};
use stepwell_components::{
    Buffer, DType, Error, Layout, Result, Tensor, TensorMut, TensorView, catch_panic, ensure, error,
};

use crate::actors::{LoopCount, Segment};
use crate::brevity::Effort;
use crate::control::Interrupt;
use crate::extension::{Extensions, Instance};
use crate::resize_actor::ResizeActor;
use crate::runtime::{MemoryReport, Phase, Runtime, Settings, Statistics, missing};
use crate::stage::Stage;
use crate::stages::{Schedules, offload};
use crate::tensors::{Parts, view};

/// One world, and the schedules that run steps on it.
///
/// After a step, the memory table still shows the caller's buffers, so that results can borrow
/// them. Every method that could reach it afterwards ends those loans first.
pub struct Scheduler {
    world: World,
    id: WorldId,
    schedules: Schedules,
    on_failure: Vec<Instance<InMut<'static, Error>>>,
    tensors: QueryState<Parts<'static>>,
    /// Whether a step is kernels alone, with no added system and no device to wait for.
    is_predictable: bool,
}

/// The runtime of `world`, which must be the one with `id`.
#[inline]
fn runtime(world: &mut World, id: WorldId) -> &mut Runtime {
    let is_own = world.id() == id;
    match world.get_resource_mut::<Runtime>() {
        Some(runtime) if is_own => runtime.into_inner(),
        // Whoever has it could read the caller's buffers after they are freed.
        _ => {
            eprintln!("stepwell: a system has replaced or emptied a session's world");
            std::process::abort()
        }
    }
}

impl Scheduler {
    /// Spawns `program`, with `extensions` added to the built-in systems.
    pub fn new(
        program: &Arc<Program>,
        settings: &Settings,
        extensions: &Extensions,
    ) -> Result<Self> {
        let mut world = crate::spawn::world(program, settings)?;
        let mut stages = extensions.in_stages.iter().map(|(position, _)| position.stage);
        let mut runtime = world.resource_mut::<Runtime>();
        runtime.is_watched = stages.any(|stage| matches!(stage, Stage::Launch | Stage::Route));
        runtime.progress.is_shared = settings.stream.is_some();
        let (device, opener) = settings.devices.last().ok_or_else(missing)?;
        match opener.accelerator(settings.stream)? {
            Some(accelerator) => runtime.memory.mirror_on(accelerator),
            None => ensure!(settings.stream.is_none(), Invalid, "{device} takes no stream"),
        }
        let waits = runtime.memory.accelerator().is_some() || runtime.executors.has_queue();
        let is_predictable = extensions.is_empty() && !waits;
        let (id, schedules) = (world.id(), Schedules::new(&mut world, extensions)?);
        let on_failure = extensions.on_failure.iter().map(|make| make(&mut world));
        let on_failure = on_failure.collect::<Result<_>>()?;
        Ok(Self { tensors: world.query(), world, id, schedules, on_failure, is_predictable })
    }

    fn runtime(&mut self) -> &mut Runtime {
        let runtime = runtime(&mut self.world, self.id);
        runtime.memory.end_loans();
        runtime
    }

    /// The world.
    pub fn world(&mut self) -> &mut World {
        self.runtime();
        &mut self.world
    }

    /// Runs one step on what `bind` gives it. `call` is the number of steps in the call that
    /// this one begins, if it does. On failure, carried state is as it was.
    #[inline]
    pub fn step<'a>(
        &'a mut self,
        call: Option<u64>,
        bind: impl FnOnce(&mut Bindings<'_, 'a>) -> Result,
    ) -> Result<Results<'a>> {
        let runtime = self.runtime();
        runtime.given.iter_mut().for_each(|given| given.dtype = None);
        runtime.copied_outputs.clear();
        runtime.effort = Effort::new(0);
        // A panic in an earlier `bind` may have left values staged.
        runtime.states.roll_back(&mut runtime.memory);
        (runtime.new_call, runtime.attempt) = (call, runtime.attempt + 1);
        runtime.failure = bind(&mut Bindings { runtime, borrows: PhantomData }).err();
        self.drive()?;
        self.tensors.update_archetypes(&self.world);
        Ok(Results { runtime: self.world.resource(), scheduler: self })
    }

    fn drive(&mut self) -> Result {
        let Self { world, id, schedules, .. } = self;
        let outcome = catch_panic(|| {
            schedules.begin.run(world);
            loop {
                let runtime = runtime(world, *id);
                match runtime.phase {
                    Phase::Plan if runtime.failure.is_none() => schedules.plan.run(world),
                    Phase::Launch if runtime.failure.is_none() => schedules.launch.run(world),
                    Phase::Done => return runtime.failure.take().map_or(Ok(()), Err),
                    _ => break,
                }
            }
            schedules.end.run(world);
            runtime(world, *id).failure.take().map_or(Ok(()), Err)
        });
        // A failure that came before a panic is the cause.
        outcome.map_err(|error| {
            let cause = runtime(&mut self.world, self.id).failure.take();
            self.annotate(cause.unwrap_or(error))
        })
    }

    /// Shows a step's error to the systems that were added for it.
    #[cold]
    fn annotate(&mut self, mut error: Error) -> Error {
        let committed = self.loop_count().total();
        offload::recover(runtime(&mut self.world, self.id), &mut error, committed);
        for system in &mut self.on_failure {
            if let Err(failure) = system.try_run(&mut error, &mut self.world) {
                error.add_note(format_args!("and then {failure}"));
            }
        }
        self.runtime();
        error
    }

    /// Whether the last step was brief, so that the next may be [kept so](Bindings::keep_brief).
    #[inline]
    pub fn was_brief(&self) -> bool {
        self.is_predictable && self.world.resource::<Runtime>().effort.is_brief()
    }

    /// Waits for the steps that an accelerator may still be running, when a call ends early.
    pub fn settle(&mut self) -> Result {
        let committed = self.loop_count().total();
        offload::settle(self.runtime(), committed)
    }

    /// The stream of the session's accelerator.
    pub fn stream(&mut self) -> Option<RawStream> {
        Some(self.runtime().memory.accelerator()?.stream())
    }

    /// The loop-count actor's counts.
    pub fn loop_count(&self) -> LoopCount {
        let actor = self.world.get_resource::<Runtime>().map(|runtime| runtime.loop_count);
        actor.and_then(|actor| self.world.get(actor)).copied().unwrap_or_default()
    }

    /// Counts of the scheduling work so far.
    pub fn statistics(&self) -> Statistics {
        self.world.resource::<Runtime>().statistics
    }

    /// What stops steps early.
    pub fn interrupt(&mut self) -> &mut Interrupt {
        &mut self.runtime().interrupt
    }

    /// Goes on with the random sequence from a seed and a step.
    pub fn set_random_position(&mut self, [seed, step]: [u64; 2]) {
        let draw = &mut self.runtime().draw;
        (draw.seed, draw.step) = (seed, step);
    }

    /// The seed, and the steps taken since it was set.
    pub fn random_position(&self) -> [u64; 2] {
        let draw = self.world.resource::<Runtime>().draw;
        [draw.seed, draw.step]
    }

    /// The resize thread, which starts if it has not yet.
    pub fn resize_actor(&mut self) -> Result<ResizeActor> {
        self.runtime().pipeline.actor().cloned()
    }

    /// A dense copy of the state of input number `input`, if it is carried and has been set.
    pub fn state(&mut self, input: usize) -> Result<Option<Tensor>> {
        let runtime = self.runtime();
        let Some(state) = runtime.states.by_input[input].map(|index| &runtime.states.all[index])
        else {
            return Ok(None);
        };
        let Some(shape) = &state.shape else { return Ok(None) };
        let (layout, bytes) = (state.layout(shape), runtime.memory.read(state.address(shape)?)?);
        TensorView::strided(state.port.dtype, shape, layout.explicit_strides(), bytes)?
            .to_tensor()
            .map(Some)
    }

    /// Replaces all state by these values of inputs. If one does not fit, nothing changes.
    pub fn set_states(&mut self, values: &[(usize, TensorView<'_>)]) -> Result {
        let Runtime { states, memory, program, .. } = self.runtime();
        let staged = values.iter().try_for_each(|&(input, value)| {
            let index = states.by_input[input].ok_or_else(|| {
                error!(Invalid, "input '{}' is not carried", program.inputs[input].0.name)
            })?;
            states.all[index].stage(memory, value)
        });
        if staged.is_ok() {
            for state in &mut states.all {
                let is_given = values.iter().any(|&(input, _)| input == state.carry.input);
                if is_given { state.settle(true) } else { state.reset(memory) }
            }
        }
        states.roll_back(memory);
        staged
    }

    /// Takes over the state, counts and interrupts of a scheduler of the same model.
    pub fn continue_from(&mut self, earlier: &mut Self) -> Result {
        for input in 0..earlier.runtime().given.len() {
            let Some(value) = earlier.state(input)? else { continue };
            let (old, new) = (earlier.runtime(), self.runtime());
            if let Some((from, to)) = old.states.by_input[input].zip(new.states.by_input[input]) {
                new.states.all[to].stage(&mut new.memory, value.view())?;
                new.states.all[to].settle(!old.states.all[from].takes_output());
            }
        }
        let (count, old, new) = (earlier.loop_count(), earlier.runtime(), self.runtime());
        (new.draw, new.statistics, new.interrupt) =
            (old.draw, old.statistics, old.interrupt.clone());
        let actor = new.loop_count;
        *self.world.get_mut(actor).ok_or_else(missing)? = count;
        Ok(())
    }

    /// Grows the arena of the session's device to at least `bytes`, and touches its pages.
    pub fn reserve(&mut self, bytes: usize) -> Result {
        let Runtime { memory, is_reserved, .. } = self.runtime();
        *is_reserved = true;
        let site = if memory.accelerator().is_some() { Site::Device } else { Site::Host };
        let slot = site.arena();
        if memory.capacity(slot) < bytes {
            memory.reallocate(slot, bytes, 0)?;
        }
        // Zeros would be optimised away, or leave the pages shared.
        memory.write(Address::start_of(slot, bytes))?.fill(u8::MAX);
        memory.stage(site, SlotUse { slot, kept: bytes, written: 0 })
    }

    /// Frees the arena, the outputs and the cached plans. Carried state stays.
    pub fn trim(&mut self) {
        let Runtime { program, memory, states, cache, pipeline, attempt, .. } = self.runtime();
        let slots = program.tensors.iter().filter_map(|tensor| {
            if let Home::Slot(slot) = tensor.home { Some(slot) } else { None }
        });
        let kept: ahash::AHashSet<Slot> = states.all.iter().map(|state| state.input.slot).collect();
        for slot in
            slots.chain([Slot::ARENA, Slot::DEVICE_ARENA]).filter(|slot| !kept.contains(slot))
        {
            memory.replace(slot, Buffer::default());
        }
        // An accelerator gives memory back when it is next waited for.
        memory.accelerator().inspect(|accelerator| accelerator.recover());
        cache.clear();
        pipeline.trim();
        *attempt += 1;
        self.runtime().is_reserved = false;
    }

    /// Where the memory is.
    pub fn memory(&mut self) -> MemoryReport {
        let peaks = self
            .world
            .query::<&Segment>()
            .iter(&self.world)
            .map(|segment| segment.plan.peak_live_bytes)
            .max();
        let Runtime { memory, states, cache, .. } = self.runtime();
        let (arena, state) = (
            memory.capacity(Slot::ARENA) + memory.capacity(Slot::DEVICE_ARENA),
            states.all.iter().map(|state| memory.capacity(state.input.slot)).sum(),
        );
        let slots = memory.allocated() - arena - state;
        MemoryReport {
            arena,
            peak_live: peaks.unwrap_or(0),
            state,
            slots,
            plan_cache: cache.bytes(),
            moved: memory.moved(),
        }
    }
}

/// Takes a step's inputs and output buffers, which stay borrowed for `'a`.
pub struct Bindings<'r, 'a> {
    runtime: &'r mut Runtime,
    /// Invariant, so that nothing that lives for less than `'a` can be bound.
    borrows: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl<'a> Bindings<'_, 'a> {
    /// Has the step fail with [`NotBrief`](crate::NotBrief) rather than plan, enter a loop, or
    /// launch kernels that are not brief.
    #[inline]
    pub fn keep_brief(&mut self) {
        self.runtime.effort.must_be_brief = true;
    }

    /// Notes what input number `index` is like, and returns its slot.
    #[inline]
    fn give(
        &mut self,
        index: usize,
        dtype: DType,
        shape: &[usize],
        layout: Layout,
    ) -> Result<Slot> {
        let Runtime { given, program, .. } = &mut *self.runtime;
        let (given, (port, tensor)) = (&mut given[index], &program.inputs[index]);
        ensure!(given.dtype.is_none(), Invalid, "input '{}' is given twice", port.name);
        given.dtype = Some(dtype);
        given.shape.set(Some(shape));
        given.layout = layout;
        if let Home::Slot(slot) = program.tensors[*tensor].home { Ok(slot) } else { Err(missing()) }
    }

    /// Binds input number `index` without a copy. If it is carried, a copy replaces its state.
    #[inline]
    pub fn input(&mut self, index: usize, value: TensorView<'a>) -> Result {
        let slot = self.give(index, value.dtype(), value.shape(), value.layout())?;
        let Runtime { states, memory, .. } = &mut *self.runtime;
        match states.by_input[index] {
            Some(state) => states.all[state].stage(memory, value)?,
            // SAFETY: the bytes are borrowed for `'a`, as is the scheduler, whose next use ends
            // the loan.
            None => unsafe { memory.lend(slot, value.bytes()) },
        }
        Ok(())
    }

    /// Binds input number `index` where it lies on the session's accelerator.
    pub fn device_input(&mut self, index: usize, value: DeviceTensor<'a>) -> Result {
        let slot = self.give(index, value.dtype(), value.shape(), value.layout())?;
        let Runtime { states, memory, program, .. } = &mut *self.runtime;
        let (name, is_carried) = (&program.inputs[index].0.name, states.by_input[index].is_some());
        ensure!(!is_carried, Invalid, "input '{name}' is carried: give its value from the host");
        memory.lend_on_device(slot, value, true)
    }

    /// Binds input number `index`, unless it is bound already.
    pub fn default_input(&mut self, index: usize, value: TensorView<'a>) -> Result {
        if self.runtime.given[index].dtype.is_some() { Ok(()) } else { self.input(index, value) }
    }

    /// Checks a buffer for output number `index`, and returns the slot to lend it to.
    #[inline]
    fn receive(&mut self, index: usize, dtype: DType) -> Result<Slot> {
        let Runtime { returned, copied_outputs, memory, program, .. } = &mut *self.runtime;
        let (returned, port) = (&returned[index], &program.outputs[index].0);
        ensure!(
            dtype == port.dtype,
            Invalid,
            "output '{}': expected a buffer of {}, got {dtype}",
            port.name,
            port.dtype
        );
        ensure!(!memory.is_lent(returned.loan), Invalid, "output '{}' is bound twice", port.name);
        if returned.loan != returned.tensor.slot {
            copied_outputs.push(index);
        }
        Ok(returned.loan)
    }

    /// Has output number `index` written to `buffer`.
    #[inline]
    pub fn output(&mut self, index: usize, buffer: TensorMut<'a>) -> Result {
        let slot = self.receive(index, buffer.dtype())?;
        // SAFETY: as for an input, and the borrow is exclusive.
        unsafe { self.runtime.memory.lend_mut(slot, buffer.into_bytes()) };
        Ok(())
    }

    /// Has output number `index` written to `buffer` on the session's accelerator.
    pub fn device_output(&mut self, index: usize, buffer: DeviceTensor<'a>) -> Result {
        let name = &self.runtime.program.outputs[index].0.name;
        ensure!(buffer.layout().is_dense(), Invalid, "output '{name}': its buffer is strided");
        let slot = self.receive(index, buffer.dtype())?;
        self.runtime.memory.lend_on_device(slot, buffer, false)
    }
}

/// The outputs and pinned tensors of a step.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    scheduler: &'a Scheduler,
    runtime: &'a Runtime,
}

impl<'a> Results<'a> {
    /// Number `index` of the program's outputs. A carried one shows the state that it became.
    /// There is none for a pinned tensor that the step did not compute.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<Result<TensorView<'a>>> {
        view(self.runtime, self.parts(index)?)
    }

    /// Its shape, which unlike its elements never has to be waited for.
    pub fn shape(&self, index: usize) -> Option<&'a [usize]> {
        let (_, shape, _, _, owner) = self.parts(index)?;
        shape.get().filter(|_| self.runtime.has_reached(owner.0))
    }

    #[inline(always)]
    fn parts(&self, index: usize) -> Option<Parts<'a>> {
        let (runtime, Scheduler { world, tensors, .. }) = (self.runtime, self.scheduler);
        let tensor = match runtime.states.by_output.get(index)? {
            Some(state) => runtime.states.all[*state].input,
            None => runtime.returned[index].tensor,
        };
        tensors.get_manual(world, tensor.entity).ok()
    }

    /// Whether the call wants another step.
    pub fn goes_again(&self) -> bool {
        self.scheduler.loop_count().goes_again()
    }
}
