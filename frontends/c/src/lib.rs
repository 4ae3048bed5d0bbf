//! Stepwell's C interface: a thin layer over the `stepwell` crate, from which `cbindgen` writes
//! `include/stepwell.h`.
#![expect(unsafe_code, reason = "every function takes pointers from C")]
#![expect(clippy::missing_safety_doc, reason = "the header states one contract for all of them")]

pub mod callback;
pub mod engine;
mod handle;
pub mod model;
pub mod operator;
mod pointer;
pub mod session;
pub mod status;
pub mod step;
pub mod tensor;
