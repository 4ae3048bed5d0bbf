//! Sequences and optionals, as arithmetic on the tensors that hold them.

use stepwell_components::port::{Form, Port};
use stepwell_components::{DType, MAX_RANK, Result, ensure};
use stepwell_graph::compose::{Composer, Expr};
use stepwell_graph::ops::{Binary, Reduction, ScatterNd};
use stepwell_graph::{GraphBuilder, LoopResults};

use super::{Node, Table};
use crate::onnx::bundle::Bundle;
use crate::onnx::node::required;
use crate::onnx::ports::port;

const WIDTH: i64 = MAX_RANK as i64;

pub(super) fn register(table: &mut Table<'_>) {
    table
        .bundled("SequenceEmpty", |node| {
            let dtype = node.dtype_or("dtype", DType::F32)?;
            Ok(vec![empty(node.builder, dtype)?])
        })
        .bundled("SequenceConstruct", |node| {
            write(node, |graph, inputs| {
                let items = inputs.iter().map(|item| tensor(graph, item).map(Sequence::of));
                Ok(Sequence::join(graph, &items.collect::<Result<Vec<_>>>()?).into())
            })
        })
        .bundled("SequenceLength", |node| {
            edit(node, |list, _| Ok(list.length().squeeze(0).id().into()))
        })
        .bundled("SequenceAt", |node| {
            edit(node, |list, given| {
                Ok(list.get(*required("position", given.first())?).id().into())
            })
        })
        .bundled("SequenceInsert", |node| {
            edit(node, |list, given| {
                let at = given.get(1).map_or(list.length(), |&position| list.resolve(position, 1));
                let item = Sequence::of(*required("tensor", given.first())?);
                Ok(Sequence::join(at.graph(), &[list.before(at), item, list.from(at)]).into())
            })
        })
        .bundled("SequenceErase", |node| {
            edit(node, |list, given| {
                let at = list.resolve(given.first().copied().unwrap_or(list.length() - 1), 0);
                Ok(Sequence::join(at.graph(), &[list.before(at), list.from(at + 1)]).into())
            })
        })
        .bundled("SplitToSequence", |node| {
            let (axis, keeps_axis) = (node.int_or("axis", 0)?, node.flag("keepdims", true)?);
            node.input(0)?;
            write(node, |graph, inputs| {
                let sizes = inputs.get(1).map(|sizes| tensor(graph, sizes)).transpose()?;
                Ok(split(tensor(graph, &inputs[0])?, axis, sizes, keeps_axis).into())
            })
        })
        .bundled("ConcatFromSequence", |node| {
            let (axis, is_new) =
                (required("axis", node.int("axis")?)?, node.flag("new_axis", false)?);
            edit(node, |list, _| Ok(concatenate(list, axis, is_new).id().into()))
        })
        .bundled("SequenceMap", map);
    register_optionals(table);
}

fn register_optionals(table: &mut Table<'_>) {
    table
        .bundled("Optional", |node| {
            let declared = node.declared_type("type")?;
            if let Ok(value) = node.bundle(0) {
                return Ok(vec![value.to(node.builder, Form::new(value.shapes.is_some(), true))?]);
            }
            let content = port("", Some(required("type", declared)?))?;
            let form = Form::new(content.form.is_sequence(), true);
            Ok(vec![Bundle::empty(node.builder, &Port { form, ..content })?])
        })
        .bundled("OptionalHasElement", |node| {
            let (presence, is_given) =
                node.bundle(0).map_or((None, false), |value| (value.presence, true));
            Ok(vec![presence.unwrap_or_else(|| node.builder.scalar(is_given)).into()])
        })
        .bundled("OptionalGetElement", |node| {
            let value = node.bundle(0)?;
            Ok(vec![value.to(node.builder, Form::new(value.shapes.is_some(), false))?])
        });
}

fn empty(builder: &mut GraphBuilder, dtype: DType) -> Result<Bundle> {
    Bundle::empty(builder, &Port { name: "".into(), dtype, dims: None, form: Form::Sequence })
}

fn tensor<'c>(graph: &'c Composer, value: &Bundle) -> Result<Expr<'c>> {
    Ok(graph.value(value.tensor()?))
}

/// A rule with one output, on all the node's inputs.
fn write(
    node: Node<'_, '_, '_>,
    rule: impl FnOnce(&Composer, &[Bundle]) -> Result<Bundle>,
) -> Result<Vec<Bundle>> {
    let inputs = node.bundles_from(0)?;
    node.builder.compose(|graph| Ok(vec![rule(graph, &inputs)?]))
}

/// A rule with one output, on a sequence and the tensors after it.
fn edit(
    node: Node<'_, '_, '_>,
    rule: impl for<'c> FnOnce(Sequence<'c>, &[Expr<'c>]) -> Result<Bundle>,
) -> Result<Vec<Bundle>> {
    let list = node.bundle(0)?.to(node.builder, Form::Sequence)?;
    write(node, |graph, inputs| {
        let others = inputs[1..].iter().map(|other| tensor(graph, other));
        rule(Sequence::read(graph, list)?, &others.collect::<Result<Vec<_>>>()?)
    })
}

/// The two tensors of [`Form::Sequence`].
#[derive(Clone, Copy)]
struct Sequence<'c> {
    elements: Expr<'c>,
    shapes: Expr<'c>,
}

impl From<Sequence<'_>> for Bundle {
    fn from(list: Sequence<'_>) -> Self {
        Self { data: list.elements.id(), shapes: Some(list.shapes.id()), presence: None }
    }
}

/// A shape as a row of a sequence's table.
fn row(shape: Expr<'_>) -> Expr<'_> {
    shape.pad(0, (0, WIDTH - shape.shape()), -1).unsqueeze(0)
}

impl<'c> Sequence<'c> {
    fn read(graph: &'c Composer, value: Bundle) -> Result<Self> {
        let shapes = graph.value(required("a sequence", value.shapes)?);
        Ok(Self { elements: graph.value(value.data), shapes })
    }

    fn of(item: Expr<'c>) -> Self {
        Self { elements: item.flatten(), shapes: row(item.shape()) }
    }

    fn join(graph: &'c Composer, lists: &[Self]) -> Self {
        let (elements, shapes): (Vec<_>, Vec<_>) =
            lists.iter().map(|list| (list.elements, list.shapes)).unzip();
        Self { elements: graph.concat(0, &elements), shapes: graph.concat(0, &shapes) }
    }

    fn length(self) -> Expr<'c> {
        self.shapes.dim(0)
    }

    /// `position`, counted from the start. It may lie `spare` past the last item.
    fn resolve(self, position: Expr<'c>, spare: i64) -> Expr<'c> {
        let (position, length) = (position.cast(DType::I64).reshape(1), self.length());
        let at = (position + length).when(position.less(0), position);
        at.require(at.within(0, length + spare), "the position is out of range")
    }

    /// The number of elements before item `at`.
    fn offset(self, at: Expr<'c>) -> Expr<'c> {
        self.shapes.slice(0, 0, at).abs().reduce(Reduction::Prod, 1).sum(0).squeeze(0)
    }

    fn before(self, at: Expr<'c>) -> Self {
        Self {
            elements: self.elements.slice(0, 0, self.offset(at)),
            shapes: self.shapes.slice(0, 0, at),
        }
    }

    fn from(self, at: Expr<'c>) -> Self {
        let elements = self.elements.slice(0, self.offset(at), i64::MAX);
        Self { elements, shapes: self.shapes.slice(0, at, i64::MAX) }
    }

    fn get(self, position: Expr<'c>) -> Expr<'c> {
        let at = self.resolve(position, 0);
        let (row, start) = (self.shapes.gather(0, at).squeeze(0), self.offset(at));
        let shape = row.slice(0, 0, row.at_least(0).cast(DType::I64).sum(0));
        self.elements.slice(0, start, start + shape.product()).reshape(shape)
    }
}

/// Whether each column of a sequence's table is that of `axis` of `x`.
fn is_column(x: Expr<'_>, axis: i64) -> Expr<'_> {
    let (rank, axis) = (x.rank(), x.graph().list(axis));
    let axis = axis.require(axis.within(-rank, rank), "the axis is out of range") % rank;
    x.graph().scalar(WIDTH).iota().equal(axis)
}

/// Where each row of an `[outer, length, inner]` tensor lies among the elements of its parts, which
/// have `sizes` on the middle axis.
fn rows_in_parts<'c>(outer: Expr<'c>, length: Expr<'c>, sizes: Expr<'c>) -> Expr<'c> {
    let ends = sizes.cumsum(0);
    let ones = sizes.number(1).expand(sizes.shape());
    let parts =
        sizes.zeros(length + 1).scatter(0, ends, ones, Some(Binary::Add)).cumsum(0).slice(0, 0, -1);
    let (size, start) = (sizes.gather(0, parts), (ends - sizes).gather(0, parts));
    outer.iota().unsqueeze(1) * size + (start * (outer - 1) + length.iota())
}

fn split<'c>(x: Expr<'c>, axis: i64, given: Option<Expr<'c>>, keeps_axis: bool) -> Sequence<'c> {
    let (graph, slabs, length) = (x.graph(), x.around(axis), x.dim(axis));
    let sizes = match given.map(|given| given.cast(DType::I64)) {
        Some(given) => given.by_rank(0..=1, &|rank| match rank {
            0 => (length - length.div_ceil(given).iota() * given).min(given),
            _ => given,
        }),
        None => length.number(1).expand(length),
    };
    let sizes = sizes.require(sizes.at_least(0), "a size is negative");
    let length = length.require(sizes.sum(0).equal(length), "the sizes do not add up to the axis");
    let shapes = match keeps_axis || given.is_some() {
        true => sizes.unsqueeze(1).when(is_column(x, axis), row(x.shape())),
        false => row(graph.list((x.dims_before(axis), x.dims_after(axis)))).expand((length, 1)),
    };
    let rows = slabs.reshape((slabs.dim(0) * length, slabs.dim(2)));
    let targets = rows_in_parts(slabs.dim(0), length, sizes).unsqueeze(2);
    Sequence {
        elements: graph.apply(ScatterNd { combine: None }, &[rows, targets, slabs]).flatten(),
        shapes,
    }
}

fn concatenate(list: Sequence<'_>, axis: i64, is_new: bool) -> Expr<'_> {
    let (graph, shapes) = (list.shapes.graph(), list.shapes);
    let (first, agrees) = (list.get(graph.list(0)), shapes.equal(shapes.at(0, 0)));
    let (first, sizes, agrees) = match is_new {
        true => (first.unsqueeze(axis), shapes.number(1).expand(list.length()), agrees),
        false => {
            let column = is_column(first, axis);
            (
                first,
                shapes.when(column, 0).sum(1).squeeze(1),
                agrees | (column & shapes.at_least(0)),
            )
        }
    };
    let length = sizes.sum(0).require(agrees, "the items differ in shape on another axis");
    let (before, after) = (first.dims_before(axis), first.dims_after(axis));
    let rows = list.elements.reshape((before.product() * length, after.product()));
    rows.gather(0, rows_in_parts(before.product(), length, sizes)).reshape((before, length, after))
}

/// A loop that appends each result of the body to a sequence.
fn map(node: Node<'_, '_, '_>) -> Result<Vec<Bundle>> {
    let (body, inputs, first) = (node.graph("body")?, node.bundles_from(0)?, node.bundle(0)?);
    let mut initial = Vec::new();
    for output in &body.outputs {
        initial.push(empty(node.builder, port(&output.name, output.kind.as_ref())?.dtype)?);
    }
    let trips = node.builder.compose(|graph| {
        let mut length = Sequence::read(graph, first)?.length();
        for other in inputs[1..].iter().filter_map(|&input| Sequence::read(graph, input).ok()) {
            length = length.require(length.equal(other.length()), "the sequences differ in length");
        }
        Ok(length.squeeze(0).id())
    })?;
    let results =
        node.builder.repeat(trips, None, &Bundle::parts(&initial), |builder, given| {
            let arguments: Vec<Bundle> = builder.compose(|graph| {
                let item = |list: Sequence<'_>| {
                    list.get(list.shapes.graph().value(given.iteration)).id().into()
                };
                Ok(inputs
                    .iter()
                    .map(|&input| Sequence::read(graph, input).map_or(input, item))
                    .collect())
            })?;
            let items = node.reader.call(builder, body, &arguments, 0)?;
            ensure!(!items.is_empty(), Format, "its subgraph has no outputs");
            let lists = Bundle::assemble_all(&initial, &mut given.carried.into_iter());
            let longer = builder.compose(|graph| {
                let append = |(&list, item)| {
                    let parts = [Sequence::read(graph, list)?, Sequence::of(tensor(graph, item)?)];
                    Ok(Sequence::join(graph, &parts).into())
                };
                lists.iter().zip(&items).map(append).collect::<Result<Vec<Bundle>>>()
            })?;
            Ok(LoopResults { carried: Bundle::parts(&longer), ..LoopResults::default() })
        })?;
    Ok(Bundle::assemble_all(&initial, &mut results.into_iter()))
}
