//! Puts nodes in dependency order, which not every exporter does.

use ahash::{AHashMap, AHashSet};
use stepwell_components::{Result, bail};

use super::proto;
use super::reader::name_of;

/// The names that `node` reads, those that its subgraphs take from around them included.
fn needs(node: &proto::Node) -> Vec<&str> {
    let mut names: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
    for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_deref()) {
        let inputs = graph.inputs.iter().map(|input| &input.name);
        let weights = graph.initializers.iter().map(|weight| &weight.name);
        let results = graph.nodes.iter().flat_map(|node| &node.outputs);
        let own: AHashSet<&str> =
            inputs.chain(weights).chain(results).map(String::as_str).collect();
        let read = graph
            .nodes
            .iter()
            .flat_map(needs)
            .chain(graph.outputs.iter().map(|output| &output.name[..]));
        names.extend(read.filter(|name| !own.contains(name)));
    }
    names
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Open,
    Placed,
}

/// `nodes`, each after those that it reads. Nodes that are in order stay so.
pub(super) fn sorted(nodes: &[proto::Node]) -> Result<Vec<&proto::Node>> {
    let mut producers = AHashMap::with_capacity(nodes.len());
    for (index, node) in nodes.iter().enumerate().rev() {
        let named = node.outputs.iter().filter(|name| !name.is_empty());
        producers.extend(named.map(|name| (&name[..], index)));
    }
    let (mut states, mut order) =
        (vec![State::Waiting; nodes.len()], Vec::with_capacity(nodes.len()));
    let mut pending: Vec<usize> = (0..nodes.len()).rev().collect();
    while let Some(index) = pending.pop() {
        match states[index] {
            State::Placed => {}
            State::Open => {
                states[index] = State::Placed;
                order.push(&nodes[index]);
            }
            State::Waiting => {
                states[index] = State::Open;
                pending.push(index);
                for &source in needs(&nodes[index]).iter().filter_map(|name| producers.get(name)) {
                    match states[source] {
                        State::Open => {
                            bail!(Format, "node '{}' depends on itself", name_of(&nodes[source]))
                        }
                        State::Waiting => pending.push(source),
                        State::Placed => {}
                    }
                }
            }
        }
    }
    Ok(order)
}
