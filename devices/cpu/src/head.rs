//! Heavy `f32` kernels that can apply a chain to each part of their result while it is in cache.

mod finish;

use std::sync::Arc;

use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::Shapes;
use stepwell_components::task::Io;
use stepwell_components::{DType, Dims, Layout, Result, elements, ensure};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::rules::broadcast_strides;
use stepwell_graph::ops::{Chain, Fused};

pub(crate) use self::finish::Finish;
use self::finish::Opening;
use crate::InstructionSet;
use crate::elementwise::chain::{PerInput, Walk, align_operand};
use crate::elementwise::program::{Operand, Program};
use crate::matrix::Matrix;
use crate::nest::Nest;
use crate::simd::MAX_LANES;

/// What a head's task is given.
pub(crate) struct Launch<'a> {
    pub io: &'a Io<'a>,
    pub output: &'a mut [f32],
    pub workspace: &'a mut [f32],
    pub tail: &'a Tail<'a>,
}

/// How a head runs at one set of shapes. It sees its result as a dense matrix.
pub(crate) struct Plan {
    /// The axes of the result, outermost first.
    pub order: Dims,
    /// How many of the last of those make a row of the matrix.
    pub row_axes: usize,
    /// Floats of workspace.
    pub workspace: usize,
    /// Fills the output, and shows each element to the tail once.
    pub run: Box<dyn Fn(Launch<'_>) + Send + Sync>,
}

/// A kernel that can take a tail.
pub(crate) trait Head: Send + Sync + 'static {
    /// Plans a result of `shape`, which is not empty, from the first inputs of `resize`.
    fn plan(&self, resize: &mut Resize<'_>, shape: &[usize]) -> Result<Plan>;

    /// The constant input that it keeps packed, and never reads at launch.
    fn kept_input(&self) -> Option<usize> {
        None
    }
}

/// The chain that follows a head, with its other inputs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tail<'a> {
    program: Option<&'a Program>,
    operands: &'a [Operand<'a>],
    /// The same in two parts, if it has an opening.
    parts: Option<(Finish<'a>, Option<&'a Program>)>,
}

/// A tail's chain, whole and in two parts.
struct Programs {
    whole: Program,
    opening: Opening,
    rest: Option<Program>,
}

impl Programs {
    fn new(isa: InstructionSet, chain: &Chain) -> Self {
        let (opening, rest) = Opening::split(chain);
        let rest = (!rest.0.is_empty()).then(|| Program::new(isa, &rest));
        Self { whole: Program::new(isa, chain), opening, rest }
    }

    fn bind<'a>(&'a self, operands: &'a [Operand<'a>]) -> Tail<'a> {
        let parts = self.opening.bind(operands).map(|finish| (finish, self.rest.as_ref()));
        Tail { program: Some(&self.whole), operands, parts }
    }
}

impl<'a> Tail<'a> {
    /// The floats that a convolution computes before the tail takes them.
    pub(crate) const BATCH_FLOATS: usize = 4096;

    /// What a kernel may do to its sums before it stores them, and the tail that then remains.
    #[inline]
    pub(crate) fn split(&self) -> (Finish<'a>, Self) {
        match self.parts {
            Some((finish, program)) => (finish, Self { program, parts: None, ..*self }),
            None => (Finish::default(), *self),
        }
    }

    /// Finishes the part of the result that starts at `row` and `column`.
    #[inline]
    pub(crate) fn apply(&self, row: usize, column: usize, part: &mut Matrix<'_>) {
        let Some(program) = self.program else { return };
        let shift =
            |operand: &Operand<'_>| row * operand.stride + if operand.repeats { 0 } else { column };
        let operands = self.operands.iter().map(|operand| Operand {
            data: operand.data.map(|data| &data[shift(operand)..]),
            ..*operand
        });
        program.apply(part, &operands.collect::<PerInput<_>>());
    }
}

/// Refuses the types that the heavy kernels do not have.
pub(crate) fn require_f32(request: &KernelRequest<'_>) -> Result {
    let dtype = request.dtypes[0];
    ensure!(dtype == DType::F32, Unsupported, "the CPU runs it on f32 only, not on {dtype}");
    Ok(())
}

/// The kernel of a head alone.
pub(crate) fn kernel(head: Box<dyn Head>) -> KernelMod {
    let kept = head.kept_input();
    KernelMod::from_fn(move |resize| {
        let shape = resize.output(0).shape;
        if shape.contains(&0) {
            return Ok(());
        }
        let plan = head.plan(resize, shape)?;
        launch_joined(resize, plan, None)
    })
    .keeping(kept)
}

/// The kernel of a head and its tail.
pub(crate) fn fused_kernel(isa: InstructionSet, head: Box<dyn Head>, fused: &Fused) -> KernelMod {
    let (op, first, program) =
        (fused.head.clone(), fused.head_inputs, Arc::new(Programs::new(isa, &fused.tail)));
    let kept = head.kept_input();
    KernelMod::from_fn(move |resize| {
        let (shape, mut own) = (resize.output(0).shape, Shapes::new());
        if shape.contains(&0) {
            return Ok(());
        }
        op.infer(&resize.inputs()[..first], &mut own)?;
        let plan = head.plan(resize, &own[0])?;
        match (own[0][..] == *shape).then(|| as_matrices(resize, first, &plan)).flatten() {
            Some(strides) => {
                launch_joined(resize, plan, Some((Arc::clone(&program), first, strides)))
            }
            None => launch_apart(resize, plan, &own[0], Arc::clone(&program), first),
        }
    })
    .keeping(kept)
}

/// For each input of a tail, the distance between two rows, and whether a row is one value.
type TailStrides = SmallVec<(usize, bool), 2>;

/// Describes the tail's inputs as matrices like the head's, if they can be.
fn as_matrices(resize: &mut Resize<'_>, first: usize, plan: &Plan) -> Option<TailStrides> {
    let (shape, count) = (resize.output(0).shape, resize.inputs().len());
    let (down, across) = plan.order.split_at(plan.order.len() - plan.row_axes);
    let describe = |index| {
        let strides = [align_operand(resize, index, shape, &plan.order)];
        let line = |axes| Nest::new(shape, axes, &strides).as_line(0);
        Some((line(down)?, line(across).filter(|&stride| stride <= 1)? == 0))
    };
    (first..count).map(describe).collect()
}

fn launch_joined(
    resize: &mut Resize<'_>,
    plan: Plan,
    tail: Option<(Arc<Programs>, usize, TailStrides)>,
) -> Result {
    resize.set_layout(0, Layout::packed(resize.output(0).shape, &plan.order));
    resize.workspace::<f32>(plan.workspace)?;
    resize.launch(move |io| {
        let (output, workspace) = (io.output(), io.workspace());
        let mut operands = PerInput::from([Operand::default()]);
        if let Some((_, first, strides)) = &tail {
            let operand = |(index, &(stride, repeats))| Operand {
                data: Some(io.input(index)),
                stride,
                repeats,
            };
            operands.extend((*first..).zip(strides).map(operand));
        }
        let tail =
            tail.as_ref().map_or_else(Tail::default, |(programs, ..)| programs.bind(&operands));
        (plan.run)(Launch { io, output, workspace, tail: &tail });
        Ok(())
    })
}

/// Where the tail broadcasts the head's result, or has inputs that are not matrices like it, the
/// head writes to the workspace and the tail is a second pass.
fn launch_apart(
    resize: &mut Resize<'_>,
    plan: Plan,
    own: &[usize],
    program: Arc<Programs>,
    first: usize,
) -> Result {
    let (shape, count) = (resize.output(0).shape, resize.inputs().len());
    let added = shape.len() - own.len();
    let order = (0..added).chain(plan.order.iter().map(|axis| axis + added)).collect();
    let strides =
        broadcast_strides(own, &Layout::packed(own, &plan.order).strides(own), shape.len());
    let walk = Walk::new(resize, &program.whole, Some((order, strides)), first);
    let (length, rest) = (elements(own), elements(own).next_multiple_of(MAX_LANES));
    resize.workspace::<f32>(rest + plan.workspace)?;
    resize.launch(move |io| {
        let (output, (result, workspace)) = (io.output(), io.workspace::<f32>().split_at_mut(rest));
        (plan.run)(Launch { io, output: &mut result[..length], workspace, tail: &Tail::default() });
        let inputs =
            [&result[..length]].into_iter().chain((first..count).map(|index| io.input(index)));
        walk.run(&program.whole, io.stream(), &inputs.map(Some).collect::<PerInput<_>>(), output);
        Ok(())
    })
}
