//! TopK.

use stepwell_graph::ops::TopK;

use super::Table;
use crate::onnx::node::required;

pub(super) fn register(table: &mut Table<'_>) {
    table.many("TopK", |node| {
        // The result is always sorted, which `sorted = 0` allows.
        node.ignore(&["sorted"]);
        let op =
            TopK { axis: node.int("axis")?.unwrap_or(-1), largest: node.flag("largest", true)? };
        let count = node.int("k")?.map(|count| node.builder.scalar(count)).or(node.optional(1));
        let inputs = [node.input(0)?, required("k", count)?];
        Ok(node.builder.apply_many(op, &inputs)?.into_vec())
    });
}
