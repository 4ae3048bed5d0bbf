//! Operators: attributes, a type rule and a shape rule each.
//!
//! They follow ONNX's meanings, with no optional inputs in the middle of the list. Axes may be
//! negative, and count from the end.

mod control;
mod custom;
mod elementwise;
mod fourier;
mod fused;
mod gguf;
mod index;
mod movement;
mod product;
mod quantize;
mod quantized_product;
mod random;
mod recurrent;
mod reduce;
mod require;
mod resample;
pub mod rules;
mod select;
mod sizes;
mod subscripts;
mod top_k;
mod triangle;
mod view;
mod window;

pub(crate) use control::is_loop;
pub use control::{Export, Gate, LoopEntrance, LoopExit, Merge, Publish, Transfer};
pub use custom::{Custom, CustomOutput};
pub use elementwise::{Binary, BitCast, Cast, Compare, Narrow, Unary, Where};
pub use fourier::{Dft, Frames};
pub use fused::{Chain, Fused, Link, Term};
pub use gguf::{DecodeGguf, GgufFormat};
pub use index::{Gather, GatherElements, GatherNd, ScatterElements, ScatterNd};
pub use movement::{Append, Concat, Pad, PadMode, Range, ShapeOf, Tile};
pub use product::{Attention, MatMul};
pub use quantize::{Coding, Dequantize, DynamicQuantize, Granularity, Quantize, QuantizedChain};
pub use quantized_product::{BlockMatMul, IntegerProduct};
pub use random::{Distribution, Random};
pub use recurrent::{Activation, Cell, Direction, Recurrent};
pub use reduce::{Accumulate, ArgExtreme, Lane, Normalize, Reduce, ReduceAxes, Reduction, Softmax};
pub use require::{Fail, Require};
pub use resample::{AxisScale, Coordinates, Fit, Interpolation, Neighbour, Resample};
pub use select::{CountNonZero, NonMaxSuppression, NonZero, Unique};
pub use sizes::{Size, Sizes};
pub use subscripts::{Relabel, Subscripts};
pub use top_k::TopK;
pub use triangle::Triangle;
pub use view::{AxisSlice, Expand, Identity, Reshape, Slice, SplitPart, Transpose};
pub use window::{ArgMaxPool, AxisWindow, Conv, ConvTranspose, Padding, Pool, Pooling, Window};
