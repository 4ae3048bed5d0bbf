//! The reader of MindIR, which is MindSpore's own format.
//!
//! A model is a set of functions that call each other. The reader inlines them into one graph, in
//! which weights that the model changes are [updated](stepwell_graph::GraphBuilder::update) by
//! each step.

mod apply;
mod decode;
mod flow;
mod loops;
mod memory;
mod node;
mod primitives;
mod program;
pub mod proto;
mod reader;
mod value;

use std::path::Path;
use std::sync::Arc;

use ahash::AHashMap;
pub use node::{Key, MindirNode};
use stepwell_components::{Result, bail, catch_panic, ensure, error};
use stepwell_graph::Graph;
use stepwell_graph::compose::Expr;

use self::program::{Action, Program};
use crate::stream::Source;
use crate::unknown::UnknownOperators;

type Rule = dyn for<'c> Fn(&MindirNode<'c>) -> Result<Vec<Expr<'c>>> + Send + Sync;

/// Reads MindIR models. It holds the rule that spells each primitive in a graph's operators.
#[derive(Clone, Default)]
pub struct MindirReader {
    primitives: AHashMap<String, Arc<Rule>>,
}

/// The cipher of an encrypted export, which starts with a number that names it.
fn cipher(bytes: &[u8]) -> Option<&'static str> {
    match u32::from_le_bytes(*bytes.first_chunk()?) {
        0x7F3A_5ED8 => Some("AES-GCM"),
        0x7F3A_5ED9 => Some("AES-CBC"),
        0x7F3A_5EDA => Some("SM4-CBC"),
        _ => None,
    }
}

fn refuse_encrypted(bytes: &[u8]) -> Result {
    match cipher(bytes) {
        Some(cipher) => {
            bail!(Unsupported, "the model is encrypted with {cipher}: export it without `enc_key`")
        }
        None => Ok(()),
    }
}

impl MindirReader {
    /// A reader with the built-in primitives.
    pub fn standard() -> Self {
        let mut reader = Self::default();
        primitives::register(&mut reader);
        reader
    }

    /// Sets the rule for a primitive, replacing any earlier one. It returns the node's results.
    pub fn add_primitive(
        &mut self,
        name: &str,
        rule: impl for<'c> Fn(&MindirNode<'c>) -> Result<Vec<Expr<'c>>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.primitives.insert(name.into(), Arc::new(rule));
        self
    }

    /// The names of the primitives that it reads, in order.
    pub fn primitives(&self) -> Vec<&str> {
        let mut names: Vec<_> = self.primitives.keys().map(String::as_str).collect();
        names.extend(apply::STRUCTURAL);
        names.sort_unstable();
        names
    }

    /// Whether a model is MindIR, by its extension or its first `bytes`. Its first field is a
    /// version as a string, where that of an ONNX model is a number.
    pub(crate) fn recognizes(path: Option<&Path>, bytes: &[u8]) -> bool {
        path.and_then(Path::extension).is_some_and(|own| own.eq_ignore_ascii_case("mindir"))
            || matches!(bytes, [0x0A, 1..=8, b'0'..=b'9', ..])
            || cipher(bytes).is_some()
    }

    pub(crate) fn read(&self, source: Source<'_>, first_bytes: &[u8]) -> Result<Graph> {
        refuse_encrypted(first_bytes)?;
        let model: proto::Model =
            source.decode()?.map_err(|error| error!(Format, "not a MindIR model: {error}"))?;
        ensure!(model.little_endian != Some(false), Unsupported, "the model is big-endian");
        let program = Program::new(&model)?;
        self.refuse_unknown(&program)?;
        // A user's rule may panic.
        catch_panic(|| reader::Reader::read(self, &program, source.path()))
    }

    fn refuse_unknown(&self, program: &Program<'_>) -> Result {
        let mut unknown = UnknownOperators::default();
        for (node, action) in program.functions.iter().flat_map(|function| &function.nodes) {
            if let Action::Primitive(proto::Primitive { operator, .. }) = action
                && !self.primitives.contains_key(operator)
                && !apply::STRUCTURAL.contains(&&operator[..])
            {
                unknown.add(operator.clone(), reader::name_of(node));
            }
        }
        unknown.refuse("primitives")
    }
}
