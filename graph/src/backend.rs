//! What a device contributes to compiling: its rewrites and its kernels.

use std::any::TypeId;
use std::sync::Arc;

use ahash::AHashMap;
use stepwell_components::device::PreparedWeights;
use stepwell_components::kernel::KernelMod;
use stepwell_components::op::{Op, Operator};
use stepwell_components::{DType, ErrorKind, Result, Tensor, error};

use crate::Graph;

/// What is known of a node when its kernel is chosen.
#[derive(Clone, Copy)]
pub struct KernelRequest<'a> {
    /// The type of each input.
    pub dtypes: &'a [DType],
    /// The elements of each input that is a constant.
    pub constants: &'a [Option<&'a Arc<Tensor>>],
    /// Where to keep packed forms of those constants.
    pub weights: &'a Arc<PreparedWeights>,
}

type Factory = Arc<dyn Fn(&Op, &KernelRequest<'_>) -> Result<KernelMod> + Send + Sync>;
type Rewrite = Arc<dyn Fn(&mut Graph) -> Result + Send + Sync>;

/// One kind of device's kernels and rewrites.
///
/// A node runs on the CPU if the device has no kernel for it, or if making one fails as
/// `Unsupported`. The CPU's kernels also stand in for any of the engine's copies that it lacks:
/// [`Transfer`](crate::ops::Transfer), [`Publish`](crate::ops::Publish), and
/// [`Export`](crate::ops::Export), which changes layouts.
#[derive(Clone, Default)]
pub struct Backend {
    kernels: AHashMap<TypeId, Factory>,
    rewrites: Vec<Rewrite>,
    stow: Option<Rewrite>,
    pub(crate) is_accelerator: bool,
}

impl Backend {
    /// An empty backend for an [accelerator](stepwell_components::accelerator). Its kernels use
    /// slots like the host's, so it needs no `Transfer`. Nor can the CPU stand in for its copies.
    pub fn accelerator() -> Self {
        Self { is_accelerator: true, ..Self::default() }
    }

    /// Sets how kernels are made for the operator `T`, replacing any earlier way.
    pub fn add_kernel<T: Operator>(
        &mut self,
        make: impl Fn(&T, &KernelRequest<'_>) -> Result<KernelMod> + Send + Sync + 'static,
    ) -> &mut Self {
        let factory = move |op: &Op, request: &KernelRequest<'_>| {
            make(op.downcast().expect("factories are looked up by type"), request)
        };
        self.kernels.insert(TypeId::of::<T>(), Arc::new(factory));
        self
    }

    /// Adds a rewrite that runs after the neutral ones, and after those added before it.
    pub fn add_rewrite(
        &mut self,
        rewrite: impl Fn(&mut Graph) -> Result + Send + Sync + 'static,
    ) -> &mut Self {
        self.rewrites.push(Arc::new(rewrite));
        self
    }

    /// Runs the backend's rewrites.
    pub fn rewrite(&self, graph: &mut Graph) -> Result {
        // Folding may have made new constants.
        self.stow(graph)?;
        self.rewrites.iter().try_for_each(|rewrite| rewrite(graph))
    }

    /// Sets how [constants are stowed](Graph::stow_constants) in the form that the kernels read.
    pub fn set_stow(
        &mut self,
        stow: impl Fn(&mut Graph) -> Result + Send + Sync + 'static,
    ) -> &mut Self {
        self.stow = Some(Arc::new(stow));
        self
    }

    /// Stows the constants of `graph`. The engine asks the CPU to as soon as it has a model.
    pub fn stow(&self, graph: &mut Graph) -> Result {
        self.stow.as_ref().map_or(Ok(()), |stow| stow(graph))
    }

    /// Makes the kernel for `op`.
    pub fn kernel(&self, op: &Op, request: &KernelRequest<'_>) -> Result<KernelMod> {
        let factory = self.kernels.get(&op.as_any().type_id());
        factory.ok_or_else(|| error!(Unsupported, "the device has no kernel for it"))?(op, request)
    }
}

/// A backend, with the place where it keeps one model's weights.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The kernels.
    pub backend: &'a Backend,
    /// The model's packed weights.
    pub weights: &'a Arc<PreparedWeights>,
}

impl Target<'_> {
    /// Makes the kernel for `op` on inputs of these types and constant values.
    pub fn kernel<'t>(
        &self,
        op: &Op,
        inputs: impl Iterator<Item = (DType, Option<&'t Arc<Tensor>>)>,
    ) -> Result<KernelMod> {
        type List<T> = smallvec::SmallVec<T, 4>;
        let (dtypes, constants): (List<_>, List<_>) = inputs.unzip();
        let request =
            KernelRequest { dtypes: &dtypes, constants: &constants, weights: self.weights };
        self.backend.kernel(op, &request)
    }

    /// Whether it has no kernel for `op` on inputs of these types.
    pub(crate) fn refuses(&self, op: &Op, dtypes: impl Iterator<Item = DType>) -> bool {
        let kernel = self.kernel(op, dtypes.map(|dtype| (dtype, None)));
        kernel.is_err_and(|error| error.kind() == ErrorKind::Unsupported)
    }

    /// The kernel that copies a tensor of any type to another layout.
    pub fn copy(&self) -> Result<KernelMod> {
        self.kernel(&crate::ops::Export.into(), [(DType::U8, None)].into_iter())
    }
}
