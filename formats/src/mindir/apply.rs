//! Applies one primitive. Those that only give a function its structure are resolved here, and the
//! others go to their rule.

use stepwell_components::entities::SourceNode;
use stepwell_components::{DType, Result, bail, error};
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::{Fail, Gather, Identity, Reshape};
use stepwell_graph::{GraphBuilder, ValueId};

use super::decode::Declared;
use super::memory::Memory;
use super::node::MindirNode;
use super::proto;
use super::reader::{Reader, name_of};
use super::value::{Kind, Number, Value};

/// The primitives that need no rule.
pub(super) const STRUCTURAL: &[&str] = &[
    "Depend",
    "JoinedStr",
    "ListGetItem",
    "ListToTuple",
    "Load",
    "MakeTuple",
    "Partial",
    "Print",
    "RealMakeTuple",
    "RealTupleGetItem",
    "Switch",
    "TupleGetItem",
    "TupleToList",
    "UpdateState",
    "list_getitem",
    "make_list",
    "raise",
    "switch_layer",
    "HistogramSummary",
    "ImageSummary",
    "ScalarSummary",
    "TensorSummary",
];

/// Primitives whose result shares the memory of their operand if they take a token. So do all
/// whose name ends in `View`.
const VIEWS: &[&str] =
    &["BroadcastTo", "ExpandDims", "FlattenExt", "Reshape", "Squeeze", "TExt", "Transpose"];

/// The longest message of an exception that is kept.
const MAX_MESSAGE: usize = 500;

impl Reader<'_> {
    pub fn apply(
        &mut self,
        builder: &mut GraphBuilder,
        node: &proto::Node,
        primitive: &proto::Primitive,
        operands: &[Value],
    ) -> Result<Value> {
        let declared = node.attributes.iter().find(|attribute| attribute.name == "shape");
        let declared = declared.map_or(Ok(Declared::Other), Declared::of)?;
        match (&primitive.operator[..], operands) {
            ("UpdateState", _) => Ok(Value::Token),
            ("Print", _) => Ok(Value::None),
            ("Depend" | "ListToTuple" | "TupleToList", [value, ..]) => Ok(value.clone()),
            // What is loaded stays as it is now, whatever is written later.
            ("Load", [value, ..]) => {
                self.spend(value.size())?;
                value.map_tensors(&mut |place| {
                    let sizes = self.memory.sizes(&Value::Tensor(place));
                    Ok(Value::Tensor(self.memory.add(self.memory.read(place)?, sizes)))
                })
            }
            ("MakeTuple" | "RealMakeTuple" | "make_list", items) => Value::tuple(items.to_vec()),
            (
                "TupleGetItem" | "RealTupleGetItem" | "ListGetItem" | "list_getitem",
                [tuple, index, ..],
            ) => match (tuple.as_tuple(), index) {
                (Some(items), &Value::Number(Number::Int(index))) => {
                    let position = stepwell_graph::ops::rules::position(index, items.len());
                    let item = position.map(|position| items[position].clone());
                    item.ok_or_else(|| {
                        error!(Format, "a tuple of {} has no item {index}", items.len())
                    })
                }
                _ => self.compose(builder, node, primitive, operands, &declared, &|node| {
                    Ok(vec![node.stacked(0)?.gather(0, node.tensor(1)?)])
                }),
            },
            ("Partial", [Value::Group(callee), more @ ..])
                if matches!(callee.kind, Kind::Closure(_)) =>
            {
                self.spend(callee.items.len())?;
                Value::group(callee.kind, [&callee.items, more].concat())
            }
            ("Switch", [condition, taken, otherwise, ..]) => {
                self.select(builder, condition, [taken, otherwise])
            }
            ("switch_layer", [index, layers]) => match layers.as_tuple() {
                Some(layers @ [_, ..]) => self.pick_layer(builder, index, layers),
                _ => layers.refuse("a tuple of functions"),
            },
            // A summary names a tensor, so that a caller can pin it.
            (
                "HistogramSummary" | "ImageSummary" | "ScalarSummary" | "TensorSummary",
                [Value::Text(tag), value, ..],
            ) => {
                let value = self.memory.lower(builder, &self.memory.writes, value, DType::F32)?;
                let named = builder.apply(Identity, &[value])?;
                builder.name(named, &**tag);
                Ok(Value::None)
            }
            ("JoinedStr", parts) => Ok(Value::Text(describe(parts).into())),
            ("raise", [exception, parts @ ..]) => {
                let is_text = |part: &&Value| {
                    !matches!(part, Value::Token) && !part.is(&Value::Text("None".into()))
                };
                let parts: Vec<_> = parts.iter().filter(is_text).cloned().collect();
                let exception = describe(std::slice::from_ref(exception));
                builder.apply(Fail(format!("{exception}: {}", describe(&parts))), &[])?;
                Ok(Value::None)
            }
            (operator, _) => match self.rules.primitives.get(operator) {
                Some(rule) => self.compose(builder, node, primitive, operands, &declared, &**rule),
                None => bail!(Format, "its operands do not fit"),
            },
        }
    }

    /// Makes a tree of choices between `layers`.
    fn pick_layer(
        &mut self,
        builder: &mut GraphBuilder,
        index: &Value,
        layers: &[Value],
    ) -> Result<Value> {
        fn choose(memory: &mut Memory, index: Expr<'_>, layers: &[Value]) -> Result<Value> {
            let (low, high) = layers.split_at(layers.len() / 2);
            if low.is_empty() {
                return Ok(high[0].clone());
            }
            let is_low = Value::Tensor(memory.add(index.less(low.len() as i64).id(), None));
            let sides =
                [choose(memory, index, low)?, choose(memory, index - low.len() as i64, high)?];
            Value::group(Kind::Choice, [[is_low].as_slice(), &sides].concat())
        }
        self.spend(8 * layers.len())?;
        let (index, count) = (
            self.memory.lower(builder, &self.memory.writes, index, DType::I64)?,
            layers.len() as i64,
        );
        builder.compose(|graph| {
            let index = graph.value(index).cast(DType::I64);
            let index =
                index.require(index.within(-count, count), "there is no layer at that index");
            choose(&mut self.memory, index % count, layers)
        })
    }

    fn compose(
        &mut self,
        builder: &mut GraphBuilder,
        node: &proto::Node,
        primitive: &proto::Primitive,
        operands: &[Value],
        declared: &Declared,
        rule: &super::Rule,
    ) -> Result<Value> {
        self.spend(operands.iter().map(Value::size).sum::<usize>() / 8)?;
        let (first, changes) = (builder.graph().value_count(), self.memory.changes);
        let has_token = operands.last().is_some_and(|last| matches!(last, Value::Token));
        let operands = &operands[..operands.len() - usize::from(has_token)];
        let (results, writes) = builder.compose(|graph| {
            let node = MindirNode::new(graph, &self.memory, primitive, operands, declared);
            let results = rule(&node)?;
            let typed = |(index, result): (usize, Expr<'_>)| match node.declared(index) {
                Some(&Declared::Tensor(dtype, _)) => result.cast(dtype).id(),
                _ => result.id(),
            };
            let results: Vec<_> = results.into_iter().enumerate().map(typed).collect();
            Ok((results, node.into_writes()))
        })?;
        let tensor = |operand: &Value| match *operand {
            Value::Tensor(place) => self.memory.read(place).ok(),
            _ => None,
        };
        let source =
            SourceNode { name: name_of(node).into(), operator: primitive.operator[..].into() };
        builder.record_source(
            source,
            operands.iter().map(tensor),
            results.iter().copied().map(Some),
        );
        writes.iter().for_each(|&(place, value)| self.memory.write(place, value));

        let is_view = primitive.operator.ends_with("View")
            || has_token && VIEWS.contains(&&primitive.operator[..]);
        let mut adopt = |builder: &mut GraphBuilder, result: ValueId, declared: &Declared| {
            if let Some(&(place, _)) = writes.iter().find(|&&(_, written)| written == result) {
                return Ok(Value::Tensor(place));
            }
            let value = self.adopt(builder, result, declared)?;
            if let (&Value::Tensor(place), Some(source), true) = (&value, operands.first(), is_view)
            {
                self.memory.alias(place, source);
            }
            Ok(value)
        };
        let value = match (declared, &results[..]) {
            (Declared::Tuple(items), _) => {
                let missing = format!("a result of {} is not supported", primitive.operator);
                let missing = Value::Unusable(missing.into());
                let item = |(index, item)| match results.get(index) {
                    Some(&result) => adopt(builder, result, item),
                    None => Ok(missing.clone()),
                };
                Value::tuple(items.iter().enumerate().map(item).collect::<Result<_>>()?)?
            }
            (_, &[result, ..]) => adopt(builder, result, declared)?,
            (_, []) => Value::None,
        };
        if let Some(&result) = results.first().filter(|result| result.index() >= first) {
            builder.name(result, name_of(node));
        }
        self.spend(
            builder.graph().value_count() - first + self.memory.changes - changes + value.size(),
        )?;
        Ok(value)
    }

    /// Gives a result a place, or each of its numbers one.
    fn adopt(
        &mut self,
        builder: &mut GraphBuilder,
        result: ValueId,
        declared: &Declared,
    ) -> Result<Value> {
        match declared {
            Declared::Tensor(_, sizes) => Ok(Value::Tensor(self.memory.add(result, sizes.clone()))),
            Declared::Other | Declared::Tuple(_) => {
                Ok(Value::Tensor(self.memory.add(result, None)))
            }
            &Declared::Numbers(count) => {
                let known = builder.graph().constant(result).and_then(|list| list.integers().ok());
                if let Some(known) = known.filter(|known| known.len() == count) {
                    return Value::tuple(
                        known.into_iter().map(|int| Value::Number(Number::Int(int))).collect(),
                    );
                }
                let shape = builder.integers(&[count as i64]);
                let result = builder.apply(Reshape::ToLiteral, &[result, shape])?;
                let item = |index: i64| {
                    let index = builder.scalar(index);
                    let number = builder.apply(Gather(0), &[result, index])?;
                    Ok(Value::Tensor(self.memory.add(number, Some([].into()))))
                };
                Value::tuple((0..count as i64).map(item).collect::<Result<_>>()?)
            }
        }
    }
}

/// The strings among `parts`, joined, with a mark for each value that only a step knows.
fn describe(parts: &[Value]) -> String {
    let text = |part: &Value| match part {
        Value::Text(text) => text.chars().take(MAX_MESSAGE).collect(),
        Value::Number(Number::Int(int)) => int.to_string(),
        Value::Number(Number::Float(float)) => float.to_string(),
        _ => "?".to_owned(),
    };
    parts.iter().take(MAX_MESSAGE).map(text).collect::<String>().chars().take(MAX_MESSAGE).collect()
}
