//! Recorded work, and the slices that it runs on.
//!
//! A task is a closure and the addresses of its operands. Binding checks that nothing it writes
//! overlaps another operand, and each access checks its range against the [`Memory`] table. So a
//! task that is stale, or was moved to another entity, can give wrong numbers but nothing worse.
#![expect(unsafe_code, reason = "turns checked addresses into slices")]

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use bevy_ecs::component::Component;
use bytemuck::Pod;
use smallvec::SmallVec;

use crate::accelerator::{Recorder, Recording, Span};
use crate::device::Stream;
use crate::kernel::Resized;
use crate::memory::{Address, Memory, Slot};
use crate::{Error, Result, bail, catch_panic, ensure};

pub(crate) trait Code: Any + Send + Sync {
    fn run(&self, _: &mut Io<'_>) -> Result {
        bail!(Invalid, "the task is for an accelerator")
    }

    fn record(&self, _: Recording<'_>) -> Result {
        bail!(Invalid, "the task is for the host")
    }
}

/// A task that writes these bytes.
pub(crate) struct Known(pub SmallVec<u8, 48>);

impl Code for Known {
    fn run(&self, io: &mut Io<'_>) -> Result {
        io.output().copy_from_slice(&self.0);
        Ok(())
    }
}

/// An accelerator's task.
pub(crate) struct Recorded<F>(pub F);

impl<F: Fn(Recording<'_>) -> Result + Send + Sync + 'static> Code for Recorded<F> {
    fn record(&self, recording: Recording<'_>) -> Result {
        self.0(recording)
    }
}

impl<F: Fn(&mut Io<'_>) -> Result + Send + Sync + 'static> Code for F {
    fn run(&self, io: &mut Io<'_>) -> Result {
        self(io)
    }
}

/// One unit of work on a stream.
#[derive(Clone, Default)]
pub struct Task {
    code: Option<Arc<dyn Code>>,
    /// Inputs, then outputs, then the workspace if there is one.
    operands: SmallVec<Address, 3>,
    inputs: usize,
}

impl Task {
    /// The addresses that the task reads. One that it overwrites is empty.
    pub fn reads(&self) -> &[Address] {
        &self.operands[..self.inputs]
    }

    /// The addresses that the task writes: its outputs, then its workspace.
    pub fn writes(&self) -> &[Address] {
        &self.operands[self.inputs..]
    }

    /// Stores `code`, in the previous closure's allocation unless a cached plan shares that.
    #[inline]
    pub(crate) fn set_code(&mut self, code: impl Code) {
        let unshared = self.code.as_mut().and_then(Arc::get_mut);
        match unshared.and_then(|old| (old as &mut dyn Any).downcast_mut()) {
            Some(old) => *old = code,
            None => self.code = Some(Arc::new(code)),
        }
    }

    /// Makes the task read the first `inputs` of `operands`, and write the rest.
    #[inline]
    fn set_operands(&mut self, operands: &[Address], inputs: usize) -> Result {
        for (index, written) in operands.iter().enumerate().skip(inputs) {
            let clashes = operands[..index].iter().any(|other| other.overlaps(written));
            ensure!(!clashes, Invalid, "a task would write over its own operands: {operands:?}");
        }
        // If this unwinds half-way, nothing may be written.
        self.inputs = usize::MAX;
        if self.operands.len() != operands.len() {
            self.operands.resize(operands.len(), Address::default());
        }
        match (&mut self.operands[..], operands) {
            // The usual lengths are copied without a call.
            ([a, b], &[x, y]) => (*a, *b) = (x, y),
            ([a, b, c], &[x, y, z]) => (*a, *b, *c) = (x, y, z),
            (own, _) => own.copy_from_slice(operands),
        }
        self.inputs = inputs;
        Ok(())
    }

    /// # Safety
    /// While this runs, nothing else may access what the task writes, or write what it reads.
    #[inline(always)]
    unsafe fn run(&self, memory: &Memory, context: &Context<'_>) -> Result {
        let Some(code) = &self.code else { return Ok(()) };
        let (reads, writes) = self.operands.split_at(self.inputs);
        code.run(&mut Io { reads, writes, memory, context })
    }
}

/// What a kernel entity launches: copies that stage its inputs, then its own task.
/// A view has neither.
#[derive(Component, Clone, Default)]
pub struct Tasks {
    pub(crate) main: Task,
    pub(crate) staging: Vec<Task>,
    /// Whether the task is a copy whose source was placed at its target.
    pub(crate) elided: bool,
}

impl Tasks {
    /// The tasks in launch order.
    pub fn iter(&self) -> impl Iterator<Item = &Task> {
        self.staging.iter().chain([&self.main]).filter(|_| !self.is_empty())
    }

    /// What the task writes, if that is known without running it.
    pub(crate) fn known(&self) -> Option<&[u8]> {
        let code: &dyn Any = self.main.code.as_deref()?;
        code.downcast_ref().map(|Known(bytes)| &bytes[..])
    }

    /// Removes the tasks.
    pub fn clear(&mut self) {
        self.main.code = None;
        self.staging.clear();
    }

    /// Whether the kernel set a task, which then needs [`bind`](Self::bind).
    #[inline]
    pub fn needs_binding(&self) -> bool {
        self.main.code.is_some()
    }

    /// Whether there is nothing to launch.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.main.code.is_none() || self.elided
    }

    /// The bytes that these tasks hold outside the component, as far as they are known.
    pub fn heap_bytes(&self) -> usize {
        let closure = |task: &Task| task.code.as_deref().map_or(0, size_of_val);
        let operands = |task: &Task| size_of_val(&task.operands[..]);
        self.iter().map(|task| closure(task) + operands(task)).sum::<usize>()
            + size_of_val(&self.staging[..])
    }

    /// Points the tasks at their memory. `operands` has that of the kernel's `inputs` and then of
    /// its outputs, and is left arbitrary. `scratch` holds [`Resized::scratch_bytes`].
    #[inline]
    pub fn bind(
        &mut self,
        resized: &Resized,
        operands: &mut Vec<Address>,
        inputs: usize,
        scratch: Address,
    ) -> Result {
        self.elided = resized.is_plain_copy && operands.first() == operands.get(inputs);
        if self.elided {
            return self.main.set_operands(&[], 0);
        }
        for (staged, copy) in resized.staged.iter().zip(&mut self.staging) {
            let target = scratch.part(staged.offset, staged.bytes);
            copy.set_operands(
                &[std::mem::replace(&mut operands[staged.input], target), target],
                1,
            )?;
        }
        if let (inputs, [output, ..]) = operands.split_at_mut(inputs) {
            for (index, input) in inputs.iter_mut().enumerate() {
                if input == output && resized.may_overwrite(index) {
                    *input = Address::start_of(Slot::OVERWRITTEN, 0);
                }
            }
        }
        if let Some(bytes) = resized.workspace {
            operands.push(scratch.part(0, bytes));
        }
        self.main.set_operands(operands, inputs)
    }

    /// Gives `recorder` the commands of an accelerator's tasks, whose slots have been staged.
    pub fn record(&self, memory: &mut Memory, recorder: &mut dyn Recorder) -> Result {
        for task in self.iter() {
            let mut spans = SmallVec::<Span, 8>::new();
            for (index, &address) in task.operands.iter().enumerate() {
                let is_overwritten = address.slot == Slot::OVERWRITTEN;
                let own = task.writes().first().filter(|_| is_overwritten).unwrap_or(&address);
                spans.push(memory.locate(*own, index >= task.inputs)?);
            }
            let (reads, writes) = spans.split_at(task.inputs);
            let recording = Recording { reads, writes, recorder };
            task.code.as_ref().map_or(Ok(()), |code| code.record(recording))?;
        }
        Ok(())
    }

    /// Runs the tasks.
    #[inline(always)]
    pub fn run(&self, memory: &mut Memory, context: &Context<'_>) -> Result {
        // SAFETY: `memory` is borrowed exclusively.
        unsafe { self.run_shared(memory, context) }
    }

    /// # Safety
    /// As for [`Task::run`].
    #[inline(always)]
    unsafe fn run_shared(&self, memory: &Memory, context: &Context<'_>) -> Result {
        // SAFETY: the caller's promise covers every task.
        unsafe {
            if !self.staging.is_empty() {
                self.stage(memory, context)?;
            }
            self.main.run(memory, context)
        }
    }

    /// # Safety
    /// As for [`Task::run`].
    #[inline(never)]
    unsafe fn stage(&self, memory: &Memory, context: &Context<'_>) -> Result {
        // SAFETY: the caller's promise covers every task.
        self.staging.iter().try_for_each(|copy| unsafe { copy.run(memory, context) })
    }
}

/// Branches that run side by side, one a stream. Each waits for the event that opens the fork,
/// and whatever follows waits for the event that ends each branch.
#[derive(Clone)]
pub struct Fork {
    branches: Vec<Vec<Tasks>>,
}

impl Fork {
    /// Fails if one branch writes memory that another uses.
    pub fn new(branches: Vec<Vec<Tasks>>) -> Result<Self> {
        let mut uses = Vec::new();
        for (branch, kernels) in branches.iter().enumerate() {
            for task in kernels.iter().flat_map(Tasks::iter) {
                uses.extend(task.reads().iter().map(|&address| (address, branch, false)));
                uses.extend(task.writes().iter().map(|&address| (address, branch, true)));
            }
        }
        uses.retain(|(address, ..)| address.bytes > 0);
        uses.sort_unstable_by_key(|&(at, branch, writes)| {
            (at.slot, at.offset, at.bytes, branch, writes)
        });
        uses.dedup();
        for (index, (address, branch, writes)) in uses.iter().enumerate() {
            let later = uses[index + 1..].iter();
            for (_, other, other_writes) in later.take_while(|(at, ..)| at.overlaps(address)) {
                let safe = other == branch || !(*writes || *other_writes);
                ensure!(safe, Invalid, "streams {branch} and {other} would race on {address:?}");
            }
        }
        Ok(Self { branches })
    }

    /// The number of kernels in each branch.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.branches.iter().map(Vec::len)
    }

    /// Runs every branch, calling `between` before each kernel. A failure comes with the
    /// position of its kernel among all of the fork's.
    pub fn run(
        &self,
        memory: &mut Memory,
        context: &Context<'_>,
        between: impl Fn() -> Result + Sync,
    ) -> Result<(), (usize, Error)> {
        let (memory, failure) = (&*memory, Mutex::new(None));
        context.stream.split(self.branches.len(), &|branch, _| {
            let first: usize = self.branches[..branch].iter().map(Vec::len).sum();
            for (position, tasks) in (first..).zip(&self.branches[branch]) {
                // SAFETY: `memory` is borrowed exclusively, a stream runs each block once, and
                // `new` has checked that no branch writes what another uses.
                let launch = || unsafe { tasks.run_shared(memory, context) };
                if let Err(error) = between().and_then(|()| catch_panic(launch)) {
                    let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
                    failure.get_or_insert((position, error));
                    return;
                }
            }
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}

/// A position in a session's random sequence. Generators are pure functions of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Draw {
    /// The session's seed.
    pub seed: u64,
    /// Steps completed before this one.
    pub step: u64,
    /// Loop iterations begun in this step.
    pub turn: u64,
}

/// What all tasks of a launch share.
pub struct Context<'a> {
    /// The stream that runs their blocks.
    pub stream: &'a dyn Stream,
    /// Where random operators draw from.
    pub draw: Draw,
}

/// The operands of a running task. Asking for one that it does not have panics.
pub struct Io<'a> {
    reads: &'a [Address],
    /// Those not yet handed out.
    writes: &'a [Address],
    memory: &'a Memory,
    context: &'a Context<'a>,
}

impl<'a> Io<'a> {
    /// Input `index`, from its first element to its last.
    #[inline(always)]
    pub fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        let bytes = self.memory.readable(&self.reads[index]).expect("an input is out of range");
        // SAFETY: the range is in a live window, `set_operands` has checked that this task does
        // not write it, and the caller of `Task::run` promises that nothing else does.
        bytemuck::cast_slice(unsafe { &*bytes })
    }

    /// Input `index`, or `None` if it lies in the first output, to be overwritten in place.
    #[inline(always)]
    pub fn source<T: Pod>(&self, index: usize) -> Option<&'a [T]> {
        (self.reads[index].slot != Slot::OVERWRITTEN).then(|| self.input(index))
    }

    /// The next output, starting with the first. Its old contents are arbitrary.
    #[inline(always)]
    pub fn output<T: Pod>(&mut self) -> &'a mut [T] {
        let address = self.writes.split_off_first().expect("the task has no more outputs");
        self.exclusive(address)
    }

    /// The workspace that the kernel asked for, once. Its old contents are arbitrary.
    #[inline(always)]
    pub fn workspace<T: Pod>(&mut self) -> &'a mut [T] {
        let address = self.writes.split_off_last().expect("the task has no workspace");
        self.exclusive(address)
    }

    /// `address` must just have been removed from `writes`.
    #[inline(always)]
    fn exclusive<T: Pod>(&mut self, address: &Address) -> &'a mut [T] {
        let bytes = self.memory.writable(address).expect("an output is out of range");
        // SAFETY: the range is in a live, writable window and is handed out once. `set_operands`
        // has checked it against the task's other operands, and the caller of `Task::run` promises
        // that nothing else uses it.
        bytemuck::cast_slice_mut(unsafe { &mut *bytes })
    }

    /// The stream that the task runs on, for splitting it into blocks.
    #[inline]
    pub fn stream(&self) -> &'a dyn Stream {
        self.context.stream
    }

    /// Where a random operator draws from.
    pub fn draw(&self) -> Draw {
        self.context.draw
    }
}
