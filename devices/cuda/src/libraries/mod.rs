//! cuBLASLt and cuDNN. Each is loaded when a session first needs it. Algorithms come from their
//! heuristics, so a new shape is never timed, and always gives the same bits.
#![expect(unsafe_code, reason = "calls the libraries")]

mod blas;
mod dnn;

use std::hash::Hash;
use std::sync::Arc;

use ahash::AHashMap;
use stepwell_components::{DType, Result};

use self::blas::Blas;
pub(crate) use self::blas::{Operand, Product};
pub(crate) use self::dnn::Convolution;
use self::dnn::Dnn;
use crate::commands::Action;
use crate::driver::{Context, Stream};

/// What the libraries want of a workspace's address. Recipes leave room to round it up.
pub(crate) const ALIGNMENT: usize = 256;

/// The most shapes that a library's choices are kept for.
const MOST_SHAPES: usize = 4096;

/// The two operands, the result and the workspace.
type Pointers = [u64; 4];

pub(crate) struct Libraries {
    blas: Option<Blas>,
    dnn: Option<Dnn>,
    context: Arc<Context>,
}

impl Libraries {
    pub(crate) fn new(context: &Arc<Context>) -> Self {
        Self { blas: None, dnn: None, context: Arc::clone(context) }
    }

    /// Chooses the algorithm for `action`, if it is a library's.
    pub(crate) fn prepare(&mut self, action: &Action, words: &[u64]) -> Result {
        match action {
            Action::Product(product) => self.blas()?.prepare(product, pointers(words)).map(drop),
            Action::Convolution(convolution) => self.dnn()?.prepare(convolution).map(drop),
            _ => Ok(()),
        }
    }

    /// Issues `action` to `stream`. Calls that may run at once must differ in their `lane`.
    pub(crate) fn call(
        &mut self,
        action: &Action,
        words: &[u64],
        stream: &Stream,
        lane: usize,
    ) -> Result {
        match action {
            Action::Product(product) => self.blas()?.run(product, pointers(words), stream),
            Action::Convolution(convolution) => {
                self.dnn()?.run(convolution, pointers(words), stream, lane)
            }
            _ => Ok(()),
        }
    }

    fn blas(&mut self) -> Result<&mut Blas> {
        let blas = self.blas.take().map_or_else(|| Blas::new(&self.context), Ok)?;
        Ok(self.blas.insert(blas))
    }

    fn dnn(&mut self) -> Result<&mut Dnn> {
        let dnn = self.dnn.take().map_or_else(|| Dnn::new(&self.context), Ok)?;
        Ok(self.dnn.insert(dnn))
    }
}

fn pointers(words: &[u64]) -> Pointers {
    [words[0], words[1], words[2], words[3].next_multiple_of(ALIGNMENT as u64)]
}

fn on_device<T>(pointer: u64) -> *mut T {
    std::ptr::without_provenance_mut(pointer as usize)
}

/// The factors 1 and 0, in the type that a library computes `dtype` in.
fn scales(dtype: DType) -> [*const std::ffi::c_void; 2] {
    static SINGLE: [f32; 2] = [1.0, 0.0];
    static DOUBLE: [f64; 2] = [1.0, 0.0];
    match dtype {
        DType::F64 => DOUBLE.each_ref().map(|scale| std::ptr::from_ref(scale).cast()),
        _ => SINGLE.each_ref().map(|scale| std::ptr::from_ref(scale).cast()),
    }
}

/// The entry of `key`, which `make` makes if there is none.
fn cached<K: Hash + Eq, V>(
    known: &mut AHashMap<K, V>,
    key: K,
    make: impl FnOnce() -> Result<V>,
) -> Result<&V> {
    if known.len() >= MOST_SHAPES {
        known.clear();
    }
    Ok(match known.entry(key) {
        std::collections::hash_map::Entry::Occupied(entry) => entry.into_mut(),
        std::collections::hash_map::Entry::Vacant(entry) => entry.insert(make()?),
    })
}
