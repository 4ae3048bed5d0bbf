//! Runs a chain one tile at a time, with its middle values on the stack.
#![expect(unsafe_code, reason = "checks the bounds once, then calls routines on raw pointers")]

use std::mem::MaybeUninit;

use stepwell_graph::ops::{Binary, Chain, Link, Term};

use super::routines::{self, Patch, Plane, Routine, Routines};
use crate::InstructionSet;
use crate::matrix::Matrix;
use crate::nest::tiles;

/// The floats in a tile. A few tiles and their operands stay in the first-level cache.
const TILE: usize = 1024;

/// Each link that leaves one more value alive needs another to consume it.
const REGISTERS: usize = Chain::MAX_LINKS / 2;

#[repr(align(64))]
struct Registers([[MaybeUninit<f32>; TILE]; REGISTERS]);

/// An input of a chain, over the rectangle that it is applied to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operand<'a> {
    /// From the rectangle's first element on. `None` stands for what the result holds now.
    pub data: Option<&'a [f32]>,
    /// The distance between two rows.
    pub stride: usize,
    /// Whether each row is one value repeated.
    pub repeats: bool,
}

#[derive(Clone, Copy)]
enum Source {
    Input(usize),
    Register(usize),
}

#[derive(Clone, Copy)]
struct Step {
    routine: Routine,
    link: Link,
    sources: [Source; 3],
    register: usize,
}

/// What is added to the product, if the last two `links` are a product and a sum with it.
fn addend(links: &[Link]) -> Option<Term> {
    let &[.., Link::Binary(Binary::Mul, ..), Link::Binary(Binary::Add, a, b)] = links else {
        return None;
    };
    let product = Term::Result(links.len() - 2);
    ((a == product) != (b == product)).then_some(if a == product { b } else { a })
}

/// A chain, ready to run.
pub(crate) struct Program {
    isa: InstructionSet,
    steps: Vec<Step>,
    cycles: usize,
}

impl Program {
    pub(crate) fn new(isa: InstructionSet, Chain(links): &Chain) -> Self {
        let (mut steps, mut registers, mut cycles) = (Vec::<Step>::new(), Vec::new(), 0);
        for (position, &link) in links.iter().enumerate() {
            let source = |term| match term {
                Term::Input(input) => Source::Input(input),
                Term::Result(earlier) => Source::Register(registers[earlier]),
            };
            let is_read_later = |earlier| {
                links[position + 1..]
                    .iter()
                    .any(|link| link.terms().contains(&Term::Result(earlier)))
            };
            let is_free = |&register: &usize| {
                !(0..position)
                    .any(|earlier| registers[earlier] == register && is_read_later(earlier))
            };
            let register = (0..)
                .find(is_free)
                .filter(|&free| free < REGISTERS)
                .expect("a chain fits the registers");
            let Routines { patch: routine, cycles: cost, .. } = routines::select(&link);
            let [a, b] = link.terms().map(source);
            let step = match addend(&links[..=position]).filter(|_| !is_read_later(position - 1)) {
                Some(addend) => {
                    let [a, b, _] = steps.pop().expect("the product has a step").sources;
                    Step {
                        routine: routines::multiply_add,
                        link,
                        sources: [a, b, source(addend)],
                        register,
                    }
                }
                None => Step { routine, link, sources: [a, b, b], register },
            };
            steps.push(step);
            registers.push(register);
            cycles += cost;
        }
        Self { isa, steps, cycles }
    }

    /// The estimated time for `count` elements.
    #[inline]
    pub(crate) fn nanos(&self, count: usize) -> usize {
        count / 64 * (self.cycles + 3)
    }

    /// Fills `result`. Panics if an operand is too short.
    pub(crate) fn apply(&self, result: &mut Matrix<'_>, operands: &[Operand<'_>]) {
        let (rows, columns, stride, first) =
            (result.rows(), result.columns(), result.stride(), result.as_mut_ptr());
        if rows == 0 || columns == 0 {
            return;
        }
        for operand in operands {
            let reach = (rows - 1)
                .saturating_mul(operand.stride)
                .saturating_add(if operand.repeats { 1 } else { columns });
            assert!(operand.data.is_none_or(|data| reach <= data.len()), "an operand is too short");
        }
        // Rows that follow each other everywhere are one long row, which fills its vectors.
        let is_flat = |operand: &Operand<'_>| {
            operand.data.is_none() || operand.stride == if operand.repeats { 0 } else { columns }
        };
        let (rows, columns) = if stride == columns && operands.iter().all(is_flat) {
            (1, rows * columns)
        } else {
            (rows, columns)
        };
        let mut registers = Registers([[MaybeUninit::uninit(); TILE]; REGISTERS]);
        let registers = registers.0.as_mut_ptr();
        let register = |index: usize| registers.wrapping_add(index).cast::<f32>();
        // One step has no middle value to keep in cache.
        let size = if self.steps.len() == 1 { rows * columns } else { TILE };
        for [top, left, rows, columns] in tiles(rows, columns, size) {
            let corner = first.wrapping_add(top * stride + left);
            let plane = |source| match source {
                Source::Register(index) => {
                    Plane { first: register(index), stride: columns, repeats: false }
                }
                Source::Input(index) => match operands[index] {
                    Operand { data: None, .. } => Plane { first: corner, stride, repeats: false },
                    Operand { data: Some(data), stride, repeats } => {
                        let offset = top * stride + if repeats { 0 } else { left };
                        Plane { first: data.as_ptr().wrapping_add(offset), stride, repeats }
                    }
                },
            };

            for (position, step) in self.steps.iter().enumerate() {
                let is_last = position + 1 == self.steps.len();
                let (result, stride) =
                    if is_last { (corner, stride) } else { (register(step.register), columns) };
                let patch =
                    Patch { rows, columns, result, stride, operands: step.sources.map(plane) };
                // SAFETY: the tile is inside `result`, and inside each operand by the check above.
                // It fits a register, which an earlier step has filled before any reads it.
                unsafe { (step.routine)(self.isa, &step.link, &patch) };
            }
        }
    }
}
