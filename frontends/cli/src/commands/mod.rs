//! One module a command. Each writes its results to `out`.

pub(crate) mod bench;
pub(crate) mod check;
pub(crate) mod devices;
pub(crate) mod inspect;
pub(crate) mod profile;
pub(crate) mod run;
