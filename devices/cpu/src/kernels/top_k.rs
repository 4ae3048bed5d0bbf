//! TopK. A lane is scanned for elements that beat the worst kept so far, which soon are few.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_traits::AsPrimitive;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, elements, with_element};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{TopK, rules};

use crate::elementwise::scalar::Number;
use crate::parts::for_each_part;

/// The elements that are tested at once against the worst kept.
const STRIDE: usize = 32;

/// Up to this many elements are kept in order all along. More are sorted at the end.
const FEW: usize = 16;

/// An element's rank above its index, so that the best is the least. All types share two sorts.
trait Key: Pod + Ord {
    fn new(rank: u64, index: usize) -> Self;
    fn index(self) -> usize;
}

/// The bits at the end of an `f32`'s rank that tell nothing.
const SPARE: u64 = (1 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) - 1;

impl Key for u64 {
    fn new(rank: u64, index: usize) -> Self {
        rank & !SPARE | index as u64
    }

    fn index(self) -> usize {
        (self & SPARE) as usize
    }
}

impl Key for u128 {
    fn new(rank: u64, index: usize) -> Self {
        Self::from(rank) << 64 | index as Self
    }

    fn index(self) -> usize {
        self as usize
    }
}

/// Fills `values`, which are bytes, and `indices` from a lane of bytes, given room for keys.
type Select = fn(bool, &[u8], &mut [u128], &mut [u8], &mut [i64]);

pub(super) fn kernel(&op: &TopK, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let select: Select = with_element!(request.dtypes[0], T => select::<T, u128>);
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
    let is_narrow = input.dtype == DType::F32 && length as u64 <= SPARE;
    let select = if is_narrow { self::select::<f32, u64> } else { select };
    resize.workspace::<u128>(blocks * room)?;
    resize.launch(move |io| {
        let (values, indices) = (io.output::<u8>(), io.output::<i64>());
        let results =
            values.chunks_mut(share * count * size).zip(indices.chunks_mut(share * count));
        let parts = (io.input::<u8>(0).chunks(share * length * size).zip(results))
            .zip(io.workspace::<u128>().chunks_mut(room));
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

fn select<T: Number + AsPrimitive<u64>, K: Key>(
    largest: bool,
    lane: &[u8],
    room: &mut [u128],
    values: &mut [u8],
    indices: &mut [i64],
) {
    let (lane, count, capacity) = (cast_slice::<u8, T>(lane), indices.len(), room.len());
    let keys = &mut cast_slice_mut::<_, K>(room)[..capacity];
    let key = |index: usize| K::new(rank(lane[index]) ^ if largest { u64::MAX } else { 0 }, index);
    let mut kept = 0;
    let worst = |keys: &[K]| lane[keys[count - 1].index()];
    if count <= FEW {
        (0..count).for_each(|index| insert(&mut keys[..=index], key(index)));
        for (first, run) in (count..).step_by(STRIDE).zip(lane[count..].chunks(STRIDE)) {
            for candidate in rivals(largest, run, worst(keys)).map(|at| key(first + at)) {
                if candidate < keys[count - 1] {
                    insert(&mut keys[..count], candidate);
                }
            }
        }
    } else {
        let mut bar = None;
        for (first, run) in (0..).step_by(STRIDE).zip(lane.chunks(STRIDE)) {
            if kept + run.len() > capacity {
                keep_best(&mut keys[..kept], count);
                (kept, bar) = (count, Some(worst(keys)));
            }
            let keep = |at| {
                keys[kept] = key(first + at);
                kept += 1;
            };
            match bar {
                Some(bar) => rivals(largest, run, bar).for_each(keep),
                None => (0..run.len()).for_each(keep),
            }
        }
        keep_best(&mut keys[..kept], count);
        keys[..count].sort_unstable();
    }
    for ((value, index), key) in cast_slice_mut(values).iter_mut().zip(indices).zip(keys) {
        (*value, *index) = (lane[key.index()], key.index() as i64);
    }
}

/// The positions in `run` of what may beat `worst`.
#[inline(always)]
fn rivals<T: Number>(largest: bool, run: &[T], worst: T) -> impl Iterator<Item = usize> {
    let loses = |x: T| if largest { x <= worst } else { x >= worst };
    let mut mask = 0u32;
    if !run.iter().fold(true, |all, &x| all & loses(x)) {
        mask = run.iter().rfold(0, |mask, &x| mask << 1 | u32::from(!loses(x)));
    }
    std::iter::from_fn(move || {
        let at = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(at)
    })
}

/// Puts `key` in its place among sorted `keys`, whose last it displaces. It does not branch.
#[inline(always)]
fn insert<K: Key>(keys: &mut [K], mut key: K) {
    let Some((last, others)) = keys.split_last_mut() else { return };
    for kept in others {
        (*kept, key) = (key.min(*kept), key.max(*kept));
    }
    *last = key;
}

/// Moves the best `count` keys to the front, with the worst of those last.
#[inline(never)]
fn keep_best<K: Key>(keys: &mut [K], count: usize) {
    keys.select_nth_unstable(count - 1);
}
