//! Matrix products: large ones on cuBLASLt, and small ones in one launch with their tail.

use std::sync::Arc;

use stepwell_components::{DType, Dims, Result};
use stepwell_graph::kernels::nest::in_order;
use stepwell_graph::ops::rules::{broadcast, broadcast_strides};

use super::formula::Formula;
use super::head::{Head, Tailed};
use crate::Precision;
use crate::commands::Action;
use crate::libraries::{Operand, Product};
use crate::recipe::{Args, Place, Recipe, Region, Walk};

/// The tile of `product.cu`, and how many elements it reads at once.
const ROWS: usize = 8;
const COLUMNS: usize = 16;
const QUAD: usize = 4;

/// Up to this many multiplications, the library's tiles leave most of the device idle. Tensor cores
/// pay sooner.
const SMALL: usize = 1 << 26;

/// About as many of its largest blocks as a large GPU runs at once.
const LARGE_BLOCKS: usize = 132;

/// How `product.cu` can read the operands four elements at a time.
enum Reading {
    OneByOne,
    AlongRows,
    DownColumns,
}

/// A product as matrices. Leading axes that share the right operand count as more rows.
struct Matrices {
    sizes: [usize; 3],
    /// Of each operand, the distance between two rows and between two columns.
    strides: [[usize; 2]; 2],
    batch: Walk,
}

impl Matrices {
    fn new(a: &Region, b: &Region) -> Result<Self> {
        // A vector on the left is a row, and one on the right a column.
        let as_matrices = |region: &Region, at: usize| {
            let (mut shape, mut strides) = (region.shape.clone(), region.strides.clone());
            if shape.len() == 1 {
                shape.insert(at, 1);
                strides.insert(at, 0);
            }
            (shape, strides)
        };
        let ((a, of_a), (b, of_b)) = (as_matrices(a, 0), as_matrices(b, 1));
        let (depth, columns) = (a[a.len() - 1], b[b.len() - 1]);
        let mut b_outer = Dims::from(&b[..b.len() - 1]);
        b_outer[b.len() - 2] = 1;
        let mut outer = Dims::from(&a[..a.len() - 1]);
        broadcast(&mut outer, &b_outer)?;
        let strides = [(&a[..a.len() - 1], &of_a), (&b_outer, &of_b)];
        let strides =
            strides.map(|(shape, strides)| broadcast_strides(shape, strides, outer.len()));
        let mut batch = Walk::new(&outer, &in_order(outer.len()), &strides);
        let shares = batch.axes.first().is_some_and(|(_, strides)| strides[1] == 0);
        let (rows, down) = shares
            .then(|| batch.axes.remove(0))
            .map_or((1, 0), |(rows, strides)| (rows, strides[0]));
        let strides = [[down, of_a[a.len() - 1]], [of_b[b.len() - 2], of_b[b.len() - 1]]];
        Ok(Self { sizes: [rows, depth, columns], strides, batch })
    }

    fn is_small(&self, dtype: DType) -> bool {
        let work = self.sizes.into_iter().fold(self.batch.count(), usize::saturating_mul);
        work <= if dtype.is_half() { SMALL / 2 } else { SMALL } || self.sizes[0] <= ROWS
    }

    /// The same for the library, if it can describe the operands.
    fn for_library(&self, dtype: DType, precision: Precision) -> Option<Product> {
        let [rows, depth, columns] = self.sizes;
        let (count, next) = match &self.batch.axes[..] {
            [] => (1, [0, 0]),
            [(count, next)] if *count <= u16::MAX.into() => (*count, [next[0], next[1]]),
            _ => return None,
        };
        let fits = |number: usize| (1..=i32::MAX as usize).contains(&number);
        let operand = |[height, width]: [usize; 2], [down, across]: [usize; 2], next| {
            let leading = |(lines, apart), (length, step)| {
                let leading = if lines == 1 { length } else { apart };
                ((length == 1 || step == 1) && leading >= length && fits(leading))
                    .then_some(leading)
            };
            let by_rows = leading((height, down), (width, across)).map(|leading| (false, leading));
            let (is_transposed, leading) =
                by_rows.or(leading((width, across), (height, down)).map(|it| (true, it)))?;
            Some(Operand { is_transposed, leading, next })
        };
        let operands = [
            operand([rows, depth], self.strides[0], next[0])?,
            operand([depth, columns], self.strides[1], next[1])?,
        ];
        self.sizes.into_iter().all(fits).then_some(Product {
            dtype,
            precision,
            count,
            rows,
            depth,
            columns,
            operands,
        })
    }

    fn reading(&self) -> Reading {
        let ([_, depth, columns], [[a_down, a_across], [down, across]]) =
            (self.sizes, self.strides);
        let whole = |numbers: &[usize]| numbers.iter().all(|number| number.is_multiple_of(QUAD));
        let are_spaced = self.batch.axes.iter().all(|(_, next)| whole(next));
        match a_across == 1 && whole(&[depth, a_down]) && are_spaced {
            true if across == 1 && whole(&[down, columns]) => Reading::AlongRows,
            true if down == 1 && whole(&[across]) => Reading::DownColumns,
            _ => Reading::OneByOne,
        }
    }
}

pub(super) struct Multiplier {
    sources: Tailed,
    precision: Precision,
}

impl Multiplier {
    pub(super) fn new(precision: Precision, dtype: DType, tail: &Formula) -> Self {
        Self { sources: Tailed::new(dtype, tail, &[include_str!("product.cu")]), precision }
    }

    /// Writes the dense `result` of `a` times `b`. Returns whether it has applied the `tail`.
    pub(super) fn multiply(
        &self,
        recipe: &mut Recipe<'_, '_>,
        [a, b, result]: [&Region; 3],
        tail: Option<&[Region]>,
    ) -> Result<bool> {
        let matrices = Matrices::new(a, b)?;
        if let Some(product) = matrices
            .for_library(result.dtype, self.precision)
            .filter(|_| !matrices.is_small(result.dtype))
        {
            let action = Action::Product(Arc::new(product));
            return recipe
                .briefly(|recipe| recipe.call(action, [a, b, result], Product::WORKSPACE))
                .map(|()| false);
        }
        let ([rows, depth, columns], [of_a, of_b]) = (matrices.sizes, matrices.strides);
        let blocks = matrices.batch.count() * rows.div_ceil(ROWS) * columns.div_ceil(COLUMNS);
        // Enough threads to read the depth in one go, unless other blocks would wait for them.
        let threads =
            depth.next_multiple_of(32).clamp(32, if blocks <= LARGE_BLOCKS { 512 } else { 128 });
        let args = Args::default().numbers([rows, depth, columns, matrices.reading() as usize]);
        let args = args.pointer(a).numbers(of_a).pointer(b).numbers(of_b).walk(matrices.batch);
        let (source, operands) = self.sources.choose(result, tail);
        recipe.launch(source, ([blocks, 1], threads), operands.add_to(args))?;
        Ok(tail.is_some())
    }
}

impl Head for Multiplier {
    fn plan(
        &self,
        recipe: &mut Recipe<'_, '_>,
        result: &Region,
        tail: Option<&[Region]>,
    ) -> Result<bool> {
        let [a, b] =
            [0, 1].map(|index| Region::whole(Place::Input(index), recipe.resize.input(index)));
        let lying = Matrices::new(&a, &b)?;
        let suits = lying.is_small(result.dtype)
            || lying.for_library(result.dtype, self.precision).is_some();
        let [a, b] =
            [0, 1].map(|index| if suits { recipe.input(index) } else { recipe.dense_input(index) });
        self.multiply(recipe, [&a, &b, result], tail)
    }
}
