//! Kernels that find which elements to keep.

use std::cmp::Ordering;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Dims, Layout, Result, elements, with_element};
use stepwell_graph::Backend;
use stepwell_graph::ops::{CountNonZero, NonMaxSuppression, NonZero, Unique, rules};

use crate::elementwise::scalar::Number;

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|_: &CountNonZero, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(count::<T>)))
        })
        .add_kernel(|_: &NonZero, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(non_zero::<T>)))
        })
        .add_kernel(|&op: &Unique, request| {
            let compare = with_element!(request.dtypes[0], T => compare_slices::<T> as Comparison);
            Ok(KernelMod::from_fn(move |resize| unique(resize, op, compare)))
        })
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
    let (shape, count) = (Dims::from_slice(resize.input(0).shape), resize.output(0).shape[1]);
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

type Comparison = fn(&[u8], &[u8]) -> Ordering;

/// Lexicographic order, with NaN last and equal to itself.
fn compare_slices<T: Number>(a: &[u8], b: &[u8]) -> Ordering {
    let pairs = bytemuck::cast_slice::<u8, T>(a).iter().zip(bytemuck::cast_slice::<u8, T>(b));
    let mut orders =
        pairs.map(|(a, b)| a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())));
    orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

fn unique(resize: &mut Resize<'_>, op: Unique, compare: Comparison) -> Result {
    let input = resize.input(0);
    let axis = rules::axis(op.axis, input.shape.len())?;
    let slices = input.shape[axis];
    let length = elements(input.shape) / slices.max(1) * input.dtype.size();
    resize.require(0, Layout::growing(input.shape, axis));
    resize.workspace::<usize>(slices)?;
    resize.launch(move |io| {
        let data = io.input::<u8>(0);
        let [firsts, inverse, counts, count]: [&mut [i64]; 4] =
            std::array::from_fn(|_| io.output());
        let order = |a: &usize, b: &usize| {
            compare(&data[a * length..][..length], &data[b * length..][..length])
        };
        let sorted = io.workspace::<usize>();
        sorted.iter_mut().enumerate().for_each(|(index, slot)| *slot = index);
        sorted.sort_unstable_by(|a, b| order(a, b).then(a.cmp(b)));

        // Point each slice at its first occurrence, list those, and then number them.
        let mut distinct = 0;
        for group in sorted.chunk_by(|a, b| order(a, b).is_eq()) {
            group.iter().for_each(|&slice| inverse[slice] = group[0] as i64);
            firsts[distinct] = group[0] as i64;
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
fn edges(&[a, b, c, d]: &[f32; 4], centered: bool) -> [(f32, f32); 2] {
    if centered {
        return [(a - c / 2.0, a + c / 2.0), (b - d / 2.0, b + d / 2.0)];
    }
    [(a.min(c), a.max(c)), (b.min(d), b.max(d))]
}

/// Intersection over union.
fn overlap(a: [(f32, f32); 2], b: [(f32, f32); 2]) -> f32 {
    let area = |edges: [(f32, f32); 2]| {
        edges.iter().map(|(low, high)| (high - low).max(0.0)).product::<f32>()
    };
    let shared = area([0, 1].map(|axis| (a[axis].0.max(b[axis].0), a[axis].1.min(b[axis].1))));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

fn suppress(resize: &mut Resize<'_>, op: NonMaxSuppression) -> Result {
    let (shape, most) = (resize.input(1).shape, resize.input(2).integer()?.max(0) as usize);
    let (classes, box_count) = (shape[1], shape[2]);
    resize.workspace::<usize>(box_count)?;
    resize.launch(move |io| {
        let (boxes, most_overlap, least_score) =
            (io.input::<[f32; 4]>(0), io.input::<f32>(3)[0], io.input::<f32>(4)[0]);
        let (selected, count, ranking) =
            (io.output::<[i64; 3]>(), io.output::<i64>(), io.workspace::<usize>());
        let mut total = 0;
        for (list, scores) in io.input::<f32>(1).chunks_exact(box_count.max(1)).enumerate() {
            let (batch, class, first) = (list / classes, list % classes, total);
            let edges = |index: usize| edges(&boxes[batch * box_count + index], op.centered);
            let passing = (0..box_count).filter(|&index| scores[index] > least_score);
            let candidates =
                ranking.iter_mut().zip(passing).map(|(slot, index)| *slot = index).count();
            let ranking = &mut ranking[..candidates];
            ranking.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            for &index in &*ranking {
                if total - first == most {
                    break;
                }
                let hides =
                    |kept: &[i64; 3]| overlap(edges(kept[2] as usize), edges(index)) > most_overlap;
                if !selected[first..total].iter().any(hides) {
                    selected[total] = [batch as i64, class as i64, index as i64];
                    total += 1;
                }
            }
        }
        count[0] = total as i64;
        Ok(())
    })
}
