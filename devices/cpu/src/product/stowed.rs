//! Weights that a model keeps only in their packed form.

use std::sync::{Arc, OnceLock};

use stepwell_components::{Buffer, DType, Result, Storage, Tensor, byte_size};
use stepwell_graph::KernelRequest;

use super::{Packed, Packing, Rows};
use crate::InstructionSet;

/// The elements of a tensor, as packed matrices. They are unpacked if anything else reads them.
pub(crate) struct Stowed {
    pub packed: Arc<Packed>,
    /// Where the matrices are in the tensor.
    pub packing: Packing,
    unpacked: OnceLock<Buffer>,
}

impl Stowed {
    /// A tensor of `shape`, in which `packing` would find the matrices of `packed`.
    pub(crate) fn tensor(packed: Arc<Packed>, packing: Packing, shape: &[usize]) -> Result<Tensor> {
        let storage = Self { packed, packing, unpacked: OnceLock::new() };
        Tensor::from_storage(DType::F32, shape, Arc::new(storage))
    }

    pub(crate) fn of(tensor: &Tensor) -> Option<&Self> {
        tensor.storage()
    }

    fn unpack(&self) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(byte_size(DType::F32, &self.packing.sizes())?)?;
        self.packing.write_blocks(bytemuck::cast_slice_mut(&mut buffer), |place, block| {
            self.packed.unpack(place, block);
        });
        Ok(buffer)
    }
}

impl Storage for Stowed {
    fn bytes(&self) -> &[u8] {
        self.unpacked.get_or_init(|| self.unpack().expect("out of memory while unpacking weights"))
    }

    fn transposed(&self) -> Option<Arc<dyn Storage>> {
        let (packed, packing) = (Arc::clone(&self.packed), self.packing.in_transpose()?);
        Some(Arc::new(Self { packed, packing, unpacked: OnceLock::new() }))
    }
}

impl Packed {
    /// The matrices that `packing` finds in the constant `weights`, shared with the model's other
    /// programs.
    pub(crate) fn shared(
        isa: InstructionSet,
        request: &KernelRequest<'_>,
        (weights, packing): (&Tensor, Packing),
        rows: Rows,
    ) -> Result<Arc<Self>> {
        if let Some(stowed) = Stowed::of(weights).filter(|stowed| stowed.packing == packing) {
            return Ok(Arc::clone(&stowed.packed));
        }
        let pack = || Self::of(isa, &packing, weights.as_slice()?, rows);
        request.weights.get_or_prepare(weights, (packing, rows), pack)
    }
}
