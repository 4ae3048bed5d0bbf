//! How a device runs an operator: shapes in, an owned piece of plan out.

use std::sync::Arc;

use bevy_ecs::component::Component;
use smallvec::SmallVec;

use crate::accelerator::Recording;
use crate::op::TensorInfo;
use crate::task::{Io, Known, Recorded, Task, Tasks};
use crate::{ALIGNMENT, Layout, Result, byte_size, ensure};

/// Work that takes less than this many nanoseconds is not worth a block of its own.
const BLOCK_NANOS: usize = 4_000;

/// More blocks than threads let the others take over from a thread that is late or preempted.
const BLOCKS_PER_THREAD: usize = 4;

/// An operator's implementation on one device. Any closure with this signature is one.
pub trait Kernel: Send + Sync + 'static {
    /// Chooses how to run at the shapes in `resize`, and says so through it.
    ///
    /// The choice may depend only on the kernel and on what `resize` shows, since it is cached,
    /// and may be made on another thread. The order of summation must not depend on the threads.
    fn resize(&self, resize: &mut Resize<'_>) -> Result;

    /// The constant input that the kernel keeps in a form of its own, and needs only the shape of.
    fn kept_input(&self) -> Option<usize> {
        None
    }
}

impl<F: Fn(&mut Resize<'_>) -> Result + Send + Sync + 'static> Kernel for F {
    fn resize(&self, resize: &mut Resize<'_>) -> Result {
        self(resize)
    }
}

/// A shared, immutable kernel.
#[derive(Component, Clone)]
pub struct KernelMod(Arc<dyn Kernel>);

impl KernelMod {
    /// Wraps a kernel.
    pub fn new(kernel: impl Kernel) -> Self {
        Self(Arc::new(kernel))
    }

    /// Wraps a closure. Unlike [`new`](Self::new), this infers the closure's argument type.
    pub fn from_fn(resize: impl Fn(&mut Resize<'_>) -> Result + Send + Sync + 'static) -> Self {
        Self::new(resize)
    }

    /// The same kernel, with `input` as its [kept input](Kernel::kept_input).
    pub fn keeping(self, input: Option<usize>) -> Self {
        struct Keeping(KernelMod, usize);
        impl Kernel for Keeping {
            fn resize(&self, resize: &mut Resize<'_>) -> Result {
                self.0.0.resize(resize)
            }

            fn kept_input(&self) -> Option<usize> {
                Some(self.1)
            }
        }
        match input {
            Some(input) => Self::new(Keeping(self, input)),
            None => self,
        }
    }

    /// See [`Kernel::kept_input`].
    pub fn kept_input(&self) -> Option<usize> {
        self.0.kept_input()
    }
}

/// What one output needs from the memory planner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Bytes from the first element to the end of the last.
    pub bytes: usize,
    /// The input whose memory it shows, and the offset into it in bytes.
    pub view_of: Option<(usize, usize)>,
}

/// An input that is copied into the kernel's scratch memory, in a layout that it accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Staged {
    /// Which input.
    pub input: usize,
    /// Where the copy starts in the scratch memory.
    pub offset: usize,
    /// The size of the copy.
    pub bytes: usize,
    /// The number of blocks that it is split into.
    pub block_dim: usize,
}

/// What a kernel decided for its current shapes.
#[derive(Component, Clone, Debug, Default, PartialEq, Eq)]
pub struct Resized {
    /// One for each output. None while the kernel is on a branch that is not taken.
    pub outputs: SmallVec<Placement, 1>,
    /// The inputs that are copied first.
    pub staged: Vec<Staged>,
    /// Bytes of workspace.
    pub workspace: Option<usize>,
    /// The number of blocks that the task is split into.
    pub block_dim: usize,
    /// Its estimated time on one thread, in nanoseconds, or 0 if it gave none.
    pub nanos: usize,
    /// Whether the task only copies input 0, so that it can be dropped if that is made in place.
    pub is_plain_copy: bool,
    overwritable: u64,
}

impl Resized {
    /// Whether the first output may take over the memory of `input`.
    #[inline]
    pub fn may_overwrite(&self, input: usize) -> bool {
        input < 64 && self.overwritable >> input & 1 == 1
    }

    /// The bytes needed only while the kernel runs: its workspace, then staged inputs.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.staged.last().map_or(self.workspace.unwrap_or(0), |last| last.offset + last.bytes)
    }
}

/// The shapes that a kernel is resized for, and the record of what it decides.
///
/// Inputs arrive dense unless the kernel [accepts](Self::accept) or [requires](Self::require)
/// another layout: the engine inserts the copies. Outputs are dense unless it says otherwise.
pub struct Resize<'a> {
    inputs: &'a [TensorInfo<'a>],
    outputs: &'a [TensorInfo<'a>],
    threads: usize,
    resized: &'a mut Resized,
    layouts: &'a mut [Layout],
    task: &'a mut Task,
    launches: bool,
    /// The inputs whose layout the kernel has chosen, with the one to copy them to if any.
    chosen: SmallVec<(usize, Option<Layout>), 2>,
}

impl<'a> Resize<'a> {
    /// The inputs, as they lie in memory.
    #[inline]
    pub fn inputs(&self) -> &'a [TensorInfo<'a>] {
        self.inputs
    }

    /// Input `index`, as it lies in memory.
    #[inline]
    pub fn input(&self, index: usize) -> &'a TensorInfo<'a> {
        &self.inputs[index]
    }

    /// The type and shape of each output.
    pub fn outputs(&self) -> &'a [TensorInfo<'a>] {
        self.outputs
    }

    /// The type and shape of output `index`.
    #[inline]
    pub fn output(&self, index: usize) -> &'a TensorInfo<'a> {
        &self.outputs[index]
    }

    /// Takes input `index` in the layout that it has.
    #[inline]
    pub fn accept(&mut self, index: usize) -> &'a TensorInfo<'a> {
        if !self.inputs[index].layout.is_dense() {
            self.chosen.push((index, None));
        }
        &self.inputs[index]
    }

    /// Takes input `index` in `layout`, which has no gaps and no repeats.
    pub fn require(&mut self, index: usize, layout: Layout) {
        let copy = (*self.inputs[index].layout != layout).then_some(layout);
        self.chosen.push((index, copy));
    }

    /// Writes output `index` in `layout`.
    #[inline]
    pub fn set_layout(&mut self, index: usize, layout: Layout) {
        self.layouts[index] = layout;
    }

    /// Makes the first output show the memory of `input` in `layout`, from element `offset` on.
    pub fn view(&mut self, input: usize, layout: Layout, offset: usize) {
        let dtype = self.accept(input).dtype;
        self.resized.outputs[0].view_of = Some((input, offset * dtype.size()));
        self.layouts[0] = layout;
    }

    /// Lets the first output take over the memory of `input`, which has the same layout. The
    /// task must then read that input with [`Io::source`].
    #[inline]
    pub fn may_overwrite(&mut self, input: usize) {
        if input < 64 {
            self.resized.overwritable |= 1 << input;
        }
    }

    /// Declares that the task copies the bytes of input 0 unchanged.
    pub fn is_plain_copy(&mut self) {
        self.resized.is_plain_copy = true;
    }

    /// Asks for a workspace of `count` elements of `T`.
    pub fn workspace<T>(&mut self, count: usize) -> Result {
        self.resized.workspace = Some(byte_size(crate::DType::U8, &[count, size_of::<T>()])?);
        Ok(())
    }

    /// The bytes of workspace that have been asked for.
    pub fn workspace_bytes(&self) -> usize {
        self.resized.workspace.unwrap_or(0)
    }

    /// The bytes that input `index` will span at launch, in the layout chosen so far.
    pub fn input_bytes(&self, index: usize) -> usize {
        let input = &self.inputs[index];
        let is_as_it_lies = self
            .chosen
            .iter()
            .rfind(|(chosen, _)| *chosen == index)
            .is_some_and(|(_, copy)| copy.is_none());
        let layout = if is_as_it_lies { input.layout } else { &Layout::DENSE };
        layout.extent(input.shape) * input.dtype.size()
    }

    /// The same for output `index`.
    pub fn output_bytes(&self, index: usize) -> usize {
        self.layouts[index].extent(self.outputs[index].shape) * self.outputs[index].dtype.size()
    }

    /// Reports that the task takes about `nanos` on one thread and has `parts` independent
    /// parts. Returns the number of blocks to split it into.
    #[inline]
    pub fn split(&mut self, nanos: usize, parts: usize) -> usize {
        self.report(nanos.max(1));
        if self.threads == 1 || nanos < 2 * BLOCK_NANOS {
            return 1;
        }
        let wanted = (nanos / BLOCK_NANOS).min(self.threads * BLOCKS_PER_THREAD);
        // A multiple of the thread count, so that no thread is left with an extra block.
        let even = if wanted > self.threads { wanted - wanted % self.threads } else { wanted };
        let blocks = even.min(parts).max(1);
        self.resized.block_dim = self.resized.block_dim.max(blocks);
        blocks
    }

    /// Reports that the task takes at least about `nanos` on one thread. Heavy tasks that are not
    /// [split](Self::split) run beside those of other streams.
    #[inline]
    pub fn report(&mut self, nanos: usize) {
        self.resized.nanos = self.resized.nanos.max(nanos);
    }

    /// The number of workers that may run `blocks` at once, each with a share of the workspace.
    pub fn workers(&self, blocks: usize) -> usize {
        if blocks > 1 { self.threads } else { 1 }
    }

    /// Sets the task. It is dropped if every output is empty.
    #[inline]
    pub fn launch(
        &mut self,
        task: impl Fn(&mut Io<'_>) -> Result + Send + Sync + 'static,
    ) -> Result {
        self.task.set_code(task);
        self.launches = true;
        Ok(())
    }

    /// Sets a task that writes `bytes`, for a kernel whose only output is known already.
    pub fn write(&mut self, bytes: &[u8]) -> Result {
        self.report(5 + bytes.len() / 32);
        self.task.set_code(Known(bytes.into()));
        self.launches = true;
        Ok(())
    }

    /// As [`launch`](Self::launch), for an accelerator, which runs it as `blocks`.
    pub fn record(
        &mut self,
        blocks: usize,
        task: impl Fn(Recording<'_>) -> Result + Send + Sync + 'static,
    ) -> Result {
        self.task.set_code(Recorded(task));
        (self.launches, self.resized.block_dim) = (true, blocks);
        Ok(())
    }
}

/// Resizes kernels for one device.
#[derive(Clone)]
pub struct Resizer {
    /// The device's kernel that copies input 0, as it lies, to the layout of output 0.
    pub copy: KernelMod,
    /// The threads that a task may use.
    pub threads: usize,
}

impl Resizer {
    /// Resizes `kernel`, and the copies that stage its inputs. `layouts` receives those of the
    /// outputs. Inputs that are not read at launch must be shown as dense.
    #[inline]
    pub fn resize(
        &self,
        kernel: &KernelMod,
        (inputs, outputs): (&[TensorInfo<'_>], &[TensorInfo<'_>]),
        (resized, tasks): (&mut Resized, &mut Tasks),
        layouts: &mut [Layout],
    ) -> Result {
        resized.outputs.clear();
        outputs.iter().for_each(|_| resized.outputs.push(Placement::default()));
        resized.staged.clear();
        (resized.workspace, resized.block_dim, resized.nanos) = (None, 1, 0);
        (resized.is_plain_copy, resized.overwritable) = (false, 0);

        let (threads, task, chosen) = (self.threads, &mut tasks.main, SmallVec::new());
        let mut resize =
            Resize { inputs, outputs, threads, resized, layouts, task, launches: false, chosen };
        kernel.0.resize(&mut resize)?;

        let mut writes = outputs.is_empty();
        let results = resize.resized.outputs.iter_mut().zip(outputs).zip(&*resize.layouts);
        for ((placement, output), layout) in results {
            placement.bytes = layout.extent(output.shape).saturating_mul(output.dtype.size());
            writes |= placement.bytes > 0 && placement.view_of.is_none();
        }
        if !writes {
            resize.resized.workspace = None;
            drop(resize);
            tasks.clear();
            return Ok(());
        }
        ensure!(resize.launches, Invalid, "the kernel set no task to write its outputs");
        if resize.chosen.is_empty() && inputs.iter().all(|input| input.layout.is_dense()) {
            tasks.staging.clear();
            return Ok(());
        }
        self.stage(&mut resize, &mut tasks.staging)
    }

    fn stage(&self, resize: &mut Resize<'_>, copies: &mut Vec<Task>) -> Result {
        let resized = &mut *resize.resized;
        for (index, input) in resize.inputs.iter().enumerate() {
            let layout = match resize.chosen.iter().rfind(|(chosen, _)| *chosen == index) {
                Some((_, Some(layout))) => layout.clone(),
                None if !input.layout.is_dense() => Layout::DENSE,
                _ => continue,
            };
            let position = resized.staged.len();
            if copies.len() == position {
                copies.push(Task::default());
            }
            let mut copy =
                Tasks { main: std::mem::take(&mut copies[position]), ..Tasks::default() };
            let target = [TensorInfo { layout: &layout, value: None, ..*input }];
            let operands = (std::slice::from_ref(input), &target[..]);
            let mut needs = Resized::default();
            self.resize(&self.copy, operands, (&mut needs, &mut copy), &mut [layout.clone()])?;
            copies[position] = copy.main;

            let offset = resized.scratch_bytes().next_multiple_of(ALIGNMENT);
            let (bytes, block_dim) = (needs.outputs[0].bytes, needs.block_dim);
            resized.staged.push(Staged { input: index, offset, bytes, block_dim });
            resized.overwritable &= !1u64.unbounded_shl(index as u32);
        }
        copies.truncate(resized.staged.len());
        Ok(())
    }
}
