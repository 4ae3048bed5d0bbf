//! Tensors on the host: owned, borrowed, and lent for writing.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::layout::extent;
use crate::{Buffer, DType, Dims, Element, Layout, Minifloat, Result};
use crate::{bail, bf16, byte_size, elements, ensure, error, f16};

/// The values of a small integer tensor, such as a shape or a list of axes.
pub type Integers = SmallVec<i64, 8>;

/// Elements that are kept in another form, such as a device's packed weights.
pub trait Storage: Any + Send + Sync {
    /// The row-major elements, aligned like a [`Buffer`]. The first call may have to make them.
    fn bytes(&self) -> &[u8];

    /// The storage of this matrix's transpose, if that needs no copy.
    fn transposed(&self) -> Option<Arc<dyn Storage>> {
        None
    }
}

#[derive(Clone)]
enum Data {
    Owned(Buffer),
    Stored(Arc<dyn Storage>),
}

/// A dense tensor that owns its elements. Equality compares bits.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Dims,
    data: Data,
}

impl Tensor {
    /// A copy of `values`, in row-major order.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], &[value]).expect("out of memory")
    }

    /// A tensor of rank 1.
    pub fn vector<T: Element>(values: &[T]) -> Self {
        Self::new(&[values.len()], values).expect("out of memory")
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::from_buffer(dtype, shape, Buffer::zeroed(byte_size(dtype, shape)?)?)
    }

    /// A copy of row-major elements in native byte order.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        Self::from_buffer(dtype, shape, Buffer::copy_of(bytes)?)
    }

    /// Takes over a buffer of row-major elements.
    pub fn from_buffer(dtype: DType, shape: &[usize], data: Buffer) -> Result<Self> {
        check_length(dtype, shape, data.len())?;
        Ok(Self { dtype, shape: Dims::from(shape), data: Data::Owned(data) })
    }

    /// A tensor whose elements `storage` gives when something first reads them.
    pub fn from_storage(dtype: DType, shape: &[usize], storage: Arc<dyn Storage>) -> Result<Self> {
        byte_size(dtype, shape)?;
        Ok(Self { dtype, shape: Dims::from(shape), data: Data::Stored(storage) })
    }

    /// The storage that the tensor was made from, if it is a `T`.
    pub fn storage<T: Storage>(&self) -> Option<&T> {
        let Data::Stored(storage) = &self.data else { return None };
        (&**storage as &dyn Any).downcast_ref()
    }

    /// The transpose of a matrix, if its [`Storage`] can give that without a copy.
    pub fn stored_transpose(&self) -> Option<Self> {
        let (Data::Stored(storage), &[rows, columns]) = (&self.data, self.shape()) else {
            return None;
        };
        Self::from_storage(self.dtype, &[columns, rows], storage.transposed()?).ok()
    }

    /// The length of [`bytes`](Self::bytes), found without reading them.
    pub fn byte_size(&self) -> usize {
        elements(&self.shape) * self.dtype.size()
    }

    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        check_length(self.dtype, shape, self.byte_size())?;
        Ok(Self { shape: Dims::from(shape), ..self })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Owned(buffer) => buffer,
            Data::Stored(storage) => &storage.bytes()[..self.byte_size()],
        }
    }

    /// The elements as writable bytes.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if let Data::Stored(_) = self.data {
            self.data = Data::Owned(Buffer::copy_of(self.bytes()).expect("out of memory"));
        }
        let Data::Owned(buffer) = &mut self.data else { unreachable!("it was just copied") };
        buffer
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// The writable elements, if they are of type `T`.
    pub fn as_mut_slice<T: Element + Pod>(&mut self) -> Result<&mut [T]> {
        check_type::<T>(self.dtype)?;
        Ok(bytemuck::cast_slice_mut(self.bytes_mut()))
    }

    /// Borrows the tensor.
    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: &self.shape, strides: &[], bytes: self.bytes() }
    }

    /// Lends the tensor's memory to receive an output.
    #[inline]
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut { dtype: self.dtype, bytes: self.bytes_mut() }
    }

    /// The values of an integer or boolean tensor.
    pub fn integers(&self) -> Result<Integers> {
        self.view().integers()
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// A borrowed tensor, dense or strided.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    dtype: DType,
    shape: &'a [usize],
    /// Empty if dense.
    strides: &'a [usize],
    bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Borrows row-major `values`.
    #[inline]
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self> {
        let bytes = bytemuck::cast_slice(values);
        check_length(T::DTYPE, shape, bytes.len())?;
        Ok(Self { dtype: T::DTYPE, shape, strides: &[], bytes })
    }

    /// Borrows aligned `bytes` whose elements lie `strides` apart. No strides mean row-major.
    #[inline(always)]
    pub fn strided(
        dtype: DType,
        shape: &'a [usize],
        strides: &'a [usize],
        bytes: &'a [u8],
    ) -> Result<Self> {
        let dense = byte_size(dtype, shape)?;
        let fits = strides.is_empty() || strides.len() == shape.len();
        ensure!(fits, Invalid, "strides {strides:?} do not fit shape {shape:?}");
        let bytes = if bytes.is_empty() { no_bytes() } else { bytes };
        check_alignment(dtype, bytes)?;
        let needed = match strides {
            [] => dense,
            _ => extent(shape, strides).saturating_mul(dtype.size()),
        };
        let Some(bytes) = bytes.get(..needed) else {
            bail!(Invalid, "{dtype} {shape:?} needs {needed} bytes, got {}", bytes.len());
        };
        Ok(Self { dtype, shape, strides, bytes })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// How the elements lie in [`bytes`](Self::bytes).
    #[inline]
    pub fn layout(&self) -> Layout {
        if self.strides.is_empty() {
            Layout::DENSE
        } else {
            Layout::strided(self.shape, self.strides)
        }
    }

    /// The stride of each axis in elements, or none if it was borrowed as row-major.
    #[inline]
    pub fn strides(&self) -> &'a [usize] {
        self.strides
    }

    /// The memory from the first element to the last.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, if they are dense and of type `T`. See also [`to_tensor`](Self::to_tensor).
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        check_type::<T>(self.dtype)?;
        ensure!(self.layout().is_dense(), Invalid, "the tensor is strided: copy it with to_tensor");
        bytemuck::checked::try_cast_slice(self.bytes)
            .map_err(|_| error!(Invalid, "the tensor holds bytes that are not a {}", self.dtype))
    }

    /// A dense copy.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.dtype, self.shape)?;
        self.copy_to(&Layout::DENSE, tensor.bytes_mut());
        Ok(tensor)
    }

    /// Writes the elements to `target` in `layout`. Panics if `target` is too short.
    #[inline]
    pub fn copy_to(&self, layout: &Layout, target: &mut [u8]) {
        if self.strides.is_empty() && layout.is_dense() {
            target[..self.bytes.len()].copy_from_slice(self.bytes);
        } else {
            self.copy_strided(layout, target);
        }
    }

    fn copy_strided(&self, layout: &Layout, target: &mut [u8]) {
        if self.layout() == *layout {
            return target[..self.bytes.len()].copy_from_slice(self.bytes);
        }
        if self.shape.contains(&0) {
            return;
        }
        let (from, to) = (self.layout().strides(self.shape), layout.strides(self.shape));
        let axes: SmallVec<_, 8> =
            (0..self.shape.len()).map(|axis| [self.shape[axis], from[axis], to[axis]]).collect();
        match self.dtype.size() {
            1 => copy_axes::<1>(&axes, self.bytes.as_chunks().0, target.as_chunks_mut().0),
            2 => copy_axes::<2>(&axes, self.bytes.as_chunks().0, target.as_chunks_mut().0),
            4 => copy_axes::<4>(&axes, self.bytes.as_chunks().0, target.as_chunks_mut().0),
            _ => copy_axes::<8>(&axes, self.bytes.as_chunks().0, target.as_chunks_mut().0),
        }
    }

    /// The values of an integer or boolean tensor.
    pub fn integers(&self) -> Result<Integers> {
        fn widen<T: Pod + TryInto<i64>>(bytes: &[u8]) -> Integers {
            let values = bytemuck::cast_slice::<u8, T>(bytes).iter();
            values.map(|&value| value.try_into().unwrap_or(i64::MAX)).collect()
        }
        if !self.layout().is_dense() {
            return self.to_tensor()?.integers();
        }
        Ok(match self.dtype {
            DType::I64 => widen::<i64>(self.bytes),
            DType::I32 => widen::<i32>(self.bytes),
            DType::I16 => widen::<i16>(self.bytes),
            DType::I8 | DType::I4 | DType::I2 => widen::<i8>(self.bytes),
            DType::U64 => widen::<u64>(self.bytes),
            DType::U32 => widen::<u32>(self.bytes),
            DType::U16 => widen::<u16>(self.bytes),
            DType::U8 | DType::U4 | DType::U2 | DType::Bool => widen::<u8>(self.bytes),
            dtype => bail!(Invalid, "expected an integer type, got {dtype}"),
        })
    }

    /// The values in row-major order, rounded to `f64`.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        fn widen<T: Pod + Into<f64>>(bytes: &[u8]) -> Vec<f64> {
            bytemuck::cast_slice::<u8, T>(bytes).iter().map(|&value| value.into()).collect()
        }
        if !self.layout().is_dense() {
            return self.to_tensor()?.view().to_f64();
        }
        if let Some(format) = Minifloat::of(self.dtype) {
            return Ok(self.bytes.iter().map(|&code| format.decode(code)).collect());
        }
        Ok(match self.dtype {
            DType::F32 => widen::<f32>(self.bytes),
            DType::F64 => widen::<f64>(self.bytes),
            DType::F16 => widen::<f16>(self.bytes),
            DType::BF16 => widen::<bf16>(self.bytes),
            DType::U64 => self.as_slice::<u64>()?.iter().map(|&value| value as f64).collect(),
            _ => self.integers()?.iter().map(|&value| value as f64).collect(),
        })
    }
}

/// Each axis is its length, its stride in `source`, and its stride in `target`.
fn copy_axes<const SIZE: usize>(
    axes: &[[usize; 3]],
    source: &[[u8; SIZE]],
    target: &mut [[u8; SIZE]],
) {
    match *axes {
        [] => target[0] = source[0],
        [[length, 1, 1]] => target[..length].copy_from_slice(&source[..length]),
        [[length, from, to]] => (0..length).for_each(|at| target[at * to] = source[at * from]),
        [[length, from, to], ref inner @ ..] => {
            (0..length)
                .for_each(|at| copy_axes(inner, &source[at * from..], &mut target[at * to..]));
        }
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)?;
        match (elements(self.shape) <= 32).then(|| self.to_f64()) {
            Some(Ok(values)) => write!(f, " {values:?}"),
            _ => Ok(()),
        }
    }
}

/// A caller's memory, lent to receive an output. The result is written densely at its start, so
/// one buffer serves every shape that fits in it.
#[derive(Debug)]
pub struct TensorMut<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> TensorMut<'a> {
    /// Lends `values`. For booleans, use [`Tensor::view_mut`].
    #[inline]
    pub fn new<T: Element + Pod>(values: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice_mut(values) }
    }

    /// Lends aligned `bytes` for elements of `dtype`.
    #[inline]
    pub fn from_bytes(dtype: DType, bytes: &'a mut [u8]) -> Result<Self> {
        let bytes = if bytes.is_empty() { no_bytes() } else { bytes };
        check_alignment(dtype, bytes)?;
        Ok(Self { dtype, bytes })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The memory.
    #[inline]
    pub fn into_bytes(self) -> &'a mut [u8] {
        self.bytes
    }
}

#[inline]
fn check_type<T: Element>(dtype: DType) -> Result {
    ensure!(dtype == T::DTYPE, Invalid, "expected {}, got {dtype}", T::DTYPE);
    Ok(())
}

/// Aligned for every type, which a caller's empty slice need not be.
fn no_bytes() -> &'static mut [u8] {
    bytemuck::cast_slice_mut::<u64, u8>(&mut [])
}

#[inline]
fn check_alignment(dtype: DType, bytes: &[u8]) -> Result {
    // Sizes are powers of two, and a mask is much cheaper than a remainder.
    let is_aligned = bytes.as_ptr().addr() & (dtype.size() - 1) == 0;
    ensure!(is_aligned, Invalid, "the data is not aligned for {dtype}");
    Ok(())
}

#[inline]
fn check_length(dtype: DType, shape: &[usize], bytes: usize) -> Result {
    let needed = byte_size(dtype, shape)?;
    ensure!(bytes == needed, Invalid, "{dtype} {shape:?} needs {needed} bytes, got {bytes}");
    Ok(())
}
