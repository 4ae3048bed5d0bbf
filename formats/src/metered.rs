//! `prost`, with a bound on the memory that decoding takes.
//!
//! Two bytes of a file can stand for a message of hundreds, so a hostile one could exhaust the
//! host. Every message names this module as its `prost_path`, and its derived decoder then calls the
//! functions here, which charge each allocation to an allowance first.

use std::cell::Cell;

pub(crate) use prost::{DecodeError, Message, alloc, bytes};
use stepwell_components::{Result, ensure, machine_bytes};

/// A message may take this many bytes, and this many more for each of its own: a list of `i32`
/// takes up to eight.
const ALLOWANCE: (usize, usize) = (1 << 30, 8);

thread_local! {
    /// What the message that this thread is decoding may still take, unless it is overdrawn.
    static LEFT: Cell<Option<usize>> = const { Cell::new(Some(usize::MAX)) };
}

/// Decodes all of `source`. The outer error is that it takes too much memory.
pub(crate) fn decode<M: Message + Default>(
    source: impl bytes::Buf,
) -> Result<Result<M, DecodeError>> {
    let earned = source.remaining().saturating_mul(ALLOWANCE.1).saturating_add(ALLOWANCE.0);
    decode_within(source, earned.min(machine_bytes() / 2))
}

fn decode_within<M: Message + Default>(
    source: impl bytes::Buf,
    most: usize,
) -> Result<Result<M, DecodeError>> {
    LEFT.set(Some(most));
    let message = M::decode(source);
    let fits = LEFT.replace(Some(usize::MAX)).is_some();
    ensure!(fits, OutOfMemory, "it has too many parts to decode within {most} bytes");
    Ok(message)
}

/// Charges `bytes`, and then has `allocate` take them and say whether it could.
fn charge(bytes: usize, allocate: impl FnOnce() -> bool) -> Result<(), DecodeError> {
    LEFT.set(LEFT.get().and_then(|left| left.checked_sub(bytes)).filter(|_| allocate()));
    match LEFT.get() {
        Some(_) => Ok(()),
        // Only `prost` can make its error, and any will do to stop it.
        None => prost::decode_length_delimiter(&[][..]).map(drop),
    }
}

#[inline]
fn make_room<T>(list: &mut Vec<T>) -> Result<(), DecodeError> {
    if list.len() < list.capacity() {
        return Ok(());
    }
    let more = list.len().max(2);
    charge(more.saturating_mul(size_of::<T>()), || list.try_reserve_exact(more).is_ok())
}

pub(crate) mod encoding {
    pub(crate) use prost::encoding::*;

    /// Meters the lists of a kind of field whose elements take more memory than their encoding.
    macro_rules! metered {
        ($kind:ident<$($M:ident)?>, $element:ty, is_packed: $is_packed:literal $(, $extra:item)?) => {
            pub(crate) mod $kind {
                pub(crate) use prost::encoding::$kind::*;
                use prost::encoding::{DecodeContext, WireType, merge_loop};
                use prost::{DecodeError, bytes::Buf};

                pub(crate) fn merge_repeated<$($M: prost::Message + Default,)? B: Buf>(
                    wire_type: WireType,
                    list: &mut Vec<$element>,
                    source: &mut B,
                    context: DecodeContext,
                ) -> Result<(), DecodeError> {
                    let add = |wire_type, list: &mut Vec<_>, source: &mut B, context| {
                        crate::metered::make_room(list)?;
                        prost::encoding::$kind::merge_repeated(wire_type, list, source, context)
                    };
                    if $is_packed && wire_type == WireType::LengthDelimited {
                        return merge_loop(list, source, context, |list, source, context| {
                            add(WireType::Varint, list, source, context)
                        });
                    }
                    add(wire_type, list, source, context)
                }

                $($extra)?
            }
        };
    }

    metered!(int32<>, i32, is_packed: true);
    metered!(int64<>, i64, is_packed: true);
    metered!(uint64<>, u64, is_packed: true);
    metered!(string<>, String, is_packed: false);
    metered!(bytes<>, prost::bytes::Bytes, is_packed: false);
    metered!(message<M>, M, is_packed: false,
        /// A single message may be boxed.
        pub(crate) fn merge<M: prost::Message>(
            wire_type: WireType,
            message: &mut M,
            source: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            crate::metered::charge(size_of::<M>(), || true)?;
            prost::encoding::message::merge(wire_type, message, source, context)
        }
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::proto;

    #[test]
    fn each_kind_of_list_is_charged() {
        let (count, graph) = (10_000, proto::Graph::default);
        let with_tensor = |tensor| proto::Graph { initializers: vec![tensor], ..graph() };
        let with_node = |node| proto::Graph { nodes: vec![node], ..graph() };
        for graph in [
            proto::Graph { nodes: vec![Default::default(); count], ..graph() },
            with_tensor(proto::Tensor { int64s: vec![1; count], ..Default::default() }),
            with_node(proto::Node { inputs: vec![String::new(); count], ..Default::default() }),
        ] {
            let bytes = graph.encode_to_vec();
            assert!(decode_within::<proto::Graph>(&bytes[..], 4 * count).is_err());
            assert!(decode::<proto::Graph>(&bytes[..]).unwrap().unwrap() == graph);
        }
    }
}
