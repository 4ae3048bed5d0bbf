//! Between NumPy's arrays and tensors.
#![expect(unsafe_code, reason = "reads and writes the memory of arrays of any element type")]

use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use stepwell::extend::{Dims, Layout, byte_size};
use stepwell::{DType, Port, Tensor, TensorView, Value, error};

use crate::errors::Outcome;
use crate::spares::Spares;

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("stepwell._arrays")
}

/// NumPy's type for `dtype`.
#[inline]
pub(crate) fn descriptor(py: Python<'_>, dtype: DType) -> Outcome<&Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; DType::ALL.len()];
    let find = || -> Outcome<_> {
        let found = helpers(py)?.call_method1("numpy_type", (dtype.to_string(),))?;
        Ok(found.extract().map_err(PyErr::from)?)
    };
    Ok(KNOWN[dtype as usize].get_or_try_init(py, find)?.bind(py))
}

/// The type for anything that `numpy.dtype` takes.
pub(crate) fn element_type(described: &Bound<'_, PyAny>) -> Outcome<DType> {
    let name: Option<String> =
        helpers(described.py())?.call_method1("own_type", (described,))?.extract()?;
    let found = DType::ALL.iter().find(|dtype| Some(dtype.to_string()) == name);
    Ok(*found.ok_or_else(|| error!(Invalid, "arrays of {described} are not supported"))?)
}

/// An array whose memory a step can read where it lies.
pub(crate) struct Borrowed<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
    /// Copies, since another thread could reshape the array meanwhile.
    shape: Dims,
    /// None if it is dense.
    strides: Box<[usize]>,
}

impl<'py> Borrowed<'py> {
    /// Borrows `value`, or a copy if it is no array or lies backwards, unaligned or swapped.
    /// Lists and numbers take the `declared` type.
    #[inline(always)]
    pub(crate) fn new(value: &Bound<'py, PyAny>, declared: DType) -> Outcome<Self> {
        let expected = descriptor(value.py(), declared)?;
        if let Ok(array) = value.cast::<PyUntypedArray>()
            && array.dtype().is_equiv_to(expected)
            && declared.bits() >= 8
            && let Some(borrowed) = Self::in_place(array, declared)
        {
            return Ok(borrowed);
        }
        Self::converted(value, expected)
    }

    #[cold]
    fn converted(value: &Bound<'py, PyAny>, expected: &Bound<'py, PyArrayDescr>) -> Outcome<Self> {
        let array = helpers(value.py())?.call_method1("dense", (value, expected))?;
        let array = array.cast_into::<PyUntypedArray>().map_err(PyErr::from)?;
        let borrowed = Self::in_place(&array, element_type(&array.dtype())?);
        Ok(borrowed.ok_or_else(|| error!(Invalid, "NumPy did not give a dense array"))?)
    }

    #[inline(always)]
    fn in_place(array: &Bound<'py, PyUntypedArray>, dtype: DType) -> Option<Self> {
        let strides = match array.is_c_contiguous() {
            true => Box::default(),
            false => in_elements(array.strides(), dtype)?,
        };
        let shape = Dims::from(array.shape());
        array.is_aligned().then(|| Self { array: array.clone(), dtype, shape, strides })
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> stepwell::Result<TensorView<'_>> {
        let Self { array, dtype, shape, strides } = self;
        let length = match **strides {
            [] => byte_size(*dtype, shape)?,
            _ => self.strided_length(),
        };
        let bytes = match length {
            0 => &[][..],
            // SAFETY: NumPy's array spans these bytes, and is kept alive. As with any extension,
            // the caller must not write to it from another thread while it is read.
            length => unsafe {
                std::slice::from_raw_parts((*array.as_array_ptr()).fields.data.cast(), length)
            },
        };
        TensorView::strided(*dtype, shape, strides, bytes)
    }

    #[cold]
    fn strided_length(&self) -> usize {
        Layout::strided(&self.shape, &self.strides).extent(&self.shape) * self.dtype.size()
    }
}

/// Strides in elements, if those in `bytes` are whole and go forwards.
#[cold]
fn in_elements(bytes: &[isize], dtype: DType) -> Option<Box<[usize]>> {
    let forwards = bytes.iter().map(|&bytes| usize::try_from(bytes).ok());
    forwards
        .map(|bytes| bytes?.is_multiple_of(dtype.size()).then_some(bytes? / dtype.size()))
        .collect()
}

/// A dense array that nobody else has, with arbitrary values.
#[inline(always)]
fn blank<'py>(
    py: Python<'py>,
    (dtype, shape): (DType, &[usize]),
    spares: &mut Spares,
) -> Outcome<Bound<'py, PyUntypedArray>> {
    let descriptor = descriptor(py, dtype)?;
    if let Some(array) = spares.find(descriptor, shape) {
        return Ok(array);
    }
    let array = empty(descriptor, shape)?;
    spares.keep(&array, array.len() * dtype.size());
    Ok(array)
}

#[inline(never)]
fn empty<'py>(
    descriptor: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
) -> Outcome<Bound<'py, PyUntypedArray>> {
    let py = descriptor.py();
    let (descriptor, rank) = (descriptor.clone().into_dtype_ptr(), shape.len() as _);
    // SAFETY: a tensor's sizes fit in `isize`, NumPy only reads them, and it takes over the
    // reference to the descriptor.
    unsafe {
        let array =
            PY_ARRAY_API.PyArray_Empty(py, rank, shape.as_ptr().cast_mut().cast(), descriptor, 0);
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}

/// An array that owns a copy of `tensor`.
pub(crate) fn to_array<'py>(py: Python<'py>, tensor: TensorView<'_>) -> Outcome<Bound<'py, PyAny>> {
    to_spare_array(py, tensor, &mut Spares::default())
}

/// The same, in one of `spares` if there is one to take.
#[inline(always)]
pub(crate) fn to_spare_array<'py>(
    py: Python<'py>,
    tensor: TensorView<'_>,
    spares: &mut Spares,
) -> Outcome<Bound<'py, PyAny>> {
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    let (array, length) = (blank(py, (dtype, shape), spares)?, byte_size(dtype, shape)?);
    // SAFETY: the array is dense, has this many bytes at an address that is not null, and is not
    // known to anyone else.
    let bytes = unsafe {
        std::slice::from_raw_parts_mut((*array.as_array_ptr()).fields.data.cast::<u8>(), length)
    };
    tensor.copy_to(&Layout::DENSE, bytes);
    if let bits @ ..8 = dtype.bits() {
        // `ml_dtypes` keeps the spare bits clear, where a tensor repeats the sign.
        bytes.iter_mut().for_each(|byte| *byte &= (1 << bits) - 1);
    }
    Ok(array.into_any())
}

/// A copy of `value`, which takes the `declared` type if it is a list or a number.
pub(crate) fn to_tensor(value: &Bound<'_, PyAny>, declared: DType) -> Outcome<Tensor> {
    Ok(Borrowed::new(value, declared)?.view()?.to_tensor()?)
}

/// What `value` gives to `port`. A sequence is a list, and `None` is absent.
pub(crate) fn to_value(value: &Bound<'_, PyAny>, port: &Port) -> Outcome<Value> {
    if value.is_none() {
        return Ok(Value::Absent);
    }
    if !port.form.is_sequence() {
        return Ok(to_tensor(value, port.dtype)?.into());
    }
    let items = value.try_iter()?.map(|item| to_tensor(&item?, port.dtype));
    Ok(items.collect::<Outcome<Vec<_>>>()?.into())
}

pub(crate) fn from_value<'py>(py: Python<'py>, value: &Value) -> Outcome<Bound<'py, PyAny>> {
    match value {
        Value::Absent => Ok(py.None().into_bound(py)),
        Value::Tensor(tensor) => to_array(py, tensor.view()),
        Value::Sequence(items) => {
            let items = items.iter().map(|item| to_array(py, item.view()));
            Ok(PyList::new(py, items.collect::<Outcome<Vec<_>>>()?)?.into_any())
        }
    }
}
