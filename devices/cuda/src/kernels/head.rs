//! The operators that a chain can be joined to, with or without one.

use stepwell_components::kernel::KernelMod;
use stepwell_components::op::{Op, Operator, Shapes};
use stepwell_components::{DType, Layout, Result, bail};
use stepwell_graph::ops::{
    Binary, Conv, ConvTranspose, Fused, Link, MatMul, Normalize, Softmax, Term,
};
use stepwell_graph::{Backend, KernelRequest};

use super::formula::{Formula, Operands};
use super::{conv, lanes, product, supported};
use crate::Precision;
use crate::recipe::{self, Recipe, Region};
use crate::source::Source;

/// A kernel's text, once as it is and once with the tail.
#[derive(Clone, Copy)]
pub(super) struct Tailed {
    plain: Source,
    with_tail: Source,
}

impl Tailed {
    pub(super) fn new(dtype: DType, tail: &Formula, text: &[&str]) -> Self {
        Self { plain: Formula::unchanged(dtype).within(text), with_tail: tail.within(text) }
    }

    /// The kernel and its operands, given the tail's other inputs if it is to be applied.
    pub(super) fn choose<'a>(
        &self,
        result: &'a Region,
        tail: Option<&'a [Region]>,
    ) -> (Source, Operands<'a>) {
        let source = if tail.is_some() { self.with_tail } else { self.plain };
        (source, Operands::new(result, tail.unwrap_or_default()))
    }
}

pub(super) trait Head: Send + Sync {
    /// The layout in which it writes its result. It may also choose that of its inputs.
    fn layout(&self, _: &mut Recipe<'_, '_>) -> Result<Layout> {
        Ok(Layout::DENSE)
    }

    /// Writes `result`, without any bias. Returns whether it has applied the `tail`.
    fn plan(
        &self,
        recipe: &mut Recipe<'_, '_>,
        result: &Region,
        tail: Option<&[Region]>,
    ) -> Result<bool>;
}

pub(super) fn register(backend: &mut Backend, precision: Precision) {
    fn add<T: Operator + Clone>(backend: &mut Backend, precision: Precision) {
        backend.add_kernel(move |op: &T, request| {
            kernel(precision, (&op.clone().into(), request.dtypes.len()), &[], request)
        });
    }
    add::<MatMul>(backend, precision);
    add::<Conv>(backend, precision);
    add::<ConvTranspose>(backend, precision);
    add::<Normalize>(backend, precision);
    add::<Softmax>(backend, precision);
    backend.add_kernel(move |op: &Fused, request| {
        kernel(precision, (&op.head, op.head_inputs), &op.tail.0, request)
    });
}

pub(super) fn takes_tail(op: &Op) -> bool {
    op.is::<MatMul>() || op.is::<Conv>() || op.is::<ConvTranspose>() || op.is::<Normalize>()
}

/// `tail` with one more input, number `bias`, which is added to its first before all else.
fn with_bias(tail: &[Link], bias: usize) -> Vec<Link> {
    let shift = |term| match term {
        Term::Input(0) => Term::Result(0),
        Term::Result(link) => Term::Result(link + 1),
        input => input,
    };
    let sum = Link::Binary(Binary::Add, Term::Input(0), Term::Input(bias));
    [sum].into_iter().chain(tail.iter().map(|link| link.map(shift))).collect()
}

/// The kernel of `op`, which takes the first `own` inputs, followed by `tail`.
fn kernel(
    precision: Precision,
    (op, own): (&Op, usize),
    tail: &[Link],
    request: &KernelRequest<'_>,
) -> Result<KernelMod> {
    let (dtype, has_bias) = (supported(request.dtypes[0], DType::is_float)?, own > 2);
    let is_convolution = op.is::<Conv>() || op.is::<ConvTranspose>();
    if let Some(filters) = request.constants.get(1).copied().flatten().filter(|_| is_convolution) {
        conv::check_axes(filters.shape())?;
    }
    let count = 1 + request.dtypes.len() - own;
    let links = if has_bias { with_bias(tail, count) } else { tail.to_vec() };
    let formula = |is_tail| Formula::chain(dtype, &links, count + usize::from(has_bias), is_tail);
    let (head, map) = (
        make(precision, op, dtype, &formula(true))?,
        (!links.is_empty()).then(|| formula(false).map()),
    );
    let op = op.clone();
    Ok(recipe::kernel(move |recipe| {
        let (infos, mut shapes) = (recipe.resize.inputs(), Shapes::new());
        op.infer(&infos[..own], &mut shapes)?;
        let (shape, layout) = (&shapes[0], head.layout(recipe)?);
        let mut inputs: Vec<_> = (own..infos.len()).map(|index| recipe.input(index)).collect();
        if has_bias {
            let per_channel: Vec<_> =
                [shape[1]].into_iter().chain(shape[2..].iter().map(|_| 1)).collect();
            inputs.push(recipe.dense_input(2).dense(0, &per_channel));
        }
        // The tail's other inputs may widen the result.
        let is_widened = shape[..] != *recipe.resize.output(0).shape;
        let strides = layout.strides(shape);
        let result = recipe.output(0, if is_widened { Layout::DENSE } else { layout });
        let made = match is_widened {
            true => recipe.scratch(dtype, shape)?.part(0, shape, &strides),
            false => result.clone(),
        };
        let has_applied = head.plan(recipe, &made, (!is_widened).then_some(&inputs))?;
        let Some(map) = map.filter(|_| !has_applied) else { return Ok(()) };
        inputs.insert(0, made);
        map.launch(recipe, &Operands::new(&result, &inputs))
    }))
}

fn make(precision: Precision, op: &Op, dtype: DType, tail: &Formula) -> Result<Box<dyn Head>> {
    Ok(if op.is::<MatMul>() {
        Box::new(product::Multiplier::new(precision, dtype, tail))
    } else if let Some(op) = op.downcast::<Conv>() {
        Box::new(conv::Forward(precision, op.clone()))
    } else if let Some(op) = op.downcast::<ConvTranspose>() {
        Box::new(conv::Transposed(precision, op.clone()))
    } else if let Some(op) = op.downcast() {
        Box::new(lanes::Lanes::norm(op, dtype, tail))
    } else if let Some(op) = op.downcast() {
        Box::new(lanes::Lanes::softmax(op, dtype, tail))
    } else {
        bail!(Unsupported, "CUDA cannot fuse a chain with it")
    })
}
