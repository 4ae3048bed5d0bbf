//! Attention, on keys and values where they lie.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{DType, Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::kernels::Heads;
use stepwell_graph::kernels::nest::in_order;
use stepwell_graph::ops::Attention;

use super::supported;
use crate::recipe::{self, Args, Recipe, Walk};
use crate::source::Source;

/// The queries and the columns of the result that one block takes.
const QUERIES: usize = 16;
const WIDTH: usize = 128;

pub(super) fn kernel(&op: &Attention, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let dtype = supported(request.dtypes[0], |dtype| dtype != DType::F64)?;
    let header =
        format!("typedef {dtype} T;\nconstexpr int QUERIES = {QUERIES}, WIDTH = {WIDTH};\n");
    let source = Source::new(&[&header, include_str!("attention.cu")]);
    Ok(recipe::kernel(move |recipe| plan(recipe, source, op)))
}

fn plan(recipe: &mut Recipe<'_, '_>, source: Source, op: Attention) -> Result {
    let (inputs, shape) = (recipe.resize.inputs(), recipe.resize.output(0).shape);
    let (batch, &[queries, width]) =
        shape.split_last_chunk().expect("the shape rule gives matrices");
    let (keys, depth) = (op.scores(inputs)?.last().copied(), inputs[0].shape.last().copied());
    let has_mask = inputs.len() > 5;
    let numbers = [
        queries,
        keys.unwrap_or(0),
        depth.unwrap_or(0),
        width,
        has_mask.into(),
        op.zero_nan.into(),
    ];
    let mut args = Args::default().numbers(numbers).real(op.scale);

    // Without a mask, the query stands in for it.
    for index in [0, 1, 3, if has_mask { 5 } else { 0 }] {
        let mut heads = match index {
            1 | 3 => Heads::regrouped(recipe.resize, batch, index),
            _ => Heads::new(
                batch,
                inputs[index].shape,
                inputs[index].shape,
                &recipe.input(index).strides,
            ),
        };
        if index == 1 && !op.transpose_key {
            heads.strides.reverse();
        }
        args = args.pointer(&recipe.dense_input(index)).numbers(heads.strides);
        args = args.walk(Walk::of(&heads.numbers, 1)).walk(Walk::of(&heads.offsets, 1));
    }
    // The heads of one query lie side by side, as the projection that usually follows wants.
    let layout =
        if batch.len() == 2 { Layout::packed(shape, &[0, 2, 1, 3]) } else { Layout::DENSE };
    let result = recipe.output(0, layout);
    let heads = Walk::new(shape, &in_order(batch.len()), std::slice::from_ref(&result.strides));
    args = args.pointer(&result).numbers([result.strides[batch.len()]]).walk(heads);
    let blocks = [elements(batch) * queries.div_ceil(QUERIES), width.div_ceil(WIDTH)];
    recipe.launch(source, (blocks, 128), args)
}
