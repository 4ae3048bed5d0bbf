//! What a kernel decides at resize: commands whose addresses are still operands and offsets.

use std::any::Any;

use smallvec::SmallVec;
use stepwell_components::accelerator::Recording;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::TensorInfo;
use stepwell_components::{ALIGNMENT, DType, Dims, Layout, Result};
use stepwell_components::{byte_size, dense_strides, elements, ensure, error};
use stepwell_graph::kernels::nest::Nest;
use stepwell_graph::ops::rules::broadcast_strides;

use crate::commands::{Action, Grid, Writer};
use crate::source::{Source, Variant};

/// The most commands that one kernel is made of. Only a recurrent layer comes near.
const MOST_STEPS: usize = 1 << 19;

/// One of a task's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Input(usize),
    Output(usize),
    Workspace,
    /// The null pointer.
    Nowhere,
}

/// A strided tensor within an operand.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub place: Place,
    /// In bytes.
    pub offset: usize,
    pub dtype: DType,
    pub shape: Dims,
    pub strides: Dims,
}

impl Region {
    /// All of an operand, as `info` describes it.
    pub(crate) fn whole(place: Place, info: &TensorInfo<'_>) -> Self {
        let (dtype, shape, strides) = (info.dtype, info.shape.into(), info.strides());
        Self { place, offset: 0, dtype, shape, strides }
    }

    /// One that is nowhere, of the same kind.
    pub(crate) fn nowhere(&self) -> Self {
        Self { place: Place::Nowhere, ..self.clone() }
    }

    /// The same memory, from element `first` on, read another way.
    pub(crate) fn part(&self, first: usize, shape: &[usize], strides: &[usize]) -> Self {
        let offset = self.offset + first * self.dtype.size();
        Self { offset, shape: shape.into(), strides: strides.into(), ..*self }
    }

    /// The same memory, from element `first` on, read as a dense tensor.
    pub(crate) fn dense(&self, first: usize, shape: &[usize]) -> Self {
        self.part(first, shape, &dense_strides(shape))
    }

    /// The strides with which it is read when it is broadcast to `rank` axes.
    pub(crate) fn spread(&self, rank: usize) -> Dims {
        broadcast_strides(&self.shape, &self.strides, rank)
    }

    pub(crate) fn order(&self) -> Dims {
        Layout::strided(&self.shape, &self.strides).order(&self.shape)
    }
}

/// A loop nest over several operands, innermost axis first. See `Walk` in `common.cuh`.
#[derive(Clone, Debug)]
pub(crate) struct Walk {
    /// Each is a size, and a stride for each operand. No size is 1.
    pub axes: SmallVec<(usize, Dims), 2>,
    operands: usize,
}

impl Walk {
    /// Walks the axes of `shape` that `order` lists, outermost first.
    pub(crate) fn new(shape: &[usize], order: &[usize], strides: &[Dims]) -> Self {
        Self::of(&Nest::new(shape, order, strides), strides.len())
    }

    pub(crate) fn of(nest: &Nest, operands: usize) -> Self {
        let mut axes: SmallVec<_, 2> =
            nest.axes(0).rev().map(|(size, _)| (size, Dims::new())).collect();
        for operand in 0..operands {
            let own = axes.iter_mut().zip(nest.axes(operand).rev());
            own.for_each(|((_, strides), (_, stride))| strides.push(stride));
        }
        axes.retain(|(size, _)| *size != 1);
        Self { axes, operands }
    }

    pub(crate) fn count(&self) -> usize {
        self.axes.iter().map(|(size, _)| size).product()
    }

    fn write(&self, rank: usize, words: &mut Vec<u64>) {
        let start = words.len();
        words.push(self.axes.len() as u64);
        for (size, strides) in &self.axes {
            words.extend(
                divisor(*size).into_iter().chain(strides.iter().map(|&stride| stride as u64)),
            );
        }
        words.resize(start + 1 + rank * (2 + self.operands), 0);
    }
}

/// The words of a `Divisor`. Those for a size under 2 must not be used to divide.
fn divisor(size: usize) -> [u64; 2] {
    [size as u64, u64::MAX / size.max(2) as u64 + 1]
}

#[derive(Clone)]
enum Argument {
    Word(u64),
    Pointer(Place, usize),
    Walk(Box<Walk>),
    Fault,
}

/// The fields of a kernel's `Args`, in order. Each has eight bytes, or is made of such.
#[derive(Clone, Default)]
pub(crate) struct Args(Vec<Argument>);

impl Args {
    pub(crate) fn numbers(mut self, numbers: impl IntoIterator<Item = usize>) -> Self {
        self.0.extend(numbers.into_iter().map(|number| Argument::Word(number as u64)));
        self
    }

    pub(crate) fn divisor(self, size: usize) -> Self {
        divisor(size).into_iter().fold(self, Self::bits)
    }

    /// A `double`.
    pub(crate) fn real(self, number: f32) -> Self {
        self.bits(f64::from(number).to_bits())
    }

    pub(crate) fn bits(mut self, word: u64) -> Self {
        self.0.push(Argument::Word(word));
        self
    }

    pub(crate) fn pointer(mut self, region: &Region) -> Self {
        self.0.push(Argument::Pointer(region.place, region.offset));
        self
    }

    pub(crate) fn pointers<'a>(self, regions: impl IntoIterator<Item = &'a Region>) -> Self {
        regions.into_iter().fold(self, Self::pointer)
    }

    pub(crate) fn walk(mut self, walk: Walk) -> Self {
        self.0.push(Argument::Walk(Box::new(walk)));
        self
    }

    /// A `Fault`, which is left empty unless the kernel `checks` its data.
    pub(crate) fn fault(mut self, checks: bool) -> Self {
        if !checks {
            return self.numbers([0, 0]);
        }
        self.0.push(Argument::Fault);
        self
    }
}

struct Step {
    action: Action,
    words: Vec<u64>,
    /// The words that are offsets into an operand.
    pointers: SmallVec<(usize, Place), 4>,
    /// The first of the two that make a `Fault`.
    fault: Option<usize>,
}

/// The steps of one kernel, while it is being resized.
pub(crate) struct Recipe<'r, 'a> {
    pub resize: &'r mut Resize<'a>,
    steps: Vec<Step>,
    workspace: usize,
}

/// The kernel whose steps `plan` writes. It is not asked when every output is empty.
pub(crate) fn kernel(
    plan: impl Fn(&mut Recipe<'_, '_>) -> Result + Send + Sync + 'static,
) -> KernelMod {
    KernelMod::from_fn(move |resize| Recipe::write(resize, &plan))
}

impl<'a> Recipe<'_, 'a> {
    /// Sets the task of `resize` to the steps that `plan` writes.
    pub(crate) fn write(
        resize: &mut Resize<'a>,
        plan: impl FnOnce(&mut Recipe<'_, 'a>) -> Result,
    ) -> Result {
        if resize.outputs().iter().all(|output| output.shape.contains(&0)) {
            return Ok(());
        }
        let mut recipe = Recipe { resize, steps: Vec::new(), workspace: 0 };
        plan(&mut recipe)?;
        recipe.finish()
    }

    /// Takes input `index` as it lies.
    pub(crate) fn input(&mut self, index: usize) -> Region {
        Region::whole(Place::Input(index), self.resize.accept(index))
    }

    /// Takes input `index` dense.
    pub(crate) fn dense_input(&self, index: usize) -> Region {
        let input = self.resize.input(index);
        Region::whole(Place::Input(index), &TensorInfo::dense(input.dtype, input.shape))
    }

    /// Writes output `index` in `layout`.
    pub(crate) fn output(&mut self, index: usize, layout: Layout) -> Region {
        let region = Region::whole(
            Place::Output(index),
            &TensorInfo { layout: &layout, ..*self.resize.output(index) },
        );
        self.resize.set_layout(index, layout);
        region
    }

    /// A dense tensor in the workspace.
    pub(crate) fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<Region> {
        let offset = self.workspace;
        self.workspace += byte_size(dtype, shape)?.next_multiple_of(ALIGNMENT);
        Ok(Region { offset, ..Region::whole(Place::Workspace, &TensorInfo::dense(dtype, shape)) })
    }

    /// Adds a launch of a generated kernel, with `blocks` along two axes.
    pub(crate) fn launch(
        &mut self,
        source: Source,
        (blocks, threads): ([usize; 2], usize),
        args: Args,
    ) -> Result {
        let fits = blocks[0] <= i32::MAX as usize && blocks[1] <= u16::MAX.into();
        ensure!(fits, Unsupported, "{blocks:?} blocks are more than a GPU can launch");
        ensure!(self.steps.len() < MOST_STEPS, Unsupported, "it takes over {MOST_STEPS} launches");
        let rank = |argument: &Argument| match argument {
            Argument::Walk(walk) => walk.axes.len(),
            _ => 0,
        };
        let rank = args.0.iter().map(rank).fold(Variant::RANK, usize::max);
        let grid = Grid { blocks: blocks.map(|count| count as u32), threads: threads as u32 };
        if elements(&blocks) > 0 {
            self.push(Action::Kernel(Variant { source, rank }, grid), rank, args);
        }
        Ok(())
    }

    /// Adds a call of a library, with `workspace` bytes for its own use.
    pub(crate) fn call(
        &mut self,
        action: Action,
        operands: [&Region; 3],
        workspace: usize,
    ) -> Result {
        let workspace = self.scratch(DType::U8, &[workspace + crate::libraries::ALIGNMENT])?;
        let args = Args::default().pointers(operands).pointer(&workspace);
        self.push(action, 0, args);
        Ok(())
    }

    /// Calls `steps`, and lets later scratch reuse what those took.
    pub(crate) fn briefly(&mut self, steps: impl FnOnce(&mut Self) -> Result) -> Result {
        let before = self.workspace;
        steps(self)?;
        self.resize.workspace::<u8>(self.workspace.max(self.resize.workspace_bytes()))?;
        self.workspace = before;
        Ok(())
    }

    fn push(&mut self, action: Action, rank: usize, args: Args) {
        let (mut words, mut pointers, mut fault) = (Vec::with_capacity(48), SmallVec::new(), None);
        for argument in args.0 {
            match argument {
                Argument::Word(word) => words.push(word),
                Argument::Pointer(Place::Nowhere, _) => words.push(0),
                Argument::Pointer(place, offset) => {
                    pointers.push((words.len(), place));
                    words.push(offset as u64);
                }
                Argument::Walk(walk) => walk.write(rank, &mut words),
                Argument::Fault => {
                    fault = Some(words.len());
                    words.extend([0, 0]);
                }
            }
        }
        self.steps.push(Step { action, words, pointers, fault });
    }

    fn finish(mut self) -> Result {
        self.briefly(|_| Ok(()))?;
        let Self { resize, steps, .. } = self;
        let blocks = |step: &Step| match step.action {
            Action::Kernel(_, Grid { blocks: [x, y], .. }) => x as usize * y as usize,
            _ => 1,
        };
        let mut needs: Vec<(Place, usize)> = Vec::new();
        for &(_, place) in steps.iter().flat_map(|step| &step.pointers) {
            if !needs.iter().any(|&(known, _)| known == place) {
                needs.push((
                    place,
                    match place {
                        Place::Input(index) => resize.input_bytes(index),
                        Place::Output(index) => resize.output_bytes(index),
                        Place::Workspace | Place::Nowhere => resize.workspace_bytes(),
                    },
                ));
            }
        }
        let blocks = steps.iter().map(blocks).max().unwrap_or(1);
        resize.record(blocks, move |recording| record(&steps, &needs, recording))
    }
}

/// Writes `steps` as commands, once each operand is seen to have the bytes that it `needs`.
fn record(steps: &[Step], needs: &[(Place, usize)], recording: Recording<'_>) -> Result {
    let Recording { reads, writes, recorder } = recording;
    let span = |place| {
        let span = match place {
            Place::Input(index) => reads.get(index),
            Place::Output(index) => writes.get(index),
            Place::Workspace | Place::Nowhere => writes.last(),
        };
        span.copied().unwrap_or_default()
    };
    for &(place, bytes) in needs {
        ensure!(span(place).bytes >= bytes, Invalid, "{place:?} is smaller than it was planned");
    }
    let writer: Option<&mut Writer> = (recorder as &mut dyn Any).downcast_mut();
    let writer = writer.ok_or_else(|| error!(Invalid, "the task is for another device"))?;
    for step in steps {
        let fault = step.fault.map(|position| (position, writer.fault()));
        let words = writer.push(step.action.clone(), &step.words);
        step.pointers.iter().for_each(|&(position, place)| words[position] += span(place).pointer);
        if let Some((position, fault)) = fault {
            words[position..][..2].copy_from_slice(&fault);
        }
    }
    Ok(())
}
