//! Casts to and from the narrow types.

use num_traits::AsPrimitive;
use stepwell_components::kernel::KernelMod;
use stepwell_components::{DType, Minifloat, Result, Tensor, with_element};
use stepwell_graph::ops::Narrow;

use super::scalar::Number;
use super::typed::map;
use crate::copy::with_size;

/// A cast whose source, whose result or both are narrow.
pub(super) fn cast(from: DType, op: Narrow) -> Result<KernelMod> {
    if !from.is_narrow() {
        return Ok(with_element!(from, T => map(move |x: T| encode(op, x))));
    }
    // One byte has few values, so each is converted once.
    let codes: [u8; 256] = std::array::from_fn(|code| from.wrap(code as u8));
    let values = Tensor::from_bytes(from, &[codes.len()], &codes)?.view().to_f64()?;
    let mut bytes = Vec::new();
    for value in values {
        let whole = from.integer_range().map(|_| value as i8);
        match op.to {
            DType::Bool => bytes.push(u8::from(value != 0.0)),
            to if to.is_narrow() => {
                bytes.push(whole.map_or(encode(op, value), |whole| encode(op, whole)))
            }
            to => with_element!(to, T => {
                bytes.extend(bytemuck::bytes_of::<T>(&whole.map_or(T::from_f64(value), |whole| whole.as_())));
            }),
        }
    }
    Ok(with_size!(op.to.size(), T => {
        let table: Vec<T> = bytemuck::pod_collect_to_vec(&bytes);
        map(move |code: u8| table[usize::from(code)])
    }))
}

#[inline]
fn encode<T: Number + AsPrimitive<i64>>(op: Narrow, value: T) -> u8 {
    if let Some(format) = Minifloat::of(op.to) {
        return format.encode(value.as_(), op.saturate, op.rounding);
    }
    let whole: i64 = value.as_();
    let fits = op.to.integer_range().is_some_and(|range| range.contains(&whole.into()));
    if T::IS_REAL && !fits { 0 } else { op.to.wrap(whole as u8) }
}
