//! Products whose right operand is not constant, and is packed on each launch.

use stepwell_components::device::Stream;
use stepwell_components::kernel::Resize;

use super::crossed::{CrossedProduct, Format};
use super::{BLOCK, Packing, Precision, Product, Run, Start};
use crate::InstructionSet;
use crate::head::Tail;
use crate::matrix::Matrix;
use crate::nest::Nest;

/// With fewer rows for each right operand, scaling its columns costs what crossing saves.
const LEAST_CROSSED_ROWS: usize = 128;

/// A product of known sizes, with the means to pack its right operand.
pub(crate) struct VaryingProduct {
    isa: InstructionSet,
    plain: Product,
    crossed: Option<(Format, CrossedProduct)>,
}

/// A right operand that has been packed, with the workspace of its products.
pub(crate) struct Prepared<'a> {
    product: &'a VaryingProduct,
    crossed: Option<&'a CrossedProduct>,
    right: &'a [f32],
    scratch: &'a mut [f32],
}

impl VaryingProduct {
    /// A product whose contiguous rows start at the elements of `starts`. Each right operand will
    /// meet `uses` rows in all.
    pub(crate) fn new(isa: InstructionSet, packing: Packing, starts: Nest, uses: usize) -> Self {
        let [_, depth, columns] = packing.sizes();
        let whole = [Run { offset: 0, depth: 0, length: depth }];
        let crossed = Format::if_faster(isa, (depth, columns), Precision::Full, false)
            .filter(|_| uses >= LEAST_CROSSED_ROWS)
            .map(|format| (format, CrossedProduct::new(isa, format, starts.clone(), &whole)));
        Self { isa, plain: Product::new(isa, packing, starts, whole), crossed }
    }

    /// The same for `rows` that are `stride` apart.
    pub(crate) fn strided(
        isa: InstructionSet,
        packing: Packing,
        (rows, stride): (usize, usize),
        uses: usize,
    ) -> Self {
        Self::new(isa, packing, Nest::new(&[rows], &[0], &[[stride][..].into()]), uses)
    }

    /// The estimated time, with that of packing.
    pub(crate) fn nanos(&self) -> usize {
        self.plain.nanos().saturating_add(self.plain.packing.length() / 4)
    }

    /// Shares the product between the threads.
    pub(crate) fn threaded(self, resize: &mut Resize<'_>) -> Self {
        let crossed = self.crossed.map(|(format, product)| (format, product.threaded(resize, 1)));
        Self { plain: self.plain.threaded(resize, 1), crossed, ..self }
    }

    /// The floats of the packed operand, and of what else packing and multiplying need.
    fn lengths(&self) -> [usize; 2] {
        let plain = self.plain.packing.length();
        self.crossed.as_ref().map_or([plain, 0], |(format, product)| {
            [format.length().max(plain), product.workspace().max(format.depth * BLOCK)]
        })
    }

    /// The floats of workspace that [`prepare`](Self::prepare) takes, in whole vectors.
    pub(crate) fn workspace(&self) -> usize {
        self.lengths().iter().sum()
    }

    /// Packs `source` at the start of `workspace`, and leaves the rest of that.
    pub(crate) fn prepare<'a>(
        &'a self,
        source: &[f32],
        workspace: &mut &'a mut [f32],
    ) -> Prepared<'a> {
        let [right, scratch] = self
            .lengths()
            .map(|length| workspace.split_off_mut(..length).expect("the workspace is too short"));
        let packing = &self.plain.packing;
        let crossed = self.crossed.as_ref().filter(|(format, _)| {
            let block = &mut scratch[..format.depth * BLOCK];
            format.pack(self.isa, block, right, |columns, block| {
                packing.read_block(source, (0, columns), block, &mut Vec::new());
            })
        });
        if crossed.is_none() {
            packing.pack(source, right);
        }
        Prepared { product: self, crossed: crossed.map(|(_, product)| product), right, scratch }
    }
}

impl Prepared<'_> {
    /// As [`Product::run`].
    pub(crate) fn run(
        &mut self,
        stream: &dyn Stream,
        left: &[f32],
        result: Matrix<'_>,
        tail: (&Tail<'_>, (usize, usize)),
    ) {
        let operands = (left, self.right, Start::Zero);
        match self.crossed {
            Some(product) => product.run((stream, self.scratch), operands, result, tail),
            None => self.product.plain.run(stream, operands, result, tail),
        }
    }
}
