//! Pooling.

use stepwell_components::kernel::KernelMod;
use stepwell_components::{DType, Layout, Result, elements, ensure};
use stepwell_graph::KernelRequest;
use stepwell_graph::ops::{AxisWindow, Pool, Pooling};

use super::{THREADS, supported};
use crate::recipe::{self, Args, Walk};
use crate::source::Source;

const AXES: usize = 3;

pub(super) fn kernel(op: &Pool, request: &KernelRequest<'_>) -> Result<KernelMod> {
    let (dtype, op) = (supported(request.dtypes[0], DType::is_float)?, op.clone());
    ensure!(op.taps.len() <= AXES, Unsupported, "CUDA pools over at most {AXES} axes");
    let pooling = match op.pooling {
        Pooling::Max => "MAX",
        Pooling::Mean => "MEAN",
        Pooling::PaddedMean => "PADDED_MEAN",
        Pooling::Sum => "SUM",
    };
    let header = format!("typedef {dtype} T;\n#define POOLING {pooling}\n");
    let source = Source::new(&[&header, include_str!("pool.cu")]);
    Ok(recipe::kernel(move |recipe| {
        let (image, result) = (recipe.input(0), recipe.output(0, Layout::DENSE));
        let (windows, count) = (op.resolve(&image.shape)?, elements(&result.shape));
        let units = std::iter::repeat_n((AxisWindow::UNIT, &0), AXES - windows.len());
        let fields = units.chain(windows.into_iter().zip(&image.strides[2..])).flat_map(
            |(window, &pitch)| {
                let AxisWindow { input, output, taps, stride, dilation, before, after } = window;
                [input, output, taps, stride, dilation, before, after, pitch]
            },
        );
        let planes = Walk::new(&image.shape, &[0, 1], std::slice::from_ref(&image.strides));
        let args =
            Args::default().pointer(&image).pointer(&result).numbers([count]).numbers(fields);
        recipe.launch(source, ([count.div_ceil(THREADS), 1], THREADS), args.walk(planes))
    }))
}
