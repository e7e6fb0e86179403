#include "check.h"

enum { MOST = 9001 };
static double expected[3][MOST];

static void *squares(cfund_dtype dtype, ptrdiff_t count) {
    void *array = random_array(dtype, count);
    for (ptrdiff_t i = 0; i < count; i++) put(dtype, array, i, pow(get(dtype, array, i), 2) + 0.1);
    return array;
}

static cfund_update random_update(cfund_dtype dtype, ptrdiff_t count) {
    const cfund_update update = {count, random_array(dtype, count), random_array(dtype, count),
                                 new_array(dtype, count), -1};
    return update;
}

static void test_sgd(cfund_context *context, cfund_dtype dtype, ptrdiff_t count) {
    cfund_sgd options = {0.5, 0.1, 0.9, 0.2, (int)(count % 2)};
    cfund_update update = random_update(dtype, count);
    void *b = random_array(dtype, count);
    for (ptrdiff_t i = 0; i < count; i++) {
        const double w = get(dtype, update.weights, i),
                     g = get(dtype, update.gradient, i) + 0.1 * w;
        expected[1][i] = 0.9 * get(dtype, b, i) + 0.8 * g;
        expected[0][i] = w - 0.5 * (options.nesterov ? g + 0.9 * expected[1][i] : expected[1][i]);
    }
    CHECK(cfund_sgd_step(context, dtype, &options, &update, b) == CFUND_OK && !update.overflowed);
    CHECK(is_close(dtype, update.updated, expected[0], count));
    CHECK(is_close(dtype, b, expected[1], count));
    CHECK(cfund_sgd_step(context, dtype, &options, &update, NULL) == CFUND_BAD_ARGUMENT);
    put(dtype, b, count - 1, INFINITY);
    CHECK(cfund_sgd_step(context, dtype, &options, &update, b) == CFUND_OK && update.overflowed);
}

static void test_adam(cfund_context *context, cfund_dtype dtype, ptrdiff_t count) {
    cfund_adam options = {0.5, 0.1, 0.2, 0.9, 0.99, 1e-3, 2};
    cfund_update update = random_update(dtype, count);
    void *m = random_array(dtype, count), *v = squares(dtype, count);
    void *largest = count % 2 ? squares(dtype, count) : NULL;
    for (ptrdiff_t i = 0; i < count; i++) {
        const double w = get(dtype, update.weights, i),
                     g = get(dtype, update.gradient, i) + 0.1 * w;
        expected[1][i] = 0.9 * get(dtype, m, i) + 0.1 * g;
        expected[2][i] = 0.99 * get(dtype, v, i) + 0.01 * g * g;
        const double used = fmax(expected[2][i], largest ? get(dtype, largest, i) : 0);
        expected[0][i] = w - 0.5 * (0.2 * w + expected[1][i] / 0.19 / (sqrt(used / 0.0199) + 1e-3));
    }
    CHECK(cfund_adam_step(context, dtype, &options, &update, m, v, largest) == CFUND_OK);
    CHECK(!update.overflowed && is_close(dtype, update.updated, expected[0], count));
    CHECK(is_close(dtype, m, expected[1], count) && is_close(dtype, v, expected[2], count));
    options.step = 0;
    CHECK(cfund_adam_step(context, dtype, &options, &update, m, v, NULL) == CFUND_BAD_ARGUMENT);
}

static void test_sum_of_squares(cfund_context *context, cfund_dtype dtype, ptrdiff_t count) {
    void *x = random_array(dtype, count);
    double sum, reference = 0;
    for (ptrdiff_t i = 0; i < count; i++) reference += pow(get(dtype, x, i), 2);
    CHECK(cfund_sum_of_squares(context, dtype, count, x, &sum) == CFUND_OK);
    CHECK(fabs(sum - reference) <= (dtype == CFUND_FLOAT32 ? 1e-6 : 1e-13) * reference);
    put(dtype, x, count - 1, NAN);
    CHECK(cfund_sum_of_squares(context, dtype, count, x, &sum) == CFUND_OK && isnan(sum));
    CHECK(cfund_sum_of_squares(context, dtype, 0, x, &sum) == CFUND_OK && sum == 0);
    CHECK(cfund_sum_of_squares(context, dtype, -1, x, &sum) == CFUND_BAD_SHAPE);
}

static void test_cross_entropy(cfund_context *context, cfund_dtype dtype, ptrdiff_t classes) {
    enum { ROWS = 200 };
    ptrdiff_t labels[ROWS];
    const cfund_labelled_logits batch = {.rows = ROWS,
                                         .classes = classes,
                                         .logits = random_array(dtype, ROWS * classes),
                                         .labels = labels,
                                         .weights = squares(dtype, classes),
                                         .scale = 0.25,
                                         .losses = new_array(dtype, ROWS),
                                         .gradient = new_array(dtype, ROWS * classes)};
    for (ptrdiff_t row = 0; row < ROWS; row++) {
        const ptrdiff_t label = labels[row] = row % (classes + 2) - 1, first = row * classes;
        const int counts = label >= 0 && label < classes;
        const double w = counts ? get(dtype, batch.weights, label) : 0;
        double sum = 0;
        for (ptrdiff_t c = 0; c < classes; c++) sum += exp(get(dtype, batch.logits, first + c));
        expected[0][row] = counts ? w * (log(sum) - get(dtype, batch.logits, first + label)) : 0;
        for (ptrdiff_t c = 0; c < classes; c++)
            expected[1][first + c] =
                0.25 * w * (exp(get(dtype, batch.logits, first + c)) / sum - (c == label));
    }
    CHECK(cfund_cross_entropy(context, dtype, &batch) == CFUND_OK);
    CHECK(is_close(dtype, batch.losses, expected[0], ROWS));
    CHECK(is_close(dtype, batch.gradient, expected[1], ROWS * classes));
}

static void test_pairwise_loss(cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                               cfund_pairwise_kind kind) {
    const cfund_pairs pairs = {.kind = kind,
                               .count = count,
                               .outputs = random_array(dtype, count),
                               .targets = squares(dtype, count),
                               .weights = count % 2 ? squares(dtype, count) : NULL,
                               .positive_weights = count % 3 ? squares(dtype, count) : NULL,
                               .scale = 0.25,
                               .losses = new_array(dtype, count),
                               .gradient = new_array(dtype, count)};
    double sum, reference = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        const double z = get(dtype, pairs.outputs, i), y = get(dtype, pairs.targets, i);
        const double w = pairs.weights ? get(dtype, pairs.weights, i) : 1, s = 1 / (1 + exp(-z));
        const double p = pairs.positive_weights ? get(dtype, pairs.positive_weights, i) : 1;
        const int logistic = kind == CFUND_LOGISTIC;
        expected[0][i] = w * (logistic ? -p * y * log(s) - (1 - y) * log(1 - s) : pow(z - y, 2));
        expected[1][i] = 0.25 * w * (logistic ? (1 - y) * s - p * y * (1 - s) : 2 * (z - y));
        reference += expected[0][i];
    }
    CHECK(cfund_pairwise_loss(context, dtype, &pairs, &sum) == CFUND_OK);
    CHECK(fabs(sum - reference) <= (dtype == CFUND_FLOAT32 ? 1e-6 : 1e-13) * reference);
    CHECK(is_close(dtype, pairs.losses, expected[0], count));
    CHECK(is_close(dtype, pairs.gradient, expected[1], count));
}

/* With no label twice in a row, there are (steps + count choose 2 count) alignments, and with even
 * chances all are alike. At each step, one class or another is the alignment's. */
static void test_ctc(cfund_context *context, cfund_dtype dtype, ptrdiff_t longest) {
    enum { STEPS = 40, BATCH = 5, CLASSES = 4, ROWS = STEPS * BATCH };
    const cfund_ctc_spec spec = {dtype, STEPS, BATCH, CLASSES, longest, 0, 1};
    ptrdiff_t labels[BATCH * STEPS], steps[BATCH], counts[BATCH];
    void *log_probs = new_array(dtype, ROWS * CLASSES), *losses = new_array(dtype, BATCH);
    void *gradient = new_array(dtype, ROWS * CLASSES), *sums = new_array(dtype, ROWS);
    for (ptrdiff_t i = 0; i < ROWS * CLASSES; i++) put(dtype, log_probs, i, -log(CLASSES));
    for (ptrdiff_t i = 0; i < BATCH * longest; i++) labels[i] = 1 + i % (CLASSES - 1);
    for (ptrdiff_t i = 0; i < BATCH; i++) {
        steps[i] = STEPS - i, counts[i] = longest / (i + 1);
        const double t = (double)steps[i], n = (double)counts[i];
        expected[0][i] =
            t * log(CLASSES) - lgamma(t + n + 1) + lgamma(2 * n + 1) + lgamma(t - n + 1);
    }
    cfund_plan *plan;
    CHECK(cfund_plan_ctc(context, &spec, &plan) == CFUND_OK);
    const ptrdiff_t bytes = cfund_workspace_bytes(plan);
    void *const arrays[] = {log_probs, labels, steps, counts, losses, gradient};
    CHECK(cfund_run(plan, arrays, new_workspace(bytes), bytes) == CFUND_OK);
    cfund_plan_destroy(plan);
    for (ptrdiff_t row = 0; row < ROWS; row++) {
        double sum = 0;
        for (ptrdiff_t c = 0; c < CLASSES; c++) sum += get(dtype, gradient, row * CLASSES + c);
        put(dtype, sums, row, sum);
        expected[1][row] = row / BATCH < steps[row % BATCH] ? -1 : 0;
    }
    CHECK(is_close(dtype, losses, expected[0], BATCH) && is_close(dtype, sums, expected[1], ROWS));
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    for (ptrdiff_t size = 1; size <= 34; size++) {
        const ptrdiff_t count = size == 34 ? MOST : size;
        test_sgd(context, dtype, count);
        test_adam(context, dtype, count);
        test_sum_of_squares(context, dtype, count);
        test_cross_entropy(context, dtype, size + 1);
        test_pairwise_loss(context, dtype, count, CFUND_SQUARED_ERROR);
        test_pairwise_loss(context, dtype, count, CFUND_LOGISTIC);
        test_ctc(context, dtype, size - 1);
    }
}
