//! The parts of MindIR's protobuf messages that the reader uses. Other fields are skipped.
//!
//! They also serve to write small models, as tests do.
#![expect(missing_docs, reason = "the fields are those of MindSpore's schema")]

use prost::Message;
use prost::bytes::Bytes;

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Model {
    #[prost(string, tag = "1")]
    pub ir_version: String,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub functions: Vec<Graph>,
    #[prost(bool, optional, tag = "10")]
    pub little_endian: Option<bool>,
    #[prost(message, repeated, tag = "12")]
    pub primitives: Vec<Primitive>,
}

impl Model {
    /// The contents of a `.mindir` file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "3")]
    pub parameters: Vec<Tensor>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<Declaration>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<Declaration>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, tag = "2")]
    pub output: String,
    /// `Constant`, or `REF::` and the name of a primitive, a function or a closure.
    #[prost(string, tag = "4")]
    pub operator: String,
    /// A constant's `value`, or another node's type as `shape`.
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    /// The name in MindSpore's dumps.
    #[prost(string, tag = "7")]
    pub scoped_name: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Primitive {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub operator: String,
    #[prost(message, repeated, tag = "3")]
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Declaration {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub tensors: Vec<Tensor>,
    /// The type of what is not a tensor.
    #[prost(message, optional, tag = "5")]
    pub other: Option<Attribute>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub dtype: i32,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw: Bytes,
    #[prost(message, optional, tag = "12")]
    pub external: Option<External>,
    /// The name that the user gave a parameter.
    #[prost(string, tag = "13")]
    pub key: String,
    #[prost(int32, tag = "16")]
    pub compression: i32,
    #[prost(bytes = "bytes", repeated, tag = "17")]
    pub quantization: Vec<Bytes>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct External {
    #[prost(string, tag = "1")]
    pub location: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(uint64, tag = "3")]
    pub length: u64,
}

/// A value or a type. A lone number is in a single field, and one in a tuple in a repeated one.
#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub float: f32,
    #[prost(int64, tag = "3")]
    pub int: i64,
    #[prost(double, tag = "4")]
    pub double: f64,
    #[prost(bytes = "bytes", tag = "5")]
    pub text: Bytes,
    #[prost(float, repeated, tag = "8")]
    pub floats: Vec<f32>,
    #[prost(double, repeated, tag = "9")]
    pub doubles: Vec<f64>,
    #[prost(int64, repeated, tag = "10")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub texts: Vec<Bytes>,
    #[prost(message, repeated, tag = "12")]
    pub tensors: Vec<Tensor>,
    #[prost(int32, tag = "16")]
    pub kind: i32,
    #[prost(message, repeated, tag = "17")]
    pub items: Vec<Attribute>,
    #[prost(message, optional, tag = "18")]
    pub sequence: Option<Sequence>,
    #[prost(message, optional, boxed, tag = "19")]
    pub functor: Option<Box<Functor>>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Sequence {
    #[prost(bool, tag = "1")]
    pub has_open_length: bool,
}

/// One of MindSpore's own functions on shapes.
#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Functor {
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "3")]
    pub settings: Vec<Attribute>,
}

/// The values of [`Attribute::kind`]. Those up to 16 are also the types of tensors.
pub mod kind {
    pub const FLOAT: i32 = 1;
    pub const INT32: i32 = 6;
    pub const INT64: i32 = 7;
    pub const TEXT: i32 = 8;
    pub const BOOL: i32 = 9;
    pub const DOUBLE: i32 = 11;
    pub const TENSORS: i32 = 19;
    pub const TUPLE: i32 = 20;
    pub const LIST: i32 = 21;
    pub const MEMORY_TOKEN: i32 = 23;
    pub const IO_TOKEN: i32 = 24;
    pub const NONE: i32 = 25;
    pub const FUNCTOR: i32 = 38;
    pub const SCALAR: i32 = 39;
}
