//! Tests through the `stepwell` crate's public interface.

mod accuracy;
mod binding;
mod control_flow;
mod failures;
mod fusion;
mod onnx;
mod overlap;
mod plans;
mod plugins;
mod products;
mod runtimes;
mod state;
mod steps;
mod traps;
mod weights;
