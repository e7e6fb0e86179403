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
    double *want = new_array(CFUND_FLOAT64, sizes[pass]);
    memset(want, 0, (size_t)sizes[pass] * sizeof *want);
    for (ptrdiff_t j = 0; j < pixels; j++) {
        for (ptrdiff_t k = 0; k < sizes[2]; k++) {
            const ptrdiff_t at[] = {j * out + k / (in * taps), (j + k % taps) * in + k / taps % in,
                                    k};
            const int first = (pass + 1) % 3, second = (pass + 2) % 3;
            const double a = get(dtype, arrays[first], at[first]);
            const double b = get(dtype, arrays[second], at[second]);
            want[at[pass]] += rounds ? rounded(a) * rounded(b) : a * b;
        }
    }
    if (pass == CFUND_CONV_WEIGHT_GRADIENT)
        run(plan, (void *[]){arrays[1], arrays[0], arrays[2], NULL});
    else
        run(plan, (void *[]){arrays[1 - pass], arrays[2], NULL, NULL, arrays[pass]});
    CHECK(is_close(dtype, arrays[pass], want, sizes[pass]));
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK);
    context->dot_time = 1; /* So the choice is the same on any CPU that has the instructions. */
    for (cfund_conv_pass pass = CFUND_CONV_FORWARD; pass <= CFUND_CONV_WEIGHT_GRADIENT; pass++) {
        check_conv(context, dtype, pass, 77, 93, 1, 131);
        check_conv(context, dtype, pass, 45, 47, 3, 701);
    }
}
