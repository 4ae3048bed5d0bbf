//! The header that is checked in is the one that `cbindgen` writes.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let (mut expected, path) = (Vec::new(), folder.join("include/stepwell.h"));
    bindings.generate().unwrap().write(&mut expected);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &expected).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == expected, "run this test with UPDATE_DOCS=1");
}
