/* Products in bfloat16 against plain loops over rounded values. A plan that cannot use it must give
 * the usual sums. */
#include <string.h>

#include "cfund/runtime/context.h"
#include "check.h"

static double rounded(double x) {
    int exponent;
    const double fraction = frexp(x, &exponent);
    return ldexp(rint(fraction * 256), exponent - 8);
}

static double times(double a, double b, int rounds) {
    return rounds ? rounded(a) * rounded(b) : a * b;
}

static void run(cfund_plan *plan, void *const *arrays) {
    const ptrdiff_t bytes = cfund_workspace_bytes(plan);
    CHECK(cfund_run(plan, arrays, new_workspace(bytes), bytes) == CFUND_OK);
    cfund_plan_destroy(plan);
}

/* One pass of a 1-D layer with no padding, on channels-last arrays. */
static void check_conv(cfund_context *context, cfund_dtype dtype, cfund_conv_pass pass,
                       ptrdiff_t in, ptrdiff_t out, ptrdiff_t taps, ptrdiff_t pixels) {
    const ptrdiff_t cells = pixels + taps - 1,
                    sizes[] = {pixels * out, cells * in, out * in * taps};
    const ptrdiff_t source = pass == CFUND_CONV_TRANSPOSED ? out : in, target = in + out - source;
    const cfund_conv s = {.dtype = dtype,
                          .pass = pass,
                          .batch = 1,
                          .in_channels = in,
                          .out_channels = out,
                          .groups = 1,
                          .input = {1, 1, cells},
                          .output = {1, 1, pixels},
                          .kernel = {1, 1, taps},
                          .stride = {1, 1, 1},
                          .dilation = {1, 1, 1},
                          .source_strides = {0, 1, 0, 0, source},
                          .target_strides = {0, 1, 0, 0, target},
                          .direct = 1,
                          .bfloat16 = 1};
    cfund_plan *plan;
    CHECK(cfund_plan_conv(context, &s, &plan) == CFUND_OK);
    const int rounds = cfund_has_bfloat16(context) && dtype == CFUND_FLOAT32;
    CHECK((strcmp(cfund_plan_describe(plan)->algorithm, "bfloat16") == 0) == rounds);

    /* Each pass makes one of y, x and w from the other two. */
    void *arrays[3];
    for (int i = 0; i < 3; i++)
        arrays[i] = (i == (int)pass ? new_array : random_array)(dtype, sizes[i]);
    double *want = zeros(sizes[pass]);
    for (ptrdiff_t j = 0; j < pixels; j++) {
        for (ptrdiff_t k = 0; k < sizes[2]; k++) {
            const ptrdiff_t at[] = {j * out + k / (in * taps), (j + k % taps) * in + k / taps % in,
                                    k};
            const int first = (pass + 1) % 3, second = (pass + 2) % 3;
            const double a = get(dtype, arrays[first], at[first]);
            const double b = get(dtype, arrays[second], at[second]);
            want[at[pass]] += times(a, b, rounds);
        }
    }
    if (pass == CFUND_CONV_WEIGHT_GRADIENT)
        run(plan, (void *[]){arrays[1], arrays[0], arrays[2], NULL});
    else
        run(plan, (void *[]){arrays[1 - pass], arrays[2], NULL, NULL, arrays[pass]});
    CHECK(is_close(dtype, arrays[pass], want, sizes[pass]));
}

/* One step of a ReLU layer from a state of zeros, and the gradient of its input weights. */
static void check_rnn(cfund_context *context, cfund_dtype dtype, ptrdiff_t batch) {
    enum { IN = 37, UNITS = 42 };
    const int rounds = cfund_has_bfloat16(context) && dtype == CFUND_FLOAT32;
    cfund_rnn_stack s = {.bottom = {dtype, CFUND_ELMAN_RELU, IN, UNITS, 1},
                         .pass = CFUND_RNN_RECORD,
                         .layers = 1,
                         .steps = 1,
                         .batch = batch,
                         .x_strides = {0, IN, 1},
                         .y_strides = {0, UNITS, 1},
                         .cells_strides = {0, 0, 1},
                         .dx_strides = {0, IN, 1},
                         .dy_strides = {0, UNITS, 1},
                         .dcells_strides = {0, 0, 1},
                         .flow_strides = {0, 0, 1},
                         .bfloat16 = 1};
    void *x = random_array(dtype, batch * IN), *dy = random_array(dtype, batch * UNITS);
    void *w = random_array(dtype, UNITS * IN), *u = random_array(dtype, UNITS * UNITS);
    void *y = new_array(dtype, batch * UNITS), *dw = new_array(dtype, UNITS * IN);
    cfund_plan *plan, *packing;
    CHECK(cfund_plan_rnn(context, &s, &plan) == CFUND_OK);
    CHECK(cfund_plan_packing(plan, &packing) == CFUND_OK);
    void *packed = new_workspace(cfund_plan_describe(plan)->arrays[4].bytes);
    run(packing, (void *[]){w, u, NULL, NULL, packed});
    run(plan, (void *[10]){x, [4] = packed, y});
    s.pass = CFUND_RNN_BACKWARD;
    CHECK(cfund_plan_rnn(context, &s, &plan) == CFUND_OK);
    run(plan, (void *[19]){x, [3] = y, [5] = dy, [9] = w, u, [15] = dw});

    double *want_y = zeros(batch * UNITS), *want_dw = zeros(UNITS * IN);
    for (ptrdiff_t i = 0; i < batch * UNITS; i++) {
        const double gradient = get(dtype, y, i) > 0 ? get(dtype, dy, i) : 0;
        for (ptrdiff_t c = 0; c < IN; c++) {
            const double input = get(dtype, x, i / UNITS * IN + c);
            want_y[i] += times(input, get(dtype, w, i % UNITS * IN + c), rounds);
            want_dw[i % UNITS * IN + c] += times(input, gradient, rounds);
        }
        want_y[i] = fmax(want_y[i], 0);
    }
    CHECK(is_close(dtype, y, want_y, batch * UNITS));
    CHECK(is_close(dtype, dw, want_dw, UNITS * IN));
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK);
    context->dot_time = 1; /* So the choice is the same on any CPU that has the instructions. */
    for (cfund_conv_pass pass = CFUND_CONV_FORWARD; pass <= CFUND_CONV_WEIGHT_GRADIENT; pass++) {
        check_conv(context, dtype, pass, 77, 93, 1, 131);
        check_conv(context, dtype, pass, 45, 47, 3, 701);
    }
    check_rnn(context, dtype, 1);
    check_rnn(context, dtype, 13);
}
