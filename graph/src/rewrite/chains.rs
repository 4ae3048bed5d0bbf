//! Fuses elementwise operators with each other, and with the operator that feeds them. A device
//! whose kernels can run the results adds these two to its rewrites.

use ahash::AHashMap;
use stepwell_components::op::Op;
use stepwell_components::{DType, Result};

use crate::ops::{Binary, Chain, Fused, Link, Term, Unary};
use crate::{Graph, Node, ValueId};

/// Who needs a value's elements.
#[derive(Clone, Copy, PartialEq)]
enum Readers {
    Nobody,
    /// Only nodes of the chain that ends at this position.
    Chain(usize),
    Several,
}

impl Readers {
    fn add(&mut self, reader: Self) {
        *self = if *self == Self::Nobody || *self == reader { reader } else { Self::Several };
    }
}

fn is_link(graph: &Graph, node: &Node, dtypes: &[DType]) -> bool {
    (node.op.is::<Unary>() || node.op.is::<Binary>())
        && node.is_pure()
        && dtypes.contains(&graph.value(node.outputs[0]).dtype)
}

/// For the last value of each chain of two links or more, the values of all its links in order.
fn find_chains(graph: &Graph, dtypes: &[DType]) -> AHashMap<ValueId, Vec<ValueId>> {
    let mut readers = vec![Readers::Nobody; graph.values.len()];
    graph.outputs.iter().for_each(|(_, value)| readers[value.index()] = Readers::Several);
    let mut members = vec![Vec::new(); graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let mut reader = Readers::Several;
        if is_link(graph, node, dtypes) {
            let has_room = |last: usize| members[last].len() < Chain::MAX_LINKS;
            let last = match readers[node.outputs[0].index()] {
                Readers::Chain(last) if has_room(last) && graph.nodes[last].scope == node.scope => {
                    last
                }
                _ => position,
            };
            members[last].insert(0, node.outputs[0]);
            reader = Readers::Chain(last);
        }
        node.needs().for_each(|input| readers[input.index()].add(reader));
    }
    members
        .into_iter()
        .filter(|links| links.len() > 1)
        .map(|links| (links[links.len() - 1], links))
        .collect()
}

/// Turns each run of elementwise operators on one of `dtypes`, whose middle values nothing else
/// reads, into a [`Chain`].
pub fn fuse_chains(graph: &mut Graph, dtypes: &[DType]) -> Result {
    let chains = find_chains(graph, dtypes);
    graph.rewrite(|editor, last| {
        let Some(members) = chains.get(&last.outputs[0]) else { return Ok(None) };
        let mut inputs = Vec::new();
        let mut term = |value: ValueId| match members.iter().position(|&member| member == value) {
            Some(link) => Term::Result(link),
            None => {
                Term::Input(inputs.iter().position(|&input| input == value).unwrap_or_else(|| {
                    inputs.push(value);
                    inputs.len() - 1
                }))
            }
        };
        let link = |&member: &ValueId| {
            let node = editor.producer(member).unwrap_or(last);
            match node.op.downcast() {
                Some(&op) => Some(Link::Unary(op, term(node.inputs[0]))),
                None => Some(Link::Binary(
                    *node.op.downcast()?,
                    term(node.inputs[0]),
                    term(node.inputs[1]),
                )),
            }
        };
        let links: Option<Vec<Link>> = members.iter().map(link).collect();
        links.map(|links| editor.apply(Chain(links), &inputs)).transpose()
    })
}

/// Joins each chain or elementwise operator on one of `dtypes` to an operator that only it reads,
/// and that passes `is_head`, as a [`Fused`].
pub fn fuse_tails(graph: &mut Graph, dtypes: &[DType], is_head: impl Fn(&Op) -> bool) -> Result {
    graph.rewrite(|editor, node| {
        let heads = node.inputs.iter().copied().filter(|&input| {
            let produces = |head: &Node| is_head(&head.op) && head.outputs.len() == 1;
            dtypes.contains(&editor.graph().value(input).dtype)
                && editor.is_single_use(input)
                && editor.producer(input).is_some_and(produces)
        });
        // The latest keeps the order of the heavy operators, and with it the peak of memory.
        let Some((result, tail)) =
            heads.max().and_then(|result| Some((result, Chain::of(&node.op)?)))
        else {
            return Ok(None);
        };
        let head = editor.producer(result).expect("heads have a producer");
        let others: Vec<ValueId> =
            node.inputs.iter().copied().filter(|&input| input != result).collect();
        let renumber = |term| match term {
            Term::Input(index) => {
                let among_others = others.iter().position(|&other| other == node.inputs[index]);
                Term::Input(among_others.map_or(0, |position| position + 1))
            }
            result => result,
        };
        let tail = Chain(tail.0.iter().map(|link| link.map(renumber)).collect());
        let fused = Fused { head: head.op.clone(), head_inputs: head.inputs.len(), tail };
        let inputs = [&head.inputs[..], &others].concat();
        editor.apply(fused, &inputs).map(Some)
    })
}
