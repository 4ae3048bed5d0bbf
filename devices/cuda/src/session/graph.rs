//! A CUDA graph, captured from commands.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use stepwell_components::{Result, ensure};

use super::issue::Issuer;
use crate::commands::{Commands, Writer};
use crate::driver::{Context, Owned, Status, Stream};

struct Node(sys::CUgraphNode);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Node {}

pub(super) struct Graph {
    executable: Owned<sys::CUgraphExec>,
    /// Kept for its nodes, by which the executable's are named.
    _template: Owned<sys::CUgraph>,
    /// One for each generated kernel.
    nodes: Vec<Node>,
    pub commands: Commands,
}

impl Graph {
    /// Captures the writer's commands on `stream`, which nothing else uses. None of them runs.
    pub(super) fn capture(
        context: &Arc<Context>,
        writer: &Writer,
        issuer: &mut Issuer,
        stream: &Stream,
    ) -> Result<Self> {
        let mut nodes = Vec::new();
        // The other modes would fail calls that the host's other threads make meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the capture is ended whatever happens, and each handle has its own destructor.
        let (executable, template) = unsafe {
            sys::cuStreamBeginCapture_v2(stream.raw(), mode).check()?;
            let issued =
                issuer.issue(writer, stream, &mut |on| last_node(on).map(|node| nodes.push(node)));
            let end = |to| sys::cuStreamEndCapture(stream.raw(), to);
            let template = issued.and(Owned::new(context, end, sys::cuGraphDestroy))?;
            let instantiate = |to| sys::cuGraphInstantiateWithFlags(to, template.raw, 0);
            (Owned::new(context, instantiate, sys::cuGraphExecDestroy)?, template)
        };
        Ok(Self { executable, _template: template, nodes, commands: writer.commands.clone() })
    }

    pub(super) fn launch(&self, stream: &Stream) -> Result {
        // SAFETY: both are live. The engine vouches for the memory that the commands name.
        unsafe { sys::cuGraphLaunch(self.executable.raw, stream.raw()).check() }
    }

    /// Takes the grids and arguments of `commands`, which have the same structure. Launches that
    /// are under way keep theirs. After a failure, the graph must not be used.
    pub(super) fn update(&mut self, commands: &Commands) -> Result {
        let pairs = self.commands.kernels().zip(commands.kernels());
        for ((old, new), (node, function)) in pairs.zip(self.nodes.iter().zip(&commands.functions))
        {
            if old == new {
                continue;
            }
            let (_, grid, words) = new;
            let mut argument = words.as_ptr().cast_mut().cast();
            let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
                func: function.0,
                gridDimX: grid.blocks[0],
                gridDimY: grid.blocks[1],
                gridDimZ: 1,
                blockDimX: grid.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                kernelParams: &raw mut argument,
                extra: null_mut(),
                kern: null_mut(),
                ctx: null_mut(),
            };
            // SAFETY: the node is this kernel's, and the words are its `Args`.
            unsafe {
                sys::cuGraphExecKernelNodeSetParams_v2(self.executable.raw, node.0, &parameters)
            }
            .check()?;
        }
        self.commands.clone_from(commands);
        Ok(())
    }
}

/// The node of the kernel that `stream` has just captured.
fn last_node(stream: &Stream) -> Result<Node> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let (mut nodes, mut edges, mut count) = (std::ptr::null(), std::ptr::null(), 0);
    // SAFETY: the call only writes its results, and the list has `count` nodes.
    unsafe {
        let (raw, status) = (stream.raw(), &raw mut status);
        let (list, edges) = (&raw mut nodes, &raw mut edges);
        sys::cuStreamGetCaptureInfo_v3(
            raw,
            status,
            null_mut(),
            null_mut(),
            list,
            edges,
            &raw mut count,
        )
        .check()?;
        ensure!(count == 1, Device, "a kernel was captured as {count} nodes");
        Ok(Node(*nodes))
    }
}
