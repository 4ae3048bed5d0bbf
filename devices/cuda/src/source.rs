//! The text of generated kernels.

use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use ahash::AHashSet;

/// The text of one kernel, kept once for the life of the process, like its machine code.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Source(&'static str);

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

fn known() -> MutexGuard<'static, AHashSet<&'static str>> {
    static KNOWN: LazyLock<Mutex<AHashSet<&'static str>>> = LazyLock::new(Mutex::default);
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Source {
    /// The kernel that `parts` make, after `common.cuh`. Its function is called `run`.
    pub(crate) fn new(parts: &[&str]) -> Self {
        let (text, mut known) = (parts.concat(), known());
        let kept = known.get(&*text).copied().unwrap_or_else(|| text.leak());
        known.insert(kept);
        Self(kept)
    }

    /// Every one that has been made.
    #[cfg(test)]
    pub(crate) fn all() -> Vec<Self> {
        known().iter().copied().map(Self).collect()
    }
}

/// A kernel, with room for so many axes in each of its walks. Sizes and strides are arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub source: Source,
    pub rank: usize,
}

impl Variant {
    /// The least rank. Few walks have more axes once they are merged, so most kernels have one
    /// variant.
    pub(crate) const RANK: usize = 4;

    pub(crate) fn text(self) -> String {
        let (rank, common) = (self.rank, include_str!("kernels/common.cuh"));
        format!("constexpr int RANK = {rank};\n{common}{}", self.source.0)
    }
}
