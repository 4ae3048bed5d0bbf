//! Where a command's input tensors come from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use stepwell::files::{read_tensors, read_value};
use stepwell::{
    DType, Dim, Error, Form, Model, Port, Result, Tensor, TensorView, Value, bail, bf16, ensure,
    error, f16,
};

use crate::options::split_at_port;

/// Tensors with the names of the inputs that they are for.
pub(crate) type Named = Vec<(String, Tensor)>;

#[derive(Args)]
#[command(next_help_heading = "Inputs")]
pub(crate) struct InputOptions {
    /// An input from a .npy, .npz, .safetensors or .pb file. Without a name, the file's own count
    #[arg(long, value_name = "[NAME=]FILE")]
    input: Vec<String>,
    /// A folder of input_N files, in the model's order. Steps take turns over several folders
    #[arg(long, value_name = "DIR")]
    inputs: Vec<PathBuf>,
    /// The size of a named dimension, for the seeded inputs that are used when none is given
    #[arg(long, value_name = "NAME=N", value_parser = dimension)]
    #[arg(conflicts_with_all = ["input", "inputs"])]
    dim: Vec<(String, usize)>,
}

fn dimension(text: &str) -> Result<(String, usize), &'static str> {
    let parsed =
        text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parsed.ok_or("expected NAME=N")
}

impl InputOptions {
    /// Whether the user has said anything about the inputs.
    pub(crate) fn is_given(&self) -> bool {
        !(self.input.is_empty() && self.inputs.is_empty() && self.dim.is_empty())
    }

    /// One set of inputs or more. Seeded ones leave out those that are `carried`.
    pub(crate) fn read(&self, model: &Model, carried: &[&str]) -> Result<Vec<Named>> {
        let ports = model.inputs();
        if self.input.is_empty() && self.inputs.is_empty() {
            return Ok(vec![self.seeded(ports, carried)?]);
        }
        let mut named = Named::new();
        for argument in &self.input {
            named.extend(read_argument(argument, model)?);
        }
        let with_folder = |folder: &PathBuf| {
            let mut tensors = read_folder(folder, ports)?;
            ensure!(
                !tensors.is_empty() || ports.is_empty(),
                Invalid,
                "{}: it has no input_N file",
                folder.display()
            );
            tensors.retain(|(name, _)| named.iter().all(|(other, _)| other != name));
            Ok([tensors, named.clone()].concat())
        };
        if self.inputs.is_empty() {
            Ok(vec![named])
        } else {
            self.inputs.iter().map(with_folder).collect()
        }
    }

    fn seeded(&self, ports: &[Port], carried: &[&str]) -> Result<Named> {
        for (name, _) in &self.dim {
            let is_used = ports
                .iter()
                .flat_map(|port| port.dims.iter().flatten())
                .any(|dim| *dim == Dim::from(&name[..]));
            ensure!(is_used, Invalid, "no input has a dimension called '{name}'");
        }
        let mut random = fastrand::Rng::with_seed(0);
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => *size,
            _ => self
                .dim
                .iter()
                .rfind(|(name, _)| *dim == Dim::from(&name[..]))
                .map_or(1, |&(_, size)| size),
        };
        let mut tensors = Named::new();
        for port in ports.iter().filter(|port| !carried.contains(&&*port.name)) {
            let shape: Vec<usize> = port.dims.iter().flatten().map(size).collect();
            eprintln!(
                "no inputs given: using seeded values for '{}', {} {shape:?}",
                port.name, port.dtype
            );
            let tensor = random_tensor(port.dtype, &shape, &mut random)?;
            let value = if port.form.is_sequence() { vec![tensor].into() } else { tensor.into() };
            tensors.extend(split(port, &value)?);
        }
        Ok(tensors)
    }
}

/// Floats are between -1 and 1. Integers are 0 or 1, which suits masks and most indices.
fn random_tensor(dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(dtype, shape)?;
    for element in tensor.bytes_mut().chunks_exact_mut(dtype.size()) {
        let value = 2.0 * random.f32() - 1.0;
        match dtype {
            DType::F32 => element.copy_from_slice(&value.to_le_bytes()),
            DType::F64 => element.copy_from_slice(&f64::from(value).to_le_bytes()),
            DType::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            DType::BF16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            _ => element[0] = u8::from(value > 0.0),
        }
    }
    Ok(tensor)
}

/// Reads `NAME=FILE`, or a `FILE` whose tensors have the names of inputs or weights.
fn read_argument(argument: &str, model: &Model) -> Result<Named> {
    let (ports, weights) = (model.inputs(), model.weights().iter().map(|weight| &weight.port));
    let named: Vec<Port> = ports.iter().chain(weights).cloned().collect();
    if let Some((name, file)) = split_at_port(argument, &named) {
        let port = named.iter().find(|port| *port.name == *name);
        return match port {
            Some(port) => split(port, &read_port(Path::new(file), port)?),
            None => Ok(vec![(name.to_owned(), read_one(Path::new(file), name)?)]),
        };
    }
    let names = || ports.iter().map(|port| &*port.name).collect::<Vec<_>>().join(", ");
    if let Some((name, _)) = argument.split_once('=').filter(|_| !Path::new(argument).exists()) {
        bail!(Invalid, "the model has no input '{name}'; it has: {}", names());
    }
    match (read_tensors(argument)?, ports) {
        (mut tensors, [port]) if tensors.len() == 1 => {
            Ok(vec![(port.name.to_string(), tensors.remove(0).1)])
        }
        (tensors, _) if tensors.iter().all(|(name, _)| !name.is_empty()) => Ok(tensors),
        _ => bail!(
            Invalid,
            "say which input '{argument}' is for, as NAME={argument}; there are: {}",
            names()
        ),
    }
}

fn read_port(path: &Path, port: &Port) -> Result<Value> {
    match port.form {
        Form::Tensor => read_one(path, &port.name).map(Value::Tensor),
        form => read_value(path, form),
    }
}

/// The tensors that give `value` to `port`.
fn split(port: &Port, value: &Value) -> Result<Named> {
    Ok(port.split(value)?.into_iter().map(|(name, tensor)| (name.to_string(), tensor)).collect())
}

/// The only tensor of a file, or the one called `name`.
fn read_one(path: &Path, name: &str) -> Result<Tensor> {
    let mut tensors = read_tensors(path)?;
    let position =
        if tensors.len() == 1 { Some(0) } else { tensors.iter().position(|(own, _)| own == name) };
    let position = position.ok_or_else(|| {
        error!(
            Invalid,
            "{}: none of its {} tensors is called '{name}'",
            path.display(),
            tensors.len()
        )
    })?;
    Ok(tensors.swap_remove(position).1)
}

/// The entries of `folder` called `<prefix>_N`, with any extension, by their number.
pub(crate) fn numbered(folder: &Path, prefix: &str) -> Result<BTreeMap<usize, PathBuf>> {
    let mut found = BTreeMap::new();
    for entry in folder.read_dir().map_err(|error| Error::from(error).context(folder.display()))? {
        let path = entry?.path();
        let number = path
            .file_stem()
            .and_then(|stem| stem.to_str()?.strip_prefix(prefix)?.strip_prefix('_')?.parse().ok());
        if let Some(other) = number.and_then(|number| found.insert(number, path.clone())) {
            bail!(Invalid, "both {} and {} have that number", other.display(), path.display());
        }
    }
    Ok(found)
}

/// Reads the `<prefix>_N` files of `folder` as the values of `ports`.
pub(crate) fn read_numbered<'a>(
    folder: &Path,
    prefix: &str,
    ports: &'a [Port],
) -> Result<Vec<(&'a Port, Value)>> {
    let read = |(number, path): (usize, PathBuf)| {
        let port = ports.get(number).ok_or_else(|| {
            error!(Invalid, "{}: the model has {} {prefix}s", path.display(), ports.len())
        })?;
        Ok((port, read_port(&path, port)?))
    };
    numbered(folder, prefix)?.into_iter().map(read).collect()
}

/// Reads the `input_N` files of `folder`.
pub(crate) fn read_folder(folder: &Path, ports: &[Port]) -> Result<Named> {
    let values = read_numbered(folder, "input", ports)?;
    Ok(values.iter().map(|(port, value)| split(port, value)).collect::<Result<Vec<_>>>()?.concat())
}

/// Borrows a set of inputs for a step. Those that are `carried` only start the first.
pub(crate) fn views<'a>(
    set: &'a Named,
    carried: &'a [&str],
    is_first: bool,
) -> impl Iterator<Item = (&'a str, TensorView<'a>)> {
    set.iter()
        .filter(move |(name, _)| is_first || !carried.contains(&&name[..]))
        .map(|(name, tensor)| (&name[..], tensor.view()))
}
