//! A 1 by 1 convolution of a planar image, as its filters times its planes. Nothing is transposed.
#![expect(unsafe_code, reason = "threads write interleaved parts of one result")]

use stepwell_components::device::SerialStream;
use stepwell_components::elements;
use stepwell_components::kernel::Resize;
use stepwell_graph::ops::AxisWindow;

use crate::InstructionSet;
use crate::head::{Launch, Plan};
use crate::matrix::{Matrix, share};
use crate::nest::in_order;
use crate::product::{Axis, Packing, Product, Start};

/// The pixels of each plane that are packed and multiplied together.
const STRIP: usize = 256;

/// Whether this suits a convolution of one group. Its result stays planar too, and a later
/// convolution may have to transpose that, so it must not be much larger than the input.
pub(super) fn suits(resize: &Resize<'_>, windows: &[AxisWindow]) -> bool {
    let (input, filters) = (resize.input(0), resize.input(1).shape[0]);
    input.layout.is_dense()
        && windows.iter().all(AxisWindow::is_pointwise)
        && elements(&input.shape[2..]) >= 2 * STRIP
        && filters <= 2 * input.shape[1]
}

pub(super) fn plan(
    isa: InstructionSet,
    resize: &mut Resize<'_>,
    shape: &[usize],
    has_bias: bool,
) -> Plan {
    let (channels, filters, pixels) = (resize.input(0).shape[1], shape[1], elements(&shape[2..]));
    let (images, strips) = (shape[0], pixels.div_ceil(STRIP));
    let [whole, last] = [STRIP, pixels - (strips - 1) * STRIP].map(|width| {
        let packing = Packing::new(isa, Axis::strided(channels, pixels), Axis::strided(width, 1));
        Product::plain(isa, packing, filters, channels)
    });
    let blocks = resize.split(whole.nanos().saturating_mul(images * strips), images * strips);
    let workspace = whole.packing.length() * resize.workers(blocks);
    let run = move |Launch { io, output, workspace, tail }: Launch<'_>| {
        let output = Matrix::new(output, images * filters, pixels);
        io.stream().for_each_block(blocks, workspace, |block, packed| {
            for part in share(images * strips, blocks, block) {
                let (image, left) = (part / strips, part % strips * STRIP);
                let product = if left + STRIP <= pixels { &whole } else { &last };
                product.packing.pack(&io.input(0)[image * channels * pixels + left..], packed);
                let (top, columns) = (image * filters, left..pixels.min(left + STRIP));
                // SAFETY: each strip of each image is in one block.
                let mut result = unsafe { output.shared_part(top..top + filters, columns) };
                let biases: &[f32] = if has_bias { io.input(2) } else { &[] };
                biases.iter().enumerate().for_each(|(row, &bias)| result.row(row).fill(bias));
                let start = if has_bias { Start::Existing } else { Start::Zero };
                product.run(
                    &SerialStream,
                    (io.input(1), packed, start),
                    result,
                    (tail, (top, left)),
                );
            }
        });
    };
    Plan { order: in_order(shape.len()), row_axes: shape.len() - 2, workspace, run: Box::new(run) }
}
