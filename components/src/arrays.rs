//! Views to and from `ndarray`.
//!
//! ```
//! use ndarray::{ArrayViewD, array};
//! use stepwell_components::TensorView;
//!
//! let matrix = array![[1f32, 2.0], [3.0, 4.0]];
//! let transposed = matrix.t();
//! let tensor = TensorView::try_from(&*transposed)?;
//! assert_eq!(tensor.to_tensor()?.as_slice::<f32>()?, [1.0, 3.0, 2.0, 4.0]);
//! assert_eq!(ArrayViewD::<f32>::try_from(tensor)?, transposed.into_dyn());
//! # Ok::<(), stepwell_components::Error>(())
//! ```

use bytemuck::Pod;
use ndarray::{ArrayRef, ArrayView, Dimension, IxDyn, ShapeBuilder};

use crate::{Element, Error, Result, TensorMut, TensorView, ensure, error};

/// Borrows an array whose axes are in any order. One with gaps is refused, since what lies in them
/// may be borrowed for writing: copy it with `as_standard_layout`.
impl<'a, T: Element, D: Dimension> TryFrom<&'a ArrayRef<T, D>> for TensorView<'a> {
    type Error = Error;

    fn try_from(array: &'a ArrayRef<T, D>) -> Result<Self> {
        if let Some(elements) = array.as_slice() {
            return Self::new(array.shape(), elements);
        }
        let is_forward = array.strides().iter().all(|&stride| stride >= 0);
        let elements = array.as_slice_memory_order().filter(|_| is_forward);
        let elements =
            elements.ok_or_else(|| error!(Invalid, "the array has gaps or runs backwards"))?;
        let strides = bytemuck::cast_slice(array.strides());
        Self::strided(T::DTYPE, array.shape(), strides, bytemuck::cast_slice(elements))
    }
}

/// Lends a row-major array to receive an output.
impl<'a, T: Element + Pod, D: Dimension> TryFrom<&'a mut ArrayRef<T, D>> for TensorMut<'a> {
    type Error = Error;

    fn try_from(array: &'a mut ArrayRef<T, D>) -> Result<Self> {
        array
            .as_slice_mut()
            .map(Self::new)
            .ok_or_else(|| error!(Invalid, "the array is not row-major"))
    }
}

/// Borrows a tensor of type `T` and of `D`'s rank, dense or strided.
impl<'a, T: Element, D: Dimension> TryFrom<TensorView<'a>> for ArrayView<'a, T, D> {
    type Error = Error;

    fn try_from(tensor: TensorView<'a>) -> Result<Self> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape());
        ensure!(dtype == T::DTYPE, Invalid, "expected {}, got {dtype}", T::DTYPE);
        let elements = bytemuck::checked::try_cast_slice(tensor.bytes())
            .map_err(|_| error!(Invalid, "the tensor holds bytes that are not a {dtype}"))?;
        let view = match tensor.layout().explicit_strides() {
            [] => ArrayView::from_shape(shape, elements),
            strides => ArrayView::from_shape(IxDyn(shape).strides(IxDyn(strides)), elements),
        };
        view.and_then(ArrayView::into_dimensionality)
            .map_err(|error| error!(Invalid, "cannot view shape {shape:?}: {error}"))
    }
}
