// Stepwell's C interface. cbindgen writes this file; docs/c.md says how.
//
// - A function returns STEPWELL_STATUS_OK or a failure, whose message stepwell_last_error() has.
// - A null pointer is an error unless it is said to be allowed, and so is a handle of another type.
//   Any other pointer must be valid for the call, and a string is UTF-8 that ends in a zero.
// - Each handle is freed by its own function, in any order. Freeing NULL does nothing.
// - Any thread may use a handle. A session serves one call at a time, and refuses a second.
// - A callback returns 0, or anything else to fail the step. It must not unwind or jump out.

#ifndef STEPWELL_H
#define STEPWELL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The most axes that a tensor may have.
#define STEPWELL_MAX_RANK 32

// How a call ended.
typedef enum StepwellStatus {
  // It succeeded.
  STEPWELL_STATUS_OK = 0,
  // A model or a state file is malformed.
  STEPWELL_STATUS_FORMAT = 1,
  // The request is valid, but Stepwell does not implement it.
  STEPWELL_STATUS_UNSUPPORTED = 2,
  // An argument, name, type, shape or value does not fit where it is used.
  STEPWELL_STATUS_INVALID = 3,
  // A file could not be read or written.
  STEPWELL_STATUS_IO = 4,
  // An allocation failed or would pass the memory limit.
  STEPWELL_STATUS_OUT_OF_MEMORY = 5,
  // A device is unknown, unavailable or failed.
  STEPWELL_STATUS_DEVICE = 6,
  // A callback failed.
  STEPWELL_STATUS_CALLBACK = 7,
  // The step was cancelled.
  STEPWELL_STATUS_CANCELLED = 8,
  // The step passed its timeout.
  STEPWELL_STATUS_TIMED_OUT = 9,
  // Stepwell has a fault. The session can still be used.
  STEPWELL_STATUS_INTERNAL = 10,
} StepwellStatus;

// Systems and operators, for the models that are loaded afterwards.
typedef struct StepwellEngine StepwellEngine;

// A graph and its weights, which all of its sessions share.
typedef struct StepwellModel StepwellModel;

// The memory, plans and state of one stream of calls. A step that fails leaves it as it was.
typedef struct StepwellSession StepwellSession;

// The running step. It is valid during the callback that is given it, on that thread.
typedef struct StepwellStep StepwellStep;

// A stage of a step. Infer to Record fire when a plan changes, and Launch and Route for each
// segment. The others fire once a step.
typedef uint32_t StepwellStage;

// A system, or what answers each of many steps.
typedef int (*StepwellStepCallback)(void *data, struct StepwellStep *step);

// Your data for the callbacks that an engine keeps.
typedef struct StepwellContext {
  // What each callback is given. Sessions on several threads may use it at once.
  void *data;
  // Unless it is NULL, this is called on `data` when nothing can call back any more, which is
  // at once if the function that took the context failed.
  void (*release)(void *data);
} StepwellContext;

// An element type: the number that ONNX gives it. The common ones are named here, and ONNX's
// narrower ones take a byte an element.
typedef uint32_t StepwellType;

// The declaration of an input or an output.
typedef struct StepwellPort {
  // Its name.
  const char *name;
  // Its element type.
  StepwellType dtype;
  // The number of axes, or -1 if any will do.
  int64_t rank;
  // The size of each axis, or -1 where any will do.
  const int64_t *shape;
} StepwellPort;

// A tensor that someone else owns.
typedef struct StepwellTensor {
  // Its name. Stepwell sets it only in attributes.
  const char *name;
  // Its element type.
  StepwellType dtype;
  // The number of axes.
  size_t rank;
  // The size of each axis.
  const size_t *shape;
  // The stride of each axis in elements, or NULL if it is dense and row-major.
  const size_t *strides;
  // The first element, aligned for its type.
  const void *data;
  // The bytes at `data`.
  size_t bytes;
} StepwellTensor;

// One node of an operator, during a callback.
typedef struct StepwellNode {
  // Its attributes: integers as I64, floats as F32, and a string as U8 with its final zero.
  const struct StepwellTensor *attributes;
  // How many there are.
  size_t attribute_count;
  // Its inputs, dense. They have no data while shapes are inferred.
  const struct StepwellTensor *inputs;
  // How many there are.
  size_t input_count;
} StepwellNode;

// A shape that an operator infers.
typedef struct StepwellShape {
  // The number of axes.
  size_t rank;
  // The size of each.
  size_t sizes[STEPWELL_MAX_RANK];
} StepwellShape;

// Fills in the shape of each output.
typedef int (*StepwellInferCallback)(void *data,
                                     const struct StepwellNode *node,
                                     struct StepwellShape *shapes);

// An output that is asked for, and where it then is.
typedef struct StepwellOutput {
  // The name of an output or a pinned tensor.
  const char *name;
  // The element type of `buffer`.
  StepwellType dtype;
  // Memory to write it to, densely. If it is NULL, the session's own is used.
  void *buffer;
  // The bytes at `buffer`.
  size_t capacity;
  // The result, which Stepwell sets. Its shape, and its data unless that is in `buffer`, are
  // valid until the session is next used.
  struct StepwellTensor tensor;
} StepwellOutput;

// Fills the buffer of each output, whose `tensor` has its shape.
typedef int (*StepwellComputeCallback)(void *data,
                                       const struct StepwellNode *node,
                                       const struct StepwellOutput *outputs);

// An operator whose outputs depend only on its inputs and attributes.
typedef struct StepwellOperator {
  // Its ONNX domain.
  const char *domain;
  // Its name.
  const char *name;
  // The type of each output.
  const StepwellType *output_types;
  // How many there are.
  size_t output_count;
  // The shape rule. If it is NULL, each output has the shape of the first input.
  StepwellInferCallback infer;
  // The kernel.
  StepwellComputeCallback compute;
} StepwellOperator;

// How a session runs. Zero is each field's default.
typedef struct StepwellOptions {
  // The device, such as "cpu".
  const char *device;
  // The most threads that a step uses, the caller's included. The default is one a core.
  size_t threads;
  // The most bytes of tensors, not counting weights.
  size_t memory_limit;
  // The longest that a call may run, in milliseconds.
  uint64_t timeout_ms;
  // The seed of random operators. The default differs for each session.
  uint64_t seed;
  // Unless this is 0, constants are not folded and operators not fused.
  uint8_t no_optimize;
} StepwellOptions;

// Checks and binds the inputs.
#define STEPWELL_STAGE_PREPARE 0

// Infers shapes.
#define STEPWELL_STAGE_INFER 1

// Resizes kernels.
#define STEPWELL_STAGE_RESIZE 2

// Gives tensors their addresses.
#define STEPWELL_STAGE_ALLOCATE 3

// Records tasks.
#define STEPWELL_STAGE_RECORD 4

// Runs them.
#define STEPWELL_STAGE_LAUNCH 5

// Finds the next segment.
#define STEPWELL_STAGE_ROUTE 6

// Hands over the outputs.
#define STEPWELL_STAGE_COLLECT 7

// Counts the step. Carried state is committed if this stage's systems succeed too.
#define STEPWELL_STAGE_COUNT 8

// `float`
#define STEPWELL_F32 1

// `uint8_t`
#define STEPWELL_U8 2

// `int8_t`
#define STEPWELL_I8 3

// `uint16_t`
#define STEPWELL_U16 4

// `int16_t`
#define STEPWELL_I16 5

// `int32_t`
#define STEPWELL_I32 6

// `int64_t`
#define STEPWELL_I64 7

// `bool`
#define STEPWELL_BOOL 9

// IEEE half precision
#define STEPWELL_F16 10

// `double`
#define STEPWELL_F64 11

// `uint32_t`
#define STEPWELL_U32 12

// `uint64_t`
#define STEPWELL_U64 13

// bfloat16
#define STEPWELL_BF16 16

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Says why a callback fails, and returns 1: `return stepwell_fail("too large");`. Without this,
// the reason is the callback's last failed call of Stepwell.
int stepwell_fail(const char *message);

// Makes an engine with the built-in operators.
enum StepwellStatus stepwell_engine_new(struct StepwellEngine **engine);

// Frees an engine.
enum StepwellStatus stepwell_engine_free(struct StepwellEngine *engine);

// Has `callback` run after the work of `stage`, in every session. Errors call it `name`.
enum StepwellStatus stepwell_engine_add_system(struct StepwellEngine *engine,
                                               StepwellStage stage,
                                               const char *name,
                                               StepwellStepCallback callback,
                                               struct StepwellContext context);

// Reads an ONNX or MindIR file, with its external data.
enum StepwellStatus stepwell_model_load(const struct StepwellEngine *engine,
                                        const char *path,
                                        struct StepwellModel **model);

// Reads a model from memory, which is not needed afterwards.
enum StepwellStatus stepwell_model_load_bytes(const struct StepwellEngine *engine,
                                              const void *data,
                                              size_t bytes,
                                              struct StepwellModel **model);

// Frees a model. Its sessions go on working.
enum StepwellStatus stepwell_model_free(struct StepwellModel *model);

// Lists the inputs. The list is valid until the model is freed.
enum StepwellStatus stepwell_model_inputs(const struct StepwellModel *model,
                                          const struct StepwellPort **ports,
                                          size_t *count);

// Lists the outputs likewise.
enum StepwellStatus stepwell_model_outputs(const struct StepwellModel *model,
                                           const struct StepwellPort **ports,
                                           size_t *count);

// Has the ONNX reader run nodes of this operator with its callbacks, in place of any built-in one.
enum StepwellStatus stepwell_engine_add_operator(struct StepwellEngine *engine,
                                                 const struct StepwellOperator *definition,
                                                 struct StepwellContext context);

// Opens a session. `options` may be NULL.
enum StepwellStatus stepwell_session_new(const struct StepwellModel *model,
                                         const struct StepwellOptions *options,
                                         struct StepwellSession **session);

// Frees a session, unless a call is using it.
enum StepwellStatus stepwell_session_free(struct StepwellSession *session);

// Runs one step. The inputs are read where they lie, except that one in the session's own memory
// is copied first. A buffer may not overlap an input or another buffer, and holds arbitrary
// values if the step fails.
enum StepwellStatus stepwell_session_run(struct StepwellSession *session,
                                         const struct StepwellTensor *inputs,
                                         size_t input_count,
                                         struct StepwellOutput *outputs,
                                         size_t output_count);

// Runs up to `count` steps, starting on copies of `inputs`. After each, `respond` can read its
// outputs, write the inputs that change, and stop.
enum StepwellStatus stepwell_session_run_steps(struct StepwellSession *session,
                                               uint64_t count,
                                               const struct StepwellTensor *inputs,
                                               size_t input_count,
                                               StepwellStepCallback respond,
                                               void *data);

// Feeds `output` back as `input` from each step to the next, without a copy. The state starts as
// zeros, and giving the input to a step replaces it.
enum StepwellStatus stepwell_session_carry(struct StepwellSession *session,
                                           const char *output,
                                           const char *input);

// As `stepwell_session_carry` for the next step, after which the input keeps that value.
enum StepwellStatus stepwell_session_carry_once(struct StepwellSession *session,
                                                const char *output,
                                                const char *input);

// Forgets carried state, and gives trained weights their first values again.
enum StepwellStatus stepwell_session_reset_state(struct StepwellSession *session);

// Writes carried state and trained weights to a safetensors file, replacing it only when whole.
enum StepwellStatus stepwell_session_save_state(struct StepwellSession *session, const char *path);

// Replaces them by what was saved. If the file does not fit, they stay as they were.
enum StepwellStatus stepwell_session_restore_state(struct StepwellSession *session,
                                                   const char *path);

// Lets the intermediate tensor called `name` be asked for like an output, without a buffer.
enum StepwellStatus stepwell_session_pin(struct StepwellSession *session, const char *name);

// Gives back the memory that steps have used. Carried state stays.
enum StepwellStatus stepwell_session_trim(struct StepwellSession *session);

// Fails the running step between two kernels, and every later one until
// `stepwell_session_resume`. This may be called while another thread uses the session.
enum StepwellStatus stepwell_session_cancel(const struct StepwellSession *session);

// Lets steps run again.
enum StepwellStatus stepwell_session_resume(const struct StepwellSession *session);

// The message of the last failure on this thread. It is valid until the next one.
const char *stepwell_last_error(void);

// The library's version, such as "0.1.0".
const char *stepwell_version(void);

// Shows an output or a pinned tensor, or in a system also an input, until the callback returns.
enum StepwellStatus stepwell_step_read(const struct StepwellStep *step,
                                       const char *name,
                                       struct StepwellTensor *tensor);

// In a system, overwrites the output or pinned tensor of this name, type and shape. Between
// steps, copies the tensor to be that input from the next step on.
enum StepwellStatus stepwell_step_write(struct StepwellStep *step,
                                        const struct StepwellTensor *tensor);

// Gives the number of steps that this call has finished.
enum StepwellStatus stepwell_step_count(const struct StepwellStep *step, uint64_t *count);

// Makes this step the last of its call.
enum StepwellStatus stepwell_step_stop(struct StepwellStep *step);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* STEPWELL_H */
