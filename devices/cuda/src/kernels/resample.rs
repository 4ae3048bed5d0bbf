//! Resize, as one pass for each axis that changes, over a table that comes with the launches.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{DType, Layout, Result, ensure};
use stepwell_graph::KernelRequest;
use stepwell_graph::kernels::Taps;
use stepwell_graph::ops::{Coordinates, Resample};

use super::copy::publish;
use super::formula::{Formula, Operands};
use super::{bits_of, supported};
use crate::recipe;

/// Input 1 has each tap's source and weight. The scalars are the taps and the stride of the axis.
const TAP: &str =
    "widen(here.pointer<Result>(1)[here.pointer<u32>(2)[2 * tap] * here.all.scalars[1]])";

pub(super) fn kernel(op: &Resample, request: &KernelRequest<'_>) -> Result<KernelMod> {
    ensure!(!matches!(op.coordinates, Coordinates::Crop(_)), Unsupported, "CUDA does not crop");
    let formula = match op.only_copies() {
        true => Formula::with_body(
            bits_of(request.dtypes[0]),
            &[None; 2],
            format!("int tap = 0; return {TAP};"),
        ),
        false => {
            let term = format!("here.pointer<f32>(2)[2 * tap + 1] * {TAP}");
            let body = format!(
                "f32 sum = 0; for (int tap = 0; tap < here.all.scalars[0]; tap++) sum += {term}; return sum;"
            );
            Formula::with_body(
                supported(request.dtypes[0], |it| it == DType::F32 || it.is_half())?,
                &[None; 2],
                body,
            )
        }
    };
    let (map, op) = (formula.map(), op.clone());
    Ok(recipe::kernel(move |recipe| {
        let (mut from, mut axes) = (recipe.input(0), op.resolve(recipe.resize.inputs())?);
        if axes.is_empty() {
            recipe.resize.view(0, recipe.resize.input(0).layout.clone(), 0);
        }
        // Those that shrink go first, so that no pass makes more than the larger end.
        axes.sort_by_key(|scaled| std::cmp::Reverse(scaled.output < scaled.input));
        for (number, scaled) in axes.iter().enumerate() {
            let Taps { count, sources, weights, .. } = Taps::new(&op, scaled)?;
            let entry =
                |at: usize| [sources[at], weights.get(at).map_or(0, |weight| weight.to_bits())];
            let entries =
                (0..scaled.output).flat_map(|index| (index..sources.len()).step_by(scaled.output));
            let table = recipe.scratch(DType::U32, &[2 * sources.len()])?;
            publish(
                recipe,
                &Vec::from_iter(entries.flat_map(entry).flat_map(u32::to_le_bytes)),
                &table,
            )?;

            let (mut shape, mut of_data, mut of_table) =
                (from.shape.clone(), from.strides.clone(), vec![0; from.shape.len()]);
            (shape[scaled.axis], of_data[scaled.axis], of_table[scaled.axis]) =
                (scaled.output, 0, 2 * count);
            let result = match number + 1 == axes.len() {
                true => recipe.output(0, Layout::DENSE),
                false => recipe.scratch(from.dtype, &shape)?,
            };
            let inputs = [from.part(0, &shape, &of_data), table.part(0, &shape, &of_table)];
            let scalars = [count, from.strides[scaled.axis]].map(|number| number as u64);
            map.launch(recipe, &Operands { result: &result, inputs: &inputs, scalars })?;
            from = result;
        }
        Ok(())
    }))
}
