//! Names what a download often leaves in place of the file that was wanted.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use stepwell_components::{Error, ErrorKind, error};

/// The first bytes of a file, if it is one that can be read again.
pub(crate) fn first_bytes(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    if path.is_file() {
        // Whoever reads the whole file reports why it cannot be.
        let _ = File::open(path).and_then(|file| file.take(256).read_to_end(&mut bytes));
    }
    bytes
}

/// `error`, or a plainer one if the malformed file that starts with `bytes` is something else.
pub(crate) fn explain(error: Error, bytes: &[u8]) -> Error {
    let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes).trim_ascii_start();
    let starts = |prefix: &[u8]| {
        text.get(..prefix.len()).is_some_and(|own| own.eq_ignore_ascii_case(prefix))
    };
    match error.kind() {
        ErrorKind::Format if starts(b"version https://git-lfs") => {
            error!(Format, "it is a Git LFS pointer, not the file itself: run `git lfs pull`")
        }
        ErrorKind::Format if starts(b"<!doctype html") || starts(b"<html") => {
            error!(Format, "it is a web page, not the file itself: download the raw file")
        }
        _ => error,
    }
}
