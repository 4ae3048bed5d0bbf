//! Convolutions, as cuDNN takes them: dense, with equal padding at both ends of each axis.

use std::sync::Arc;

use stepwell_components::{DType, Dims, Result, byte_size, elements, ensure};
use stepwell_graph::kernels::{Piece, Side, padding};
use stepwell_graph::ops::{AxisWindow, Conv, ConvTranspose, PadMode};

use super::copy::copy;
use super::head::Head;
use crate::Precision;
use crate::commands::Action;
use crate::libraries::Convolution;
use crate::recipe::{Recipe, Region};

pub(super) struct Forward(pub Precision, pub Conv);

pub(super) struct Transposed(pub Precision, pub ConvTranspose);

impl Head for Forward {
    fn plan(
        &self,
        recipe: &mut Recipe<'_, '_>,
        result: &Region,
        _: Option<&[Region]>,
    ) -> Result<bool> {
        let (mut image, filters) = (recipe.dense_input(0), recipe.dense_input(1));
        let mut windows = self.1.resolve(&image.shape, &filters.shape)?;
        if image.shape.contains(&0) {
            return clear(recipe, result).map(|()| false);
        }
        let is_even = |window: &AxisWindow| {
            let room = (window.input + 2 * window.before).checked_sub(window.span());
            room.is_some_and(|room| room / window.stride + 1 == window.output)
        };
        if !windows.iter().all(is_even) {
            let padded = windows.iter().map(|window| window.before + window.input + window.after);
            let padded = recipe.scratch(image.dtype, &with_spatial(&image.shape, padded))?;
            shift(recipe, &image, &padded, windows.iter().map(|window| window.before as i64))?;
            windows.iter_mut().for_each(|window| window.before = 0);
            image = padded;
        }
        call(recipe, (self.0, false), (&windows, self.1.groups), [&image, &filters, result])
    }
}

impl Head for Transposed {
    fn plan(
        &self,
        recipe: &mut Recipe<'_, '_>,
        result: &Region,
        _: Option<&[Region]>,
    ) -> Result<bool> {
        let (input, filters) = (recipe.dense_input(0), recipe.dense_input(1));
        let mut windows = self.1.resolve(&input.shape, &filters.shape)?;
        if input.shape.contains(&0) {
            return clear(recipe, result).map(|()| false);
        }
        let uncropped = |window: &AxisWindow| (window.input - 1) * window.stride + window.span();
        let is_even = |window: &AxisWindow| {
            let extra = (window.output + 2 * window.before).checked_sub(uncropped(window));
            extra.is_some_and(|extra| extra < window.stride)
        };
        if windows.iter().all(is_even) {
            return call(
                recipe,
                (self.0, true),
                (&windows, self.1.groups),
                [&input, &filters, result],
            );
        }
        let whole = recipe
            .scratch(result.dtype, &with_spatial(&result.shape, windows.iter().map(uncropped)))?;
        let crops: Vec<_> =
            windows.iter_mut().map(|window| -(std::mem::take(&mut window.before) as i64)).collect();
        call(recipe, (self.0, true), (&windows, self.1.groups), [&input, &filters, &whole])?;
        shift(recipe, &whole, result, crops.into_iter()).map(|()| false)
    }
}

pub(super) fn check_axes(filters: &[usize]) -> Result {
    ensure!(filters.len() <= 5, Unsupported, "CUDA convolves over at most 3 axes");
    Ok(())
}

fn with_spatial(shape: &[usize], sizes: impl Iterator<Item = usize>) -> Dims {
    shape[..2].iter().copied().chain(sizes).collect()
}

/// Writes the sums of no terms.
fn clear(recipe: &mut Recipe<'_, '_>, result: &Region) -> Result {
    let side = || Side(0, result.strides.clone());
    copy(
        recipe,
        [Piece { input: 0, shape: result.shape.clone(), from: side(), to: side() }],
        |_| result.nowhere(),
        result,
    )
}

/// Fills `to` with `from`, moved by so much along each spatial axis, and with zeros around it.
fn shift(
    recipe: &mut Recipe<'_, '_>,
    from: &Region,
    to: &Region,
    moves: impl Iterator<Item = i64>,
) -> Result {
    let sizes = from.shape.iter().zip(&to.shape).map(|(&from, &to)| to as i64 - from as i64);
    let pads: Vec<_> = [0, 0]
        .into_iter()
        .chain(moves)
        .zip(sizes)
        .map(|(before, growth)| (before, growth - before))
        .collect();
    let pieces = padding(
        PadMode::Constant,
        &pads,
        [&from.shape, &to.shape],
        [from.strides.clone(), to.strides.clone()],
    )?;
    copy(recipe, pieces, |input| if input == 0 { from.clone() } else { from.nowhere() }, to)
}

/// Calls cuDNN, which applies no tail.
fn call(
    recipe: &mut Recipe<'_, '_>,
    (precision, is_transposed): (Precision, bool),
    (windows, groups): (&[AxisWindow], usize),
    operands: [&Region; 3],
) -> Result<bool> {
    check_axes(&operands[1].shape)?;
    let (dtype, counts) = (operands[0].dtype, operands.map(|operand| elements(&operand.shape)));
    ensure!(
        counts.iter().all(|&count| count < 1 << 31),
        Unsupported,
        "cuDNN takes under 2^31 elements a tensor"
    );
    // It has no convolution along one axis, so that gets another of size 1.
    let is_line = windows.len() == 1;
    let [input, filters, result] = operands.map(|operand| {
        with_spatial(
            &operand.shape,
            is_line.then_some(1).into_iter().chain(operand.shape[2..].iter().copied()),
        )
    });
    let each = |field: fn(&AxisWindow) -> usize| {
        is_line.then_some(&AxisWindow::UNIT).into_iter().chain(windows).map(field).collect()
    };
    let (image, responses) = if is_transposed { (result, input) } else { (input, result) };
    // Tensor cores want the channels innermost, so it makes its own copies of all three for them.
    let is_copied = dtype.is_half() || dtype == DType::F32 && precision == Precision::Tf32;
    let workspace =
        (1 << 20) + byte_size(dtype, &[counts.iter().sum(), if is_copied { 3 } else { 1 }])?;
    let convolution = Convolution {
        dtype,
        precision,
        is_transposed,
        image,
        filters,
        responses,
        pads: each(|window| window.before),
        strides: each(|window| window.stride),
        dilations: each(|window| window.dilation),
        groups,
        workspace,
    };
    recipe.call(Action::Convolution(Arc::new(convolution)), operands, workspace).map(|()| false)
}
