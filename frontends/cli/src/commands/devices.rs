//! `stepwell devices`

use std::io::Write;

use stepwell::{Device, Result, RuntimeManager};

pub(crate) fn devices(out: &mut impl Write) -> Result {
    let runtimes = RuntimeManager::global();
    for name in runtimes.names() {
        match runtimes.get(&Device::new(&name, 0)) {
            Ok(runtime) => writeln!(out, "{name}: {}", runtime.describe())?,
            Err(error) => writeln!(out, "{name}: unavailable: {error}")?,
        }
    }
    Ok(())
}
