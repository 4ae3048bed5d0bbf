//! The parts of ONNX's protobuf messages that the reader uses. Other fields are skipped.
//!
//! They also serve to write small models, as examples and tests do.
#![expect(missing_docs, reason = "the fields are those of ONNX's specification")]

use prost::Message;
use prost::bytes::Bytes;
use stepwell_components::DType;
use stepwell_components::port::Dim;

use super::tensor::type_code;

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    // Descriptions are bytes, so that one that is not UTF-8 cannot refuse the model.
    #[prost(bytes = "vec", tag = "2")]
    pub producer: Vec<u8>,
    #[prost(bytes = "vec", tag = "4")]
    pub domain: Vec<u8>,
    #[prost(int64, tag = "5")]
    pub version: i64,
    #[prost(bytes = "vec", tag = "6")]
    pub description: Vec<u8>,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opsets: Vec<Opset>,
    #[prost(message, repeated, tag = "14")]
    pub properties: Vec<Property>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Property {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub outputs: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = "9")]
    pub opsets: Vec<Opset>,
    #[prost(string, tag = "10")]
    pub domain: String,
    #[prost(message, repeated, tag = "11")]
    pub defaults: Vec<Attribute>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Opset {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Tensor>,
    #[prost(bytes = "vec", tag = "10")]
    pub description: Vec<u8>,
    #[prost(message, repeated, tag = "11")]
    pub inputs: Vec<Declaration>,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<Declaration>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializers: Vec<SparseTensor>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub operator: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub float: f32,
    #[prost(int64, tag = "3")]
    pub int: i64,
    #[prost(bytes = "bytes", tag = "4")]
    pub text: Bytes,
    #[prost(message, optional, boxed, tag = "5")]
    pub tensor: Option<Box<Tensor>>,
    #[prost(message, optional, boxed, tag = "6")]
    pub graph: Option<Box<Graph>>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub texts: Vec<Bytes>,
    #[prost(message, optional, boxed, tag = "14")]
    pub declared: Option<Box<Type>>,
    #[prost(int32, tag = "20")]
    pub kind: i32,
    /// In a function, the attribute of the call that this one stands for.
    #[prost(string, tag = "21")]
    pub reference: String,
    #[prost(message, optional, boxed, tag = "22")]
    pub sparse: Option<Box<SparseTensor>>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub dtype: i32,
    #[prost(float, repeated, tag = "4")]
    pub floats: Vec<f32>,
    /// Also the bits of every type that is narrower.
    #[prost(int32, repeated, tag = "5")]
    pub int32s: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64s: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw: Bytes,
    #[prost(double, repeated, tag = "10")]
    pub doubles: Vec<f64>,
    /// Also `u32`.
    #[prost(uint64, repeated, tag = "11")]
    pub uint64s: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    pub external: Vec<Entry>,
    /// 1 if the data is in another file.
    #[prost(int32, tag = "14")]
    pub location: i32,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    pub values: Option<Tensor>,
    /// A row-major number for each value, or a row of coordinates.
    #[prost(message, optional, tag = "2")]
    pub indices: Option<Tensor>,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Sequence {
    #[prost(message, repeated, tag = "3")]
    pub tensors: Vec<Tensor>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Optional {
    #[prost(message, optional, tag = "3")]
    pub tensor: Option<Tensor>,
    #[prost(message, optional, tag = "5")]
    pub sequence: Option<Sequence>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Declaration {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub kind: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, optional, boxed, tag = "4")]
    pub sequence: Option<Box<Container>>,
    #[prost(message, optional, boxed, tag = "9")]
    pub optional: Option<Box<Container>>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Container {
    #[prost(message, optional, tag = "1")]
    pub element: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dims: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(prost_path = "crate::metered")]
pub struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub size: Option<i64>,
    #[prost(string, tag = "2")]
    pub name: String,
}

impl Model {
    /// A model that imports only the default domain.
    pub fn new(graph: Graph, version: i64) -> Self {
        Self {
            ir_version: 8,
            graph: Some(graph),
            opsets: vec![Opset { domain: String::new(), version }],
            ..Self::default()
        }
    }

    /// The contents of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }
}

impl Node {
    /// A node with no name and no attributes.
    pub fn new(operator: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self {
            operator: operator.into(),
            inputs: owned(inputs),
            outputs: owned(outputs),
            ..Self::default()
        }
    }
}

impl Attribute {
    /// An attribute of one float.
    pub fn float(name: &str, float: f32) -> Self {
        Self { name: name.into(), kind: 1, float, ..Self::default() }
    }
}

impl Tensor {
    /// A copy of `tensor`.
    pub fn new(name: &str, tensor: &stepwell_components::Tensor) -> Self {
        let (dims, raw) = (
            tensor.shape().iter().map(|&size| size as i64).collect(),
            crate::packing::pack(tensor).into_owned().into(),
        );
        Self { name: name.into(), dtype: type_code(tensor.dtype()), dims, raw, ..Self::default() }
    }
}

impl Declaration {
    /// A tensor with a declared shape.
    pub fn new(name: &str, dtype: DType, dims: &[Dim]) -> Self {
        let dim = |dim: &Dim| match dim {
            Dim::Fixed(size) => Dimension { size: Some(*size as i64), name: String::new() },
            Dim::Named(name) => Dimension { size: None, name: name.to_string() },
            Dim::Any => Dimension::default(),
        };
        let shape = Some(Shape { dims: dims.iter().map(dim).collect() });
        Self {
            name: name.into(),
            kind: Some(Type {
                tensor: Some(TensorType { dtype: type_code(dtype), shape }),
                ..Type::default()
            }),
        }
    }
}
