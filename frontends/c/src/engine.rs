//! The engine, and callbacks as its systems.

use std::ffi::c_char;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use stepwell::bevy_ecs::prelude::Single;
use stepwell::world::{LoopCount, TensorsMut};
use stepwell::{Engine, Stage, error};

use crate::callback::StepwellContext;
use crate::handle::{self, Opaque};
use crate::pointer;
use crate::status::{StepwellStatus, report};
use crate::step::{InStage, StepwellStepCallback, call_with_step};

/// Systems and operators, for the models that are loaded afterwards.
pub struct StepwellEngine(Mutex<Engine>);

impl Opaque for StepwellEngine {
    const NAME: &str = "the engine";
    const TAG: [u8; 8] = *b"swEngine";
}

impl StepwellEngine {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A stage of a step. Infer to Record fire when a plan changes, and Launch and Route for each
/// segment. The others fire once a step.
pub type StepwellStage = u32;
/// Checks and binds the inputs.
pub const STEPWELL_STAGE_PREPARE: StepwellStage = 0;
/// Infers shapes.
pub const STEPWELL_STAGE_INFER: StepwellStage = 1;
/// Resizes kernels.
pub const STEPWELL_STAGE_RESIZE: StepwellStage = 2;
/// Gives tensors their addresses.
pub const STEPWELL_STAGE_ALLOCATE: StepwellStage = 3;
/// Records tasks.
pub const STEPWELL_STAGE_RECORD: StepwellStage = 4;
/// Runs them.
pub const STEPWELL_STAGE_LAUNCH: StepwellStage = 5;
/// Finds the next segment.
pub const STEPWELL_STAGE_ROUTE: StepwellStage = 6;
/// Hands over the outputs.
pub const STEPWELL_STAGE_COLLECT: StepwellStage = 7;
/// Counts the step. Carried state is committed if this stage's systems succeed too.
pub const STEPWELL_STAGE_COUNT: StepwellStage = 8;

/// Makes an engine with the built-in operators.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_engine_new(engine: *mut *mut StepwellEngine) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { handle::create(engine, || Ok(StepwellEngine(Mutex::default()))) }
}

/// Frees an engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_engine_free(engine: *mut StepwellEngine) -> StepwellStatus {
    // SAFETY: the header's contract.
    unsafe { handle::free(engine, |_| Ok(())) }
}

/// Has `callback` run after the work of `stage`, in every session. Errors call it `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stepwell_engine_add_system(
    engine: *mut StepwellEngine,
    stage: StepwellStage,
    name: *const c_char,
    callback: StepwellStepCallback,
    context: StepwellContext,
) -> StepwellStatus {
    let context = Arc::new(context);
    report(|| {
        // SAFETY: the header's contract.
        let (engine, name) = unsafe { (handle::borrow(engine)?, pointer::text("the name", name)?) };
        let callback = callback.ok_or_else(|| error!(Invalid, "the callback is null"))?;
        let stage = Stage::ALL
            .get(stage as usize)
            .ok_or_else(|| error!(Invalid, "there is no stage {stage}"))?;
        let system = move |tensors: TensorsMut<'_, '_>,
                           mut count: Single<'_, '_, &mut LoopCount>| {
            call_with_step(callback, context.data, &mut InStage { tensors, count: &mut count })
        };
        engine.lock().add_named_system(name, *stage, system);
        Ok(())
    })
}
