//! Reading models from files and from memory.

use std::path::Path;
use std::sync::Arc;

use stepwell_components::Result;
#[cfg(feature = "mindir")]
use stepwell_formats::mindir::MindirReader;
use stepwell_formats::onnx::OnnxReader;

use crate::{Engine, Model};

impl Engine {
    /// The ONNX reader, to add operators to.
    pub fn onnx(&mut self) -> &mut OnnxReader {
        &mut Arc::make_mut(&mut self.readers).onnx
    }

    /// The MindIR reader, to add primitives to.
    #[cfg(feature = "mindir")]
    pub fn mindir(&mut self) -> &mut MindirReader {
        &mut Arc::make_mut(&mut self.readers).mindir
    }

    /// Reads an ONNX or MindIR model, with its external data.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Model> {
        Ok(self.model(self.readers.read_file(path.as_ref())?))
    }

    /// Reads one that has no external data from memory.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Model> {
        Ok(self.model(self.readers.read_bytes(bytes, None)?))
    }

    /// Reads one from memory as if it were the file at `path`, beside which is its external data.
    pub fn load_bytes_from(&self, bytes: &[u8], path: impl AsRef<Path>) -> Result<Model> {
        Ok(self.model(self.readers.read_bytes(bytes, Some(path.as_ref()))?))
    }
}
