//! Issues commands to streams, whether those run them or capture them.

use std::sync::Arc;

use cudarc::driver::sys;
use stepwell_components::Result;

use crate::commands::{Action, Grid, Writer};
use crate::driver::{Context, Event, Status, Stream};
use crate::gpu::Function;
use crate::libraries::Libraries;

/// From this compute capability on, a kernel can start while the one before it ends.
const OVERLAPPING_ARCHITECTURE: u32 = 90;

/// A side stream, and the event that ends its branch.
struct Side(Stream, Event);

pub(super) struct Issuer {
    libraries: Libraries,
    sides: Vec<Side>,
    fork: Event,
    context: Arc<Context>,
}

impl Issuer {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let (libraries, fork) = (Libraries::new(context), Event::new(context)?);
        Ok(Self { libraries, sides: Vec::new(), fork, context: Arc::clone(context) })
    }

    /// Has the libraries choose their algorithms, which takes far longer than a launch.
    pub(super) fn prepare(&mut self, writer: &Writer) -> Result {
        for command in &writer.commands.list {
            let prepared = self.libraries.prepare(&command.action, writer.commands.words(command));
            prepared.map_err(|error| writer.blame(command.kernel, error))?;
        }
        Ok(())
    }

    /// Issues the writer's commands. The first branch of a fork stays on `main`. `launched` is
    /// shown the stream of each generated kernel, right after its launch.
    pub(super) fn issue(
        &mut self,
        writer: &Writer,
        main: &Stream,
        launched: &mut dyn FnMut(&Stream) -> Result,
    ) -> Result {
        let (commands, mut functions) = (&writer.commands, writer.commands.functions.iter());
        let can_overlap = self.context.architecture >= OVERLAPPING_ARCHITECTURE;

        let (mut branches, mut follows_kernel) = (0usize, false);
        for command in &commands.list {
            let (words, lane) = (commands.words(command), branches.saturating_sub(1));
            let stream = lane.checked_sub(1).map_or(main, |side| &self.sides[side].0);

            let issued = match &command.action {
                &Action::Kernel(_, grid) => {
                    let function = *functions.next().expect("each kernel has its function");
                    launch(function, grid, words, stream, can_overlap && follows_kernel)
                        .and_then(|()| launched(stream))
                }
                Action::Branch => self.branch(main, &mut branches),
                Action::Join => self.join(main, &mut branches),
                call => self.libraries.call(call, words, stream, lane),
            };
            issued.map_err(|error| writer.blame(command.kernel, error))?;
            follows_kernel = matches!(command.action, Action::Kernel(..));
        }
        Ok(())
    }

    fn branch(&mut self, main: &Stream, branches: &mut usize) -> Result {
        *branches += 1;
        let Some(side) = branches.checked_sub(2) else { return main.mark(&self.fork) };
        if side == self.sides.len() {
            self.sides.push(Side(Stream::new(&self.context)?, Event::new(&self.context)?));
        }
        self.sides[side].0.follow(&self.fork)
    }

    fn join(&self, main: &Stream, branches: &mut usize) -> Result {
        let used = &self.sides[..std::mem::take(branches).saturating_sub(1)];
        used.iter()
            .try_for_each(|Side(stream, end)| stream.mark(end).and_then(|()| main.follow(end)))
    }

    /// Waits for the side streams, which a launch that failed half-way has not joined.
    pub(super) fn wait(&self) -> Result {
        self.sides.iter().try_for_each(|side| side.0.wait())
    }
}

/// If it `overlaps`, the kernel starts early, and waits for the one before it in `await_inputs`.
fn launch(
    function: Function,
    grid: Grid,
    words: &[u64],
    stream: &Stream,
    overlaps: bool,
) -> Result {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
    value.programmaticStreamSerializationAllowed = 1;
    let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    let mut early = sys::CUlaunchAttribute { id, pad: [0; 4], value };
    let config = sys::CUlaunchConfig {
        gridDimX: grid.blocks[0],
        gridDimY: grid.blocks[1],
        gridDimZ: 1,
        blockDimX: grid.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.raw(),
        attrs: &raw mut early,
        numAttrs: overlaps.into(),
    };
    let mut argument = words.as_ptr().cast_mut().cast();
    // SAFETY: the words are the kernel's `Args`, as its recipe wrote them, and point only to
    // operands whose sizes have been checked.
    unsafe { sys::cuLaunchKernelEx(&config, function.0, &raw mut argument, std::ptr::null_mut()) }
        .check()
}
