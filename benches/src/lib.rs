//! The graphs that the benchmarks run. Each has the input `x` and the output `y`.

pub mod graphs;
pub mod harness;
pub mod weighted;

use stepwell::{Engine, Graph, Result, Session, SessionOptions};

/// A session on one thread with fusion off, so that each node is a kernel.
pub fn plain_options() -> SessionOptions {
    SessionOptions { threads: Some(1), optimize: false, ..SessionOptions::default() }
}

/// Opens `graph` with [`plain_options`].
pub fn plain_session(graph: Graph) -> Result<Session> {
    Engine::new().model(graph).session_with(plain_options())
}
