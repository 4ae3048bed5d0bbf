// Times whole calls of Stepwell and of ONNX Runtime from C, for calls.py.
//
// Each runtime has its tensors described once, outside the timing, and one thread.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stepwell.h>
#include <time.h>

enum { MOST_PORTS = 8 };

typedef struct {
    const char *model;
    const StepwellTensor *inputs;
    size_t input_count;
    const char *const *outputs;
    size_t output_count;
    // Receives the nanoseconds of each call.
    int64_t *times;
    size_t calls;
} Trial;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

#define TIME_CALLS(trial, call)                             \
    for (size_t number = 0; number < trial->calls; number++) { \
        int64_t start = now();                              \
        call;                                               \
        trial->times[number] = now() - start;               \
    }

static void check_stepwell(StepwellStatus status) {
    if (status) exit(fprintf(stderr, "%s\n", stepwell_last_error()));
}

void time_stepwell(const Trial *trial) {
    StepwellEngine *engine;
    StepwellModel *model;
    StepwellSession *session;
    check_stepwell(stepwell_engine_new(&engine));
    check_stepwell(stepwell_model_load(engine, trial->model, &model));
    check_stepwell(stepwell_session_new(model, &(StepwellOptions){.threads = 1}, &session));
    StepwellOutput outputs[MOST_PORTS] = {0};
    for (size_t index = 0; index < trial->output_count; index++) {
        outputs[index].name = trial->outputs[index];
    }
    TIME_CALLS(trial, check_stepwell(stepwell_session_run(
        session, trial->inputs, trial->input_count, outputs, trial->output_count)))
    stepwell_session_free(session);
    stepwell_model_free(model);
    stepwell_engine_free(engine);
}

static const OrtApi *ort;

static void check_ort(OrtStatus *status) {
    if (status) exit(fprintf(stderr, "%s\n", ort->GetErrorMessage(status)));
}

// The outputs of its first call are reused by the later ones, which is its fastest way.
void time_onnxruntime(const Trial *trial) {
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    check_ort(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "calls", &environment));
    check_ort(ort->CreateSessionOptions(&options));
    check_ort(ort->SetIntraOpNumThreads(options, 1));
    check_ort(ort->CreateSession(environment, trial->model, options, &session));
    check_ort(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    const char *names[MOST_PORTS];
    OrtValue *inputs[MOST_PORTS] = {0}, *outputs[MOST_PORTS] = {0};
    for (size_t index = 0; index < trial->input_count; index++) {
        const StepwellTensor *input = &trial->inputs[index];
        names[index] = input->name;
        check_ort(ort->CreateTensorWithDataAsOrtValue(
            memory, (void *)input->data, input->bytes, (const int64_t *)input->shape, input->rank,
            input->dtype, &inputs[index]));
    }
    TIME_CALLS(trial, check_ort(ort->Run(
        session, NULL, names, (const OrtValue *const *)inputs, trial->input_count, trial->outputs,
        trial->output_count, outputs)))
    for (size_t index = 0; index < MOST_PORTS; index++) {
        ort->ReleaseValue(inputs[index]);
        ort->ReleaseValue(outputs[index]);
    }
    ort->ReleaseMemoryInfo(memory);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(environment);
}
