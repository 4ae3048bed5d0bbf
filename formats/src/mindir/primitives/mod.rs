//! The rules for MindSpore's primitives, by family. Each is spelled in the graph's operators, so
//! gradients and optimisers are fused and multiplied like any other arithmetic.

mod activations;
mod arithmetic;
mod convolution;
mod generators;
mod indexing;
mod losses;
mod norms;
mod optimizers;
mod pooling;
mod products;
mod recurrent;
mod reductions;
mod resizing;
mod shapes;
mod sizes;
mod slices;

use std::sync::Arc;

use stepwell_components::Result;
use stepwell_graph::compose::Expr;
use stepwell_graph::ops::rules;

use super::{Key, MindirNode as Node, MindirReader};

pub(super) fn register(reader: &mut MindirReader) {
    let table = &mut Table(reader);
    activations::register(table);
    arithmetic::register(table);
    convolution::register(table);
    generators::register(table);
    indexing::register(table);
    losses::register(table);
    norms::register(table);
    optimizers::register(table);
    pooling::register(table);
    products::register(table);
    recurrent::register(table);
    reductions::register(table);
    resizing::register(table);
    shapes::register(table);
    sizes::register(table);
    slices::register(table);
}

/// Adds rules to a reader. Each is for all the primitives in `names`, which has spaces between
/// them.
struct Table<'a>(&'a mut MindirReader);

impl Table<'_> {
    fn many(
        &mut self,
        names: &str,
        rule: impl for<'c> Fn(&Node<'c>) -> Result<Vec<Expr<'c>>> + Clone + Send + Sync + 'static,
    ) -> &mut Self {
        names.split(' ').for_each(|name| _ = self.0.add_primitive(name, rule.clone()));
        self
    }

    fn one(
        &mut self,
        names: &str,
        rule: impl for<'c> Fn(&Node<'c>) -> Result<Expr<'c>> + Clone + Send + Sync + 'static,
    ) -> &mut Self {
        self.many(names, move |node| Ok(vec![rule(node)?]))
    }

    /// A formula of the first input.
    fn unary(&mut self, names: &str, formula: for<'c> fn(Expr<'c>) -> Expr<'c>) -> &mut Self {
        self.one(names, move |node| node.operand(0).map(formula))
    }

    /// A formula of the first two inputs.
    fn binary(
        &mut self,
        names: &str,
        formula: for<'c> fn(Expr<'c>, Expr<'c>) -> Expr<'c>,
    ) -> &mut Self {
        self.one(names, move |node| node.operands().map(|[a, b]| formula(a, b)))
    }

    /// Adds `Inplace<name>` for each of `names`, which writes that primitive's result to its input.
    fn in_place(&mut self, names: &str) -> &mut Self {
        names
            .split(' ')
            .fold(self, |table, name| table.in_place_as(&format!("Inplace{name}"), name))
    }

    fn in_place_as(&mut self, names: &str, plain: &str) -> &mut Self {
        let rule = Arc::clone(&self.0.primitives[plain]);
        self.one(names, move |node| node.write(0, rule(node)?[0]))
    }
}

/// An axis of a tensor of `rank` axes, counted from the start.
fn axis(axis: i64, rank: i64) -> Result<i64> {
    Ok(rules::axis(axis, rank.max(1) as usize)? as i64)
}

/// The axes from `first` to before `end`.
fn span(first: i64, end: i64) -> Vec<i64> {
    (first..end).collect()
}

/// Refuses images whose channels are not their second axis.
fn channels_first(node: &Node<'_>, key: impl Into<Key>) -> Result {
    node.option(key, &["NCHW"]).map(drop)
}
