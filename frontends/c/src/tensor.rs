//! Tensors as C sees them.

use std::ffi::{c_char, c_void};
use std::ops::Range;

use stepwell::{DType, Result, TensorMut, TensorView, error, onnx};

use crate::pointer;

/// An element type: the number that ONNX gives it. The common ones are named here, and ONNX's
/// narrower ones take a byte an element.
pub type StepwellType = u32;

/// `float`
pub const STEPWELL_F32: StepwellType = 1;
/// `uint8_t`
pub const STEPWELL_U8: StepwellType = 2;
/// `int8_t`
pub const STEPWELL_I8: StepwellType = 3;
/// `uint16_t`
pub const STEPWELL_U16: StepwellType = 4;
/// `int16_t`
pub const STEPWELL_I16: StepwellType = 5;
/// `int32_t`
pub const STEPWELL_I32: StepwellType = 6;
/// `int64_t`
pub const STEPWELL_I64: StepwellType = 7;
/// `bool`
pub const STEPWELL_BOOL: StepwellType = 9;
/// IEEE half precision
pub const STEPWELL_F16: StepwellType = 10;
/// `double`
pub const STEPWELL_F64: StepwellType = 11;
/// `uint32_t`
pub const STEPWELL_U32: StepwellType = 12;
/// `uint64_t`
pub const STEPWELL_U64: StepwellType = 13;
/// bfloat16
pub const STEPWELL_BF16: StepwellType = 16;

/// A tensor that someone else owns.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StepwellTensor {
    /// Its name. Stepwell sets it only in attributes.
    pub name: *const c_char,
    /// Its element type.
    pub dtype: StepwellType,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: *const usize,
    /// The stride of each axis in elements, or NULL if it is dense and row-major.
    pub strides: *const usize,
    /// The first element, aligned for its type.
    pub data: *const c_void,
    /// The bytes at `data`.
    pub bytes: usize,
}

/// An output that is asked for, and where it then is.
#[repr(C)]
pub struct StepwellOutput {
    /// The name of an output or a pinned tensor.
    pub name: *const c_char,
    /// The element type of `buffer`.
    pub dtype: StepwellType,
    /// Memory to write it to, densely. If it is NULL, the session's own is used.
    pub buffer: *mut c_void,
    /// The bytes at `buffer`.
    pub capacity: usize,
    /// The result, which Stepwell sets. Its shape, and its data unless that is in `buffer`, are
    /// valid until the session is next used.
    pub tensor: StepwellTensor,
}

pub(crate) fn dtype(code: StepwellType) -> Result<DType> {
    onnx::dtype(code.into()).map_err(|error| error!(Invalid, "{error}"))
}

pub(crate) fn type_code(dtype: DType) -> StepwellType {
    onnx::type_code(dtype) as StepwellType
}

fn addresses<T>(start: *const T, bytes: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(bytes)
}

impl StepwellTensor {
    /// Describes a tensor that has no elements yet.
    pub(crate) fn without_data(dtype: DType, shape: &[usize]) -> Self {
        let (name, strides, data) = Default::default();
        let (dtype, rank, shape) = (type_code(dtype), shape.len(), shape.as_ptr());
        Self { name, dtype, rank, shape, strides, data, bytes: 0 }
    }

    /// Its name and its elements.
    ///
    /// # Safety
    /// Each of its pointers must be null or valid for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn view<'a>(&self) -> Result<(&'a str, TensorView<'a>)> {
        // SAFETY: the caller promises it.
        let name = unsafe { pointer::text("a tensor's name", self.name) }?;
        let view = || {
            let strides = if self.strides.is_null() { 0 } else { self.rank };
            // SAFETY: as above.
            let (shape, strides, bytes) = unsafe {
                (
                    pointer::slice("the shape", self.shape, self.rank)?,
                    pointer::slice("the strides", self.strides, strides)?,
                    pointer::slice("the data", self.data.cast::<u8>(), self.bytes)?,
                )
            };
            TensorView::strided(dtype(self.dtype)?, shape, strides, bytes)
        };
        Ok((name, view().map_err(|error| error.context(format_args!("tensor '{name}'")))?))
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        addresses(self.data, self.bytes)
    }
}

impl From<TensorView<'_>> for StepwellTensor {
    #[inline]
    fn from(view: TensorView<'_>) -> Self {
        let (data, bytes) = (view.bytes().as_ptr().cast(), view.bytes().len());
        let is_dense = view.strides().is_empty();
        let strides = if is_dense { std::ptr::null() } else { view.strides().as_ptr() };
        Self { strides, data, bytes, ..Self::without_data(view.dtype(), view.shape()) }
    }
}

impl StepwellOutput {
    /// Lends its buffer.
    ///
    /// # Safety
    /// The buffer must be valid for `'a`, and nothing else may use it meanwhile.
    #[inline]
    pub(crate) unsafe fn lend<'a>(&self) -> Result<TensorMut<'a>> {
        let mut bytes = pointer::array("an output's buffer", self.buffer.cast(), self.capacity)?;
        // SAFETY: the caller promises it.
        TensorMut::from_bytes(dtype(self.dtype)?, unsafe { bytes.as_mut() })
    }

    /// Describes `result`, which is also in the buffer if there is one.
    #[inline]
    pub(crate) fn show(&mut self, result: TensorView<'_>) {
        self.tensor = result.into();
        if !self.buffer.is_null() {
            let bytes = result.shape().iter().product::<usize>() * result.dtype().size();
            let (data, strides) = (self.buffer.cast_const(), std::ptr::null());
            self.tensor = StepwellTensor { data, strides, bytes, ..self.tensor };
        }
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        addresses(self.buffer, if self.buffer.is_null() { 0 } else { self.capacity })
    }
}
