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

/// The queries that one block takes, the keys that it takes at a time, and its threads.
const QUERIES: usize = 32;
const KEYS: usize = 64;
const THREADS: usize = 128;

/// The columns that a kernel takes at a time. Heads that fit the first have a kernel of their own.
const BREADTHS: [usize; 2] = [32, 64];

/// With fewer blocks than this, as in a decoder, several share out the keys.
const LEAST_BLOCKS: usize = 128;

pub(super) fn kernel(&op: &Attention, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let dtype = supported(request.dtypes[0], |dtype| dtype != DType::F64)?;
    let sources = BREADTHS.map(|breadth| {
        let sizes =
            format!("QUERIES = {QUERIES}, KEYS = {KEYS}, THREADS = {THREADS}, BREADTH = {breadth}");
        Source::new(&[
            &format!("typedef {dtype} T;\nconstexpr int {sizes};\n"),
            include_str!("attention.cu"),
        ])
    });
    Ok(recipe::kernel(move |recipe| plan(recipe, sources, op)))
}

fn plan(recipe: &mut Recipe<'_, '_>, sources: [Source; 2], op: Attention) -> Result {
    let (inputs, shape) = (recipe.resize.inputs(), recipe.resize.output(0).shape);
    let (batch, &[queries, width]) =
        shape.split_last_chunk().expect("the shape rule gives matrices");
    let [keys, depth] =
        [&op.scores(inputs)?[..], inputs[0].shape].map(|shape| shape[shape.len() - 1]);
    let (has_mask, size) = (inputs.len() > 5, usize::from(depth.max(width) > BREADTHS[0]));
    let blocks = [elements(batch) * queries.div_ceil(QUERIES), width.div_ceil(BREADTHS[size])];
    let tiles_a_part =
        keys.div_ceil(KEYS).div_ceil(LEAST_BLOCKS.div_ceil(elements(&blocks))).max(1);
    let parts = keys.div_ceil(tiles_a_part * KEYS).max(1);
    let partial = [if parts > 1 { parts } else { 0 }, elements(batch) * queries, width + 2];
    let partial = recipe.scratch(DType::F32, &partial)?;
    let numbers = [
        queries,
        keys,
        depth,
        width,
        has_mask.into(),
        op.zero_nan.into(),
        parts,
        tiles_a_part * KEYS,
    ];
    let mut args = Args::default().numbers(numbers).real(op.scale).pointer(&partial);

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
    if parts > 1 {
        let grid = ([blocks[0], blocks[1] * parts], THREADS);
        recipe.launch(sources[size], grid, args.clone().numbers([false.into()]))?;
    }
    recipe.launch(sources[size], (blocks, THREADS), args.numbers([(parts > 1).into()]))
}
