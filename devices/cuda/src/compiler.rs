//! Turns kernels into machine code with NVRTC, once a machine.
#![expect(unsafe_code, reason = "calls NVRTC")]

use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::{Path, PathBuf};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};
use stepwell_components::{Result, ensure, error};

use crate::driver::{Status, output};
use crate::source::Variant;

impl Status for sys::nvrtcResult {
    fn check(self) -> Result {
        self.result().map_err(|_| error!(Device, "NVRTC reports {self:?}"))
    }
}

pub(crate) struct Compiler {
    options: Vec<String>,
    version: (i32, i32),
    cache: Option<PathBuf>,
}

impl Compiler {
    /// The folder of compiled kernels: `STEPWELL_CACHE`, or one in the user's cache.
    pub(crate) fn usual_cache() -> Option<PathBuf> {
        let chosen = std::env::var_os("STEPWELL_CACHE").filter(|folder| !folder.is_empty());
        Some(chosen.map(PathBuf::from).or(Some(dirs::cache_dir()?.join("stepwell")))?.join("cuda"))
    }

    pub(crate) fn new(architecture: u32, cache: Option<PathBuf>) -> Result<Self> {
        let mut version = (0, 0);
        // SAFETY: loading the library has no precondition, and the call only writes its results.
        unsafe {
            ensure!(
                sys::is_culib_present(),
                Device,
                "NVRTC (libnvrtc.so.13, in the wheel nvidia-cuda-nvrtc) is not on the library path"
            );
            sys::nvrtcVersion(&raw mut version.0, &raw mut version.1).check()?;
        }
        let options =
            vec![format!("-arch=sm_{architecture}"), "-std=c++17".into(), "-default-device".into()];
        Ok(Self { options, version, cache })
    }

    /// The machine code of each of `variants`, from as many threads as there are cores.
    pub(crate) fn compile_all(&self, variants: &[Variant]) -> Result<Vec<Vec<u8>>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let compile = |share: &[Variant]| -> Result<Vec<_>> {
            share.iter().map(|&variant| self.compile(variant)).collect()
        };
        std::thread::scope(|scope| {
            let start =
                |share| std::thread::Builder::new().spawn_scoped(scope, move || compile(share));
            let threads: Vec<_> =
                variants.chunks(variants.len().div_ceil(cores).max(1)).map(start).collect();
            let mut images = Vec::new();
            for thread in threads {
                images.extend(thread?.join().map_err(|_| error!(Panic, "the compiler panicked"))??);
            }
            Ok(images)
        })
    }

    fn compile(&self, variant: Variant) -> Result<Vec<u8>> {
        let text = variant.text();
        let digest = Sha256::digest(format!("{:?} {:?} {text}", self.version, self.options));
        let name: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
        let path = self.cache.as_ref().map(|folder| folder.join(format!("{name}.kernel")));
        if let Some(image) = path.as_deref().and_then(read_cached) {
            return Ok(image);
        }
        let image = self.translate(&CString::new(text).expect("kernels hold no zero byte"))?;
        // Without a cache, the next process only has to compile it again.
        let _ = path.map(|path| write_cached(&path, &image));
        Ok(image)
    }

    fn translate(&self, text: &CStr) -> Result<Vec<u8>> {
        let failed = |error: result::NvrtcError| error!(Device, "NVRTC reports {:?}", error.0);
        let program = result::create_program(text, None).map_err(failed)?;
        // SAFETY: the program is live until the last line, and the image has the size that it asks.
        unsafe {
            let translate = || {
                if let Err(error) = result::compile_program(program, &self.options) {
                    let log = result::get_program_log(program).map_err(failed)?;
                    let mut error = failed(error);
                    error.add_note(CStr::from_ptr(log.as_ptr()).to_string_lossy());
                    return Err(error);
                }
                let mut image = vec![0u8; output(|to| sys::nvrtcGetCUBINSize(program, to))?];
                sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).check()?;
                Ok(image)
            };
            let image = translate();
            result::destroy_program(program).map_err(failed).and(image)
        }
    }
}

/// A file is the digest of an image and then the image, since the driver trusts what it is given.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (digest, image) = file.split_at_checked(Sha256::output_size())?;
    (*digest == Sha256::digest(image)[..]).then(|| image.to_vec())
}

fn write_cached(path: &Path, image: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&Sha256::digest(image)[..], image].concat())?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_a_kernel_once_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let compiler = Compiler::new(90, Some(folder.path().into())).unwrap();
        let source = Source::new(&["struct Args { int* x; };\nKERNEL(32) { *args.x = 1; }"]);
        let compile = || compiler.compile(Variant { source, rank: Variant::RANK }).unwrap();
        let image = compile();
        let path = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();

        write_cached(&path, b"taken from the file").unwrap();
        assert_eq!(compile(), b"taken from the file");
        let whole = std::fs::read(&path).unwrap();
        std::fs::write(&path, &whole[..whole.len() - 1]).unwrap();
        assert_eq!(compile(), image);
    }
}
