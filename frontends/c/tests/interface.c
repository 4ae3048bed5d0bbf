// The C interface, used rightly and wrongly. Arguments: tiny.onnx, and a path for a state file.
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <stepwell.h>
#include <string.h>

#define OK(call) EXPECT(call, STEPWELL_STATUS_OK, "")
#define INVALID(call, words) EXPECT(call, STEPWELL_STATUS_INVALID, words)
#define EXPECT(call, status, words)                                          \
    do {                                                                     \
        if ((call) != (status) || !strstr(stepwell_last_error(), words)) {   \
            fprintf(stderr, "line %d: %s\n", __LINE__, stepwell_last_error()); \
            exit(1);                                                         \
        }                                                                    \
    } while (0)

static const char *model_path, *state_path;
static const size_t ROW[] = {1, 4};
static const float FEATURES[] = {1, -2, 0.5, 3};
static const StepwellTensor INPUT = {"features", STEPWELL_F32, 2, ROW, NULL, FEATURES, sizeof FEATURES};

// Frees the engine and the model too, which the session must outlive.
static StepwellSession *open_on(StepwellEngine *engine, const StepwellOptions *options) {
    StepwellModel *model;
    StepwellSession *session;
    OK(stepwell_model_load(engine, model_path, &model));
    OK(stepwell_engine_free(engine));
    OK(stepwell_session_new(model, options, &session));
    OK(stepwell_model_free(model));
    OK(stepwell_session_carry(session, "next_state", "state"));
    return session;
}

static StepwellEngine *new_engine(void) {
    StepwellEngine *engine;
    OK(stepwell_engine_new(&engine));
    return engine;
}

static float first_of(StepwellSession *session, const StepwellTensor *input, const char *name) {
    StepwellOutput output = {.name = name};
    OK(stepwell_session_run(session, input, 1, &output, 1));
    return *(const float *)output.tensor.data;
}

static void ports_are_listed(void) {
    StepwellEngine *engine = new_engine();
    StepwellModel *model;
    char bytes[4096];
    FILE *file = fopen(model_path, "rb");
    size_t length = fread(bytes, 1, sizeof bytes, file), count;
    fclose(file);
    EXPECT(stepwell_model_load_bytes(engine, bytes, length / 2, &model), STEPWELL_STATUS_FORMAT, "");
    assert(model == NULL);
    EXPECT(stepwell_model_load(engine, "absent.onnx", &model), STEPWELL_STATUS_IO, "absent.onnx");
    OK(stepwell_model_load_bytes(engine, bytes, length, &model));

    const StepwellPort *ports;
    OK(stepwell_model_inputs(model, &ports, &count));
    assert(count == 2 && !strcmp(ports[1].name, "state") && ports[1].dtype == STEPWELL_F32);
    assert(ports[1].rank == 2 && ports[1].shape[0] == -1 && ports[1].shape[1] == 8);
    OK(stepwell_model_outputs(model, &ports, &count));
    assert(count == 2 && !strcmp(ports[0].name, "probabilities"));
    INVALID(stepwell_model_outputs((StepwellModel *)engine, &ports, &count), "another type");
    INVALID(stepwell_model_outputs(model, NULL, &count), "is null");
    INVALID(stepwell_engine_free((StepwellEngine *)model), "another type");
    OK(stepwell_model_free(model));
    OK(stepwell_engine_free(engine));
    OK(stepwell_engine_free(NULL));
}

static void state_is_carried_saved_and_reset(void) {
    StepwellSession *session = open_on(new_engine(), NULL);
    OK(stepwell_session_pin(session, "logits"));
    float first = first_of(session, &INPUT, "logits");
    OK(stepwell_session_save_state(session, state_path));
    float second = first_of(session, &INPUT, "logits");
    assert(first != second);
    OK(stepwell_session_restore_state(session, state_path));
    OK(stepwell_session_trim(session));
    assert(first_of(session, &INPUT, "logits") == second);

    const float spaced[] = {1, 9, -2, 9, 0.5, 9, 3};
    const size_t strides[] = {0, 2};
    StepwellTensor strided = {"features", STEPWELL_F32, 2, ROW, strides, spaced, sizeof spaced};
    OK(stepwell_session_reset_state(session));
    assert(first_of(session, &strided, "logits") == first);
    OK(stepwell_session_free(session));
}

static void wrong_arguments_are_errors(void) {
    StepwellSession *session = open_on(new_engine(), NULL);
    float buffer[8] = {0};
    StepwellOutput output = {"probabilities", STEPWELL_F32, buffer, 8, {0}};
    StepwellTensor input;
#define WITH(field, value, words) \
    input = INPUT, input.field = value; \
    INVALID(stepwell_session_run(session, &input, 1, &output, 1), words)
    WITH(name, NULL, "name is null");
    WITH(name, "\xff", "not UTF-8");
    WITH(name, "feature", "no input 'feature'");
    WITH(shape, NULL, "the shape is null");
    WITH(data, NULL, "the data is null");
    WITH(data, (const char *)FEATURES + 1, "not aligned");
    WITH(data, buffer + 1, "overlaps");
    WITH(bytes, 15, "needs 16 bytes, got 15");
    WITH(rank, (size_t)-1, "cannot have");
    WITH(dtype, STEPWELL_I32, "expected f32 [batch, 4], got i32 [1, 4]");
    WITH(dtype, STEPWELL_F32, "needs 12 bytes, but its buffer has 8");
    WITH(dtype, 999, "999 is not an element type");
    INVALID(stepwell_session_run(NULL, &INPUT, 1, &output, 1), "the session is null");
    INVALID(stepwell_session_run(session, NULL, 1, &output, 1), "the list of inputs is null");
    INVALID(stepwell_session_run_steps(session, 1, &INPUT, 1, NULL, NULL), "the callback is null");

    output.capacity = sizeof buffer;
    OK(stepwell_session_run(session, &INPUT, 1, &output, 1));
    assert(output.tensor.data == buffer && output.tensor.bytes == 12 && output.tensor.shape[1] == 3);
    float sum = buffer[0] + buffer[1] + buffer[2];
    assert(sum > 0.999f && sum < 1.001f && buffer[3] == 0);
    OK(stepwell_session_free(session));
}

static void an_output_can_be_given_back_as_an_input(void) {
    StepwellEngine *engine = new_engine();
    StepwellModel *model;
    StepwellSession *plain, *carrying = open_on(new_engine(), NULL);
    OK(stepwell_model_load(engine, model_path, &model));
    OK(stepwell_session_new(model, NULL, &plain));
    const float zeros[8] = {0};
    const size_t shape[] = {1, 8};
    StepwellTensor inputs[] = {INPUT, {"state", STEPWELL_F32, 2, shape, NULL, zeros, sizeof zeros}};
    for (int step = 0; step < 3; step++) {
        StepwellOutput output = {.name = "next_state"};
        OK(stepwell_session_run(plain, inputs, 2, &output, 1));
        assert(*(const float *)output.tensor.data == first_of(carrying, &INPUT, "next_state"));
        inputs[1] = output.tensor, inputs[1].name = "state";
    }
    OK(stepwell_session_free(plain));
    OK(stepwell_session_free(carrying));
    OK(stepwell_model_free(model));
    OK(stepwell_engine_free(engine));
}

static int feed_back_three_times(void *data, StepwellStep *step) {
    StepwellTensor state;
    if (stepwell_step_read(step, "next_state", &state) || stepwell_step_count(step, data)) return 1;
    state.name = "features", state.shape = ROW;
    return stepwell_step_write(step, &state) || (*(uint64_t *)data == 3 && stepwell_step_stop(step));
}

static int go_on(void *data, StepwellStep *step) {
    (void)data, (void)step;
    return 0;
}

static void *cancel(void *session) {
    OK(stepwell_session_cancel(session));
    return NULL;
}

static void many_steps_stop_time_out_and_are_cancelled(void) {
    StepwellSession *session = open_on(new_engine(), NULL);
    uint64_t count = 0;
    OK(stepwell_session_run_steps(session, 100, &INPUT, 1, feed_back_three_times, &count));
    assert(count == 3);

    pthread_t thread;
    pthread_create(&thread, NULL, cancel, session);
    EXPECT(stepwell_session_run_steps(session, UINT64_MAX, &INPUT, 1, go_on, NULL), STEPWELL_STATUS_CANCELLED, "");
    pthread_join(thread, NULL);
    OK(stepwell_session_resume(session));
    OK(stepwell_session_run(session, &INPUT, 1, NULL, 0));
    OK(stepwell_session_free(session));

    session = open_on(new_engine(), &(StepwellOptions){.timeout_ms = 20, .threads = 1});
    EXPECT(stepwell_session_run_steps(session, UINT64_MAX, &INPUT, 1, go_on, NULL), STEPWELL_STATUS_TIMED_OUT, "");
    OK(stepwell_session_free(session));
}

struct Seen {
    StepwellSession *session;
    int calls, releases;
};

static void release(void *data) { ((struct Seen *)data)->releases++; }

static int fail_once_then_overwrite(void *data, StepwellStep *step) {
    struct Seen *seen = data;
    INVALID(stepwell_session_free(seen->session), "in use");
    if (seen->calls++ == 0) return stepwell_fail("not yet");
    const float sevens[] = {7, 7, 7};
    const size_t shape[] = {1, 3};
    return stepwell_step_write(step, &(StepwellTensor){"probabilities", STEPWELL_F32, 2, shape, NULL, sevens, 12});
}

static void a_system_fails_a_step_or_changes_it(void) {
    struct Seen seen = {0};
    StepwellEngine *engine = new_engine();
    StepwellContext context = {&seen, release};
    INVALID(stepwell_engine_add_system(engine, 9, "late", go_on, context), "no stage 9");
    OK(stepwell_engine_add_system(engine, STEPWELL_STAGE_COLLECT, "guard", fail_once_then_overwrite, context));
    seen.session = open_on(engine, NULL);
    EXPECT(stepwell_session_run(seen.session, &INPUT, 1, NULL, 0), STEPWELL_STATUS_CALLBACK, "system 'guard': not yet");
    assert(first_of(seen.session, &INPUT, "probabilities") == 7 && seen.releases == 1);
    OK(stepwell_session_free(seen.session));
    assert(seen.releases == 2);
}

static int one_a_row(void *data, const StepwellNode *node, StepwellShape *shapes) {
    (void)data;
    shapes[0] = (StepwellShape){1, {node->inputs[0].shape[0]}};
    return 0;
}

static int sum_rows(void *data, const StepwellNode *node, const StepwellOutput *outputs) {
    (void)data;
    const float *logits = node->inputs[0].data;
    float *sums = outputs[0].buffer;
    for (size_t row = 0; row < outputs[0].tensor.shape[0]; row++, logits += 3) {
        sums[row] = logits[0] + logits[1] + logits[2];
    }
    return node->input_count != 1 || node->attribute_count != 0;
}

static void an_operator_replaces_a_built_in_one(void) {
    StepwellEngine *engine = new_engine();
    const StepwellType types[] = {STEPWELL_F32};
    StepwellOperator sums = {"", "Softmax", types, 1, one_a_row, sum_rows};
    OK(stepwell_engine_add_operator(engine, &sums, (StepwellContext){0}));
    StepwellSession *session = open_on(engine, NULL);
    OK(stepwell_session_pin(session, "logits"));
    StepwellOutput outputs[] = {{.name = "probabilities"}, {.name = "logits"}};
    OK(stepwell_session_run(session, &INPUT, 1, outputs, 2));
    const float *sum = outputs[0].tensor.data, *logits = outputs[1].tensor.data;
    assert(outputs[0].tensor.rank == 1 && *sum == logits[0] + logits[1] + logits[2]);
    OK(stepwell_session_free(session));
}

int main(int argc, char **argv) {
    assert(argc == 3);
    model_path = argv[1], state_path = argv[2];
    ports_are_listed();
    state_is_carried_saved_and_reset();
    wrong_arguments_are_errors();
    an_output_can_be_given_back_as_an_input();
    many_steps_stop_time_out_and_are_cancelled();
    a_system_fails_a_step_or_changes_it();
    an_operator_replaces_a_built_in_one();
    return 0;
}
