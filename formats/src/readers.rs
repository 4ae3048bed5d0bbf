//! Reads a model in whichever of the formats it is.

use std::path::Path;

use stepwell_components::Result;
use stepwell_graph::Graph;

use crate::impostors::{explain, first_bytes};
#[cfg(feature = "mindir")]
use crate::mindir::MindirReader;
use crate::onnx::OnnxReader;
use crate::stream::Source;

/// The reader of each format that this build has.
#[derive(Clone)]
pub struct Readers {
    /// That of ONNX.
    pub onnx: OnnxReader,
    /// That of MindIR.
    #[cfg(feature = "mindir")]
    pub mindir: MindirReader,
}

impl Readers {
    /// Readers with the built-in operators.
    pub fn standard() -> Self {
        Self {
            onnx: OnnxReader::standard(),
            #[cfg(feature = "mindir")]
            mindir: MindirReader::standard(),
        }
    }

    /// Reads the model at `path`, with its external data.
    pub fn read_file(&self, path: &Path) -> Result<Graph> {
        self.read(Source::File(path), &first_bytes(path))
            .map_err(|error| error.context(path.display()))
    }

    /// Reads a model from memory. If it has external data, that is beside `path`.
    pub fn read_bytes(&self, bytes: &[u8], path: Option<&Path>) -> Result<Graph> {
        self.read(Source::Bytes(bytes, path), bytes)
    }

    fn read(&self, source: Source<'_>, first_bytes: &[u8]) -> Result<Graph> {
        let read = || {
            #[cfg(feature = "mindir")]
            if MindirReader::recognizes(source.path(), first_bytes) {
                return self.mindir.read(source, first_bytes);
            }
            self.onnx.read(source)
        };
        read().map_err(|error| explain(error, first_bytes))
    }
}
