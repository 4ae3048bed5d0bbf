//! The rules for ONNX's own operators, by family. Rare ones are composed from common ones.

mod activations;
mod attention;
mod bits;
mod composed;
mod control;
mod einsum;
mod fourier;
mod generators;
mod heads;
mod images;
mod indexing;
mod layers;
mod losses;
mod math;
mod matrices;
mod microsoft;
mod norms;
mod pool;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod select;
mod sequences;
mod shape;
mod top_k;

use std::sync::Arc;

use composed::Composed;
use stepwell_components::Result;
use stepwell_graph::ValueId;

use super::bundle::Bundle;
use super::{OnnxNode, OnnxReader};

type Node<'n, 'a, 'm> = &'n mut OnnxNode<'a, 'm>;

pub(super) fn register(reader: &mut OnnxReader) {
    let table = &mut Table { reader, domain: "" };
    activations::register(table);
    attention::register(table);
    bits::register(table);
    control::register(table);
    einsum::register(table);
    fourier::register(table);
    generators::register(table);
    images::register(table);
    indexing::register(table);
    layers::register(table);
    losses::register(table);
    math::register(table);
    matrices::register(table);
    microsoft::register(table);
    norms::register(table);
    pool::register(table);
    quantized::register(table);
    random::register(table);
    recurrent::register(table);
    reductions::register(table);
    resize::register(table);
    sampling::register(table);
    select::register(table);
    sequences::register(table);
    shape::register(table);
    top_k::register(table);
}

/// One domain of a reader.
struct Table<'a> {
    reader: &'a mut OnnxReader,
    domain: &'static str,
}

impl Table<'_> {
    fn domain(&mut self, domain: &'static str) -> Table<'_> {
        Table { reader: self.reader, domain }
    }

    /// A rule that takes and gives sequences and optionals too.
    fn bundled(
        &mut self,
        name: &str,
        rule: impl Fn(Node<'_, '_, '_>) -> Result<Vec<Bundle>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.reader.insert(self.domain, name, Arc::new(rule));
        self
    }

    fn many(
        &mut self,
        name: &str,
        rule: impl Fn(Node<'_, '_, '_>) -> Result<Vec<ValueId>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.reader.add_operator(self.domain, name, rule);
        self
    }

    fn one(
        &mut self,
        name: &str,
        rule: impl Fn(Node<'_, '_, '_>) -> Result<ValueId> + Send + Sync + 'static,
    ) -> &mut Self {
        self.many(name, move |node| Ok(vec![rule(node)?]))
    }
}
