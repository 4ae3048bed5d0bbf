//! Reductions, and the search for an extreme.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{DType, Dims, Layout, Result};
use stepwell_graph::Backend;
use stepwell_graph::ops::{ArgExtreme, Reduce, rules};

use super::{RESIDENT_BLOCKS, THREADS};
use crate::recipe::{self, Args, Recipe, Region, Walk};
use crate::source::Source;

/// A thread takes at least this many elements before a second launch pays.
const LEAST_EACH: usize = 32;

pub(super) fn register(backend: &mut Backend) {
    backend
        .add_kernel(|&op: &Reduce, request| {
            let class = format!("{:?}Of", op.reduction);
            Ok(kernel(request.dtypes[0], &class, op.keep_dims, move |recipe| {
                op.resolve(recipe.resize.inputs())
            }))
        })
        .add_kernel(|&op: &ArgExtreme, request| {
            let class = format!("ArgOf<{}, {}>", op.largest, op.last);
            Ok(kernel(request.dtypes[0], &class, op.keep_dims, move |recipe| {
                rules::axes(&[op.axis], recipe.resize.input(0).shape.len())
            }))
        });
}

fn kernel(
    dtype: DType,
    class: &str,
    keep_dims: bool,
    axes: impl Fn(&Recipe<'_, '_>) -> Result<Dims> + Send + Sync + 'static,
) -> KernelMod {
    let header = format!(
        "typedef {dtype} T;\nconstexpr int THREADS = {THREADS};\n#define REDUCTION {class}\n"
    );
    let source = Source::new(&[&header, include_str!("reduce.cu")]);
    recipe::kernel(move |recipe| {
        let (axes, input) = (axes(recipe)?, recipe.input(0));
        let (reduced, kept): (Vec<_>, Vec<_>) =
            input.order().into_iter().partition(|axis| axes.contains(axis));
        // The result keeps the order of the input.
        let gone = |axis: usize| axes.iter().filter(|&&other| !keep_dims && other < axis).count();
        let order =
            kept.iter().chain(reduced.iter().filter(|_| keep_dims)).map(|&axis| axis - gone(axis));
        let result =
            recipe.output(0, Layout::packed(recipe.resize.output(0).shape, &Vec::from_iter(order)));

        let walks = [kept, reduced]
            .map(|order| Walk::new(&input.shape, &order, std::slice::from_ref(&input.strides)));
        let pass = Pass::new(walks);
        let (results, length) = (pass.walks[0].count(), pass.walks[1].count());
        let parts = (RESIDENT_BLOCKS / pass.blocks()).min(length / pass.along / LEAST_EACH);
        if parts < 2 {
            return pass.launch(recipe, source, [&input, &result], (1, length, false));
        }
        let states = recipe.scratch(DType::U64, &[results, parts, 2])?;
        pass.launch(recipe, source, [&input, &states], (parts, length, false))?;
        let walks = [(results, parts), (parts, 1)]
            .map(|(size, stride)| Walk::new(&[size], &[0], &[Dims::from([stride])]));
        Pass::new(walks).launch(recipe, source, [&states, &result], (1, length, true))
    })
}

/// How one launch shares out its work.
struct Pass {
    /// Over the results, and over the elements of one.
    walks: [Walk; 2],
    along: usize,
    is_along_innermost: bool,
}

impl Pass {
    fn new(walks: [Walk; 2]) -> Self {
        let [kept, reduced] = walks
            .each_ref()
            .map(|walk| walk.axes.first().map_or(usize::MAX, |(_, strides)| strides[0]));
        let [results, length] =
            walks.each_ref().map(|walk| walk.count().min(THREADS).next_power_of_two());
        // Neighbouring threads read neighbouring elements.
        let is_along_innermost = reduced < kept;
        let along = if is_along_innermost { length } else { length.min(THREADS / results.min(32)) };
        Self { walks, along, is_along_innermost }
    }

    fn blocks(&self) -> usize {
        self.walks[0].count().div_ceil(THREADS / self.along)
    }

    fn launch(
        self,
        recipe: &mut Recipe<'_, '_>,
        source: Source,
        [from, to]: [&Region; 2],
        (parts, whole_length, reads_states): (usize, usize, bool),
    ) -> Result {
        let grid = ([self.blocks(), parts], THREADS);
        let Self { walks: [kept, reduced], along, is_along_innermost } = self;
        let numbers = [
            kept.count(),
            reduced.count(),
            whole_length,
            along,
            is_along_innermost.into(),
            reads_states.into(),
        ];
        recipe.launch(
            source,
            grid,
            Args::default().pointer(from).pointer(to).numbers(numbers).walk(kept).walk(reduced),
        )
    }
}
