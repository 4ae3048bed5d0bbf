//! The ONNX reader.

mod attributes;
mod bundle;
mod node;
mod operators;
mod order;
mod ports;
pub mod proto;
mod reader;
mod survey;
mod tensor;
mod value;

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use ahash::AHashMap;
pub use attributes::{AttributeValue, Attributes};
use bundle::Bundle;
pub use node::OnnxNode;
use prost::bytes::Bytes;
use stepwell_components::{Result, Tensor, catch_panic, error};
use stepwell_graph::{Graph, ValueId};
pub use tensor::{dtype, type_code};
pub(crate) use value::read_value;

use crate::metered;
use crate::stream::Source;

/// The versions of the default operator set whose meanings the reader knows.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

type Translate = Arc<dyn Fn(&mut OnnxNode<'_, '_>) -> Result<Vec<Bundle>> + Send + Sync>;

/// Reads ONNX models. It holds the rule that translates each operator to nodes of a graph.
#[derive(Clone, Default)]
pub struct OnnxReader {
    /// By domain, then by name.
    operators: AHashMap<String, AHashMap<String, Translate>>,
}

/// The default domain has two names.
fn canonical(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

impl OnnxReader {
    /// A reader with the built-in operators.
    pub fn standard() -> Self {
        let mut reader = Self::default();
        operators::register(&mut reader);
        reader
    }

    /// Sets the rule for an operator, replacing any earlier one. It returns the node's outputs.
    pub fn add_operator(
        &mut self,
        domain: &str,
        name: &str,
        translate: impl Fn(&mut OnnxNode<'_, '_>) -> Result<Vec<ValueId>> + Send + Sync + 'static,
    ) -> &mut Self {
        let on_tensors = move |node: &mut OnnxNode<'_, '_>| {
            node.inputs.iter().flatten().try_for_each(|input| input.tensor().map(drop))?;
            Ok(translate(node)?.into_iter().map(Bundle::from).collect())
        };
        self.insert(domain, name, Arc::new(on_tensors));
        self
    }

    fn insert(&mut self, domain: &str, name: &str, translate: Translate) {
        self.operators.entry(canonical(domain).into()).or_default().insert(name.into(), translate);
    }

    /// The domains that have rules, in order. The default one is the empty string.
    pub fn domains(&self) -> Vec<&str> {
        let mut domains: Vec<&str> = self.operators.keys().map(String::as_str).collect();
        domains.sort_unstable();
        domains
    }

    /// The names of the operators of `domain` that have a rule, in order.
    pub fn operators(&self, domain: &str) -> Vec<&str> {
        let mut names: Vec<&str> = self
            .operators
            .get(domain)
            .into_iter()
            .flat_map(|names| names.keys())
            .map(String::as_str)
            .collect();
        names.sort_unstable();
        names
    }

    pub(crate) fn read(&self, source: Source<'_>) -> Result<Graph> {
        let model =
            source.decode()?.map_err(|error| error!(Format, "not an ONNX model: {error}"))?;
        // A user's rule may panic.
        catch_panic(|| reader::read_model(self, &model, source.path()))
    }

    fn rule(&self, node: &proto::Node) -> Option<&Translate> {
        self.operators.get(canonical(&node.domain))?.get(&node.operator)
    }
}

/// Reads the contents of a `.pb` file at `path`, and returns the tensor with its name.
pub(crate) fn read_tensor(bytes: Vec<u8>, path: &Path) -> Result<(String, Tensor)> {
    let message: proto::Tensor = metered::decode(Bytes::from(bytes))?
        .map_err(|error| error!(Format, "not an ONNX tensor: {error}"))?;
    tensor::read(&message, Some(path)).map(|tensor| (message.name, tensor))
}
