//! Kernels that copy or generate tensors.

use smallvec::SmallVec;
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::op::TensorInfo;
use stepwell_components::tap::Tap;
use stepwell_components::{Integers, Layout, Result, elements, ensure, with_element};
use stepwell_graph::Backend;
use stepwell_graph::kernels::{self, Copier, Side};
use stepwell_graph::ops::{
    Binary, Export, Fail, Gate, Publish, Range, Require, ShapeOf, Size, Sizes, Transfer, Triangle,
    rules,
};

use crate::copy::{Copies, relayout};
use crate::elementwise::scalar::Number;

pub(super) fn register(backend: &mut Backend) {
    kernels::register::<Copies>(backend);
    backend
        .add_kernel(|_: &Export, _| Ok(KernelMod::from_fn(relayout)))
        .add_kernel(|_: &Transfer, _| Ok(KernelMod::from_fn(transfer)))
        .add_kernel(|_: &Tap, _| Ok(KernelMod::from_fn(tap)))
        .add_kernel(|&op: &Triangle, _| Ok(KernelMod::from_fn(move |resize| triangle(resize, op))))
        .add_kernel(|_: &Range, request| {
            Ok(with_element!(request.dtypes[0], T => KernelMod::from_fn(range::<T>)))
        })
        .add_kernel(|&Require(failure): &Require, _| {
            Ok(KernelMod::from_fn(move |resize| {
                resize.launch(move |io| {
                    ensure!(!io.input::<u8>(1).contains(&0), Invalid, "{failure}");
                    io.output::<u8>().copy_from_slice(io.input(0));
                    Ok(())
                })
            }))
        })
        // Its shape rule fails, so no plan ever has it.
        .add_kernel(|_: &Fail, _| Ok(KernelMod::from_fn(|_| Ok(()))))
        .add_kernel(|_: &Gate, _| {
            Ok(KernelMod::from_fn(|resize| {
                resize.write(&[u8::from(resize.input(0).integer()? != 0)])
            }))
        })
        .add_kernel(|_: &Publish, _| {
            Ok(KernelMod::from_fn(|resize| resize.write(resize.input(0).value()?.bytes())))
        })
        .add_kernel(|&op: &ShapeOf, _| {
            Ok(KernelMod::from_fn(move |resize| {
                let sizes = op.select(resize.input(0).shape).iter().map(|&size| size as i64);
                resize.write(bytemuck::cast_slice(&sizes.collect::<SmallVec<i64, 8>>()))
            }))
        })
        .add_kernel(|op: &Sizes, _| {
            let entries = op.entries.clone();
            Ok(KernelMod::from_fn(move |resize| {
                let sizes = entries.iter().map(|entry| size(entry, resize.inputs()));
                resize.write(bytemuck::cast_slice(&sizes.collect::<Result<Integers>>()?))
            }))
        });
}

fn size(formula: &Size<usize>, inputs: &[TensorInfo<'_>]) -> Result<i64> {
    match *formula {
        Size::Number(number) => Ok(number),
        Size::Axis(input, axis) => {
            let shape = inputs[input].shape;
            Ok(shape[rules::axis(axis, shape.len())?] as i64)
        }
        Size::Apply(op, ref pair) => {
            i64::binary(op, size(&pair[0], inputs)?, size(&pair[1], inputs)?)
                .ok_or_else(rules::division_by_zero)
        }
    }
}

/// Unlike an export, this is never dropped: its two ends are in different memories.
fn transfer(resize: &mut Resize<'_>) -> Result {
    let input = resize.input(0);
    Copies::copy(resize, input.shape, Side(0, input.strides()), &Layout::DENSE)
}

/// An empty task, for a watcher to run after.
fn tap(resize: &mut Resize<'_>) -> Result {
    (0..resize.inputs().len()).for_each(|input| _ = resize.accept(input));
    resize.launch(|_| Ok(()))
}

fn range<T: Number>(resize: &mut Resize<'_>) -> Result {
    let scalar =
        |index| -> Result<T> { Ok(bytemuck::cast_slice(resize.input(index).value()?.bytes())[0]) };
    let (start, delta) = (scalar(0)?, scalar(2)?);
    let count = elements(resize.output(0).shape);
    let blocks = resize.split(count / 8, count);
    resize.launch(move |io| {
        let add = |a, b| T::binary(Binary::Add, a, b).unwrap_or(a);
        let at = |index| {
            add(start, T::binary(Binary::Mul, T::from_index(index), delta).unwrap_or(delta))
        };
        io.stream().for_each_run(blocks, io.output::<T>(), 1, |first, output| {
            let mut next = at(first);
            for (index, result) in (first + 1..).zip(output) {
                // Sums of floats would drift.
                *result = next;
                next = if T::IS_REAL { at(index) } else { add(next, delta) };
            }
        });
        Ok(())
    })
}

fn triangle(resize: &mut Resize<'_>, Triangle { upper }: Triangle) -> Result {
    let (shape, size) = (resize.input(0).shape, resize.input(0).dtype.size());
    let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let blocks = resize.split(elements(shape) * size / 48, elements(shape) / columns.max(1));
    resize.launch(move |io| {
        let (input, diagonal, length) = (io.input::<u8>(0), io.input::<i64>(1)[0], columns * size);
        io.stream().for_each_run(blocks, io.output::<u8>(), length, |first, output| {
            let lines = output.chunks_mut(length).zip(input[first * length..].chunks(length));
            for (row, (to, from)) in (0..rows as i64).cycle().skip(first % rows).zip(lines) {
                let edge = diagonal.saturating_add(row + i64::from(!upper));
                let edge = edge.clamp(0, columns as i64) as usize * size;
                let (kept, cleared) =
                    if upper { (edge..length, 0..edge) } else { (0..edge, edge..length) };
                to[kept.clone()].copy_from_slice(&from[kept]);
                to[cleared].fill(0);
            }
        });
        Ok(())
    })
}
