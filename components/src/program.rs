//! A compiled graph: the immutable description from which each session spawns its world.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::entities::{Branch, Lifetime, Name, Operand, Origin, Rate, StreamId};
use crate::kernel::KernelMod;
use crate::memory::Slot;
use crate::op::Op;
use crate::port::Port;
use crate::{DType, Tensor};

/// An index into [`Program::tensors`].
pub type TensorId = usize;

/// Where a segment's kernels run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Site {
    /// On the CPU.
    #[default]
    Host,
    /// On the session's device, which is not the CPU.
    Device,
}

impl Site {
    /// The slot of its arena. Every other slot is the host's, or has a mirror on an accelerator.
    #[inline]
    pub const fn arena(self) -> Slot {
        match self {
            Self::Host => Slot::ARENA,
            Self::Device => Slot::DEVICE_ARENA,
        }
    }
}

/// Where a tensor's elements are kept.
#[derive(Clone, Debug)]
pub enum Home {
    /// In the arena, within one segment.
    Arena,
    /// In its `Value` component: it is a per-shape result.
    Plan,
    /// In a slot, because it outlives a segment or belongs to the caller.
    Slot(Slot),
    /// In this constant, which a slot shows if anything reads it from memory.
    Constant(Option<Slot>, Arc<Tensor>),
}

/// A tensor entity to spawn.
#[derive(Clone, Debug)]
pub struct TensorDef {
    /// Its name.
    pub name: Name,
    /// Its element type.
    pub dtype: DType,
    /// Where its elements are kept.
    pub home: Home,
    /// The actor that gives it its shape. Inputs and constants have none.
    pub actor: Option<usize>,
    /// Its span among that segment's kernels.
    pub lifetime: Lifetime,
}

/// A kernel entity to spawn.
#[derive(Clone)]
pub struct KernelDef {
    /// The nodes that it came from.
    pub origin: Origin,
    /// What it computes.
    pub op: Op,
    /// How it computes that.
    pub kernel: KernelMod,
    /// What it reads.
    pub inputs: SmallVec<Operand<TensorId>, 2>,
    /// What it writes.
    pub outputs: SmallVec<Operand<TensorId>, 1>,
    /// When it runs.
    pub rate: Rate,
    /// The branch that it is on.
    pub guard: Option<Branch<TensorId>>,
    /// Its stream.
    pub stream: StreamId,
}

/// A tensor from outside a segment that its plan depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Import<T = TensorId> {
    /// The tensor.
    pub tensor: T,
    /// Whether the plan depends on its elements, besides its shape and layout.
    pub steers: bool,
    /// Whether its elements are in a slot, as opposed to its `Value` component.
    pub in_memory: bool,
}

/// A run of kernels whose shapes are all known before the first launches.
#[derive(Clone, Debug, Default)]
pub struct SegmentDef {
    /// Where they run.
    pub site: Site,
    /// Its kernels in [`Program::kernels`], in execution order.
    pub kernels: Range<usize>,
    /// What its plans are keyed by.
    pub imports: Vec<Import>,
    /// Runs of its kernels in which no stream reads what another writes.
    pub forks: Vec<Range<usize>>,
}

/// A value that a loop hands from one iteration to the next.
#[derive(Clone, Copy, Debug)]
pub struct Carried<T = TensorId> {
    /// Its value before the loop.
    pub initial: T,
    /// What the body reads.
    pub current: T,
    /// What the body writes.
    pub next: T,
    /// Its value after the loop.
    pub result: T,
}

/// A value of which a loop stacks one from each iteration.
#[derive(Clone, Debug)]
pub struct Scanned<T = TensorId> {
    /// What the body writes.
    pub element: T,
    /// The stack.
    pub result: T,
    /// The shape of an element, for a loop that never turns.
    pub declared: Vec<usize>,
}

/// A loop. Its body is the actors between its entrance and its exit.
#[derive(Clone, Debug)]
pub struct LoopDef<T = TensorId> {
    /// The node that it came from.
    pub origin: Origin,
    /// The branch that it is on.
    pub guard: Option<Branch<T>>,
    /// The most iterations: one `i64`.
    pub trips: T,
    /// Whether to enter at all: one `bool`.
    pub enter: T,
    /// Whether to turn again, as the body computes it.
    pub again: T,
    /// The iteration number that the body reads.
    pub iteration: T,
    /// The values handed on.
    pub carried: Vec<Carried<T>>,
    /// The values stacked.
    pub scanned: Vec<Scanned<T>>,
    /// The position of the exit among the actors.
    pub exit: usize,
}

/// A stop on a step's route.
#[derive(Clone, Debug)]
pub enum ActorDef {
    /// Plans and launches kernels.
    Segment(SegmentDef),
    /// Starts a loop, or skips it.
    Entrance(LoopDef),
    /// Turns or ends the loop whose entrance is at this position.
    Exit(usize),
}

/// How an output becomes the next step's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CarryMode {
    /// The two exchange their slots after each step.
    Swap,
    /// They exchange their slots after the first step, and the input then keeps its value.
    Once,
    /// They share a slot: the output is the input, grown in place along this axis.
    Append(i64),
}

/// An output that feeds an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Carry {
    /// The position among the outputs.
    pub output: usize,
    /// The position among the inputs.
    pub input: usize,
    /// How it is handed over.
    pub mode: CarryMode,
}

/// Everything that a session needs to run a graph.
#[derive(Clone)]
pub struct Program {
    /// The tensors.
    pub tensors: Vec<TensorDef>,
    /// The kernels, in execution order.
    pub kernels: Vec<KernelDef>,
    /// The route of a step.
    pub actors: Vec<ActorDef>,
    /// The model's inputs.
    pub inputs: Vec<(Port, TensorId)>,
    /// The model's outputs, then the pinned tensors.
    pub outputs: Vec<(Port, TensorId)>,
    /// How many of the outputs are pinned tensors.
    pub summaries: usize,
    /// The outputs that feed inputs.
    pub carries: Vec<Carry>,
    /// The number of slots in use, the arenas' included.
    pub slots: usize,
    /// For each [`Site`] in use, its kernel that changes a tensor's layout.
    pub copies: Vec<KernelMod>,
}
