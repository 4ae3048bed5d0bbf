//! Kernels that find which elements to keep.

use std::cmp::Ordering;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements, ensure, with_element};
use stepwell_graph::Backend;
use stepwell_graph::ops::{CountNonZero, NonMaxSuppression, NonZero, Unique, rules};

use super::typed_kernel;
use crate::elementwise::scalar::Number;

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|_: &CountNonZero, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(count::<T>)))
        })
        .add_kernel(|_: &NonZero, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(non_zero::<T>)))
        })
        .add_kernel(|&op: &Unique, request| Ok(typed_kernel!(request, op, unique)))
        .add_kernel(|&op: &NonMaxSuppression, _| {
            Ok(KernelMod::from_fn(move |resize| suppress(resize, op)))
        });
}

fn count<T: Number>(resize: &mut Resize<'_>) -> Result {
    resize.launch(|io| {
        io.output()[0] = io.input::<T>(0).iter().filter(|&&x| x != T::ZERO).count() as i64;
        Ok(())
    })
}

fn non_zero<T: Number>(resize: &mut Resize<'_>) -> Result {
    let (shape, count) = (Dims::from(resize.input(0).shape), resize.output(0).shape[1]);
    resize.launch(move |io| {
        let output = io.output::<i64>();
        let found = io.input::<T>(0).iter().enumerate().filter(|&(_, &x)| x != T::ZERO);
        for (column, (mut index, _)) in (0..count).zip(found) {
            for (axis, size) in shape.iter().enumerate().rev() {
                output[axis * count + column] = (index % size) as i64;
                index /= size;
            }
        }
        Ok(())
    })
}

/// Lexicographic order, with NaN last and equal to itself.
#[inline]
fn compare<T: Number>(a: &[T], b: &[T]) -> Ordering {
    let mut orders = a
        .iter()
        .zip(b)
        .map(|(a, b)| a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())));
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

fn unique<T: Number>(resize: &mut Resize<'_>, op: Unique) -> Result {
    let input = resize.input(0);
    let axis = rules::axis(op.axis, input.shape.len())?;
    let slices = input.shape[axis];
    let length = elements(input.shape) / slices.max(1);
    resize.require(0, Layout::growing(input.shape, axis));
    resize.workspace::<usize>(slices)?;
    resize.launch(move |io| {
        let data = io.input::<T>(0);
        let [firsts, inverse, counts, count]: [&mut [i64]; 4] =
            std::array::from_fn(|_| io.output());
        let order = |a: &usize, b: &usize| {
            compare(&data[a * length..][..length], &data[b * length..][..length])
        };
        let sorted = io.workspace::<usize>();
        sorted.iter_mut().enumerate().for_each(|(index, slot)| *slot = index);
        sorted.sort_unstable_by(order);

        // Point each slice at its first occurrence, list those, and then number them.
        let mut distinct = 0;
        for group in sorted.chunk_by(|a, b| order(a, b).is_eq()) {
            firsts[distinct] = group.iter().fold(i64::MAX, |first, &slice| first.min(slice as i64));
            group.iter().for_each(|&slice| inverse[slice] = firsts[distinct]);
            distinct += 1;
        }
        if !op.sorted {
            firsts[..distinct].sort_unstable();
        }
        let numbers = sorted;
        firsts[..distinct]
            .iter()
            .enumerate()
            .for_each(|(number, &first)| numbers[first as usize] = number);
        counts.fill(0);
        for entry in inverse {
            *entry = numbers[*entry as usize] as i64;
            counts[*entry as usize] += 1;
        }
        count[0] = distinct as i64;
        Ok(())
    })
}

/// The low and high edge on each of two axes.
type Edges = [[f32; 2]; 2];

fn edges(&[a, b, c, d]: &[f32; 4], centered: bool) -> Edges {
    if centered {
        return [[a - c / 2.0, a + c / 2.0], [b - d / 2.0, b + d / 2.0]];
    }
    [[a.min(c), a.max(c)], [b.min(d), b.max(d)]]
}

/// Whether the intersection of two boxes is more than `most` of their union.
#[inline]
fn overlaps(a: &Edges, b: &Edges, most: f32) -> bool {
    let area =
        |edges: Edges| (edges[0][1] - edges[0][0]).max(0.0) * (edges[1][1] - edges[1][0]).max(0.0);
    let shared = area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    shared > 0.0 && shared / (area(*a) + area(*b) - shared) > most
}

/// A key that sorts by falling score, and then by rising index.
fn rank(score: f32, index: usize) -> u64 {
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 1 { bits } else { !bits ^ 1 << 31 }) << 32 | index as u64
}

fn suppress(resize: &mut Resize<'_>, op: NonMaxSuppression) -> Result {
    let shape = resize.input(1).shape;
    let (classes, box_count) = (shape[1], shape[2]);
    ensure!(u32::try_from(box_count).is_ok(), Unsupported, "{box_count} boxes are too many");
    let most = resize.input(2).integer()?.clamp(0, box_count as i64) as usize;
    resize.workspace::<u64>(box_count + 2 * most)?;
    resize.launch(move |io| {
        let (boxes, most_overlap, least_score) =
            (io.input::<[f32; 4]>(0), io.input::<f32>(3)[0], io.input::<f32>(4)[0]);
        let (selected, count) = (io.output::<[i64; 3]>(), io.output::<i64>());
        let (ranking, kept) = io.workspace::<u64>().split_at_mut(box_count);
        let (kept, mut total) = (bytemuck::cast_slice_mut::<u64, Edges>(kept), 0);
        for (list, scores) in io.input::<f32>(1).chunks_exact(box_count.max(1)).enumerate() {
            let (batch, class, mut found) = (list / classes, list % classes, 0);
            let passing = scores.iter().enumerate().filter(|&(_, &score)| score > least_score);
            let candidates = ranking
                .iter_mut()
                .zip(passing)
                .map(|(key, (index, &score))| *key = rank(score, index))
                .count();
            ranking[..candidates].sort_unstable();
            for index in ranking[..candidates].iter().map(|&key| key as u32 as usize) {
                if found == most {
                    break;
                }
                let own = edges(&boxes[batch * box_count + index], op.centered);
                if !kept[..found].iter().any(|kept| overlaps(kept, &own, most_overlap)) {
                    (kept[found], selected[total + found]) =
                        (own, [batch as i64, class as i64, index as i64]);
                    found += 1;
                }
            }
            total += found;
        }
        count[0] = total as i64;
        Ok(())
    })
}
