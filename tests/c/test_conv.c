/* The three passes against plain loops. Arrays end at a guard page, and outputs, workspace and
 * packed weights start as NaN. */
#include <string.h>

#include "check.h"

typedef struct {
    ptrdiff_t batch, in, out, groups, height, width, kernel_height, kernel_width, stride, dilation,
        pad;
} layer;

static const layer LAYERS[] = {
    {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0},     {2, 5, 7, 1, 6, 7, 1, 1, 1, 1, 0},
    {2, 32, 16, 1, 4, 4, 1, 1, 1, 1, 0},   {2, 1, 19, 1, 12, 13, 3, 3, 1, 1, 0},
    {1, 33, 35, 1, 14, 15, 3, 3, 1, 1, 1}, {1, 32, 32, 1, 16, 16, 3, 3, 1, 1, 1},
    {1, 3, 40, 1, 37, 36, 7, 7, 2, 1, 3},  {1, 32, 48, 1, 20, 20, 4, 4, 2, 1, 1},
    {2, 18, 1, 1, 17, 19, 3, 3, 1, 1, 1},  {2, 16, 16, 16, 9, 35, 3, 3, 1, 1, 1},
    {1, 21, 21, 21, 11, 9, 5, 5, 2, 1, 2}, {2, 6, 9, 3, 9, 8, 2, 3, 3, 2, 2},
    {2, 31, 33, 1, 1, 90, 1, 7, 1, 2, 0},  {1, 4, 5, 1, 1, 200, 1, 2, 1, 170, 0},
    {1, 70, 50, 1, 4, 7, 3, 3, 1, 1, 1},   {0, 4, 5, 1, 6, 6, 3, 3, 1, 1, 1},
    {5, 19, 4099, 1, 1, 1, 1, 1, 1, 1, 0},
};

static cfund_tensor tensor(void *data, ptrdiff_t batch, ptrdiff_t channels, const ptrdiff_t *size,
                           int channels_last) {
    const ptrdiff_t pixels = size[1] * size[2], pixel = channels_last ? channels : 1;
    return (cfund_tensor){
        data,
        {batch, channels, 1, size[1], size[2]},
        {channels * pixels, channels_last ? 1 : pixels, 0, size[2] * pixel, pixel}};
}

static ptrdiff_t at(const cfund_tensor *t, ptrdiff_t n, ptrdiff_t c, ptrdiff_t y, ptrdiff_t x) {
    return n * t->strides[0] + c * t->strides[1] + y * t->strides[3] + x * t->strides[4];
}

static void run_pass(cfund_context *context, const cfund_conv_shape *shape, cfund_conv_pass pass,
                     const cfund_tensor *source, const cfund_tensor *target, void *w, void *bias) {
    const cfund_activation identity = {CFUND_IDENTITY, 0};
    cfund_conv_plan *plan;
    CHECK(cfund_conv_plan_create(context, shape, pass, &plan) == CFUND_OK);
    const ptrdiff_t bytes = cfund_conv_workspace_bytes(plan);
    void *space = new_workspace(bytes), *packed = new_workspace(cfund_conv_packed_bytes(plan));
    if (pass == CFUND_CONV_WEIGHT_GRADIENT) {
        CHECK(cfund_conv_weight_gradient(plan, source, target, w, bias, space, bytes) == CFUND_OK);
    } else {
        CHECK(cfund_conv_pack(plan, w, bias, packed, space, bytes) ==
              (shape->prepacked ? CFUND_OK : CFUND_BAD_ARGUMENT));
        CHECK(cfund_conv_run(plan, source, w, bias, packed, identity, target, space, bytes - 1) ==
              CFUND_SMALL_WORKSPACE);
        CHECK(cfund_conv_run(plan, source, w, bias, packed, identity, target, space, bytes) ==
              CFUND_OK);
    }
    cfund_conv_plan_destroy(plan);
}

static void check_layer(cfund_context *context, cfund_dtype dtype, layer l, int last) {
    const ptrdiff_t pad_y = l.kernel_height > 1 ? l.pad : 0;
    const ptrdiff_t height =
        (l.height + 2 * pad_y - (l.kernel_height - 1) * l.dilation - 1) / l.stride + 1;
    const ptrdiff_t width =
        (l.width + 2 * l.pad - (l.kernel_width - 1) * l.dilation - 1) / l.stride + 1;
    const cfund_conv_shape s = {.dtype = dtype,
                                .batch = l.batch,
                                .in_channels = l.in,
                                .out_channels = l.out,
                                .groups = l.groups,
                                .input = {1, l.height, l.width},
                                .output = {1, height, width},
                                .kernel = {1, l.kernel_height, l.kernel_width},
                                .stride = {1, l.stride, l.stride},
                                .dilation = {1, l.dilation, l.dilation},
                                .pad = {0, pad_y, l.pad},
                                .source_channels_last = last,
                                .target_channels_last = last,
                                .prepacked = last};
    const ptrdiff_t ins = l.in / l.groups, taps = l.kernel_height * l.kernel_width;
    const ptrdiff_t x_size = l.batch * l.in * l.height * l.width,
                    y_size = l.batch * l.out * height * width;
    const ptrdiff_t w_size = l.out * ins * taps;
    const cfund_tensor x = tensor(random_array(dtype, x_size), l.batch, l.in, s.input, last);
    const cfund_tensor dx = tensor(new_array(dtype, x_size), l.batch, l.in, s.input, last);
    const cfund_tensor y = tensor(new_array(dtype, y_size), l.batch, l.out, s.output, last);
    const cfund_tensor dy = tensor(random_array(dtype, y_size), l.batch, l.out, s.output, last);
    void *w = random_array(dtype, w_size), *bias = random_array(dtype, l.out);
    void *dw = new_array(dtype, w_size), *dbias = new_array(dtype, l.out);
    /* A large value sends one Winograd tile down the direct path. */
    if (x_size > 0) put(dtype, x.data, x_size - 1, 3000);

    double *want_y = zeros(y_size), *want_dx = zeros(x_size);
    double *want_dw = zeros(w_size), *want_dbias = zeros(l.out);
    for (ptrdiff_t i = 0; i < y_size; i++) {
        const ptrdiff_t col = i % width, row = i / width % height;
        const ptrdiff_t o = i / (width * height) % l.out, n = i / (width * height * l.out);
        const ptrdiff_t to = at(&y, n, o, row, col);
        const double gradient = get(dtype, dy.data, to);
        want_y[to] = get(dtype, bias, o);
        want_dbias[o] += gradient;
        for (ptrdiff_t t = 0; t < taps; t++) {
            const ptrdiff_t v = row * l.stride + t / l.kernel_width * l.dilation - pad_y;
            const ptrdiff_t u = col * l.stride + t % l.kernel_width * l.dilation - l.pad;
            if (v < 0 || v >= l.height || u < 0 || u >= l.width) continue;
            for (ptrdiff_t c = 0; c < ins; c++) {
                const ptrdiff_t from = at(&x, n, o / (l.out / l.groups) * ins + c, v, u);
                const ptrdiff_t k = (o * ins + c) * taps + t;
                want_y[to] += get(dtype, w, k) * get(dtype, x.data, from);
                want_dx[from] += get(dtype, w, k) * gradient;
                want_dw[k] += get(dtype, x.data, from) * gradient;
            }
        }
    }

    run_pass(context, &s, CFUND_CONV_FORWARD, &x, &y, w, bias);
    run_pass(context, &s, CFUND_CONV_TRANSPOSED, &dy, &dx, w, NULL);
    run_pass(context, &s, CFUND_CONV_WEIGHT_GRADIENT, &x, &dy, dw, dbias);
    CHECK(is_close(dtype, y.data, want_y, y_size));
    CHECK(is_close(dtype, dx.data, want_dx, x_size));
    CHECK(is_close(dtype, dw, want_dw, w_size));
    CHECK(is_close(dtype, dbias, want_dbias, l.out));
}

static void check_refusals(cfund_context *context, cfund_dtype dtype) {
    cfund_conv_shape s = {.dtype = dtype,
                          .batch = 1,
                          .in_channels = 4,
                          .out_channels = 4,
                          .groups = 3,
                          .input = {1, 1, 8},
                          .output = {1, 1, 8},
                          .kernel = {1, 1, 1},
                          .stride = {1, 1, 1},
                          .dilation = {1, 1, 1}};
    cfund_conv_plan *plan;
    CHECK(cfund_conv_plan_create(context, &s, CFUND_CONV_FORWARD, &plan) == CFUND_BAD_SHAPE);
    s.groups = 1;
    s.batch = s.input[1] = s.output[1] = (ptrdiff_t)1 << 30;
    CHECK(cfund_conv_plan_create(context, &s, CFUND_CONV_FORWARD, &plan) == CFUND_TOO_LARGE &&
          !plan);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK);
    for (size_t i = 0; i < sizeof LAYERS / sizeof *LAYERS; i++)
        for (int last = 0; last < 2; last++) check_layer(context, dtype, LAYERS[i], last);
    check_refusals(context, dtype);
}
