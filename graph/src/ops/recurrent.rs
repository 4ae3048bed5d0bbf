//! Recurrent layers.

use stepwell_components::op::{DTypes, Operator, Shapes, TensorInfo};
use stepwell_components::{DType, Result, ensure};

use super::rules::{self, arity, exact_shape, float_type, give, index_types};

/// Which way a recurrent layer reads its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the start.
    Forward,
    /// From the end.
    Reverse,
    /// Both ways, with separate weights.
    Both,
}

impl Direction {
    /// The number of passes over the sequence.
    pub fn passes(self) -> usize {
        if self == Self::Both { 2 } else { 1 }
    }
}

/// The function that a gate applies. The fields are ONNX's `alpha`, then its `beta`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `alpha * tanh(beta * x)`
    Tanh(f32, f32),
    /// `x`, times `alpha` if it is negative.
    LeakyRelu(f32),
    /// `x` if it is over `alpha`, and else 0.
    Threshold(f32),
    /// `alpha * x + beta`
    Affine(f32, f32),
    /// The same, clamped between 0 and 1.
    HardSigmoid(f32, f32),
    /// `x`, or `alpha * (exp(x) - 1)` if it is negative.
    Elu(f32),
    /// `x / (1 + |x|)`
    Softsign,
    /// `ln(1 + exp(x))`
    Softplus,
}

/// What a recurrent layer does in a time step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// One activation of the input and the state.
    Plain,
    /// A gated recurrent unit.
    Gru {
        /// Whether the reset gate scales the product with the state, and not the state.
        reset_after: bool,
    },
    /// Long short-term memory.
    Lstm {
        /// Whether the forget gate is one minus the input gate.
        coupled: bool,
    },
}

impl Cell {
    /// The number of gates.
    pub fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    /// The usual activations of one pass.
    pub fn activations(self) -> &'static [Activation] {
        const TANH: Activation = Activation::Tanh(1.0, 1.0);
        match self {
            Self::Plain => &[TANH],
            Self::Gru { .. } => &[Activation::Sigmoid, TANH],
            Self::Lstm { .. } => &[Activation::Sigmoid, TANH, TANH],
        }
    }

    /// Whether it carries a memory beside its state.
    pub fn has_memory(self) -> bool {
        matches!(self, Self::Lstm { .. })
    }
}

/// `(x, w, r, bias, lengths, h)` gives `(y, h)`, in ONNX's time-major shapes and gate order. An
/// LSTM also takes `(c, peepholes)` and gives `c`. From the bias on, an input may be a scalar,
/// which stands for every element. A scalar length is capped at that of the sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// What a time step does.
    pub cell: Cell,
    /// Which way it reads.
    pub direction: Direction,
    /// Those of each pass in turn.
    pub activations: Vec<Activation>,
    /// The bound on the size of what a gate's activation is given.
    pub clip: f32,
}

impl Recurrent {
    /// A layer with the usual activations and no bound.
    pub fn new(cell: Cell, direction: Direction) -> Self {
        let activations = cell.activations().repeat(direction.passes());
        Self { cell, direction, activations, clip: f32::INFINITY }
    }
}

impl Operator for Recurrent {
    fn name(&self) -> &str {
        match self.cell {
            Cell::Plain => "RNN",
            Cell::Gru { .. } => "GRU",
            Cell::Lstm { .. } => "LSTM",
        }
    }

    fn dtypes(&self, inputs: &[DType]) -> Result<DTypes> {
        let (count, results) = if self.cell.has_memory() { (8, 3) } else { (6, 2) };
        arity(inputs, count..=count)?;
        index_types(&inputs[4..5])?;
        let (wanted, given) =
            (self.cell.activations().len() * self.direction.passes(), self.activations.len());
        ensure!(given == wanted, Invalid, "expected {wanted} activations, got {given}");
        ensure!(self.clip > 0.0, Invalid, "cannot clip at {}", self.clip);
        Ok(std::iter::repeat_n(float_type(&[&inputs[..4], &inputs[5..]].concat())?, results)
            .collect())
    }

    fn infer(&self, inputs: &[TensorInfo<'_>], outputs: &mut Shapes) -> Result {
        let (x, r, passes) = (inputs[0].shape, inputs[2].shape, self.direction.passes());
        rules::rank("an input", x, 3..=3)?;
        rules::rank("recurrent weights", r, 3..=3)?;
        let (time, batch, hidden) = (x[0], x[1], r[2]);
        let (state, width) = ([passes, batch, hidden], self.cell.gates() * hidden);
        exact_shape("weights", inputs[1].shape, &[passes, width, x[2]])?;
        exact_shape("recurrent weights", r, &[passes, width, hidden])?;
        let optional = [
            ("a bias", &[passes, 2 * width][..]),
            ("lengths", &[batch]),
            ("a state", &state),
            ("a cell", &state),
            ("peepholes", &[passes, 3 * hidden]),
        ];
        for (input, (what, expected)) in inputs[3..].iter().zip(optional) {
            if !input.shape.is_empty() {
                exact_shape(what, input.shape, expected)?;
            }
        }
        give(outputs, &[time, passes, batch, hidden])?;
        (0..=usize::from(self.cell.has_memory())).try_for_each(|_| give(outputs, &state))
    }
}
