//! Tensors in a GPU's memory, from any library that speaks DLPack.
#![expect(unsafe_code, reason = "reads the description in another library's capsule")]

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use stepwell::extend::Dims;
use stepwell::{DType, Device, DeviceTensor, Error, RawStream, Result, error};

use crate::errors::Outcome;

/// DLPack's number for the memory of a CUDA device.
const CUDA: i32 = 2;

/// The `DLTensor` that a capsule starts with.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// Null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

impl Description {
    fn dtype(&self) -> Result<DType> {
        let kind = |dtype: DType| match dtype {
            DType::Bool => 6,
            DType::BF16 => 4,
            _ if dtype.is_float() => 2,
            _ => dtype.integer_range().map_or(u8::MAX, |range| u8::from(*range.start() == 0)),
        };
        let is_own = |dtype: &&DType| {
            (kind(**dtype), dtype.bits(), 1) == (self.kind, self.bits.into(), self.lanes)
        };
        let found = DType::ALL.iter().filter(|dtype| !dtype.is_narrow()).find(is_own);
        found.copied().ok_or_else(|| {
            error!(Invalid, "DLPack's type {} of {} bits is not supported", self.kind, self.bits)
        })
    }
}

/// A tensor that its library has lent for as long as this lives.
pub(crate) struct Lent<'py> {
    _capsule: Bound<'py, PyCapsule>,
    dtype: DType,
    shape: Dims,
    strides: Dims,
    pointer: u64,
}

impl<'py> Lent<'py> {
    /// Whether `value` says that it is in the memory of a GPU.
    pub(crate) fn is_on_gpu(value: &Bound<'py, PyAny>) -> PyResult<bool> {
        let Some(locate) = value.getattr_opt("__dlpack_device__")? else { return Ok(false) };
        Ok(locate.call0()?.extract::<(i32, i32)>()?.0 == CUDA)
    }

    /// Borrows `value` from a GPU. Its library makes `stream` wait until its elements are there.
    pub(crate) fn new(
        value: &Bound<'py, PyAny>,
        device: &Device,
        stream: Option<RawStream>,
    ) -> Outcome<Self> {
        let misplaced = || misplaced(device);
        let stream =
            stream.filter(|_| *device.name == *stepwell::cuda::NAME).ok_or_else(misplaced)?;

        // DLPack calls the default stream 1.
        let keywords = [("stream", stream.handle().max(1))].into_py_dict(value.py())?;
        let capsule = value.call_method("__dlpack__", (), Some(&keywords))?;
        let capsule = capsule.cast_into::<PyCapsule>().map_err(PyErr::from)?;
        // SAFETY: a capsule of that name holds a description, and frees it only with itself.
        let described: &Description =
            unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref() };
        (described.device == [CUDA, device.id as i32]).then_some(()).ok_or_else(misplaced)?;
        let list = |numbers: *const i64| {
            let axes = 0..if numbers.is_null() { 0 } else { described.rank as usize };
            // SAFETY: a list that is there has a number for each axis.
            let sizes = axes.map(|axis| usize::try_from(unsafe { *numbers.add(axis) }).ok());
            sizes
                .collect::<Option<Dims>>()
                .ok_or_else(|| error!(Invalid, "it has a negative stride"))
        };
        let (shape, strides) = (list(described.shape)?, list(described.strides)?);
        let pointer = described.data.addr() as u64 + described.byte_offset;
        Ok(Self { dtype: described.dtype()?, shape, strides, pointer, _capsule: capsule })
    }

    pub(crate) fn tensor(&self) -> Result<DeviceTensor<'_>> {
        // SAFETY: the memory is on the session's device, and lent. If the step outlasts the loan,
        // it is on the caller's stream, in whose order libraries free their tensors.
        unsafe { DeviceTensor::new(self.dtype, &self.shape, &self.strides, self.pointer) }
    }
}

pub(crate) fn misplaced(device: &Device) -> Error {
    error!(Invalid, "it is not on the session's device, {device}")
}

/// The stream whose handle a caller has given.
pub(crate) fn stream(handle: usize) -> RawStream {
    // SAFETY: as with any extension that takes a handle, the caller answers for it.
    unsafe { RawStream::new(handle) }
}
