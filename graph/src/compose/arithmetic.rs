//! Arithmetic on expressions.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Rem, Shl, Shr, Sub};

use stepwell_components::DType;

use super::{Expr, List};
use crate::ops::{
    Accumulate, Binary, Cast, Compare, MatMul, Reduce, ReduceAxes, Reduction, Unary, Where,
};

/// An expression, or a number, which takes the type of the expression that it meets.
pub trait Operand<'c>: Copy {
    /// This operand, for use with `other`.
    fn beside(self, other: Expr<'c>) -> Expr<'c>;
}

impl<'c> Operand<'c> for Expr<'c> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'c> Operand<'c> for f64 {
    fn beside(self, other: Expr<'c>) -> Expr<'c> {
        match other.dtype() {
            DType::F32 => other.graph.scalar(self as f32),
            dtype => other.graph.scalar(self).cast(dtype),
        }
    }
}

impl<'c> Operand<'c> for f32 {
    fn beside(self, other: Expr<'c>) -> Expr<'c> {
        f64::from(self).beside(other)
    }
}

impl<'c> Operand<'c> for i64 {
    fn beside(self, other: Expr<'c>) -> Expr<'c> {
        other.graph.scalar(self).cast(other.dtype())
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $op:ident),+) => {$(
        impl<'c, T: Operand<'c>> $trait<T> for Expr<'c> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        operators!(@number f64, $trait, $method);
        operators!(@number i64, $trait, $method);
    )+};
    (@number $number:ty, $trait:ident, $method:ident) => {
        impl<'c> $trait<Expr<'c>> for $number {
            type Output = Expr<'c>;

            fn $method(self, other: Expr<'c>) -> Expr<'c> {
                self.beside(other).$method(other)
            }
        }
    };
}

// The remainder has the sign of the divisor.
operators!(
    Add::add => Add, Sub::sub => Sub, Mul::mul => Mul, Div::div => Div, Rem::rem => Mod,
    BitAnd::bitand => BitAnd, BitOr::bitor => BitOr, Shl::shl => ShiftLeft, Shr::shr => ShiftRight
);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Unary::Neg)
    }
}

/// Whether each element is zero or false.
impl Not for Expr<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.equal(0)
    }
}

macro_rules! functions {
    ($($method:ident => $op:ident),+) => {$(
        #[doc = concat!("[`Unary::", stringify!($op), "`]")]
        pub fn $method(self) -> Self {
            self.apply(Unary::$op)
        }
    )+};
}

impl<'c> Expr<'c> {
    functions!(
        abs => Abs, square => Square, sqrt => Sqrt, exp => Exp, log => Log, tanh => Tanh,
        floor => Floor, ceil => Ceil, round => Round
    );

    /// A scalar of this value's type.
    pub fn number(self, number: impl Operand<'c>) -> Self {
        number.beside(self)
    }

    /// This value as `dtype`.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.apply(Cast(dtype)) }
    }

    /// This value, as `f32` if it is a float of 16 bits.
    pub fn widen(self) -> Self {
        if self.dtype().is_half() { self.cast(DType::F32) } else { self }
    }

    /// `op` of this value and `other`.
    pub fn binary(self, op: Binary, other: impl Operand<'c>) -> Self {
        self.graph.apply(op, &[self, other.beside(self)])
    }

    /// The larger of each pair.
    pub fn max(self, other: impl Operand<'c>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// The smaller of each pair.
    pub fn min(self, other: impl Operand<'c>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The quotient of integers that are not negative, rounded up.
    pub fn div_ceil(self, other: impl Operand<'c>) -> Self {
        (self + other - 1) / other
    }

    /// `self == other`
    pub fn equal(self, other: impl Operand<'c>) -> Self {
        self.graph.apply(Compare::Equal, &[self, other.beside(self)])
    }

    /// `self < other`
    pub fn less(self, other: impl Operand<'c>) -> Self {
        self.graph.apply(Compare::Less, &[self, other.beside(self)])
    }

    /// `self <= other`
    pub fn at_most(self, other: impl Operand<'c>) -> Self {
        self.graph.apply(Compare::LessOrEqual, &[self, other.beside(self)])
    }

    /// `self > other`
    pub fn greater(self, other: impl Operand<'c>) -> Self {
        other.beside(self).less(self)
    }

    /// `self >= other`
    pub fn at_least(self, other: impl Operand<'c>) -> Self {
        other.beside(self).at_most(self)
    }

    /// `start <= self < end`
    pub fn within(self, start: impl Operand<'c>, end: impl Operand<'c>) -> Self {
        self.at_least(start) & self.less(end)
    }

    /// This value where `condition` holds, and `otherwise` elsewhere.
    pub fn when(self, condition: Self, otherwise: impl Operand<'c>) -> Self {
        self.graph.apply(Where, &[condition, self, otherwise.beside(self)])
    }

    /// The matrix product.
    pub fn matmul(self, other: Self) -> Self {
        self.graph.apply(MatMul, &[self, other])
    }

    /// Combines the elements along `axes`, which stay with size 1.
    pub fn reduce(self, reduction: Reduction, axes: impl List<'c>) -> Self {
        let op = Reduce { reduction, axes: ReduceAxes::Listed, keep_dims: true };
        self.graph.apply(op, &[self, axes.list(self.graph)])
    }

    /// Combines all elements to a scalar.
    pub fn reduce_all(self, reduction: Reduction) -> Self {
        self.apply(Reduce { reduction, axes: ReduceAxes::ListedOrAll, keep_dims: false })
    }

    /// The sums along `axes`, which stay with size 1.
    pub fn sum(self, axes: impl List<'c>) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    /// The means along `axes`, which stay with size 1.
    pub fn mean(self, axes: impl List<'c>) -> Self {
        self.reduce(Reduction::Mean, axes)
    }

    /// The product of a list of sizes, as a list of one.
    pub fn product(self) -> Self {
        self.reduce(Reduction::Prod, 0)
    }

    /// Combines each element along `axis` with all before it.
    pub fn accumulate(self, combine: Binary, axis: i64) -> Self {
        let op = Accumulate { combine, exclusive: false, reverse: false };
        self.graph.apply(op, &[self, self.graph.scalar(axis)])
    }

    /// The running sums along `axis`.
    pub fn cumsum(self, axis: i64) -> Self {
        self.accumulate(Binary::Add, axis)
    }
}
