//! The operators that are one formula: elementwise ones, gathers and generators.

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, elements};
use stepwell_graph::kernels::nest::result_order;
use stepwell_graph::kernels::show_position;
use stepwell_graph::ops::{Binary, Cast, Chain, Compare, Gather, GatherElements, Link, Range};
use stepwell_graph::ops::{Term, Triangle, Unary, Where, rules};
use stepwell_graph::{Backend, KernelRequest};

use super::formula::{Formula, Map, Operands};
use super::{bits_of, supported};
use crate::recipe::{self, Recipe, Region};

pub(super) fn register(backend: &mut Backend) {
    let (a, b) = (Term::Input(0), Term::Input(1));
    backend
        .add_kernel(|op: &Chain, request| chain(&op.0, request))
        .add_kernel(move |&op: &Unary, request| chain(&[Link::Unary(op, a)], request))
        .add_kernel(move |&op: &Binary, request| chain(&[Link::Binary(op, a, b)], request))
        .add_kernel(|op: &Compare, request| {
            let sign = match op {
                Compare::Equal => "==",
                Compare::NotEqual => "!=",
                Compare::Less => "<",
                Compare::LessOrEqual => "<=",
            };
            Ok(elementwise(&Formula::new(
                DType::Bool,
                &[Some(request.dtypes[0]); 2],
                &format!("x0 {sign} x1"),
            )))
        })
        .add_kernel(|_: &Where, request| {
            let bits = bits_of(request.dtypes[1]);
            Ok(elementwise(&Formula::new(
                bits,
                &[DType::Bool, bits, bits].map(Some),
                "x0 ? x1 : x2",
            )))
        })
        .add_kernel(|&Cast(to): &Cast, request| {
            let (from, to) = (supported(request.dtypes[0], |_| true)?, supported(to, |_| true)?);
            Ok(elementwise(&Formula::new(to, &[Some(from)], "cast<Wide<Result>>(x0)")))
        })
        .add_kernel(gather)
        .add_kernel(gather_elements)
        .add_kernel(range)
        .add_kernel(triangle);
}

fn chain(links: &[Link], request: &KernelRequest<'_>) -> Result<KernelMod> {
    Ok(elementwise(&Formula::chain(request.dtypes[0], links, request.dtypes.len(), false)))
}

fn elementwise(formula: &Formula) -> KernelMod {
    let map = formula.map();
    recipe::kernel(move |recipe| {
        let (infos, output) = (recipe.resize.inputs(), recipe.resize.output(0));
        let layout = Layout::packed(output.shape, &result_order(output.shape, infos));
        for (index, input) in infos.iter().enumerate() {
            if (input.dtype.size(), input.shape, input.layout)
                == (output.dtype.size(), output.shape, &layout)
            {
                recipe.resize.may_overwrite(index);
            }
        }
        let inputs: Vec<_> = (0..infos.len()).map(|index| recipe.input(index)).collect();
        let result = recipe.output(0, layout);
        map.launch(recipe, &Operands::new(&result, &inputs))
    })
}

/// An input without memory, whose offset at each element is a sum of its coordinates.
fn coordinates(result: &Region, strides: &[usize]) -> Region {
    result.part(0, &result.shape, strides).nowhere()
}

/// Reads input 0 along one axis at the indices in input 1.
fn picker(request: &KernelRequest<'_>) -> Map {
    let bits = bits_of(request.dtypes[0]);
    Formula::new(bits, &[None, Some(request.dtypes[1])], "here.pick<Result>(1, x1)")
        .checking()
        .map()
}

/// `strides` gives those of the data and of the indices over the result, from their own.
fn pick(
    resize: &mut Resize<'_>,
    map: Map,
    axis: usize,
    strides: impl FnOnce(&Region, &Region) -> [Dims; 2],
) -> Result {
    Recipe::write(resize, |recipe| {
        let (data, indices, result) =
            (recipe.input(0), recipe.input(1), recipe.output(0, Layout::DENSE));
        let [of_data, of_indices] = strides(&data, &indices);
        let inputs =
            [data.part(0, &result.shape, &of_data), indices.part(0, &result.shape, &of_indices)];
        let scalars = [data.shape[axis], data.strides[axis]].map(|number| number as u64);
        map.launch(recipe, &Operands { result: &result, inputs: &inputs, scalars })
    })
}

fn gather(&Gather(axis): &Gather, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let single = request.constants[1].filter(|indices| elements(indices.shape()) == 1);
    let single = single.map(|indices| indices.integers()).transpose()?.map(|indices| indices[0]);
    let map = picker(request);
    Ok(KernelMod::from_fn(move |resize| {
        let shape = resize.input(0).shape;
        let axis = rules::axis(axis, shape.len())?;
        if let Some(index) = single {
            let position = rules::position(index, shape[axis]);
            return show_position(
                resize,
                axis,
                position.ok_or_else(|| rules::out_of_range(index, shape[axis]))?,
            );
        }
        pick(resize, map, axis, |data, indices| {
            let (outer, inner) = (&data.strides[..axis], &data.strides[axis + 1..]);
            let still = |strides: &[usize]| vec![0; strides.len()];
            let of_data = [outer, &still(&indices.strides), inner].concat();
            [of_data.into(), [&still(outer), &indices.strides[..], &still(inner)].concat().into()]
        })
    }))
}

fn gather_elements(
    &GatherElements(axis): &GatherElements,
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    let map = picker(request);
    Ok(KernelMod::from_fn(move |resize| {
        let axis = rules::axis(axis, resize.input(0).shape.len())?;
        pick(resize, map, axis, |data, indices| {
            let mut of_data = data.strides.clone();
            of_data[axis] = 0;
            [of_data, indices.strides.clone()]
        })
    }))
}

fn range(_: &Range, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let steps = "Mul(rounded<Result>(here.at[1]), here.scalar<Result>(1))";
    let sum = format!("Add(here.scalar<Result>(0), rounded<Result>({steps}))");
    let map = Formula::new(request.dtypes[0], &[None], &sum).map();
    Ok(recipe::kernel(move |recipe| {
        let bits = |index: usize| -> Result<u64> {
            let bytes = recipe.resize.input(index).value()?.bytes();
            Ok(bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))
        };
        let (scalars, result) = ([bits(0)?, bits(2)?], &recipe.output(0, Layout::DENSE));
        map.launch(recipe, &Operands { result, inputs: &[coordinates(result, &[1])], scalars })
    }))
}

fn triangle(&Triangle { upper }: &Triangle, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let (bits, sign) = (bits_of(request.dtypes[0]), if upper { ">=" } else { "<=" });
    let kept = format!("here.at[3] {sign} x1 ? x0 : 0");
    let map = Formula::new(bits, &[Some(bits), Some(DType::I64), None], &kept).map();
    Ok(recipe::kernel(move |recipe| {
        let (matrices, diagonal) = (recipe.input(0), recipe.input(1).dense(0, &[]));
        let result = recipe.output(0, Layout::DENSE);
        // The column less the row.
        let mut strides = vec![0; result.shape.len() - 2];
        strides.extend([1usize.wrapping_neg(), 1]);
        map.launch(
            recipe,
            &Operands::new(&result, &[matrices, diagonal, coordinates(&result, &strides)]),
        )
    }))
}
