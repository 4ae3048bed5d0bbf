//! What follows from the order of a segment's kernels: lifetimes, imports and streams.

use std::ops::Range;

use ahash::AHashMap;
use stepwell_components::entities::{Lifetime, Rate, StreamId};
use stepwell_components::op::Reads;
use stepwell_components::program::{Home, Import, KernelDef, SegmentDef, Site, TensorDef};

/// The branches of a wider fork take turns on this many streams.
const STREAMS: u32 = 8;

/// The kernels of a segment, in order.
#[derive(Default)]
pub(super) struct Draft {
    pub site: Site,
    pub kernels: Vec<KernelDef>,
    /// The positions of those with an effect or an ordering edge, which nothing may run beside.
    pub ordered: Vec<usize>,
}

/// Moves the kernels of `actor` to the end of `all`, and describes their segment.
pub(super) fn finish(
    mut draft: Draft,
    actor: usize,
    tensors: &mut [TensorDef],
    all: &mut Vec<KernelDef>,
) -> SegmentDef {
    mark_lifetimes(&mut draft.kernels, tensors);
    let imports = imports(&draft.kernels, actor, tensors);
    let forks = assign_streams(&mut draft, actor, tensors);
    let start = all.len();
    all.append(&mut draft.kernels);
    SegmentDef { site: draft.site, kernels: start..all.len(), imports, forks }
}

fn mark_lifetimes(kernels: &mut [KernelDef], tensors: &mut [TensorDef]) {
    for (position, kernel) in kernels.iter_mut().enumerate().rev() {
        let position = position as u32;
        // A reader comes after the writer, so a `last` of 0 means that none has been seen.
        for output in &mut kernel.outputs {
            let tensor = &mut tensors[output.tensor];
            output.planned = matches!(tensor.home, Home::Arena);
            output.last_use = tensor.lifetime.last == 0;
            tensor.lifetime =
                Lifetime { first: position, last: tensor.lifetime.last.max(position) };
        }
        for input in kernel.inputs.iter_mut().filter(|input| input.reads == Reads::Data) {
            let tensor = &mut tensors[input.tensor];
            input.planned = matches!(tensor.home, Home::Arena);
            input.last_use = input.planned && tensor.lifetime.last == 0;
            if input.last_use {
                tensor.lifetime.last = position;
            }
        }
    }
}

fn imports(kernels: &[KernelDef], actor: usize, tensors: &[TensorDef]) -> Vec<Import> {
    let (mut imports, mut positions) = (Vec::<Import>::new(), AHashMap::new());
    for kernel in kernels {
        let inputs = kernel.inputs.iter().map(|input| (input.tensor, input.reads == Reads::Value));
        for (tensor, steers) in inputs.chain(kernel.guard.map(|branch| (branch.gate, true))) {
            let TensorDef { home, actor: owner, .. } = &tensors[tensor];
            if *owner != Some(actor) && !matches!(home, Home::Constant(..)) {
                let position = *positions.entry(tensor).or_insert_with(|| {
                    imports.push(Import {
                        tensor,
                        steers,
                        in_memory: matches!(home, Home::Slot(_)),
                    });
                    imports.len() - 1
                });
                imports[position].steers |= steers;
            }
        }
    }
    imports
}

/// Puts each launched kernel on the stream of its inputs, or on a new one if it has none in the
/// current fork. A kernel that reads from two streams joins them, and starts the next fork.
fn assign_streams(draft: &mut Draft, actor: usize, tensors: &[TensorDef]) -> Vec<Range<usize>> {
    let kernels = &mut draft.kernels;
    let mut forks = Vec::new();
    let (mut start, mut branches, mut previous) = (0, 0u32, 0);
    for position in 0..kernels.len() {
        if kernels[position].rate != Rate::PerStep {
            continue;
        }
        let data = kernels[position].inputs.iter().filter(|input| input.reads == Reads::Data);
        let local =
            data.map(|input| &tensors[input.tensor]).filter(|tensor| tensor.actor == Some(actor));
        let writers =
            local.map(|tensor| tensor.lifetime.first as usize).filter(|&writer| writer >= start);
        let latest = writers.clone().max();
        let stream = latest.map(|latest| kernels[latest].stream);
        let is_ordered = draft.ordered.binary_search(&position).is_ok();

        let stream =
            if is_ordered || writers.clone().any(|writer| Some(kernels[writer].stream) != stream) {
                forks.extend((branches > 1).then_some(start..position));
                (start, branches) = if is_ordered { (position + 1, 0) } else { (position, 1) };
                StreamId(0)
            } else {
                match (latest, stream) {
                    // What looked like one branch was a trunk, up to the value that is read again.
                    (Some(latest), _) if branches == 1 && latest < previous => {
                        (start, branches) = (latest + 1, 2);
                        StreamId(1)
                    }
                    (_, Some(stream)) => stream,
                    _ => {
                        branches += 1;
                        StreamId((branches - 1) % STREAMS)
                    }
                }
            };
        (kernels[position].stream, previous) = (stream, position);
    }
    forks.extend((branches > 1).then_some(start..kernels.len()));
    forks
}
