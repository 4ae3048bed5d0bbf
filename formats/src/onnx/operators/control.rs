//! `If`, `Loop` and `Scan`.

use stepwell_components::port::Dim;
use stepwell_components::{Result, ensure};
use stepwell_graph::ops::{Binary, Gather, ShapeOf, Slice, Transpose};
use stepwell_graph::{GraphBuilder, LoopResults, ValueId};

use super::{Node, Table};
use crate::onnx::node::required;
use crate::onnx::proto;
use crate::onnx::reader::Reader;
use crate::onnx::tensor::declared_dims;

pub(super) fn register(table: &mut Table<'_>) {
    table.many("If", branch).many("Loop", repeat).many("Scan", scan);
}

/// Reads a subgraph on `arguments`. It must give at least `least` outputs.
fn call<'m>(
    reader: &mut Reader<'m>,
    builder: &mut GraphBuilder,
    body: &'m proto::Graph,
    arguments: &[ValueId],
    least: usize,
) -> Result<Vec<ValueId>> {
    let (takes, given, gives) = (body.inputs.len(), arguments.len(), body.outputs.len());
    ensure!(takes == given, Format, "its subgraph takes {takes} inputs, but is given {given}");
    ensure!(gives >= least, Format, "its subgraph has {gives} outputs, but needs at least {least}");
    let inputs = body.inputs.iter().map(|input| &input.name[..]).zip(arguments.iter().copied());
    reader.read_graph(builder, body, inputs.collect())
}

/// Pairs the last outputs of a body with their declared shapes, in which open sizes are 0.
fn stacked(body: &proto::Graph, values: &[ValueId]) -> Vec<(ValueId, Vec<usize>)> {
    let size = |dim| if let Dim::Fixed(size) = dim { size } else { 0 };
    let shape = |output| declared_dims(output).unwrap_or_default().into_iter().map(size).collect();
    values
        .iter()
        .copied()
        .zip(body.outputs[body.outputs.len() - values.len()..].iter().map(shape))
        .collect()
}

fn branch(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    let (condition, sides) =
        (node.input(0)?, [node.graph("else_branch")?, node.graph("then_branch")?]);
    node.builder.branch(condition, |builder, when| {
        call(node.reader, builder, sides[usize::from(when)], &[], 0)
    })
}

fn repeat(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    let (body, enter, initial) = (node.graph("body")?, node.optional(1), node.inputs_from(2)?);
    let trips = node.optional(0).unwrap_or_else(|| node.builder.scalar(i64::MAX));
    node.builder.repeat(trips, enter, &initial, |builder, given| {
        // The body runs only while its condition holds.
        let arguments = [vec![given.iteration, builder.scalar(true)], given.carried].concat();
        let results = call(node.reader, builder, body, &arguments, 1 + initial.len())?;
        let (carried, scanned) = results[1..].split_at(initial.len());
        Ok(LoopResults {
            again: enter.map(|_| results[0]),
            carried: carried.to_vec(),
            scanned: stacked(body, scanned),
        })
    })
}

/// A loop that gathers one slice of each sequence on each turn.
fn scan(node: Node<'_, '_, '_>) -> Result<Vec<ValueId>> {
    ensure!(node.opset() >= 9, Unsupported, "the batched form of opset 8 is not supported");
    let (body, inputs, count) = (
        node.graph("body")?,
        node.inputs_from(0)?,
        required("num_scan_inputs", node.int("num_scan_inputs")?)?,
    );
    ensure!(
        (1..=inputs.len() as i64).contains(&count),
        Format,
        "it cannot scan {count} of {} inputs",
        inputs.len()
    );
    let (initial, sequences) = inputs.split_at(inputs.len() - count as usize);
    let list = |name| {
        node.ints(name).map(|list| {
            move |index: usize| list.unwrap_or_default().get(index).copied().unwrap_or(0)
        })
    };
    let (input_axis, input_direction) = (list("scan_input_axes")?, list("scan_input_directions")?);
    let (output_axis, output_direction) =
        (list("scan_output_axes")?, list("scan_output_directions")?);

    let (shape, axis) =
        (node.apply(ShapeOf::ALL, &sequences[..1])?, node.builder.scalar(input_axis(0)));
    let trips = node.apply(Gather(0), &[shape, axis])?;
    let mut results = node.builder.repeat(trips, None, initial, |builder, given| {
        let minus_one = builder.scalar(-1i64);
        let from_end = builder.apply(Binary::Sub, &[minus_one, given.iteration])?;
        let mut arguments = given.carried;
        for (index, &sequence) in sequences.iter().enumerate() {
            let position = if input_direction(index) == 0 { given.iteration } else { from_end };
            arguments.push(builder.apply(Gather(input_axis(index)), &[sequence, position])?);
        }
        let results = call(node.reader, builder, body, &arguments, initial.len())?;
        let (carried, scanned) = results.split_at(initial.len());
        Ok(LoopResults { again: None, carried: carried.to_vec(), scanned: stacked(body, scanned) })
    })?;

    for (index, result) in results[initial.len()..].iter_mut().enumerate() {
        if output_direction(index) != 0 {
            let [start, end, axis, step] =
                [-1, i64::MIN, 0, -1].map(|value| node.builder.integers(&[value]));
            *result = node.apply(Slice, &[*result, start, end, axis, step])?;
        }
        if output_axis(index) != 0 {
            *result = node.apply(Transpose::FirstTo(output_axis(index)), &[*result])?;
        }
    }
    Ok(results)
}
