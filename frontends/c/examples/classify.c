// Runs engine/examples/tiny.onnx on a stream of features, carrying its state between steps.
//
//     cc classify.c $(pkg-config --cflags --libs stepwell) && ./a.out tiny.onnx
#include <stdio.h>
#include <stdlib.h>
#include <stepwell.h>

static void check(StepwellStatus status) {
    if (status != STEPWELL_STATUS_OK) {
        fprintf(stderr, "error: %s\n", stepwell_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    StepwellEngine *engine;
    StepwellModel *model;
    StepwellSession *session;
    check(stepwell_engine_new(&engine));
    check(stepwell_model_load(engine, argc > 1 ? argv[1] : "tiny.onnx", &model));
    check(stepwell_session_new(model, NULL, &session));
    check(stepwell_session_carry(session, "next_state", "state"));

    float features[4] = {1, -2, 0.5, 3}, probabilities[3];
    size_t shape[] = {1, 4};
    StepwellTensor input = {
        .name = "features", .dtype = STEPWELL_F32, .rank = 2, .shape = shape,
        .data = features, .bytes = sizeof features,
    };
    StepwellOutput output = {
        .name = "probabilities", .dtype = STEPWELL_F32,
        .buffer = probabilities, .capacity = sizeof probabilities,
    };
    for (int step = 0; step < 3; step++) {
        check(stepwell_session_run(session, &input, 1, &output, 1));
        printf("%.4f %.4f %.4f\n", probabilities[0], probabilities[1], probabilities[2]);
    }

    stepwell_session_free(session);
    stepwell_model_free(model);
    stepwell_engine_free(engine);
    return 0;
}
