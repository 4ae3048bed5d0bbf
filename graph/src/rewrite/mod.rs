//! Rewrites that keep a graph's results, within rounding.
//!
//! A rule looks back from one node and offers a value to use in its place. It never deletes:
//! whatever nothing needs any more is removed afterwards, so a value in the middle of a pattern
//! that is still wanted elsewhere is still computed.

mod activations;
mod attention;
mod chains;
mod conv;
mod editor;
mod norms;
mod quantized;
mod ranks;
mod simplify;
mod sizes;
mod softmax;
mod weights;
mod windows;

pub use chains::{fuse_chains, fuse_tails};
pub use editor::Editor;
pub use quantized::fuse_quantized_chains;
pub use simplify::simplify;
use stepwell_components::Result;
use stepwell_components::op::Op;
pub use weights::Use;

use crate::ops::Dequantize;
use crate::{Graph, Target};

/// Runs the rewrites that suit every device. Constants are folded with the kernels of `host`.
pub fn optimize(graph: &mut Graph, host: Target<'_>) -> Result {
    simplify::simplify_except(graph, host, Op::is::<Dequantize>)?;
    quantized::rewrite(graph, host)?;
    let ranks = ranks::infer(graph);
    graph.rewrite(|editor, node| attention::fuse(editor, node, &ranks))?;
    graph.rewrite(|editor, node| {
        for fuse in [norms::fuse, softmax::fuse] {
            if let Some(fused) = fuse(editor, node)? {
                return Ok(Some(fused));
            }
        }
        activations::fuse(editor, node, &ranks)
    })?;
    graph.rewrite(|editor, node| {
        for rule in [windows::absorb_padding, windows::untranspose] {
            if let Some(plain) = rule(editor, node)? {
                return Ok(Some(plain));
            }
        }
        Ok(None)
    })?;
    graph.rewrite(conv::absorb_affine)?;
    simplify(graph, host)?;
    sizes::fuse(graph, host)
}
