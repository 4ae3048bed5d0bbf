//! Loading models, and listing their inputs and outputs.

use std::ffi::{CString, c_char, c_void};

use stepwell::{Dim, Engine, Model, Port, Result};

use crate::engine::StepwellEngine;
use crate::handle::{self, Opaque};
use crate::pointer;
use crate::status::{StepwellStatus, c_string, report};
use crate::tensor::{StepwellType, type_code};

/// A graph and its weights, which all of its sessions share.
pub struct StepwellModel {
    pub(crate) model: Model,
    inputs: PortList,
    outputs: PortList,
}

impl Opaque for StepwellModel {
    const NAME: &str = "the model";
    const TAG: [u8; 8] = *b"swModel\0";
}

/// The declaration of an input or an output.
#[repr(C)]
pub struct StepwellPort {
    /// Its name.
    pub name: *const c_char,
    /// Its element type.
    pub dtype: StepwellType,
    /// The number of axes, or -1 if any will do.
    pub rank: i64,
    /// The size of each axis, or -1 where any will do.
    pub shape: *const i64,
}

/// Ports, and what they point to.
struct PortList {
    ports: Vec<StepwellPort>,
    _storage: Vec<(CString, Vec<i64>)>,
}

impl PortList {
    fn new(ports: &[Port]) -> Self {
        let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size as i64 } else { -1 };
        let store =
            |port: &Port| (c_string(&port.name), port.dims.iter().flatten().map(size).collect());
        let storage: Vec<(_, Vec<_>)> = ports.iter().map(store).collect();
        let ports = ports.iter().zip(&storage).map(|(port, (name, shape))| StepwellPort {
            name: name.as_ptr(),
            dtype: type_code(port.dtype),
            rank: port.dims.as_ref().map_or(-1, |dims| dims.len() as i64),
            shape: shape.as_ptr(),
        });
        Self { ports: ports.collect(), _storage: storage }
    }

    /// # Safety
    /// As for [`pointer::result`].
    unsafe fn show(&self, ports: *mut *const StepwellPort, count: *mut usize) -> Result {
        // SAFETY: the caller promises it.
        unsafe {
            pointer::result("the place for the ports", ports)?.write(self.ports.as_ptr());
            pointer::result("the place for the count", count)?.write(self.ports.len());
        }
        Ok(())
    }
}

/// # Safety
/// As for [`handle::borrow`].
unsafe fn load(
    engine: *const StepwellEngine,
    read: impl FnOnce(&Engine) -> Result<Model>,
) -> Result<StepwellModel> {
    // SAFETY: the caller promises it.
    let engine = unsafe { handle::borrow(engine) }?.lock().clone();
    let model = read(&engine)?;
    let (inputs, outputs) = (PortList::new(model.inputs()), PortList::new(model.outputs()));
    Ok(StepwellModel { model, inputs, outputs })
}

/// Reads an ONNX or MindIR file, with its external data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_model_load(
    engine: *const StepwellEngine,
    path: *const c_char,
    model: *mut *mut StepwellModel,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe {
        handle::create(model, || {
            load(engine, |engine| engine.load(pointer::text("the path", path)?))
        })
    }
}

/// Reads a model from memory, which is not needed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_model_load_bytes(
    engine: *const StepwellEngine,
    data: *const c_void,
    bytes: usize,
    model: *mut *mut StepwellModel,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe {
        let read =
            |engine: &Engine| engine.load_bytes(pointer::slice("the data", data.cast(), bytes)?);
        handle::create(model, || load(engine, read))
    }
}

/// Frees a model. Its sessions go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_model_free(model: *mut StepwellModel) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { handle::free(model, |_| Ok(())) }
}

/// Lists the inputs. The list is valid until the model is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_model_inputs(
    model: *const StepwellModel,
    ports: *mut *const StepwellPort,
    count: *mut usize,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe { handle::borrow(model)?.inputs.show(ports, count) })
}

/// Lists the outputs likewise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_model_outputs(
    model: *const StepwellModel,
    ports: *mut *const StepwellPort,
    count: *mut usize,
) -> StepwellStatus {
    // SAFETY: the header's contract.
    report(|| unsafe { handle::borrow(model)?.outputs.show(ports, count) })
}
