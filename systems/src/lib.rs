//! The systems that run a step, and the scheduler that drives them over a world.
//!
//! This crate names no operator, format or device: it sees kernels and tensors only through
//! their components.

mod actors;
mod arena;
mod brevity;
mod control;
mod executor;
mod extension;
mod pipeline;
mod plan;
mod resize_actor;
mod rows;
mod runtime;
mod scheduler;
mod spawn;
mod stage;
mod stages;
mod state;
mod tensors;
mod watch;

pub use actors::{LoopCount, Segment};
pub use brevity::NotBrief;
pub use control::CancelToken;
pub use extension::{AddedSystem, Extensions, Outcome};
pub use resize_actor::{ResizeActor, Ticket};
pub use runtime::{MemoryReport, Settings, Statistics, Strategy};
pub use scheduler::{Bindings, Results, Scheduler};
pub use stage::{Position, Stage};
pub use tensors::{Snapshot, Tensors, TensorsMut};
pub use watch::{Launch, NodeOperand, WatchedNode};
