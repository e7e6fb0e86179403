/* A convolution over time feeds an LSTM, with no Python. docs/c-library.md says how to build it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cfund.h"

enum { BATCH = 2, STEPS = 50, SENSORS = 3, FILTERS = 8, TAPS = 5, HIDDEN = 4, GATES = 4 };

static float x[BATCH][SENSORS][STEPS], features[BATCH][STEPS][FILTERS], last_h[BATCH][HIDDEN];
static float filters[FILTERS][SENSORS][TAPS];
static float input_weights[GATES * HIDDEN][FILTERS], hidden_weights[GATES * HIDDEN][HIDDEN];

static void check(cfund_status status) {
    if (status == CFUND_OK) return;
    fprintf(stderr, "cfund: %s\n", cfund_status_message(status));
    exit(EXIT_FAILURE);
}

/* C99 has no aligned allocation, so this takes a little more. Free *block afterwards. */
static void *allocate_aligned(ptrdiff_t bytes, char **block) {
    if (!(*block = malloc((size_t)bytes + CFUND_ALIGNMENT))) check(CFUND_NO_MEMORY);
    return *block + (CFUND_ALIGNMENT - (uintptr_t)*block % CFUND_ALIGNMENT);
}

/* Stands in for real data and trained weights. */
static void fill_with_wave(void *array, size_t bytes, double frequency) {
    float *values = array;
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        values[i] = (float)(0.5 * sin(frequency * (double)i));
}

/* Runs a plan once. A real program would keep its plans, and one workspace for them all. */
static void run_and_destroy(cfund_plan *plan, void *const *arrays) {
    const ptrdiff_t bytes = cfund_workspace_bytes(plan);
    char *block;
    check(cfund_run(plan, arrays, allocate_aligned(bytes, &block), bytes));
    free(block);
    cfund_plan_destroy(plan);
}

/* features = relu(causal convolution of x), written channels-last for the LSTM. */
static void convolve(const cfund_context *context) {
    const cfund_conv conv = {
        .dtype = CFUND_FLOAT32,
        .pass = CFUND_CONV_FORWARD,
        .batch = BATCH,
        .in_channels = SENSORS,
        .out_channels = FILTERS,
        .groups = 1,
        .input = {1, 1, STEPS},
        .output = {1, 1, STEPS},
        .kernel = {1, 1, TAPS},
        .stride = {1, 1, 1},
        .dilation = {1, 1, 1},
        .pad = {0, 0, TAPS - 1},
        .source_strides = {SENSORS * STEPS, STEPS, 0, 0, 1},
        .target_strides = {STEPS * FILTERS, 1, 0, 0, FILTERS},
        .activation = {CFUND_RELU, 0},
        .direct = 1,
    };
    void *const arrays[] = {x, filters, NULL /* bias */, NULL /* packed */, features};
    cfund_plan *plan;
    check(cfund_plan_conv(context, &conv, &plan));
    run_and_destroy(plan, arrays);
}

/* last_h = the LSTM's state after the last step of features. */
static void recur(const cfund_context *context) {
    const cfund_rnn_stack lstm = {
        .bottom = {CFUND_FLOAT32, CFUND_LSTM, FILTERS, HIDDEN, .directions = 1},
        .pass = CFUND_RNN_INFER,
        .layers = 1,
        .steps = STEPS,
        .batch = BATCH,
        .x_strides = {FILTERS, STEPS * FILTERS, 1},
        .y_strides = {0, 0, 1}, /* These two outputs are left out. */
        .cells_strides = {0, 0, 1},
    };
    cfund_plan *plan, *packing;
    check(cfund_plan_rnn(context, &lstm, &plan));
    check(cfund_plan_packing(plan, &packing));

    const cfund_plan_info *info = cfund_plan_describe(packing);
    char *block;
    void *packed = allocate_aligned(info->arrays[info->array_count - 1].bytes, &block);
    void *const weights[] = {input_weights, hidden_weights, NULL, NULL /* biases */, packed};
    run_and_destroy(packing, weights);

    enum { X, LENGTHS, FIRST_H, FIRST_C, PACKED, Y, LAST_H, LAST_C, CELLS, ARRAYS };
    void *const arrays[ARRAYS] = {[X] = features, [PACKED] = packed, [LAST_H] = last_h};
    run_and_destroy(plan, arrays);
    free(block);
}

int main(void) {
    fill_with_wave(x, sizeof x, 0.3);
    fill_with_wave(filters, sizeof filters, 0.5);
    fill_with_wave(input_weights, sizeof input_weights, 0.7);
    fill_with_wave(hidden_weights, sizeof hidden_weights, 1.1);

    cfund_context *context;
    check(cfund_context_create(NULL, &context));
    convolve(context);
    recur(context);

    printf("The last states, on %s:\n", cfund_isa(context));
    for (int n = 0; n < BATCH; n++)
        for (int i = 0; i < HIDDEN; i++) printf("%10.6f%c", last_h[n][i], " \n"[i == HIDDEN - 1]);
    cfund_context_destroy(context);
    return 0;
}
