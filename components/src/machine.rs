//! How much memory there is.

use std::sync::LazyLock;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The bytes of memory that the machine has, or the process's control group if that has fewer.
///
/// Systems promise more memory than they have, and kill the process that then uses it. So an
/// allocation that succeeds proves nothing, and requests are checked against this instead.
pub fn machine_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        let Ok(mut system) = System::new() else { return usize::MAX };
        system.refresh_memory();
        let group = sysinfo::get_current_pid().ok().and_then(|own| {
            let (only, nothing) = (ProcessesToUpdate::Some(&[own]), ProcessRefreshKind::nothing());
            system.refresh_processes_specifics(only, false, nothing.without_tasks());
            Some(system.process(own)?.cgroup_limits()?.total_memory)
        });
        let known = group.into_iter().chain([system.total_memory()]).filter(|&bytes| bytes > 0);
        known.min().and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
    });
    *BYTES
}
