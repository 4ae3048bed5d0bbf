//! Weights that are kept in a file beside their model.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use stepwell_components::{Buffer, Error, Result, ensure, error};

use crate::impostors::{explain, first_bytes};

/// Reads `bytes` at `offset` of the file that the model at `owner` calls `location`. They are
/// copied, not mapped: a mapped file that is later cut short would kill the host.
pub(crate) fn read(
    owner: Option<&Path>,
    location: &str,
    offset: u64,
    bytes: u64,
) -> Result<Buffer> {
    let owner = owner.ok_or_else(|| {
        error!(Format, "its data is in '{location}', so the model must be loaded from its path")
    })?;
    let read = || {
        let mut file = File::open(locate(location, owner)?)?;
        let size = file.metadata()?.len();
        ensure!(
            offset.saturating_add(bytes) <= size,
            Format,
            "it has {size} bytes, too few for {bytes} at {offset}"
        );
        let mut data = Buffer::lasting(bytes as usize)?;
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut data)?;
        Ok(data)
    };
    let explain = |error| match locate(location, owner) {
        Ok(path) => explain(error, &first_bytes(&path)),
        Err(_) => error,
    };
    read()
        .map_err(|error: Error| explain(error).context(format_args!("external data '{location}'")))
}

/// Finds external data, which must be a file under the model's folder. Hugging Face's cache links
/// both files into one store, so the folder that the model really is in counts too.
fn locate(location: &str, model: &Path) -> Result<PathBuf> {
    let stays_inside = Path::new(location)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(stays_inside, Format, "it is outside the model's folder");
    let folder = std::path::absolute(model)?.with_file_name("");
    let (path, real_folder) =
        (folder.join(location).canonicalize()?, model.canonicalize()?.with_file_name(""));
    let is_inside = path.starts_with(folder.canonicalize()?) || path.starts_with(real_folder);
    ensure!(is_inside, Format, "it links to outside the model's folder");
    ensure!(path.is_file(), Format, "it is not a file");
    Ok(path)
}
