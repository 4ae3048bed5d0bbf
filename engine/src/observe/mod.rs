//! Plugins that show what a step does. They use nothing that your own plugins cannot.
//!
//! ```
//! use stepwell::observe::{CheckFinite, Recorder};
//! use stepwell::{DType, Engine, GraphBuilder, Tensor, ops::Unary};
//!
//! let mut graph = GraphBuilder::new();
//! let x = graph.input("x", DType::F32, [2]);
//! let root = graph.apply(Unary::Sqrt, &[x])?;
//! let y = graph.apply(Unary::Exp, &[root])?;
//! graph.output("y", y)?;
//!
//! let engine = Engine::new().with_plugin(CheckFinite).with_plugin(Recorder::default());
//! let mut session = engine.model(graph.finish()).session()?;
//! let error = session.run([("x", Tensor::vector(&[4f32, -1.0]).view())]).unwrap_err();
//! assert_eq!(error.node(), Some("Sqrt_0"));
//! # Ok::<(), stepwell::Error>(())
//! ```

mod dump;
mod finite;
mod profile;
mod recorder;
mod stage_clock;
mod statistics;

pub use dump::{Dump, FirstOverflow, NodePattern, Statistic, Trigger};
pub use finite::CheckFinite;
pub use profile::{ArenaBlock, KernelProfile, OperatorProfile, Profile, Profiler, Span, Subject};
pub use recorder::{LaunchRecord, LaunchRing, OperandRecord, Recorder};
pub use stage_clock::{StageClock, StageTimes};
pub use statistics::TensorStatistics;
