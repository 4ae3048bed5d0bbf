//! Rules that are formulas over other operators.

use std::ops::Deref;

use stepwell_components::{Result, error};
use stepwell_graph::ValueId;
use stepwell_graph::compose::{Composer, Expr, ids};

use super::{Node, Table};
use crate::onnx::Attributes;
use crate::onnx::bundle::Bundle;

/// A node whose inputs are expressions.
#[derive(Clone, Copy)]
pub(super) struct Composed<'c> {
    pub graph: &'c Composer,
    attributes: &'c Attributes<'c>,
    inputs: &'c [Option<Bundle>],
    /// Whether inputs of `f16` and `bf16` arrive as `f32`.
    widens: bool,
}

impl<'c> Deref for Composed<'c> {
    type Target = Attributes<'c>;

    fn deref(&self) -> &Self::Target {
        self.attributes
    }
}

impl<'c> Composed<'c> {
    /// Input `index`, if it is given.
    pub fn optional(self, index: usize) -> Option<Expr<'c>> {
        let value = self.graph.value(self.inputs.get(index)?.as_ref()?.data);
        Some(if self.widens { value.widen() } else { value })
    }

    pub fn input(self, index: usize) -> Result<Expr<'c>> {
        self.optional(index).ok_or_else(|| error!(Format, "input {index} is missing"))
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(self) -> Result<[Expr<'c>; N]> {
        let inputs = (0..N).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| inputs[index]))
    }

    /// The inputs that are given.
    pub fn given(self) -> Vec<Expr<'c>> {
        (0..self.inputs.len()).filter_map(|index| self.optional(index)).collect()
    }

    /// `value`, plus input `index` if that is given.
    pub fn plus(self, value: Expr<'c>, index: usize) -> Expr<'c> {
        self.optional(index).map_or(value, |term| value + term)
    }
}

pub(super) trait Rule:
    for<'c> Fn(Composed<'c>) -> Result<Expr<'c>> + Send + Sync + 'static
{
}
impl<F: for<'c> Fn(Composed<'c>) -> Result<Expr<'c>> + Send + Sync + 'static> Rule for F {}

type Formula<'f> = dyn for<'c> Fn(Composed<'c>) -> Result<Vec<Expr<'c>>> + 'f;

fn translate(node: Node<'_, '_, '_>, widens: bool, formula: &Formula<'_>) -> Result<Vec<ValueId>> {
    let (attributes, inputs) = (&node.attributes, &node.inputs[..]);
    node.builder.compose(|graph| {
        let node = Composed { graph, attributes, inputs, widens };
        let mut results = formula(node)?;
        if widens {
            let dtype = Composed { widens: false, ..node }.input(0)?.dtype();
            results.iter_mut().for_each(|result| *result = result.cast(dtype));
        }
        Ok(ids(&results))
    })
}

impl Table<'_> {
    pub(super) fn compose(&mut self, name: &str, rule: impl Rule) -> &mut Self {
        self.compose_many(name, move |node| Ok(vec![rule(node)?]))
    }

    pub(super) fn compose_many(
        &mut self,
        name: &str,
        rule: impl for<'c> Fn(Composed<'c>) -> Result<Vec<Expr<'c>>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.many(name, move |node| translate(node, false, &rule))
    }

    /// A formula that sees floats of 16 bits as `f32`, and whose result takes the type of the
    /// first input. So it is rounded once.
    pub(super) fn formula(&mut self, name: &str, rule: impl Rule) -> &mut Self {
        self.many(name, move |node| translate(node, true, &|node| Ok(vec![rule(node)?])))
    }
}
