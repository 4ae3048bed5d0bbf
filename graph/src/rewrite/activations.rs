//! Fuses activations that a model spells out: both forms of GELU, SiLU, hard swish and
//! clipping. A cube, which GELU's approximation has, becomes two products.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use smallvec::SmallVec;
use stepwell_components::{MAX_RANK, Result, Tensor};

use super::Editor;
use super::ranks::Ranks;
use crate::ops::{Binary, Expand, Unary};
use crate::{Node, ValueId};

/// No pattern has more factors.
const MOST_FACTORS: usize = 4;

pub(super) fn fuse(editor: &mut Editor, node: &Node, ranks: &Ranks) -> Result<Option<ValueId>> {
    if let (Some(Binary::Pow), &[x, exponent]) = (node.op.downcast(), &node.inputs[..])
        && editor.scalar(exponent, 0) == Some(3.0)
    {
        let square = editor.apply(Unary::Square, &[x])?;
        return editor.apply(Binary::Mul, &[square, x]).map(Some);
    }
    let mut matcher = Matcher { editor, rank: 0 };
    let found = match (node.op.downcast(), &node.inputs[..]) {
        _ if !editor.is_f32(node.outputs[0]) => None,
        (Some(Binary::Mul), &[a, b]) => matcher.activation([a, b]),
        (Some(Binary::Div), &[product, six]) if matcher.scalar(six) == Some(6.0) => editor
            .operands(product, Binary::Mul)
            .and_then(|operands| matcher.times_six_gate(operands)),
        (Some(Binary::Min), &[raised, high]) => matcher.clip(raised, high),
        _ => None,
    };
    let Some((activation, x)) = found else { return Ok(None) };
    // A constant such as `[[[1.0]]]` raises the rank of an input that has fewer axes.
    let rank = matcher.rank;
    let x = if rank > ranks.of(x).least {
        let ones = editor.constant(Tensor::vector(&vec![1i64; rank]));
        editor.apply(Expand, &[x, ones])?
    } else {
        x
    };
    editor.apply(activation, &[x]).map(Some)
}

/// A product, with its constant factors multiplied together.
struct Product {
    coefficient: f32,
    factors: SmallVec<ValueId, MOST_FACTORS>,
}

struct Matcher<'a> {
    editor: &'a Editor,
    /// The highest rank of any scalar constant met.
    rank: usize,
}

fn close(found: f32, expected: f32) -> bool {
    (found - expected).abs() <= 4.0 * f32::EPSILON * expected
}

impl Matcher<'_> {
    fn scalar(&mut self, value: ValueId) -> Option<f32> {
        let scalar = self.editor.scalar(value, MAX_RANK)?;
        self.rank = self.rank.max(self.editor.graph().constant(value)?.shape().len());
        Some(scalar)
    }

    /// Flattens nested products and squares into `product`, but never looks inside `atom`.
    fn collect(
        &mut self,
        value: ValueId,
        atom: ValueId,
        depth: usize,
        product: &mut Product,
    ) -> Option<()> {
        let editor = self.editor;
        let opens = value != atom && depth < MOST_FACTORS;
        if let Some(scalar) = self.scalar(value) {
            product.coefficient *= scalar;
        } else if opens && let Some([a, b]) = editor.operands(value, Binary::Mul) {
            self.collect(a, atom, depth + 1, product)?;
            self.collect(b, atom, depth + 1, product)?;
        } else if opens && let Some([a, b]) = editor.operands(value, Binary::Div) {
            product.coefficient /= self.scalar(b)?;
            self.collect(a, atom, depth + 1, product)?;
        } else if opens && let Some([a]) = editor.operands(value, Unary::Square) {
            (0..2).try_for_each(|_| self.collect(a, atom, depth + 1, product))?;
        } else if opens && let Some([a, b]) = editor.operands(value, Binary::Pow) {
            self.scalar(b).filter(|&exponent| exponent == 3.0)?;
            (0..3).try_for_each(|_| self.collect(a, atom, depth + 1, product))?;
        } else {
            product.factors.push(value);
        }
        (product.factors.len() <= MOST_FACTORS).then_some(())
    }

    fn product(&mut self, values: &[ValueId], atom: ValueId) -> Option<Product> {
        let mut product = Product { coefficient: 1.0, factors: SmallVec::new() };
        values.iter().try_for_each(|&value| self.collect(value, atom, 0, &mut product))?;
        Some(product)
    }

    /// Whether `values` multiply to `coefficient` times exactly `factors`, in any order.
    fn is_product(&mut self, values: &[ValueId], coefficient: f32, factors: &[ValueId]) -> bool {
        self.product(values, factors[0]).is_some_and(|mut product| {
            let mut factors = SmallVec::<_, MOST_FACTORS>::from(factors);
            factors.sort_unstable();
            product.factors.sort_unstable();
            product.factors == factors && close(product.coefficient, coefficient)
        })
    }

    fn activation(&mut self, operands: [ValueId; 2]) -> Option<(Unary, ValueId)> {
        let [a, b] = operands;
        let gated = |(x, gate)| match self.editor.made_by(gate)? {
            (Unary::Sigmoid, &[input]) if input == x => Some((Unary::Silu, x)),
            (&Unary::HardSigmoid(slope, 0.5), &[input])
                if input == x && close(slope, 1.0 / 6.0) =>
            {
                Some((Unary::HardSwish, x))
            }
            _ => None,
        };
        if let Some(found) = [(a, b), (b, a)].into_iter().find_map(gated) {
            return Some(found);
        }
        // GELU is x * gate / 2, and the gate is an operand of this product or of one inside it.
        let nested = operands
            .iter()
            .filter_map(|&operand| self.editor.operands::<_, 2>(operand, Binary::Mul));
        let candidates: SmallVec<ValueId, 6> =
            operands.into_iter().chain(nested.flatten()).collect();
        candidates.iter().find_map(|&gate| {
            let [a, b] = self.editor.operands(gate, Binary::Add)?;
            let curve =
                [(a, b), (b, a)].into_iter().find(|&(_, one)| self.scalar(one) == Some(1.0))?.0;
            let x = candidates
                .iter()
                .copied()
                .find(|&x| self.is_product(&operands, 0.5, &[x, gate]))?;
            Some((self.gelu_form(curve, x)?, x))
        })
    }

    /// `min(max(x, low), high)`, given the operands of the `min`.
    fn clip(&mut self, raised: ValueId, high: ValueId) -> Option<(Unary, ValueId)> {
        let [x, low] = self.editor.operands(raised, Binary::Max)?;
        Some((Unary::Clip(self.scalar(low)?, self.scalar(high)?), x))
    }

    /// Hard swish, given the factors of `x * clip(x + 3, 0, 6)`.
    fn times_six_gate(&mut self, [a, b]: [ValueId; 2]) -> Option<(Unary, ValueId)> {
        [(a, b), (b, a)].into_iter().find_map(|(x, gate)| {
            let [shifted] = self.editor.operands(gate, Unary::Clip(0.0, 6.0))?;
            let [input, three] = self.editor.operands(shifted, Binary::Add)?;
            (input == x && self.scalar(three)? == 3.0).then_some((Unary::HardSwish, x))
        })
    }

    /// The GELU whose gate is `1 + curve`.
    fn gelu_form(&mut self, curve: ValueId, x: ValueId) -> Option<Unary> {
        if let Some([scaled]) = self.editor.operands(curve, Unary::Erf) {
            return self.is_product(&[scaled], FRAC_1_SQRT_2, &[x]).then_some(Unary::Gelu);
        }
        let [scaled] = self.editor.operands(curve, Unary::Tanh)?;
        let product = self.product(&[scaled], x)?;
        let &[sum] = &product.factors[..] else { return None };
        let [a, b] = self.editor.operands(sum, Binary::Add)?;
        let cubic = if a == x { b } else { (b == x).then_some(a)? };
        let matches = close(product.coefficient, FRAC_2_SQRT_PI * FRAC_1_SQRT_2)
            && self.is_product(&[cubic], 0.044_715, &[x, x, x]);
        matches.then_some(Unary::GeluTanh)
    }
}
