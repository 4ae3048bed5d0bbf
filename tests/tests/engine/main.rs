//! Tests through the `stepwell` crate's public interface.

mod accuracy;
mod binding;
mod brevity;
mod control_flow;
mod devices;
mod dump;
mod failures;
mod fusion;
mod mindir;
mod observers;
mod onnx;
mod overlap;
mod plans;
mod plugins;
mod products;
mod runtimes;
mod state;
mod steps;
mod stowing;
mod traps;
mod watchers;
mod weights;
