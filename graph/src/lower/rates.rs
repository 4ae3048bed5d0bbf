//! Which nodes run with the plan, which on every step, and which not at all.

use stepwell_components::elements;
use stepwell_components::entities::Rate;
use stepwell_components::op::{Effect, Reads};
use stepwell_components::port::{Dim, Port};

use crate::ops::{Append, Export, is_loop};
use crate::{Graph, Node, ValueId};

/// The most elements of an input that plans may be keyed by, and of a constant that is cheap to
/// compute on with the plan.
const TINY: usize = 16;

/// Whether an input is declared as a few integers. Floats seldom repeat, so a branch on them is
/// better served by a cut than by a plan for each value.
fn is_tiny(port: &Port) -> bool {
    let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
    let count =
        |dims: &Vec<Dim>| dims.iter().try_fold(1usize, |count, dim| count.checked_mul(fixed(dim)?));
    !port.dtype.is_float() && port.dims.as_ref().and_then(count).is_some_and(|count| count <= TINY)
}

fn data_inputs(node: &Node) -> impl Iterator<Item = usize> + '_ {
    node.reads().filter(|&(_, reads)| reads == Reads::Data).map(|(input, _)| input.index())
}

fn mark(flags: &mut [bool], values: &[ValueId], flag: bool) {
    values.iter().for_each(|value| flags[value.index()] = flag);
}

fn any(flags: &[bool], values: &[ValueId]) -> bool {
    values.iter().any(|value| flags[value.index()])
}

/// The rate of each node. Only those that the host `can_evaluate` run with the plan.
pub(super) fn assign(graph: &Graph, can_evaluate: impl Fn(&Node) -> bool) -> Vec<Rate> {
    // What could be computed with the plan.
    let mut derivable: Vec<bool> =
        graph.values.iter().map(|value| value.constant.is_some()).collect();
    graph.inputs.iter().for_each(|(port, value)| derivable[value.index()] = is_tiny(port));
    for node in &graph.nodes {
        let has_slot = node.op.is::<Export>() || node.op.is::<Append>();
        let flag = node.is_pure() && !has_slot && data_inputs(node).all(|input| derivable[input]);
        mark(&mut derivable, &node.outputs, flag && can_evaluate(node));
    }

    // Whose elements are read at all, and whose are needed to make a plan.
    let (mut read, mut steers) = (vec![false; derivable.len()], vec![false; derivable.len()]);
    graph.outputs.iter().for_each(|(_, value)| read[value.index()] = true);
    let mut rates = vec![Rate::ShapeOnly; graph.nodes.len()];
    for (node, rate) in graph.nodes.iter().zip(&mut rates).rev() {
        let steering =
            node.reads().filter(|&(_, reads)| reads == Reads::Value).map(|(input, _)| input);
        for input in steering.chain(node.gate()) {
            (read[input.index()], steers[input.index()]) = (true, true);
        }
        if any(&read, &node.outputs) || node.op.effect() == Effect::WritesState || is_loop(&node.op)
        {
            let with_plan = any(&steers, &node.outputs) && any(&derivable, &node.outputs);
            *rate = if with_plan { Rate::PerShape } else { Rate::PerStep };
            node.needs().for_each(|input| read[input.index()] = true);
            data_inputs(node).for_each(|input| steers[input] |= with_plan);
        }
    }

    // Small results of shapes alone need no launch either.
    let is_small = |value: &crate::ValueInfo| {
        value.constant.as_ref().is_some_and(|c| elements(c.shape()) <= TINY)
    };
    let mut small: Vec<bool> = graph.values.iter().map(is_small).collect();
    for (node, rate) in graph.nodes.iter().zip(&mut rates) {
        let cheap = node.op.stays_small()
            && any(&derivable, &node.outputs)
            && data_inputs(node).all(|input| small[input]);
        if cheap && *rate == Rate::PerStep {
            *rate = Rate::PerShape;
        }
        mark(&mut small, &node.outputs, cheap);
    }
    rates
}
