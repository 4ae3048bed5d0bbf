//! Reads bytes as each kind of tensor file, and as a dump's configuration.
#![no_main]

use std::sync::LazyLock;

use stepwell::files;
use stepwell::observe::Dump;
use tempfile::TempDir;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    let mut path = FOLDER.path().join("file.json");
    std::fs::write(&path, bytes).unwrap();
    _ = Dump::from_config(&path);
    for extension in ["npy", "npz", "safetensors", "pb"] {
        std::fs::rename(&path, path.with_extension(extension)).unwrap();
        path.set_extension(extension);
        for (_, tensor) in files::read_tensors(&path).into_iter().flatten() {
            assert_eq!(
                tensor.view().to_f64().unwrap().len(),
                tensor.shape().iter().product::<usize>()
            );
        }
    }
});
