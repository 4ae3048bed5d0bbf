//! The ONNX reader.

mod node;
mod operators;
pub mod proto;
mod reader;
mod tensor;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use ahash::AHashMap;
pub use node::OnnxNode;
use prost::bytes::Bytes;
use prost::{DecodeError, Message};
use stepwell_components::{Result, Tensor, bail, catch_panic, ensure, error};
use stepwell_graph::{Graph, ValueId};

use crate::stream;

/// The versions of the default operator set whose meanings the reader knows.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

type Translate = Arc<dyn Fn(&mut OnnxNode<'_, '_>) -> Result<Vec<ValueId>> + Send + Sync>;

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
        self.operators
            .entry(canonical(domain).into())
            .or_default()
            .insert(name.into(), Arc::new(translate));
        self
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

    /// Reads the model at `path`, with its external data.
    pub fn read_file(&self, path: &Path) -> Result<Graph> {
        let read = || self.read(stream::decode_file(path)?, Some(path));
        read().map_err(|error| error.context(path.display()))
    }

    /// Reads a model that has no external data.
    pub fn read_bytes(&self, bytes: &[u8]) -> Result<Graph> {
        self.read(stream::decode(bytes, bytes.len())?, None)
    }

    fn read(&self, model: Result<proto::Model, DecodeError>, path: Option<&Path>) -> Result<Graph> {
        let model = model.map_err(|error| error!(Format, "not an ONNX model: {error}"))?;
        let Some(graph) = &model.graph else { bail!(Format, "not an ONNX model: it has no graph") };
        let mut unknown = BTreeMap::new();
        self.find_unknown(graph, &mut unknown);
        if !unknown.is_empty() {
            let line = |(operator, (count, first)): (&String, &(usize, &str))| match count {
                1 => format!("\n  {operator} (node '{first}')"),
                _ => format!("\n  {operator} (node '{first}' and {} more)", count - 1),
            };
            bail!(
                Unsupported,
                "unsupported operators:{}",
                unknown.iter().map(line).collect::<String>()
            );
        }
        let opsets: AHashMap<_, _> =
            model.opsets.iter().map(|opset| (canonical(&opset.domain), opset.version)).collect();
        if let Some(version) = opsets.get("") {
            ensure!(
                OPSETS.contains(version),
                Unsupported,
                "opset {version} is outside {} to {}",
                OPSETS.start(),
                OPSETS.end()
            );
        }
        // A user's rule may panic.
        catch_panic(|| reader::Reader::new(self, opsets, path).read_model(graph))
    }

    fn rule(&self, node: &proto::Node) -> Option<&Translate> {
        self.operators.get(canonical(&node.domain))?.get(&node.operator)
    }

    /// For each operator with no rule, how many nodes have it and the name of the first.
    fn find_unknown<'a>(
        &self,
        graph: &'a proto::Graph,
        unknown: &mut BTreeMap<String, (usize, &'a str)>,
    ) {
        for node in &graph.nodes {
            if self.rule(node).is_none() {
                let (domain, operator) = (canonical(&node.domain), &node.operator);
                let name = if domain.is_empty() {
                    operator.clone()
                } else {
                    format!("{domain}.{operator}")
                };
                unknown.entry(name).or_insert((0, reader::name_of(node))).0 += 1;
            }
            node.attributes
                .iter()
                .filter_map(|attribute| attribute.graph.as_deref())
                .for_each(|body| self.find_unknown(body, unknown));
        }
    }
}

/// Reads the contents of a `.pb` file at `path`, and returns the tensor with its name.
pub(crate) fn read_tensor(bytes: Vec<u8>, path: &Path) -> Result<(String, Tensor)> {
    let message = proto::Tensor::decode(Bytes::from(bytes))
        .map_err(|error| error!(Format, "not an ONNX tensor: {error}"))?;
    tensor::read(&message, Some(path)).map(|tensor| (message.name, tensor))
}
