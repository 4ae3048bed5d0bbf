//! The kernels that move elements, and those that lowering adds.

use std::sync::LazyLock;

use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::tap::Tap;
use stepwell_components::{DType, Layout, Result};
use stepwell_graph::Backend;
use stepwell_graph::kernels::{self, Copier, Piece, Side};
use stepwell_graph::ops::{Export, Publish};

use super::{RESIDENT_BLOCKS, THREADS};
use crate::recipe::{self, Args, Place, Recipe, Region, Walk};
use crate::source::Source;

/// The most boxes that one launch copies.
const BOXES: usize = 8;

/// The most bytes that one launch publishes, for each of two kernels. All of them are passed.
pub(super) static PUBLISHERS: LazyLock<[(usize, Source); 2]> = LazyLock::new(|| {
    let header = |bytes| format!("constexpr int BYTES = {bytes};\n");
    [256, 8192].map(|bytes| (bytes, Source::new(&[&header(bytes), include_str!("publish.cu")])))
});

/// For elements of 1, 2, 4 and 8 bytes: the kernel for one box, and that for many.
pub(super) static COPIES: LazyLock<[[Source; 2]; 4]> = LazyLock::new(|| {
    [DType::U8, DType::U16, DType::U32, DType::U64].map(|bits| {
        let header = |boxes| format!("typedef {bits} T;\nconstexpr int BOXES = {boxes};\n");
        [1, BOXES].map(|boxes| Source::new(&[&header(boxes), include_str!("copy.cu")]))
    })
});

pub(super) fn register(backend: &mut Backend) {
    kernels::register::<Copies>(backend);
    backend
        .add_kernel(|_: &Export, _| Ok(KernelMod::from_fn(relayout)))
        .add_kernel(|_: &Publish, _| {
            Ok(recipe::kernel(|recipe| {
                let target = recipe.output(0, Layout::DENSE);
                publish(recipe, recipe.resize.input(0).value()?.bytes(), &target)
            }))
        })
        .add_kernel(|_: &Tap, _| {
            Ok(KernelMod::from_fn(|resize| {
                (0..resize.inputs().len()).for_each(|input| _ = resize.accept(input));
                resize.record(1, |_| Ok(()))
            }))
        });
}

struct Copies;

impl Copier for Copies {
    fn copy(resize: &mut Resize<'_>, shape: &[usize], from: Side, layout: &Layout) -> Result {
        resize.accept(0);
        Self::boxes(
            resize,
            [Piece { input: 0, shape: shape.into(), from, to: Side(0, layout.strides(shape)) }],
        )
    }

    fn boxes(resize: &mut Resize<'_>, pieces: impl IntoIterator<Item = Piece>) -> Result {
        Recipe::write(resize, |recipe| {
            let target = Region::whole(Place::Output(0), recipe.resize.output(0));
            copy(
                recipe,
                pieces,
                |input| Region { place: Place::Input(input), ..target.clone() },
                &target,
            )
        })
    }
}

/// Copies input 0 to the layout of output 0.
fn relayout(resize: &mut Resize<'_>) -> Result {
    let (input, layout) = (resize.input(0), resize.output(0).layout);
    if input.layout == layout {
        resize.is_plain_copy();
    }
    Copies::copy(resize, input.shape, Side(0, input.strides()), layout)
}

/// Copies `pieces` to `target`, each from the `source` of its input. One that is nowhere is zeros.
pub(super) fn copy(
    recipe: &mut Recipe<'_, '_>,
    pieces: impl IntoIterator<Item = Piece>,
    source: impl Fn(usize) -> Region,
    target: &Region,
) -> Result {
    let describe = |Piece { input, shape, from, to }| {
        let order = Layout::strided(&shape, &to.1).order(&shape);
        let ends = [source(input).dense(from.0, &[]), target.dense(to.0, &[])];
        (ends, Walk::new(&shape, &order, &[from.1, to.1]))
    };
    let boxes: Vec<_> =
        pieces.into_iter().filter(|piece| !piece.shape.contains(&0)).map(describe).collect();
    for some in boxes.chunks(BOXES) {
        let is_many = some.len() > 1;
        let filled = some.iter().cycle().take(if is_many { BOXES } else { 1 });
        let args = filled.fold(Args::default(), |args, ([from, to], walk)| {
            args.numbers([walk.count()]).pointer(from).pointer(to).walk(walk.clone())
        });
        let largest = some.iter().map(|(_, walk)| walk.count()).max().unwrap_or(0);
        let source = COPIES[target.dtype.size().ilog2() as usize][usize::from(is_many)];
        recipe.launch(source, ([blocks_for(largest), some.len()], THREADS), args)?;
    }
    Ok(())
}

/// Writes `bytes` to `target`. They are among the arguments, so a graph replays them like any
/// others.
pub(super) fn publish(recipe: &mut Recipe<'_, '_>, bytes: &[u8], target: &Region) -> Result {
    let (room, source) = PUBLISHERS[usize::from(bytes.len() > PUBLISHERS[0].0)];
    for (part, offset) in bytes.chunks(room).zip((target.offset..).step_by(room)) {
        let mut padded = part.to_vec();
        padded.resize(room, 0);
        let args =
            Args::default().pointer(&Region { offset, ..target.clone() }).numbers([part.len()]);
        let words = padded.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        recipe.launch(source, ([part.len().div_ceil(32), 1], 32), words.fold(args, Args::bits))?;
    }
    Ok(())
}

/// The blocks for `count` elements, of which a thread takes up to four once the device is full.
fn blocks_for(count: usize) -> usize {
    count.div_ceil(THREADS).min(RESIDENT_BLOCKS).max(count.div_ceil(4 * THREADS))
}
