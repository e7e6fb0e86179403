/* What all plans share: their description, cfund_run's checks, and their threads. */
#include <string.h>

#include "check.h"

enum { ROWS = 512, IN = 48, OUT = 40, JOINED = 64 };

/* A linear layer that reads its rows backward, and writes into wider ones. */
static cfund_conv linear(cfund_dtype dtype) {
    return (cfund_conv){.dtype = dtype,
                        .pass = CFUND_CONV_FORWARD,
                        .batch = ROWS,
                        .in_channels = IN,
                        .out_channels = OUT,
                        .groups = 1,
                        .input = {1, 1, 1},
                        .output = {1, 1, 1},
                        .kernel = {1, 1, 1},
                        .stride = {1, 1, 1},
                        .dilation = {1, 1, 1},
                        .source_strides = {-IN, 1},
                        .target_strides = {JOINED, 1},
                        .prepacked = 1};
}

static void test_a_packed_run(cfund_context *context, cfund_dtype dtype) {
    static double expected[ROWS * JOINED];
    const ptrdiff_t item = dtype == CFUND_FLOAT32 ? 4 : 8;
    const cfund_conv layer = linear(dtype);
    cfund_plan *plan, *packing;
    CHECK(cfund_plan_conv(context, &layer, &plan) == CFUND_OK);
    CHECK(cfund_plan_packing(plan, &packing) == CFUND_OK);
    const cfund_plan_info *info = cfund_plan_describe(plan);
    const cfund_array_info *source = &info->arrays[0], *target = &info->arrays[4];
    CHECK(strcmp(info->kernel, "conv") == 0 && info->flops == 2.0 * ROWS * IN * OUT);
    CHECK(info->array_count == 5 && info->packing != 0 && info->arrays[2].is_optional);
    CHECK(source->first_byte == -(ROWS - 1) * IN * item && source->bytes == ROWS * IN * item);
    CHECK(target->is_written && target->bytes == ((ROWS - 1) * JOINED + OUT) * item);

    char *x = random_array(dtype, ROWS * IN), *packed = new_workspace(info->arrays[3].bytes);
    void *w = random_array(dtype, OUT * IN), *y = random_array(dtype, ROWS * JOINED);
    for (ptrdiff_t i = 0; i < ROWS * JOINED; i++) {
        const ptrdiff_t row = ROWS - 1 - i / JOINED, o = i % JOINED;
        expected[i] = o < OUT ? 0 : get(dtype, y, i);
        for (ptrdiff_t c = 0; o < OUT && c < IN; c++)
            expected[i] += get(dtype, x, row * IN + c) * get(dtype, w, o * IN + c);
    }
    void *const weights[] = {w, NULL, packed};
    ptrdiff_t bytes = cfund_workspace_bytes(packing);
    CHECK(cfund_run(packing, weights, new_workspace(bytes), bytes) == CFUND_OK);
    cfund_plan_destroy(packing);

    void *arrays[] = {x - source->first_byte, w, NULL, packed, y};
    void *workspace = new_workspace(bytes = cfund_workspace_bytes(plan));
    CHECK(cfund_run(plan, arrays, workspace, bytes) == CFUND_OK);
    CHECK(is_close(dtype, y, expected, ROWS * JOINED));

    CHECK(cfund_run(plan, arrays, workspace, bytes - 1) == CFUND_SMALL_WORKSPACE);
    arrays[3] = packed + 8;
    CHECK(cfund_run(plan, arrays, workspace, bytes) == CFUND_BAD_ARGUMENT);
    arrays[3] = NULL;
    CHECK(cfund_run(plan, arrays, workspace, bytes) == CFUND_BAD_ARGUMENT);
    cfund_plan_destroy(plan);
}

static void test_refusals(cfund_context *context, cfund_dtype dtype) {
    cfund_conv layer = linear(dtype);
    cfund_plan *plan, *packing;
    layer.prepacked = 0;
    CHECK(cfund_plan_conv(context, &layer, &plan) == CFUND_OK);
    CHECK(cfund_plan_packing(plan, &packing) == CFUND_BAD_ARGUMENT && !packing);
    cfund_plan_destroy(plan);
    layer.source_strides[0] = PTRDIFF_MIN;
    CHECK(cfund_plan_conv(context, &layer, &plan) == CFUND_TOO_LARGE && !plan);
    CHECK(cfund_plan_conv(context, NULL, &plan) == CFUND_BAD_ARGUMENT);
}

static void test_threads(cfund_context *context, cfund_dtype dtype) {
    const cfund_conv layer = linear(dtype);
    cfund_context *alone;
    cfund_plan *wide, *narrow;
    CHECK(cfund_context_share(context, 0, &alone) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_context_share(context, 1, &alone) == CFUND_OK);
    CHECK(cfund_plan_conv(context, &layer, &wide) == CFUND_OK);
    CHECK(cfund_plan_conv(alone, &layer, &narrow) == CFUND_OK);
    CHECK(cfund_set_num_threads(context, 1) == CFUND_OK);
    CHECK(cfund_plan_describe(wide)->workers > 1 && cfund_plan_describe(narrow)->workers == 1);
    cfund_plan_destroy(wide);
    cfund_plan_destroy(narrow);
    cfund_context_destroy(alone);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK);
    test_a_packed_run(context, dtype);
    test_refusals(context, dtype);
    test_threads(context, dtype);
}
