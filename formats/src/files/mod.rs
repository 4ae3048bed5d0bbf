//! Tensor files: NumPy's `.npy` and `.npz`, `.safetensors`, and ONNX's `.pb`.

mod numpy;
mod safetensors;

use std::fs;
use std::io::Cursor;
use std::path::Path;

use stepwell_components::port::Form;
use stepwell_components::{DType, Error, Result, Tensor, TensorView, Value, bail};

use crate::impostors::{explain, first_bytes};

fn in_file(error: Error, path: &Path) -> Error {
    explain(error, &first_bytes(path)).context(path.display())
}

/// Reads every tensor of a file, whose extension tells its format. The one tensor of a `.npy`
/// file has an empty name.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let read = || match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("npy") => Ok(vec![(String::new(), numpy::read_array(fs::read(path)?)?)]),
        Some("npz") => numpy::read_archive(Cursor::new(fs::read(path)?)),
        Some("safetensors") => safetensors::read(&fs::read(path)?),
        #[cfg(feature = "onnx")]
        Some("pb") => Ok(vec![crate::onnx::read_tensor(fs::read(path)?, path)?]),
        _ => bail!(Format, "expected a .npy, .npz, .safetensors or .pb file"),
    };
    read().map_err(|error| in_file(error, path))
}

/// Reads a sequence or an optional of `form` from a `.pb` file. From any other, a sequence is all
/// the tensors, and an optional tensor is the first if there is one.
pub fn read_value(path: impl AsRef<Path>, form: Form) -> Result<Value> {
    let path = path.as_ref();
    #[cfg(feature = "onnx")]
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pb")) {
        let read = || crate::onnx::read_value(fs::read(path)?.into(), path, form);
        return read().map_err(|error| in_file(error, path));
    }
    let mut tensors = read_tensors(path)?.into_iter().map(|(_, tensor)| tensor);
    Ok(match form.is_sequence() {
        true => Value::Sequence(tensors.collect()),
        false => tensors.next().map_or(Value::Absent, Value::Tensor),
    })
}

/// Whether NumPy has `dtype`.
pub fn fits_npy(dtype: DType) -> bool {
    numpy::type_code(dtype).is_some()
}

/// Writes a `.npy` file.
pub fn write_npy(path: impl AsRef<Path>, tensor: TensorView<'_>) -> Result {
    let path = path.as_ref();
    let write = || {
        let mut bytes = Vec::new();
        numpy::write_array(&mut bytes, &tensor.to_tensor()?)?;
        Ok::<_, Error>(fs::write(path, bytes)?)
    };
    write().map_err(|error| error.context(path.display()))
}

/// Writes a `.safetensors` file. One that exists is replaced only once the new one is whole.
pub fn write_safetensors(path: impl AsRef<Path>, tensors: &[(&str, &Tensor)]) -> Result {
    safetensors::write(path.as_ref(), tensors)
        .map_err(|error| error.context(path.as_ref().display()))
}

/// Reads a `.safetensors` file, whatever its extension.
pub fn read_safetensors(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    let read = || safetensors::read(&fs::read(&path)?);
    read().map_err(|error| in_file(error, path.as_ref()))
}
