//! Softmax and the norms.

use stepwell_components::{DType, Layout, Result, elements};
use stepwell_graph::kernels::arrange_lanes;
use stepwell_graph::ops::{Lane, Normalize, Softmax};

use super::RESIDENT_BLOCKS;
use super::formula::Formula;
use super::head::{Head, Tailed};
use crate::recipe::{Args, Recipe, Region};

pub(super) struct Lanes {
    sources: Tailed,
    lane: Lane,
    epsilon: f32,
}

impl Lanes {
    pub(super) fn softmax(op: &Softmax, dtype: DType, tail: &Formula) -> Self {
        Self::new(if op.log { "LOG_SOFTMAX" } else { "SOFTMAX" }, op.lane, 0.0, dtype, tail)
    }

    pub(super) fn norm(op: &Normalize, dtype: DType, tail: &Formula) -> Self {
        Self::new(
            if op.center { "LAYER_NORM" } else { "RMS_NORM" },
            op.lane,
            op.epsilon,
            dtype,
            tail,
        )
    }

    fn new(kind: &str, lane: Lane, epsilon: f32, dtype: DType, tail: &Formula) -> Self {
        let text = ["#define KIND ", kind, "\n", include_str!("lanes.cu")];
        Self { sources: Tailed::new(dtype, tail, &text), lane, epsilon }
    }
}

impl Head for Lanes {
    fn layout(&self, recipe: &mut Recipe<'_, '_>) -> Result<Layout> {
        let (order, ..) = arrange_lanes(recipe.resize, self.lane)?;
        Ok(Layout::packed(recipe.resize.input(0).shape, &order))
    }

    fn plan(
        &self,
        recipe: &mut Recipe<'_, '_>,
        result: &Region,
        tail: Option<&[Region]>,
    ) -> Result<bool> {
        let length = elements(&result.shape[self.lane.axes(result.shape.len())?]);
        let count = elements(&result.shape) / length;
        // Few lanes are over soonest with an element a thread, and many with fewer exchanges.
        let each = if count < RESIDENT_BLOCKS { 1 } else { 8 };
        let threads = length.div_ceil(each).next_multiple_of(32).min(1024);
        let (source, operands) = self.sources.choose(result, tail);
        let args =
            Args::default().pointer(&recipe.dense_input(0)).numbers([length]).real(self.epsilon);
        recipe.launch(source, ([count, 1], threads), operands.add_to(args))?;
        Ok(tail.is_some())
    }
}
