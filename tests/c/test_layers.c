/* Pooling, normalisation and elementwise layers, in both layouts, against plain loops. */
#include <string.h>

#include "check.h"

#define MOST 20000

static cfund_context *context;
static cfund_dtype dtype;
static double expected[MOST], expected_dx[MOST];

static ptrdiff_t place(cfund_layout layout, ptrdiff_t n, ptrdiff_t c, ptrdiff_t i) {
    return layout.channels_last ? (n * layout.positions + i) * layout.channels + c
                                : (n * layout.channels + c) * layout.positions + i;
}

static ptrdiff_t size_of(cfund_layout layout) {
    return layout.samples * layout.channels * layout.positions;
}

static void test_copy(cfund_layout layout) {
    const ptrdiff_t count = size_of(layout), c = layout.channels, s = layout.positions;
    const cfund_tensor first = {
        random_array(dtype, count), {layout.samples, c, 1, 1, s}, {c * s, s, 0, 0, 1}};
    const cfund_tensor last = {
        new_array(dtype, count), {layout.samples, c, 1, 1, s}, {c * s, 1, 0, 0, c}};
    CHECK(cfund_copy(context, dtype, &first, &last) == CFUND_OK);
    layout.channels_last = 1;
    for (ptrdiff_t i = 0; i < count; i++)
        CHECK(get(dtype, first.data, i) ==
              get(dtype, last.data, place(layout, i / s / c, i / s % c, i % s)));
}

static void test_elementwise(cfund_layout layout) {
    const ptrdiff_t count = size_of(layout);
    const cfund_activation sigmoid = {CFUND_SIGMOID, 0};
    void *x = random_array(dtype, count), *other = random_array(dtype, count);
    void *y = new_array(dtype, count), *dx = new_array(dtype, count);
    CHECK(cfund_activate(context, dtype, count, sigmoid, x, other, y) == CFUND_OK);
    CHECK(cfund_activate_backward(context, dtype, count, sigmoid, other, y, dx) == CFUND_OK);
    for (ptrdiff_t i = 0; i < count; i++) {
        expected[i] = 1 / (1 + exp(-get(dtype, x, i) - get(dtype, other, i)));
        expected_dx[i] = get(dtype, other, i) * expected[i] * (1 - expected[i]);
    }
    CHECK(is_close(dtype, y, expected, count) && is_close(dtype, dx, expected_dx, count));

    y = new_array(dtype, count);
    CHECK(cfund_dropout(context, dtype, layout, 0.5, 7, x, y) == CFUND_OK);
    for (ptrdiff_t i = 0; i < count; i++)
        CHECK(get(dtype, y, i) == 0 || get(dtype, y, i) == 2 * get(dtype, x, i));
}

static void test_softmax(cfund_layout layout) {
    const ptrdiff_t count = size_of(layout);
    void *x = random_array(dtype, count), *dy = random_array(dtype, count);
    void *y = new_array(dtype, count), *dx = new_array(dtype, count);
    CHECK(cfund_softmax(context, dtype, layout, 0, x, y) == CFUND_OK);
    CHECK(cfund_softmax_backward(context, dtype, layout, 0, dy, y, dx) == CFUND_OK);
    for (ptrdiff_t row = 0; row < layout.samples * layout.positions; row++) {
        double total = 0, along = 0;
        for (int pass = 0; pass < 2; pass++) {
            for (ptrdiff_t c = 0; c < layout.channels; c++) {
                const ptrdiff_t at =
                    place(layout, row / layout.positions, c, row % layout.positions);
                const double term = exp(get(dtype, x, at)), g = get(dtype, dy, at);
                if (pass == 0) total += term, along += term * g;
                expected[at] = term / total;
                expected_dx[at] = term / total * (g - along / total);
            }
        }
    }
    CHECK(is_close(dtype, y, expected, count) && is_close(dtype, dx, expected_dx, count));
}

/* A window of 3 by 2 with a stride of 2, on rows of 5 cells, padded by one row. */
static void test_pooling(cfund_layout layout, ptrdiff_t width, int maximum) {
    const ptrdiff_t height = layout.positions, rows = (height - 1) / 2 + 1, columns = width / 2;
    const cfund_resampling layer = {layout.samples,
                                    layout.channels,
                                    {1, height, width},
                                    {1, rows, columns},
                                    layout.channels_last,
                                    CFUND_SLIDING,
                                    {1, 3, 2},
                                    {1, 2, 2},
                                    {0, 1, 0},
                                    {1, 1, 1},
                                    .maximum = maximum,
                                    .count_padding = 1};
    cfund_layout out = layout;
    layout.positions = height * width, out.positions = rows * columns;
    void *x = random_array(dtype, size_of(layout)), *dy = random_array(dtype, size_of(out));
    void *y = new_array(dtype, size_of(out)), *winners = new_array(dtype, size_of(out));
    void *dx = new_array(dtype, size_of(layout));
    ptrdiff_t bytes;
    CHECK(cfund_resample_workspace(context, dtype, &layer, 0, &bytes) == CFUND_OK);
    void *workspace = new_workspace(bytes);
    CHECK(bytes == CFUND_ALIGNMENT || cfund_resample(context, dtype, &layer, x, y, winners,
                                                     workspace, 0) == CFUND_SMALL_WORKSPACE);
    CHECK(cfund_resample(context, dtype, &layer, x, y, winners, workspace, bytes) == CFUND_OK);
    CHECK(cfund_resample_workspace(context, dtype, &layer, 1, &bytes) == CFUND_OK);
    workspace = new_workspace(bytes);
    CHECK(cfund_resample_backward(context, dtype, &layer, dy, winners, dx, workspace, bytes) ==
          CFUND_OK);

    for (ptrdiff_t i = 0; i < size_of(layout); i++) expected_dx[i] = 0;
    for (ptrdiff_t i = 0; i < size_of(out); i++) {
        const ptrdiff_t cell = i % out.positions, plane = i / out.positions;
        const ptrdiff_t n = plane / out.channels, c = plane % out.channels;
        const ptrdiff_t to = place(out, n, c, cell);
        ptrdiff_t best = -1;
        double sum = 0;
        for (int tap = 0; tap < 6; tap++) {
            const ptrdiff_t row = cell / columns * 2 - 1 + tap / 2;
            if (row < 0 || row >= height) continue;
            const ptrdiff_t at = place(layout, n, c, row * width + cell % columns * 2 + tap % 2);
            if (best < 0 || get(dtype, x, at) > get(dtype, x, best)) best = at;
            sum += get(dtype, x, at);
            if (!maximum) expected_dx[at] += get(dtype, dy, to) / 6;
        }
        expected[to] = maximum ? get(dtype, x, best) : sum / 6;
        if (maximum) expected_dx[best] += get(dtype, dy, to);
    }
    CHECK(is_close(dtype, y, expected, size_of(out)));
    CHECK(is_close(dtype, dx, expected_dx, size_of(layout)));
}

/* Fills in the expected values of the `count` elements at these places, normalised together. */
static void normalize(const ptrdiff_t *places, ptrdiff_t count, const void *x, const void *dy) {
    double mean = 0, variance = 1e-3, g = 0, along = 0;
    for (ptrdiff_t i = 0; i < count; i++) mean += get(dtype, x, places[i]) / (double)count;
    for (ptrdiff_t i = 0; i < count; i++)
        variance += pow(get(dtype, x, places[i]) - mean, 2) / (double)count;
    for (ptrdiff_t i = 0; i < count; i++) {
        expected[places[i]] = (get(dtype, x, places[i]) - mean) / sqrt(variance);
        g += get(dtype, dy, places[i]) / (double)count;
        along += get(dtype, dy, places[i]) * expected[places[i]] / (double)count;
    }
    for (ptrdiff_t i = 0; i < count; i++)
        expected_dx[places[i]] =
            (get(dtype, dy, places[i]) - g - expected[places[i]] * along) / sqrt(variance);
}

static void test_normalization(cfund_layout layout) {
    static ptrdiff_t places[MOST];
    const ptrdiff_t count = size_of(layout), lengths[] = {layout.positions - 1, 2, 0};
    void *x = random_array(dtype, count), *dy = random_array(dtype, count);
    void *y = new_array(dtype, count), *dx = new_array(dtype, count);
    const cfund_batch_norm batch = {layout,
                                    lengths,
                                    NULL,
                                    NULL,
                                    new_array(CFUND_FLOAT64, layout.channels),
                                    new_array(CFUND_FLOAT64, layout.channels),
                                    1e-3,
                                    1,
                                    0};
    ptrdiff_t bytes;
    CHECK(cfund_batch_norm_workspace(dtype, layout, &bytes) == CFUND_OK);
    CHECK(cfund_batch_norm_forward(context, dtype, &batch, x, y, new_workspace(bytes), bytes) ==
          CFUND_OK);
    CHECK(cfund_batch_norm_backward(context, dtype, &batch, dy, x, dx, NULL, NULL,
                                    new_workspace(bytes), bytes) == CFUND_OK);
    for (ptrdiff_t i = 0; i < count; i++) expected[i] = expected_dx[i] = 0;
    for (ptrdiff_t c = 0; c < layout.channels; c++) {
        ptrdiff_t found = 0;
        for (ptrdiff_t n = 0; n < layout.samples; n++)
            for (ptrdiff_t i = 0; i < lengths[n]; i++) places[found++] = place(layout, n, c, i);
        normalize(places, found, x, dy);
    }
    CHECK(is_close(dtype, y, expected, count) && is_close(dtype, dx, expected_dx, count));

    const cfund_layer_norm rows = {count / layout.positions, layout.positions, NULL, NULL, 1e-3};
    y = new_array(dtype, count), dx = new_array(dtype, count);
    CHECK(cfund_layer_norm_workspace(&rows, &bytes) == CFUND_OK);
    CHECK(cfund_layer_norm_forward(context, dtype, &rows, x, y) == CFUND_OK);
    CHECK(cfund_layer_norm_backward(context, dtype, &rows, dy, x, dx, NULL, NULL,
                                    new_workspace(bytes), bytes) == CFUND_OK);
    for (ptrdiff_t i = 0; i < count; i++) places[i] = i;
    for (ptrdiff_t i = 0; i < count; i += rows.columns) normalize(places + i, rows.columns, x, dy);
    CHECK(is_close(dtype, y, expected, count) && is_close(dtype, dx, expected_dx, count));
}

/* Each padded cell is the one that it mirrors, and gives its gradient back to that one. */
static void test_borders(void) {
    enum { H = 40, W = 50, C = 19, PADDED = (H + 3) * (W + 49) * C };
    cfund_borders_spec spec = {dtype, CFUND_REFLECT, 1, {1, H, W}, C, {0, 1, 49}, {0, 2, 0}, 0};
    void *x = random_array(dtype, H * W * C), *y = new_array(dtype, PADDED);
    void *dx = new_array(dtype, H * W * C);
    static double expected[H * W * C];
    cfund_plan *plan;
    for (; spec.backward < 2; spec.backward++) {
        void *const arrays[] = {spec.backward ? y : x, spec.backward ? dx : y};
        CHECK(cfund_plan_borders(context, &spec, &plan) == CFUND_OK);
        CHECK(cfund_run(plan, arrays, NULL, 0) == CFUND_OK);
        cfund_plan_destroy(plan);
    }
    memset(expected, 0, sizeof expected);
    for (int i = 0; i < PADDED; i++) {
        const int row = abs(i / C / (W + 49) - 1), column = abs(i / C % (W + 49) - 49);
        const int cell = ((row < H ? row : 2 * H - 2 - row) * W + column) * C + i % C;
        CHECK(get(dtype, y, i) == get(dtype, x, cell));
        expected[cell] += get(dtype, y, i);
    }
    CHECK(is_close(dtype, dx, expected, H * W * C));
    spec.before[2] = W;
    CHECK(cfund_plan_borders(context, &spec, &plan) == CFUND_BAD_SHAPE);
}

static void test_look_up(void) {
    const ptrdiff_t tokens[] = {2, 0, 2, 3};
    void *table = random_array(dtype, 3 * 19), *y = new_array(dtype, 3 * 19);
    CHECK(cfund_look_up(context, dtype, 3, 19, table, 3, tokens + 1, y) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_look_up(context, dtype, 3, 19, table, 3, tokens, y) == CFUND_OK);
    for (ptrdiff_t i = 0; i < 3 * 19; i++)
        CHECK(get(dtype, y, i) == get(dtype, table, tokens[i / 19] * 19 + i % 19));
}

static void test_refusals(void) {
    const cfund_activation unknown = {CFUND_ACTIVATION_COUNT, 0};
    const cfund_layout huge = {PTRDIFF_MAX / 2, 4, 4, 0}, negative = {1, -1, 1, 0};
    void *x = random_array(dtype, 1);
    ptrdiff_t bytes;
    CHECK(cfund_activate(context, dtype, 1, unknown, x, NULL, x) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_softmax(context, dtype, negative, 0, x, x) == CFUND_BAD_SHAPE);
    CHECK(cfund_batch_norm_workspace(dtype, huge, &bytes) == CFUND_TOO_LARGE);
}

void run_tests(cfund_context *given_context, cfund_dtype given_dtype) {
    static const ptrdiff_t shapes[][3] = {{1, 3, 4}, {3, 35, 17}, {2, 67, 5}, {3, 2, 333}};
    context = given_context, dtype = given_dtype;
    for (int i = 0; i < 8; i++) {
        const cfund_layout layout = {shapes[i / 2][0], shapes[i / 2][1], shapes[i / 2][2], i % 2};
        test_copy(layout);
        test_elementwise(layout);
        test_softmax(layout);
        test_pooling(layout, 5, 0);
        test_pooling(layout, 5, 1);
        test_normalization(layout);
    }
    for (int i = 0; i < 4; i++) test_pooling((cfund_layout){1, 3, 4, 0}, 70 + i / 2, i % 2);
    test_borders();
    test_look_up();
    test_refusals();
}
