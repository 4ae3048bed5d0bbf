//! What all sessions on one GPU share: its compiled kernels, and the weights in its memory.
#![expect(unsafe_code, reason = "calls the driver")]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ahash::{AHashMap, AHashSet};
use cudarc::driver::sys;
use stepwell_components::accelerator::{DeviceBuffer, Span};
use stepwell_components::{Result, Tensor};

use crate::compiler::Compiler;
use crate::driver::{Allocation, Context, Owned, Stream, output};
use crate::source::Variant;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A loaded kernel. It is valid for as long as its [`Gpu`].
#[derive(Clone, Copy)]
pub(crate) struct Function(pub sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}

struct Constant {
    memory: Allocation,
    /// Keeps the address that it is found by from being used again.
    _tensor: Arc<Tensor>,
}

impl DeviceBuffer for Constant {
    fn span(&self) -> Span {
        self.memory.span()
    }
}

pub(crate) struct Gpu {
    pub context: Arc<Context>,
    /// For copies that no session's work should wait behind.
    pub copies: Arc<Stream>,
    compiler: Compiler,
    functions: Mutex<AHashMap<Variant, (Function, Owned<sys::CUmodule>)>>,
    constants: Mutex<AHashMap<usize, Weak<Constant>>>,
}

impl Gpu {
    pub(crate) fn open(id: u32) -> Result<Self> {
        let context = Context::open(id)?;
        let compiler = Compiler::new(context.architecture, Compiler::usual_cache())?;
        let copies = Arc::new(context.enter(|| Stream::new(&context))?);
        let (functions, constants) = Default::default();
        Ok(Self { context, copies, compiler, functions, constants })
    }

    /// Appends the function of each of `variants` to `found`, compiling those that are new.
    pub(crate) fn functions(
        &self,
        variants: impl Iterator<Item = Variant> + Clone,
        found: &mut Vec<Function>,
    ) -> Result {
        let mut known = lock(&self.functions);
        let new: AHashSet<_> = variants.clone().filter(|it| !known.contains_key(it)).collect();
        if !new.is_empty() {
            // Sessions that have their kernels go on meanwhile.
            drop(known);
            let new = Vec::from_iter(new);
            let images = self.compiler.compile_all(&new)?;
            known = lock(&self.functions);
            for (variant, image) in new.into_iter().zip(images) {
                let loaded = self.load(&image)?;
                known.entry(variant).or_insert(loaded);
            }
        }
        found.extend(variants.map(|variant| known[&variant].0));
        Ok(())
    }

    fn load(&self, image: &[u8]) -> Result<(Function, Owned<sys::CUmodule>)> {
        // SAFETY: the image is what NVRTC made, and the calls only write their results.
        unsafe {
            let load = |to| sys::cuModuleLoadData(to, image.as_ptr().cast());
            let module = Owned::new(&self.context, load, sys::cuModuleUnload)?;
            let function = output(|to| sys::cuModuleGetFunction(to, module.raw, c"run".as_ptr()))?;
            Ok((Function(function), module))
        }
    }

    /// The device's copy of `tensor`, which lives for as long as a session uses it.
    pub(crate) fn constant(&self, tensor: &Arc<Tensor>) -> Result<Arc<dyn DeviceBuffer>> {
        let (key, mut known) = (Arc::as_ptr(tensor).addr(), lock(&self.constants));
        if let Some(constant) = known.get(&key).and_then(Weak::upgrade) {
            return Ok(constant);
        }
        let memory = self.copies.allocate(tensor.byte_size())?;
        // SAFETY: the memory has room, and the tensor is kept.
        unsafe { self.copies.upload(tensor.bytes(), memory.span().pointer)? };
        self.copies.wait()?;
        let constant = Arc::new(Constant { memory, _tensor: Arc::clone(tensor) });
        known.insert(key, Arc::downgrade(&constant));
        Ok(constant)
    }

    /// Forgets the constants that no session uses, and gives their memory back.
    pub(crate) fn sweep(&self) {
        lock(&self.constants).retain(|_, constant| constant.strong_count() > 0);
        let _ = self.context.enter(|| self.copies.wait());
    }
}
