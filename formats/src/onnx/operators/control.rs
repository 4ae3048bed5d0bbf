//! `If`, `Loop` and `Scan`.

use stepwell_components::port::Dim;
use stepwell_components::{Result, ensure};
use stepwell_graph::compose::ids;
use stepwell_graph::ops::Transpose;
use stepwell_graph::{GraphBuilder, LoopResults, ValueId};

use super::{Node, Table};
use crate::onnx::bundle::Bundle;
use crate::onnx::ports::declared_dims;
use crate::onnx::proto;
use crate::onnx::reader::Reader;

pub(super) fn register(table: &mut Table<'_>) {
    table.bundled("If", branch).bundled("Loop", repeat).many("Scan", scan);
}

/// Pairs the last outputs of a body with their declared shapes, in which open sizes are 0.
fn stacked(body: &proto::Graph, values: &[Bundle]) -> Result<Vec<(ValueId, Vec<usize>)>> {
    let size = |dim| if let Dim::Fixed(size) = dim { size } else { 0 };
    let pair = |(value, output): (&Bundle, &proto::Declaration)| {
        let dims = declared_dims(output.kind.as_ref()).unwrap_or_default();
        Ok((value.tensor()?, dims.into_iter().map(size).collect()))
    };
    values.iter().zip(&body.outputs[body.outputs.len() - values.len()..]).map(pair).collect()
}

fn branch(node: Node<'_, '_, '_>) -> Result<Vec<Bundle>> {
    let sides = [node.graph("else_branch")?, node.graph("then_branch")?];
    let mut first = None;
    let parts = node.builder.branch(node.bundle(0)?.tensor()?, |builder, when| {
        let results = node.reader.call(builder, sides[usize::from(when)], &[], 0)?;
        Bundle::parts_like(builder, &results, first.get_or_insert_with(|| results.clone()))
    })?;
    Ok(Bundle::assemble_all(&first.unwrap_or_default(), &mut parts.into_iter()))
}

fn repeat(node: Node<'_, '_, '_>) -> Result<Vec<Bundle>> {
    let (body, enter, initial) = (node.graph("body")?, node.optional(1), node.bundles_from(2)?);
    let trips = node.optional(0).unwrap_or_else(|| node.builder.scalar(i64::MAX));
    let parts = node.builder.repeat(trips, enter, &Bundle::parts(&initial), |builder, given| {
        // The body runs only while its condition holds.
        let mut arguments = vec![given.iteration.into(), builder.scalar(true).into()];
        arguments.extend(Bundle::assemble_all(&initial, &mut given.carried.into_iter()));
        let results = node.reader.call(builder, body, &arguments, 1 + initial.len())?;
        let (carried, scanned) = results[1..].split_at(initial.len());
        Ok(LoopResults {
            again: enter.map(|_| results[0].tensor()).transpose()?,
            carried: Bundle::parts_like(builder, carried, &initial)?,
            scanned: stacked(body, scanned)?,
        })
    })?;
    let mut parts = parts.into_iter();
    Ok(Bundle::assemble_all(&initial, &mut parts)
        .into_iter()
        .chain(parts.map(Bundle::from))
        .collect())
}

/// A list attribute with an entry for each scanned input or output. Those left out are 0.
#[derive(Clone, Copy, Default)]
struct PerScan<'m>(&'m [i64]);

impl PerScan<'_> {
    fn of(self, index: usize) -> i64 {
        self.0.get(index).copied().unwrap_or(0)
    }
}

/// A loop that gathers one slice of each sequence on each turn.
#[derive(Clone, Copy)]
struct Scan<'m> {
    body: &'m proto::Graph,
    /// How many of the inputs are state, not sequences.
    states: usize,
    axes: PerScan<'m>,
    directions: PerScan<'m>,
}

impl<'m> Scan<'m> {
    /// The final states, then the outputs, stacked on their first axis.
    fn run(
        self,
        reader: &mut Reader<'m>,
        builder: &mut GraphBuilder,
        inputs: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let (initial, sequences) = inputs.split_at(self.states);
        let trips = builder
            .compose(|graph| Ok(graph.value(sequences[0]).shape().at(0, self.axes.of(0)).id()))?;
        builder.repeat(trips, None, initial, |builder, given| {
            let slices: Vec<_> = builder.compose(|graph| {
                let turn = graph.value(given.iteration);
                let slice = |(index, &sequence)| {
                    let position = if self.directions.of(index) == 0 { turn } else { -1 - turn };
                    graph.value(sequence).gather(self.axes.of(index), position).id()
                };
                Ok(sequences.iter().enumerate().map(slice).collect())
            })?;
            let arguments: Vec<_> =
                given.carried.into_iter().chain(slices).map(Bundle::from).collect();
            let results = reader.call(builder, self.body, &arguments, self.states)?;
            let (carried, scanned) = results.split_at(self.states);
            let carried = carried.iter().map(|state| state.tensor()).collect::<Result<_>>()?;
            Ok(LoopResults { again: None, carried, scanned: stacked(self.body, scanned)? })
        })
    }
}

fn scan<'m>(node: Node<'_, '_, 'm>) -> Result<Vec<ValueId>> {
    let is_batched = node.opset() < 9;
    let (inputs, count) =
        (node.inputs_from(is_batched.into())?, node.count("num_scan_inputs", None)? as usize);
    ensure!(count <= inputs.len(), Format, "it cannot scan {count} of {} inputs", inputs.len());
    let (body, states) = (node.graph("body")?, inputs.len() - count);
    let list = |name| node.ints(name).map(|list| PerScan(list.unwrap_or_default()));
    if is_batched {
        let scan = Scan { body, states, axes: PerScan::default(), directions: list("directions")? };
        return scan_batch(node, scan, &inputs);
    }
    let scan = Scan {
        body,
        states,
        axes: list("scan_input_axes")?,
        directions: list("scan_input_directions")?,
    };
    let (axes, directions) = (list("scan_output_axes")?, list("scan_output_directions")?);
    let mut results = scan.run(node.reader, node.builder, &inputs)?;
    node.builder.compose(|graph| {
        for (index, result) in results[states..].iter_mut().enumerate() {
            let mut stack = graph.value(*result);
            if directions.of(index) != 0 {
                stack = stack.slice_by(0, -1, i64::MIN, -1);
            }
            *result = stack.apply(Transpose::FirstTo(axes.of(index))).id();
        }
        Ok(results)
    })
}

/// The form of opset 8: a scan of each member of a batch, for as long as its own length.
fn scan_batch<'m>(
    node: Node<'_, '_, 'm>,
    scan: Scan<'m>,
    inputs: &[ValueId],
) -> Result<Vec<ValueId>> {
    let (lengths, sequence) = (node.optional(0), inputs[scan.states]);
    let members = node.builder.compose(|graph| Ok(graph.value(sequence).shape().at(0, 0).id()))?;
    node.builder.repeat(members, None, &[], |builder, given| {
        let own = builder.compose(|graph| {
            let member = |input| graph.value(input).gather(0, graph.value(given.iteration));
            let mut own: Vec<_> = inputs.iter().copied().map(member).collect();
            if let Some(length) = lengths.map(|lengths| member(lengths).reshape(1)) {
                own[scan.states..].iter_mut().for_each(|steps| *steps = steps.slice(0, 0, length));
            }
            Ok(ids(&own))
        })?;
        let mut results = scan.run(node.reader, builder, &own)?;
        builder.compose(|graph| {
            for result in &mut results[scan.states..] {
                let (steps, longest) = (graph.value(*result), graph.value(sequence).dim(1));
                *result = steps.pad(0, (0, longest - steps.dim(0)), 0).id();
            }
            let scanned = results.into_iter().map(|result| (result, Vec::new())).collect();
            Ok(LoopResults { scanned, ..LoopResults::default() })
        })
    })
}
