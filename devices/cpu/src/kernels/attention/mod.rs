//! Attention, one head at a time, so that the scores never leave the cache. Keys and values are
//! read where they lie: packing them would copy a decoder's whole cache for each token.
#![expect(unsafe_code, reason = "threads write the interleaved heads of one result")]

mod band;
mod few;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{Layout, Result, elements};
use stepwell_graph::KernelRequest;
use stepwell_graph::kernels::Heads;
use stepwell_graph::ops::Attention;

use super::matmul::with_contiguous_rows;
use crate::InstructionSet;
use crate::head::require_f32;
use crate::matrix::{Matrix, share};
use crate::simd::MAX_LANES;

pub(super) fn kernel(
    isa: InstructionSet,
    &op: &Attention,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    require_f32(request)?;
    Ok(KernelMod::from_fn(move |resize| plan(isa, resize, op)))
}

/// The sizes of one head, and its strides: from one query or key to the next, and then along it.
#[derive(Clone, Copy)]
struct Sizes {
    op: Attention,
    queries: usize,
    keys: usize,
    depth: usize,
    query_strides: [usize; 2],
    key_strides: [usize; 2],
    value_strides: [usize; 2],
    mask_strides: [usize; 2],
}

/// The operands of one head, from some query on.
struct Head<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    mask: Option<&'a [f32]>,
}

fn plan(isa: InstructionSet, resize: &mut Resize<'_>, op: Attention) -> Result {
    let shape = resize.output(0).shape;
    if shape.contains(&0) {
        return Ok(());
    }
    let (batch, &[queries, width]) =
        shape.split_last_chunk().expect("the shape rule gives matrices");
    let query = with_contiguous_rows(resize, 0);
    let (keys, depth) = (
        op.scores(resize.inputs())?.last().copied().unwrap_or(0),
        query.shape[query.shape.len() - 1],
    );
    let query = Heads::new(batch, query.shape, query.shape, &query.strides());
    let (key, value) = (Heads::regrouped(resize, batch, 1), Heads::regrouped(resize, batch, 3));
    let mask = (resize.inputs().len() > 5).then(|| with_contiguous_rows(resize, 5));
    let mask = mask.map(|mask| Heads::new(batch, mask.shape, mask.shape, &mask.strides()));

    let [down, across] = key.strides;
    let sizes = Sizes {
        op,
        queries,
        keys,
        depth,
        query_strides: query.strides,
        key_strides: if op.transpose_key { [down, across] } else { [across, down] },
        value_strides: value.strides,
        mask_strides: mask.as_ref().map_or([0; 2], |mask| mask.strides),
    };
    let (count, is_few, lanes) = (elements(batch), few::suits(&sizes), isa.lanes());
    // Bands are whole vectors of queries, and as even as that allows.
    let (vectors, bands) = (queries.div_ceil(lanes), queries.div_ceil(isa.panel_width()));
    let scratch = if is_few { keys } else { band::workspace(isa, &sizes, width) };
    let nanos = (count * queries.max(8)).saturating_mul(keys) / 100 * (depth + width + 32);
    let blocks = resize.split(nanos, count * bands);
    resize.workspace::<f32>(scratch.next_multiple_of(MAX_LANES) * resize.workers(blocks))?;

    // The heads of one query lie side by side, as the projection that usually follows wants.
    let heads = if batch.len() == 2 { batch[1] } else { 1 };
    if heads > 1 {
        resize.set_layout(0, Layout::packed(shape, &[0, 2, 1, 3]));
    }
    resize.launch(move |io| {
        let (output, workspace) =
            (Matrix::new(io.output(), count / heads * queries, heads * width), io.workspace());
        let inputs = [0, 1, 3].map(|index| io.input::<f32>(index));
        let mask = mask.as_ref().map(|mask| (mask, io.input::<f32>(5)));
        io.stream().for_each_block(blocks, workspace, |block, scratch| {
            for part in share(count * bands, blocks, block) {
                let (index, own) = (part / bands, share(vectors, bands, part % bands));
                let rows = own.start * lanes..queries.min(own.end * lanes);
                let from_row = |matrix: &'_ [f32], down: usize| matrix.len().min(rows.start * down);
                let (all, masks) = (
                    query.matrix(inputs[0], index),
                    mask.map(|(mask, data)| mask.matrix(data, index)),
                );
                let head = &Head {
                    query: &all[from_row(all, sizes.query_strides[0])..],
                    key: key.matrix(inputs[1], index),
                    value: value.matrix(inputs[2], index),
                    mask: masks.map(|masks| &masks[from_row(masks, sizes.mask_strides[0])..]),
                };
                let (top, left) = (index / heads * queries, index % heads * width);
                // SAFETY: each band of each head is in one block, and has a rectangle of its own.
                let result = &mut unsafe {
                    output.shared_part(top + rows.start..top + rows.end, left..left + width)
                };
                let attend = if is_few { few::attend } else { band::attend };
                attend(isa, &sizes, head, scratch, result);
            }
        });
        Ok(())
    })
}
