/* Recurrent layers against a naive forward pass, and its finite differences. */
#include "check.h"

#define MAX_HIDDEN 300

typedef struct {
    cfund_rnn layer;
    cfund_rnn_batch batch;
    ptrdiff_t rows; /* of each weight matrix */
    cfund_rnn_weights weights[2];
    cfund_rnn_arrays values;
} problem;

/* The reference reads element i of `array` as that value plus `amount`. */
typedef struct {
    const void *array;
    ptrdiff_t i;
    double amount;
} nudge;

static double value(const problem *p, nudge n, const void *array, ptrdiff_t i) {
    return get(p->layer.dtype, array, i) + (array == n.array && i == n.i ? n.amount : 0);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double hidden_sum(const problem *p, nudge n, const cfund_rnn_weights *w, ptrdiff_t row,
                         const double *h) {
    double sum = value(p, n, w->hidden_bias, row);
    for (ptrdiff_t k = 0; k < p->layer.hidden; k++)
        sum += value(p, n, w->hidden, row * p->layer.hidden + k) * h[k];
    return sum;
}

static void naive_step(const problem *p, nudge n, const cfund_rnn_weights *w, ptrdiff_t x_at,
                       double *h, double *c) {
    const ptrdiff_t size = p->layer.hidden, inputs = p->layer.inputs;
    double a[4 * MAX_HIDDEN] = {0}, b[4 * MAX_HIDDEN] = {0}, reset_h[MAX_HIDDEN] = {0};
    for (ptrdiff_t row = 0; row < p->rows; row++) {
        a[row] = value(p, n, w->input_bias, row);
        for (ptrdiff_t k = 0; k < inputs; k++)
            a[row] +=
                value(p, n, w->input, row * inputs + k) * value(p, n, p->values.x.data, x_at + k);
        b[row] = hidden_sum(p, n, w, row, h);
    }
    for (ptrdiff_t j = 0; j < size; j++) reset_h[j] = sigmoid(a[j] + b[j]) * h[j];
    for (ptrdiff_t j = 0, k = 2 * size; j < size; j++, k++) {
        const double first = a[j] + b[j], second = sigmoid(a[size + j] + b[size + j]);
        switch (p->layer.cell) {
        case CFUND_ELMAN_TANH: h[j] = tanh(first); break;
        case CFUND_ELMAN_RELU: h[j] = fmax(first, 0); break;
        case CFUND_ELMAN_SIGMOID: h[j] = sigmoid(first); break;
        case CFUND_LSTM:
            c[j] = second * c[j] + sigmoid(first) * tanh(a[k] + b[k]);
            h[j] = sigmoid(a[size + k] + b[size + k]) * tanh(c[j]);
            break;
        case CFUND_GRU:
            h[j] = second * h[j] + (1 - second) * tanh(a[k] + sigmoid(first) * b[k]);
            break;
        default: h[j] = second * h[j] + (1 - second) * tanh(a[k] + hidden_sum(p, n, w, k, reset_h));
        }
    }
}

/* Fills y, and returns its dot product with dy. */
static double naive_forward(const problem *p, nudge n, double *y, const void *dy) {
    const ptrdiff_t size = p->layer.hidden, batch = p->batch.size;
    double loss = 0;
    for (int d = 0; d < p->layer.directions; d++) {
        for (ptrdiff_t b = 0; b < batch; b++) {
            double h[MAX_HIDDEN], c[MAX_HIDDEN] = {0};
            for (ptrdiff_t j = 0; j < size; j++)
                h[j] = value(p, n, p->values.first_h, (d * batch + b) * size + j);
            for (ptrdiff_t step = 0; step < p->batch.lengths[b]; step++) {
                const ptrdiff_t row = (d ? p->batch.lengths[b] - 1 - step : step) * batch + b;
                naive_step(p, n, &p->weights[d], row * p->layer.inputs, h, c);
                for (ptrdiff_t j = 0, at = (row * p->layer.directions + d) * size; j < size; j++)
                    loss += (y[at + j] = h[j]) * get(p->layer.dtype, dy, at + j);
            }
        }
    }
    return loss;
}

static void *small_array(cfund_dtype dtype, ptrdiff_t count) {
    void *array = random_array(dtype, count);
    for (ptrdiff_t i = 0; i < count; i++) put(dtype, array, i, get(dtype, array, i) / 8);
    return array;
}

static cfund_rnn_weights new_weights(const problem *p, void *(*make)(cfund_dtype, ptrdiff_t)) {
    cfund_rnn_weights weights;
    weights.input = make(p->layer.dtype, p->rows * p->layer.inputs);
    weights.hidden = make(p->layer.dtype, p->rows * p->layer.hidden);
    weights.input_bias = make(p->layer.dtype, p->rows);
    weights.hidden_bias = make(p->layer.dtype, p->rows);
    return weights;
}

static cfund_sequences new_sequences(const problem *p, ptrdiff_t features,
                                     void *(*make)(cfund_dtype, ptrdiff_t)) {
    return (cfund_sequences){make(p->layer.dtype, p->batch.steps * p->batch.size * features),
                             {p->batch.size * features, features, 1}};
}

/* Every element must be written; one of them, if `y` is given, is compared with a difference. */
static void check_gradient(const problem *p, const void *array, const void *gradient,
                           ptrdiff_t count, double *y, const void *dy) {
    for (ptrdiff_t i = 0; i < count; i++) CHECK(isfinite(get(p->layer.dtype, gradient, i)));
    if (!y) return;
    const ptrdiff_t i = count / 3;
    const double above = naive_forward(p, (nudge){array, i, 1e-6}, y, dy);
    const double slope = (above - naive_forward(p, (nudge){array, i, -1e-6}, y, dy)) / 2e-6;
    CHECK(fabs(get(p->layer.dtype, gradient, i) - slope) < 2e-5 * (1 + fabs(slope)));
}

static void check_layer(cfund_context *context, cfund_rnn layer, ptrdiff_t steps, ptrdiff_t size,
                        int differences) {
    static const int gates[] = {1, 1, 1, 4, 3, 3};
    const cfund_dtype dtype = layer.dtype;
    const ptrdiff_t width = layer.directions * layer.hidden;
    ptrdiff_t lengths[40];
    for (ptrdiff_t i = 0; i < size; i++) lengths[i] = steps - i * 2 % (steps + 1);
    problem p = {
        .layer = layer, .batch = {steps, size, lengths}, .rows = gates[layer.cell] * layer.hidden};
    cfund_rnn_weights dweights[2];
    for (int d = 0; d < layer.directions; d++)
        p.weights[d] = new_weights(&p, small_array), dweights[d] = new_weights(&p, new_array);
    p.values.x = new_sequences(&p, layer.inputs, random_array);
    p.values.y = new_sequences(&p, width, new_array);
    p.values.first_h = random_array(dtype, size * width);
    p.values.last_h = new_array(dtype, size * width);
    cfund_rnn_gradients gradients = {.weights = dweights};
    gradients.arrays.x = new_sequences(&p, layer.inputs, new_array);
    gradients.arrays.y = new_sequences(&p, width, random_array);
    gradients.arrays.first_h = new_array(dtype, size * width);

    cfund_rnn_sizes sizes;
    CHECK(cfund_rnn_measure(context, &layer, &p.batch, &sizes) == CFUND_OK);
    const ptrdiff_t forward = sizes.forward_workspace_bytes,
                    backward = sizes.backward_workspace_bytes;
    void *packed = new_workspace(sizes.packed_bytes), *tape = new_workspace(sizes.tape_bytes);
    void *workspace = new_workspace(forward);
    CHECK(cfund_rnn_pack(context, &layer, p.weights, packed) == CFUND_OK);
    CHECK(cfund_rnn_forward(context, &layer, &p.batch, packed, &p.values, tape, workspace, 0) ==
          CFUND_SMALL_WORKSPACE);
    CHECK(cfund_rnn_forward(context, &layer, &p.batch, packed, &p.values, tape, workspace,
                            forward) == CFUND_OK);
    CHECK(cfund_rnn_backward(context, &layer, &p.batch, p.weights, &p.values, tape, &gradients,
                             new_workspace(backward), backward) == CFUND_OK);

    const void *dy = gradients.arrays.y.data;
    double *y = calloc((size_t)(steps * size * width), sizeof *y),
           *scratch = differences ? y : NULL;
    naive_forward(&p, (nudge){NULL, 0, 0}, y, dy);
    CHECK(is_close(dtype, p.values.y.data, y, steps * size * width));
    const cfund_rnn_weights *w = &p.weights[layer.directions - 1],
                            *dw = &dweights[layer.directions - 1];
    check_gradient(&p, p.values.x.data, gradients.arrays.x.data, steps * size * layer.inputs,
                   scratch, dy);
    check_gradient(&p, p.values.first_h, gradients.arrays.first_h, size * width, scratch, dy);
    check_gradient(&p, w->input, dw->input, p.rows * layer.inputs, scratch, dy);
    check_gradient(&p, w->hidden, dw->hidden, p.rows * layer.hidden, scratch, dy);
    check_gradient(&p, w->input_bias, dw->input_bias, p.rows, scratch, dy);
    check_gradient(&p, w->hidden_bias, dw->hidden_bias, p.rows, scratch, dy);
    free(y);
}

/* Layers that run side by side give the bits that they give in turn. */
static void check_wavefront(cfund_context *context, cfund_dtype dtype) {
    enum { LAYERS = 3, STEPS = 200, HIDDEN = 20 };
    const cfund_rnn_stack stack = {{dtype, CFUND_LSTM, HIDDEN, HIDDEN, 1},
                                   CFUND_RNN_INFER,
                                   LAYERS,
                                   STEPS,
                                   1,
                                   .x_strides = {HIDDEN, 0, 1},
                                   .y_strides = {HIDDEN, 0, 1},
                                   .cells_strides = {0, 0, 1}};
    void *weights[4 * LAYERS + 1] = {NULL}, *x = random_array(dtype, STEPS * HIDDEN), *y[2];
    for (int i = 0; i < 4 * LAYERS; i++)
        weights[i] = small_array(dtype, i % 4 < 2 ? 4 * HIDDEN * HIDDEN : 4 * HIDDEN);
    for (int i = 0; i < 2; i++) {
        cfund_plan *plan, *packing;
        CHECK(cfund_set_num_threads(context, i ? LAYERS : 1) == CFUND_OK);
        CHECK(cfund_plan_rnn(context, &stack, &plan) == CFUND_OK);
        CHECK(cfund_plan_describe(plan)->workers == (i ? LAYERS : 1));
        CHECK(cfund_plan_packing(plan, &packing) == CFUND_OK);
        void *packed = new_workspace(cfund_plan_describe(packing)->arrays[4 * LAYERS].bytes);
        weights[4 * LAYERS] = packed, y[i] = new_array(dtype, STEPS * HIDDEN);
        CHECK(cfund_run(packing, weights, NULL, 0) == CFUND_OK);
        void *const arrays[] = {x, NULL, NULL, NULL, packed, y[i], NULL, NULL, NULL};
        const ptrdiff_t bytes = cfund_workspace_bytes(plan);
        CHECK(cfund_run(plan, arrays, new_workspace(bytes), bytes) == CFUND_OK);
        cfund_plan_destroy(packing), cfund_plan_destroy(plan);
    }
    for (ptrdiff_t i = 0; i < STEPS * HIDDEN; i++)
        CHECK(get(dtype, y[0], i) == get(dtype, y[1], i));
}

static cfund_status measure(cfund_context *context, cfund_rnn layer, cfund_rnn_batch batch) {
    cfund_rnn_sizes sizes;
    return cfund_rnn_measure(context, &layer, &batch, &sizes);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK);
    for (cfund_cell cell = CFUND_ELMAN_TANH; cell < CFUND_CELL_COUNT; cell++) {
        check_layer(context, (cfund_rnn){dtype, cell, 1, 1, 1}, 3, 1, 1);
        check_layer(context, (cfund_rnn){dtype, cell, 5, 19, 2}, 4, 3, 1);
        check_layer(context, (cfund_rnn){dtype, cell, 17, 7, 1}, 9, 37, 0); /* several tasks */
    }
    /* A side task; a team; and then splits, slices and teams together. */
    check_layer(context, (cfund_rnn){dtype, CFUND_GRU, 60, 33, 1}, 300, 1, 0);
    check_layer(context, (cfund_rnn){dtype, CFUND_GRU_RESET_BEFORE, 3, 230, 1}, 4, 2, 0);
    CHECK(cfund_set_num_threads(context, 12) == CFUND_OK);
    check_layer(context, (cfund_rnn){dtype, CFUND_LSTM, 9, 130, 1}, 14, 14, 0);
    check_layer(context, (cfund_rnn){dtype, CFUND_GRU, 9, 40, 1}, 70, 16,
                0); /* many chunks a job */
    check_wavefront(context, dtype);

    const ptrdiff_t huge = PTRDIFF_MAX / 2, too_long = 3;
    const cfund_rnn lstm = {dtype, CFUND_LSTM, 4, 4, 1};
    const cfund_rnn_batch one = {1, 1, NULL};
    CHECK(measure(context, lstm, (cfund_rnn_batch){2, 1, &too_long}) == CFUND_BAD_SHAPE);
    CHECK(measure(context, lstm, (cfund_rnn_batch){huge, huge, NULL}) == CFUND_TOO_LARGE);
    CHECK(measure(context, (cfund_rnn){dtype, CFUND_GRU, 4, huge, 1}, one) == CFUND_TOO_LARGE);
    CHECK(measure(context, (cfund_rnn){dtype, CFUND_GRU, 4, 4, 3}, one) == CFUND_BAD_ARGUMENT);
}
