//! TopK. A lane is scanned for elements that beat the worst kept so far, which soon are few.

use num_traits::AsPrimitive;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements, with_element};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{TopK, rules};

use crate::elementwise::scalar::Number;
use crate::parts::for_each_part;

/// The elements that are tested at once against the worst kept.
const STRIDE: usize = 32;

/// An element's rank above its index, so that the best is the least. All types share one sort.
type Key = u128;

/// Fills `values`, which are bytes, and `indices` from a lane of bytes, given room for keys.
type Select = fn(bool, &[u8], &mut [Key], &mut [u8], &mut [i64]);

pub(super) fn kernel(&op: &TopK, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let select: Select = with_element!(request.dtypes[0], T => select::<T>);
    Ok(KernelMod::from_fn(move |resize| plan(resize, op, select)))
}

fn plan(resize: &mut Resize<'_>, op: TopK, select: Select) -> Result {
    let (input, shape) = (resize.input(0), resize.output(0).shape);
    if shape.contains(&0) {
        return Ok(());
    }
    let axis = rules::axis(op.axis, shape.len())?;
    let order: Dims = (0..shape.len()).filter(|&other| other != axis).chain([axis]).collect();
    resize.require(0, Layout::packed(input.shape, &order));
    (0..2).for_each(|output| resize.set_layout(output, Layout::packed(shape, &order)));

    let (length, count, size) = (input.shape[axis], shape[axis], input.dtype.size());
    let lanes = elements(shape) / count;
    let blocks = resize.split(elements(input.shape) / 4 + 20 * elements(shape), lanes);
    let (share, room) = (lanes.div_ceil(blocks), length.min(2 * count + STRIDE));
    resize.workspace::<Key>(blocks * room)?;
    resize.launch(move |io| {
        let (values, indices) = (io.output::<u8>(), io.output::<i64>());
        let results =
            values.chunks_mut(share * count * size).zip(indices.chunks_mut(share * count));
        let parts = (io.input::<u8>(0).chunks(share * length * size).zip(results))
            .zip(io.workspace::<Key>().chunks_mut(room));
        for_each_part(io.stream(), parts, |((lanes, (values, indices)), keys)| {
            let results = values.chunks_mut(count * size).zip(indices.chunks_mut(count));
            for (lane, (values, indices)) in lanes.chunks(length * size).zip(results) {
                select(op.largest, lane, keys, values, indices);
            }
        });
        Ok(())
    })
}

/// An integer that rises with `value`, and is highest for NaN.
fn rank<T: Number + AsPrimitive<u64>>(value: T) -> u64 {
    const SIGN: u64 = 1 << 63;
    if !T::IS_REAL {
        return AsPrimitive::<u64>::as_(value) ^ if T::LOWEST < T::ZERO { SIGN } else { 0 };
    }
    // Adding zero makes the two zeros equal.
    match (AsPrimitive::<f64>::as_(value) + 0.0).to_bits() {
        _ if value.is_nan() => u64::MAX,
        bits @ SIGN.. => !bits,
        bits => bits | SIGN,
    }
}

fn select<T: Number + AsPrimitive<u64>>(
    largest: bool,
    lane: &[u8],
    keys: &mut [Key],
    values: &mut [u8],
    indices: &mut [i64],
) {
    let (lane, count) = (bytemuck::cast_slice::<u8, T>(lane), indices.len());
    let flip = if largest { u64::MAX } else { 0 };
    let (mut kept, mut worst) = (0, None);
    for (first, run) in (0..).step_by(STRIDE).zip(lane.chunks(STRIDE)) {
        if kept + run.len() > keys.len() {
            (kept, worst) = (count, Some(lane[keep_best(&mut keys[..kept], count)]));
        }
        let loses = |x: T| worst.is_some_and(|worst| if largest { x <= worst } else { x >= worst });
        if run.iter().fold(true, |all, &x| all & loses(x)) {
            continue;
        }
        for (index, &x) in (first..).zip(run).filter(|&(_, &x)| !loses(x)) {
            keys[kept] = Key::from(rank(x) ^ flip) << 64 | index;
            kept += 1;
        }
    }
    keep_best(&mut keys[..kept], count);
    keys[..count].sort_unstable();
    for ((value, index), &key) in
        bytemuck::cast_slice_mut(values).iter_mut().zip(indices).zip(&*keys)
    {
        (*value, *index) = (lane[key as u64 as usize], key as i64);
    }
}

/// Moves the best `count` keys to the front, and returns the index of the worst of those.
#[inline(never)]
fn keep_best(keys: &mut [Key], count: usize) -> usize {
    *keys.select_nth_unstable(count - 1).1 as u64 as usize
}
