//! Gives each value that is handed to the next step or iteration a slot that nothing else uses,
//! so that handing it over is a swap of two slots.

use stepwell_components::entities::Origin;
use stepwell_components::program::{Carry, CarryMode};

use crate::ops::{Append, Concat, Export, LoopExit};
use crate::{Graph, Node, Scope, ValueId, ValueInfo};

/// Returns the carries, with those that can grow in place marked so.
pub(super) fn isolate(graph: &mut Graph, carries: &[Carry]) -> Vec<Carry> {
    if graph.nodes.iter().any(|node| node.op.is::<LoopExit>()) {
        isolate_loop_values(graph);
    }
    for carry in carries {
        let state = graph.inputs[carry.input].1;
        export_outputs(graph, Scope::Root, |_, value| value == state);
    }
    let isolate = |&carry: &Carry| {
        if let Some(axis) = append_in_place(graph, carry) {
            return Carry { mode: CarryMode::Append(axis), ..carry };
        }
        let (port, value) = graph.outputs[carry.output].clone();
        graph.outputs[carry.output].1 =
            export(graph, value, Scope::Root, Origin::new(port.name, "Export"));
        carry
    };
    carries.iter().map(isolate).collect()
}

fn isolate_loop_values(graph: &mut Graph) {
    for mut node in std::mem::take(&mut graph.nodes) {
        if node.op.is::<LoopExit>() {
            let body = Scope::Body(node.inputs[0]);
            // Stacked values too, since one may be a caller's input, which need not be dense.
            for next in &mut node.inputs[2..] {
                *next = export(graph, *next, body, node.origin.clone());
            }
            export_outputs(graph, body, |graph, value| graph.value(value).scope == body);
        }
        graph.nodes.push(node);
    }
}

/// Gives the outputs that pass `shows` a copy, because the slot that they show will be swapped.
fn export_outputs(graph: &mut Graph, scope: Scope, shows: impl Fn(&Graph, ValueId) -> bool) {
    for index in 0..graph.outputs.len() {
        let value = graph.outputs[index].1;
        if shows(graph, value) {
            let origin = Origin::new(graph.outputs[index].0.name.clone(), "Export");
            graph.outputs[index].1 = export(graph, value, scope, origin);
        }
    }
}

fn export(graph: &mut Graph, value: ValueId, scope: Scope, origin: Origin) -> ValueId {
    let exported =
        graph.add_value(ValueInfo { constant: None, scope, ..graph.value(value).clone() });
    let (inputs, outputs) = ([value].into(), [exported].into());
    graph.nodes.push(Node { origin, op: Export.into(), inputs, outputs, after: Vec::new(), scope });
    exported
}

/// If the output is its own input with more joined to it, makes that an append.
fn append_in_place(graph: &mut Graph, carry: Carry) -> Option<i64> {
    let (past, present) = (graph.inputs[carry.input].1, graph.outputs[carry.output].1);
    // Another output must not show the state's slot: callers may bind memory to outputs.
    let shown = graph.outputs.iter().filter(|&&(_, value)| value == present).count();
    // Nor may another kernel read it: a view of the past would overlap what the append writes.
    let readers = graph.nodes.iter().filter(|node| node.needs().any(|input| input == past)).count();
    let node = graph.nodes.iter_mut().find(|node| node.outputs[..] == [present])?;
    let &Concat(axis) = node.op.downcast()?;
    let appends = node.inputs[0] == past && !node.inputs[1..].contains(&past);
    (appends && shown == 1 && readers == 1 && carry.mode == CarryMode::Swap).then(|| {
        node.op = Append(axis).into();
        axis
    })
}
