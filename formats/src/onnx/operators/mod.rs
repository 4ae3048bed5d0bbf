//! The rules for ONNX's own operators, by family. Rare ones are composed from common ones.

mod control;
mod einsum;
mod fourier;
mod layers;
mod math;
mod pool;
mod recurrent;
mod resize;
mod select;
mod shape;
mod top_k;

use stepwell_components::Result;
use stepwell_graph::ValueId;

use super::{OnnxNode, OnnxReader};

type Node<'n, 'a, 'm> = &'n mut OnnxNode<'a, 'm>;

pub(super) fn register(reader: &mut OnnxReader) {
    let table = &mut Table(reader);
    control::register(table);
    einsum::register(table);
    fourier::register(table);
    layers::register(table);
    math::register(table);
    pool::register(table);
    recurrent::register(table);
    resize::register(table);
    select::register(table);
    shape::register(table);
    top_k::register(table);
}

/// The default domain of a reader.
struct Table<'a>(&'a mut OnnxReader);

impl Table<'_> {
    fn many(
        &mut self,
        name: &str,
        rule: impl Fn(Node<'_, '_, '_>) -> Result<Vec<ValueId>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.0.add_operator("", name, rule);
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
