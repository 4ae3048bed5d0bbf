//! A tensor-graph engine whose scheduler is an entity component system.
//!
//! An [`Engine`] holds plugins and operators, and loads a [`Model`]. A model holds weights, and
//! opens any number of [`Session`]s. A session is one `bevy_ecs` world, in which kernels, tensors
//! and actors are entities, and a step is a fixed sequence of systems.
//!
//! ```
//! use stepwell::{DType, Engine, GraphBuilder, Tensor, ops};
//!
//! let mut graph = GraphBuilder::new();
//! let x = graph.input("x", DType::F32, ["length"]);
//! let y = graph.apply(ops::Unary::Relu, &[x])?;
//! graph.output("y", y)?;
//!
//! // Or `Engine::new().load("model.onnx")?`.
//! let model = Engine::new().model(graph.finish());
//! let mut session = model.session()?;
//! let x = Tensor::vector(&[-1.0f32, 2.0]);
//! let outputs = session.run([("x", x.view())])?;
//! assert_eq!(outputs.get("y")?.as_slice::<f32>()?, [0.0, 2.0]);
//! # Ok::<(), stepwell::Error>(())
//! ```
//!
//! | Feature | Adds | Default |
//! |---|---|---|
//! | `onnx`, `mindir` | the readers, and `Engine::load` | yes |
//! | `cuda` | the device `cuda` | yes |
//! | `observers` | `observe`: dump, first NaN, recorder and profiler | yes |
//! | `ndarray` | `TryFrom` between tensors and `ndarray`'s views | no |
//! | `criterion` | `benchmark`: a figure for each stage of your own model | no |
#![forbid(unsafe_code)]

#[cfg(feature = "criterion")]
pub mod benchmark;
mod engine;
#[cfg(feature = "onnx")]
mod load;
mod model;
#[cfg(feature = "observers")]
pub mod observe;
mod runtimes;
mod session;
mod state;
mod steps;
mod values;

/// The version of `bevy_ecs` that added systems and components must use.
///
/// Its derive macros need the name in scope: `use stepwell::bevy_ecs::{self, prelude::*};`.
pub use bevy_ecs;
pub use engine::{Engine, Plugin, Watch};
pub use model::Model;
pub use runtimes::RuntimeManager;
pub use session::{Outputs, Session, SessionOptions};
pub use steps::Inputs;
pub use stepwell_components::Value;
pub use stepwell_components::accelerator::{DeviceTensor, RawStream};
pub use stepwell_components::device::Device;
pub use stepwell_components::port::{Dim, Form, Port};
pub use stepwell_components::{DType, Element, Error, ErrorKind, MAX_RANK, Result, catch_panic};
pub use stepwell_components::{Tensor, TensorMut, TensorView, bail, bf16, ensure, error, f16};
pub use stepwell_cpu as cpu;
#[cfg(feature = "cuda")]
pub use stepwell_cuda as cuda;
pub use stepwell_formats::files;
#[cfg(feature = "mindir")]
pub use stepwell_formats::mindir;
#[cfg(feature = "onnx")]
pub use stepwell_formats::onnx;
pub use stepwell_graph::{
    Graph, GraphBuilder, LoopBody, LoopResults, Metadata, ValueId, Weight, compose, ops,
};
pub use stepwell_systems::{CancelToken, MemoryReport, Position, ResizeActor, Stage};
pub use stepwell_systems::{Statistics, Strategy, Ticket};

/// What an added system can query.
pub mod world {
    pub use stepwell_components::Layout;
    pub use stepwell_components::entities::*;
    pub use stepwell_components::kernel::{KernelMod, Resized};
    pub use stepwell_components::memory::{Address, Slot};
    pub use stepwell_components::op::Op;
    pub use stepwell_components::program::Site;
    pub use stepwell_components::tap::Side;
    pub use stepwell_components::task::{Task, Tasks};
    pub use stepwell_systems::{AddedSystem, Launch, LoopCount, NodeOperand, Outcome, Segment};
    pub use stepwell_systems::{Snapshot, Tensors, TensorsMut, WatchedNode};
}

/// What it takes to add an operator, a kernel, a rewrite or a device.
pub mod extend {
    pub use stepwell_components::accelerator;
    pub use stepwell_components::device::{
        DeviceRuntime, GraphId, PreparedWeights, SerialStream, Stream,
    };
    pub use stepwell_components::kernel::{Kernel, KernelMod, Resize};
    pub use stepwell_components::op::{
        DTypes, Effect, Op, Operator, Reads, Shapes, TensorInfo, Work,
    };
    pub use stepwell_components::queue::{Job, Queue};
    pub use stepwell_components::task::{Draw, Io};
    pub use stepwell_components::{Buffer, Dims, Layout, byte_size};
    pub use stepwell_graph::rewrite::Editor;
    pub use stepwell_graph::{Backend, KernelRequest, Node, kernels};
}
