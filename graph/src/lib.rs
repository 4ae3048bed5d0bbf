//! The one graph form: its builder, its operators, the rewrites on it, and its lowering to a
//! [`Program`](stepwell_components::program::Program).
#![forbid(unsafe_code)]

mod backend;
mod builder;
pub mod compose;
mod graph;
pub mod kernels;
mod lower;
mod metadata;
pub mod ops;
pub mod rewrite;
mod sources;
mod weights;
mod widen;

pub use backend::{Backend, KernelRequest, Target};
pub use builder::{GraphBuilder, LoopBody, LoopResults};
pub use graph::{Graph, Node, Scope, ValueId, ValueInfo};
pub use lower::{Targets, lower};
pub use metadata::Metadata;
pub use weights::Weight;
