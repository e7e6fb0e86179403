/* Conveniences over the plans, which take their arrays as arguments. */
#include <string.h>

#include "cfund/api/conv.h"
#include "cfund/api/layers.h"
#include "cfund/api/recurrent.h"

/* Runs a plan once, if planning has succeeded, and destroys it. */
static cfund_status run_once(cfund_status planned, cfund_plan **plan, void *const *arrays,
                             void *workspace, ptrdiff_t bytes) {
    if (planned != CFUND_OK) return planned;
    const cfund_status status = cfund_run(*plan, arrays, workspace, bytes);
    cfund_plan_destroy(*plan);
    return status;
}

/* Plans cfund_plan_<kernel>(context, &spec), and runs it once on `arrays`. The thread count may
 * have risen since the caller asked for the workspace; then one thread does the work. */
#define RUN_ON(kernel, arrays, workspace, bytes)                                                   \
    cfund_plan *plan;                                                                              \
    cfund_status planned = cfund_plan_##kernel(context, &spec, &plan);                             \
    if (planned == CFUND_OK && plan->info.workspace_bytes > (bytes)) {                             \
        cfund_context alone = *context;                                                            \
        alone.threads = 1;                                                                         \
        cfund_plan_destroy(plan);                                                                  \
        planned = cfund_plan_##kernel(&alone, &spec, &plan);                                       \
    }                                                                                              \
    return run_once(planned, &plan, (void *const *)(arrays), workspace, bytes)

/* The same, on the remaining arguments. */
#define RUN_ONCE(kernel, workspace, bytes, ...)                                                    \
    const void *arrays[] = {__VA_ARGS__};                                                          \
    RUN_ON(kernel, arrays, workspace, bytes)

/* ---- One recurrent layer ---- */

static cfund_rnn_stack lone_layer(const cfund_rnn *layer, cfund_rnn_pass pass,
                                  const cfund_rnn_batch *batch) {
    cfund_rnn_stack s = {.pass = pass, .layers = 1};
    if (layer) s.bottom = *layer; /* Otherwise its 0 directions are refused. */
    if (batch) s.steps = batch->steps, s.batch = batch->size;
    s.y_strides[2] = s.cells_strides[2] = s.flow_strides[2] = 1;
    s.dx_strides[2] = s.dy_strides[2] = s.dcells_strides[2] = 1;
    return s;
}

static void *take_strides(ptrdiff_t *strides, const cfund_sequences *view) {
    if (view->data) memcpy(strides, view->strides, sizeof view->strides);
    return view->data;
}

/* Lists the first `each` arrays of every direction, and returns the end of the list. */
static void **list_weights(void **list, const cfund_rnn *layer, const cfund_rnn_weights *weights,
                           int each) {
    for (int i = 0; i < least(layer->directions, 2); i++, list += each) {
        const cfund_rnn_weights w = weights ? weights[i] : (cfund_rnn_weights){0};
        void *const all[] = {w.input, w.hidden, w.input_bias, w.hidden_bias};
        memcpy(list, all, (size_t)each * sizeof *all);
    }
    return list;
}

static int has_stray_cells(const cfund_rnn *layer, const cfund_rnn_arrays *arrays) {
    return layer->cell != CFUND_LSTM && (arrays->cells.data || arrays->first_c || arrays->last_c);
}

static cfund_status run_rnn(const cfund_context *context, cfund_rnn_stack spec, void *const *arrays,
                            void *workspace, ptrdiff_t bytes) {
    RUN_ON(rnn, arrays, workspace, bytes);
}

cfund_status cfund_rnn_measure(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, cfund_rnn_sizes *sizes) {
    if (!sizes) return CFUND_BAD_ARGUMENT;
    *sizes = (cfund_rnn_sizes){0};
    const cfund_rnn_pass passes[] = {CFUND_RNN_INFER, CFUND_RNN_RECORD, CFUND_RNN_BACKWARD};
    for (int i = 0; i < 3; i++) {
        const cfund_rnn_stack s = lone_layer(layer, passes[i], batch);
        cfund_plan *plan;
        const cfund_status status = cfund_plan_rnn(context, &s, &plan);
        if (status != CFUND_OK) return status;
        ptrdiff_t *workspace = s.pass == CFUND_RNN_BACKWARD ? &sizes->backward_workspace_bytes
                                                            : &sizes->forward_workspace_bytes;
        *workspace = most(*workspace, plan->info.workspace_bytes);
        if (s.pass == CFUND_RNN_RECORD) {
            sizes->packed_bytes = plan->info.arrays[RNN_PACKED].bytes;
            sizes->tape_bytes = plan->info.arrays[RNN_TAPE].bytes;
        }
        cfund_plan_destroy(plan);
    }
    for (ptrdiff_t i = 0; batch && batch->lengths && i < batch->size; i++)
        if (batch->lengths[i] < 0 || batch->lengths[i] > batch->steps) return CFUND_BAD_SHAPE;
    return CFUND_OK;
}

cfund_status cfund_rnn_pack(const cfund_context *context, const cfund_rnn *layer,
                            const cfund_rnn_weights *weights, void *packed) {
    const cfund_rnn_stack s = lone_layer(layer, CFUND_RNN_INFER, NULL);
    cfund_plan *reader, *plan;
    cfund_status status = cfund_plan_rnn(context, &s, &reader);
    if (status != CFUND_OK) return status;
    void *arrays[2 * RNN_WEIGHTS + 1];
    *list_weights(arrays, layer, weights, RNN_WEIGHTS) = packed;
    status = run_once(cfund_plan_packing(reader, &plan), &plan, arrays, NULL, 0);
    cfund_plan_destroy(reader);
    return status;
}

cfund_status cfund_rnn_forward(const cfund_context *context, const cfund_rnn *layer,
                               const cfund_rnn_batch *batch, const void *packed,
                               const cfund_rnn_arrays *values, void *tape, void *workspace,
                               ptrdiff_t bytes) {
    if (!layer || !batch || !values || has_stray_cells(layer, values)) return CFUND_BAD_ARGUMENT;
    cfund_rnn_stack s = lone_layer(layer, tape ? CFUND_RNN_RECORD : CFUND_RNN_INFER, batch);
    void *const arrays[] = {take_strides(s.x_strides, &values->x),
                            (void *)batch->lengths,
                            values->first_h,
                            values->first_c,
                            (void *)packed,
                            take_strides(s.y_strides, &values->y),
                            values->last_h,
                            values->last_c,
                            take_strides(s.cells_strides, &values->cells),
                            tape};
    return run_rnn(context, s, arrays, workspace, bytes);
}

cfund_status cfund_rnn_backward(const cfund_context *context, const cfund_rnn *layer,
                                const cfund_rnn_batch *batch, const cfund_rnn_weights *weights,
                                const cfund_rnn_arrays *values, const void *tape,
                                const cfund_rnn_gradients *gradients, void *workspace,
                                ptrdiff_t bytes) {
    if (!layer || !batch || !values || !gradients || has_stray_cells(layer, &gradients->arrays))
        return CFUND_BAD_ARGUMENT;
    const cfund_rnn_arrays *d = &gradients->arrays;
    cfund_rnn_stack s = lone_layer(layer, CFUND_RNN_BACKWARD, batch);
    s.truncate = gradients->truncate;
    void *arrays[RNN_MATRICES + 2 * 2 + RNN_DWEIGHTS + 2 * RNN_WEIGHTS] = {
        take_strides(s.x_strides, &values->x),
        (void *)batch->lengths,
        values->first_h,
        take_strides(s.y_strides, &values->y),
        (void *)tape,
        take_strides(s.dy_strides, &d->y),
        d->last_h,
        d->last_c,
        take_strides(s.dcells_strides, &d->cells)};
    void **outputs = list_weights(arrays + RNN_MATRICES, layer, weights, 2);
    outputs[RNN_DX] = take_strides(s.dx_strides, &d->x);
    outputs[RNN_DFIRST_H] = d->first_h, outputs[RNN_DFIRST_C] = d->first_c;
    outputs[RNN_FLOW] = take_strides(s.flow_strides, &gradients->flow);
    list_weights(outputs + RNN_DWEIGHTS, layer, gradients->weights, RNN_WEIGHTS);
    return run_rnn(context, s, arrays, workspace, bytes);
}

/* ---- Convolution ---- */

struct cfund_conv_plan {
    headed_conv_plan whole;
};

static void set_dense_strides(ptrdiff_t *strides, ptrdiff_t channels, const ptrdiff_t *size,
                              int channels_last) {
    ptrdiff_t stride = channels_last ? most(channels, 1) : 1;
    for (int i = 2; i >= 0; i--) {
        strides[2 + i] = stride;
        stride = capped_product(stride, most(size[i], 1));
    }
    strides[1] = channels_last ? 1 : stride;
    strides[0] = channels_last ? stride : capped_product(stride, most(channels, 1));
}

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *s,
                                    cfund_conv_pass pass, cfund_conv_plan **plan) {
    if (plan) *plan = NULL;
    if (!s || !plan) return CFUND_BAD_ARGUMENT;
    cfund_conv conv = {s->dtype,
                       pass,
                       s->batch,
                       s->in_channels,
                       s->out_channels,
                       s->groups,
                       .direct = s->direct,
                       .prepacked = s->prepacked};
    for (int i = 0; i < 3; i++) {
        conv.input[i] = s->input[i], conv.output[i] = s->output[i], conv.kernel[i] = s->kernel[i];
        conv.stride[i] = s->stride[i], conv.dilation[i] = s->dilation[i], conv.pad[i] = s->pad[i];
    }
    const int back = pass == CFUND_CONV_TRANSPOSED;
    set_dense_strides(conv.source_strides, back ? s->out_channels : s->in_channels,
                      back ? s->output : s->input, s->source_channels_last);
    set_dense_strides(conv.target_strides, back ? s->in_channels : s->out_channels,
                      back ? s->input : s->output, s->target_channels_last);
    cfund_plan *made;
    const cfund_status status = cfund_plan_conv(context, &conv, &made);
    *plan = (cfund_conv_plan *)made;
    return status;
}

void cfund_conv_plan_destroy(cfund_conv_plan *plan) { cfund_plan_destroy((cfund_plan *)plan); }

const char *cfund_conv_algorithm(const cfund_conv_plan *plan) {
    return plan->whole.header.info.algorithm;
}

ptrdiff_t cfund_conv_workspace_bytes(const cfund_conv_plan *plan) {
    return cfund_workspace_bytes(&plan->whole.header);
}

ptrdiff_t cfund_conv_packed_bytes(const cfund_conv_plan *plan) {
    return plan->whole.conv.packed_bytes;
}

int cfund_conv_packing(const cfund_conv_plan *plan) { return plan->whole.header.info.packing; }

cfund_status cfund_conv_pack(const cfund_conv_plan *reader, const void *w, const void *bias,
                             void *packed, void *workspace, ptrdiff_t bytes) {
    void *const arrays[] = {(void *)w, (void *)bias, packed};
    cfund_plan *plan;
    return run_once(cfund_plan_packing((const cfund_plan *)reader, &plan), &plan, arrays, workspace,
                    bytes);
}

static int has_shape(const cfund_tensor *t, ptrdiff_t batch, ptrdiff_t channels,
                     const ptrdiff_t *size) {
    return t->shape[0] == batch && t->shape[1] == channels &&
           memcmp(t->shape + 2, size, 3 * sizeof *size) == 0;
}

/* Runs a copy of the plan with this call's strides and activation, which any algorithm can take. */
static cfund_status run_conv(const cfund_conv_plan *plan, const cfund_tensor *source,
                             const cfund_tensor *target, cfund_activation activation,
                             void *const *arrays, void *workspace, ptrdiff_t bytes) {
    headed_conv_plan copy = plan->whole;
    cfund_conv *s = &copy.conv.shape;
    const int back = s->pass == CFUND_CONV_TRANSPOSED;
    if (!has_shape(back ? target : source, s->batch, s->in_channels, s->input) ||
        !has_shape(back ? source : target, s->batch, s->out_channels, s->output))
        return CFUND_BAD_SHAPE;
    memcpy(s->source_strides, source->strides, sizeof source->strides);
    memcpy(s->target_strides, target->strides, sizeof target->strides);
    s->activation = activation;
    return cfund_run(&copy.header, arrays, workspace, bytes);
}

cfund_status cfund_conv_run(const cfund_conv_plan *plan, const cfund_tensor *source, const void *w,
                            const void *bias, const void *packed, cfund_activation activation,
                            const cfund_tensor *target, void *workspace, ptrdiff_t bytes) {
    if (!plan || plan->whole.conv.pass == CFUND_CONV_WEIGHT_GRADIENT || !source || !target ||
        (unsigned)activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    void *const arrays[] = {source->data, (void *)w, (void *)bias,
                            plan->whole.conv.shape.prepacked ? (void *)packed : NULL, target->data};
    return run_conv(plan, source, target, activation, arrays, workspace, bytes);
}

cfund_status cfund_conv_weight_gradient(const cfund_conv_plan *plan, const cfund_tensor *x,
                                        const cfund_tensor *dy, void *dw, void *dbias,
                                        void *workspace, ptrdiff_t bytes) {
    if (!plan || plan->whole.conv.pass != CFUND_CONV_WEIGHT_GRADIENT || !x || !dy)
        return CFUND_BAD_ARGUMENT;
    void *const arrays[] = {x->data, dy->data, dw, dbias};
    return run_conv(plan, x, dy, (cfund_activation){CFUND_IDENTITY, 0}, arrays, workspace, bytes);
}

/* ---- Pooling, normalisation and elementwise layers ---- */

/* Notes a plan's workspace, if planning has succeeded, and destroys it. */
static cfund_status size_once(cfund_status planned, cfund_plan **plan, ptrdiff_t *bytes) {
    if (planned != CFUND_OK) return planned;
    if (bytes) *bytes = cfund_workspace_bytes(*plan);
    cfund_plan_destroy(*plan);
    return bytes ? CFUND_OK : CFUND_BAD_ARGUMENT;
}

/* For the sizes that no context affects. */
static const cfund_context ANY_CONTEXT = {.threads = 1};

cfund_status cfund_copy(const cfund_context *context, cfund_dtype dtype, const cfund_tensor *from,
                        const cfund_tensor *to) {
    if (!from || !to) return CFUND_BAD_ARGUMENT;
    if (memcmp(from->shape, to->shape, sizeof to->shape) != 0) return CFUND_BAD_SHAPE;
    static const int result = 0;
    ptrdiff_t strides[2][CFUND_MAP_MAX_RANK];
    cfund_map spec = {dtype,
                      5,
                      1,
                      1,
                      .strides = (const ptrdiff_t (*)[CFUND_MAP_MAX_RANK])strides,
                      .results = &result};
    memcpy(spec.shape, to->shape, sizeof to->shape);
    memcpy(strides[0], from->strides, sizeof from->strides);
    memcpy(strides[1], to->strides, sizeof to->strides);
    RUN_ONCE(map, NULL, 0, from->data, to->data);
}

/* Runs a program over the flat arrays a and b, and writes its last value. */
static cfund_status map_flat(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                             const cfund_map_instruction *program, int length, const void *a,
                             const void *b, void *out) {
    static const ptrdiff_t strides[3][CFUND_MAP_MAX_RANK] = {{1}, {1}, {1}};
    const int result = 1 + length;
    const cfund_map spec = {dtype, 1, 2, 1, length, {count}, strides, program, &result};
    RUN_ONCE(map, NULL, 0, a, b, out);
}

cfund_status cfund_activate(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                            cfund_activation activation, const void *x, const void *addend,
                            void *y) {
    const cfund_map_instruction program[] = {
        {.operation = CFUND_MAP_ADD, .operands = {0, 1}},
        {CFUND_MAP_ACTIVATE, {addend ? 2 : 0}, activation.kind, activation.parameter}};
    if (!addend) return map_flat(context, dtype, count, program + 1, 1, x, x, y);
    return map_flat(context, dtype, count, program, activation.kind == CFUND_IDENTITY ? 1 : 2, x,
                    addend, y);
}

cfund_status cfund_activate_backward(const cfund_context *context, cfund_dtype dtype,
                                     ptrdiff_t count, cfund_activation activation, const void *dy,
                                     const void *saved, void *dx) {
    const cfund_map_instruction gradient = {
        CFUND_MAP_ACTIVATE_BACKWARD, {0, 1}, activation.kind, activation.parameter};
    return map_flat(context, dtype, count, &gradient, 1, dy, saved, dx);
}

cfund_status cfund_dropout(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           double rate, uint64_t key, const void *x, void *y) {
    const cfund_dropout_spec spec = {dtype, layout, rate};
    RUN_ONCE(dropout, NULL, 0, x, &key, y);
}

cfund_status cfund_look_up(const cfund_context *context, cfund_dtype dtype, ptrdiff_t rows,
                           ptrdiff_t columns, const void *table, ptrdiff_t count,
                           const ptrdiff_t *tokens, void *y) {
    const cfund_look_up_spec spec = {dtype, rows, columns, count, 0};
    RUN_ONCE(look_up, NULL, 0, table, tokens, y);
}

cfund_status cfund_softmax(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           int logarithm, const void *x, void *y) {
    const cfund_softmax_spec spec = {dtype, layout, logarithm, 0};
    RUN_ONCE(softmax, NULL, 0, x, y);
}

cfund_status cfund_softmax_backward(const cfund_context *context, cfund_dtype dtype,
                                    cfund_layout layout, int logarithm, const void *dy,
                                    const void *y, void *dx) {
    const cfund_softmax_spec spec = {dtype, layout, logarithm, 1};
    RUN_ONCE(softmax, NULL, 0, y, dy, dx);
}

cfund_status cfund_resample_workspace(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_resampling *layer, int backward,
                                      ptrdiff_t *bytes) {
    if (!layer) return CFUND_BAD_ARGUMENT;
    const cfund_resample_spec spec = {dtype, *layer, .backward = backward};
    cfund_plan *plan;
    const cfund_status status = size_once(cfund_plan_resample(context, &spec, &plan), &plan, bytes);
    /* A program may take what its allocator returns for no bytes as a failure. */
    if (status == CFUND_OK) *bytes = most(*bytes, CFUND_ALIGNMENT);
    return status;
}

static cfund_status resample(const cfund_context *context, cfund_dtype dtype,
                             const cfund_resampling *layer, int backward, const void *source,
                             const void *winners, void *target, void *workspace, ptrdiff_t bytes) {
    if (!layer) return CFUND_BAD_ARGUMENT;
    const cfund_resample_spec spec = {dtype, *layer, .backward = backward};
    RUN_ONCE(resample, workspace, bytes, source, winners, target);
}

cfund_status cfund_resample(const cfund_context *context, cfund_dtype dtype,
                            const cfund_resampling *layer, const void *x, void *y, void *winners,
                            void *workspace, ptrdiff_t bytes) {
    return resample(context, dtype, layer, 0, x, winners, y, workspace, bytes);
}

cfund_status cfund_resample_backward(const cfund_context *context, cfund_dtype dtype,
                                     const cfund_resampling *layer, const void *dy,
                                     const void *winners, void *dx, void *workspace,
                                     ptrdiff_t bytes) {
    return resample(context, dtype, layer, 1, dy, winners, dx, workspace, bytes);
}

cfund_status cfund_batch_norm_workspace(cfund_dtype dtype, cfund_layout layout, ptrdiff_t *bytes) {
    const cfund_batch_norm_spec spec = {dtype, layout, .backward = 1};
    cfund_plan *plan;
    return size_once(cfund_plan_batch_norm(&ANY_CONTEXT, &spec, &plan), &plan, bytes);
}

static cfund_batch_norm_spec batch_norm_spec(cfund_dtype dtype, const cfund_batch_norm *n,
                                             int backward) {
    return (cfund_batch_norm_spec){
        dtype,      n->layout, n->eps,
        n->measure, backward,  .activation = {n->relu ? CFUND_RELU : CFUND_IDENTITY, 0}};
}

cfund_status cfund_batch_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_batch_norm *n, const void *x, void *y,
                                      void *workspace, ptrdiff_t bytes) {
    if (!n) return CFUND_BAD_ARGUMENT;
    const cfund_batch_norm_spec spec = batch_norm_spec(dtype, n, 0);
    ptrdiff_t fault;
    RUN_ONCE(batch_norm, workspace, bytes, x, n->lengths, n->weight, n->bias, n->mean, n->variance,
             NULL, y, NULL, NULL, NULL, NULL, NULL, NULL, &fault);
}

cfund_status cfund_batch_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_batch_norm *n, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes) {
    if (!n || !dweight != !dbias) return CFUND_BAD_ARGUMENT;
    const cfund_batch_norm_spec spec = batch_norm_spec(dtype, n, 1);
    RUN_ONCE(batch_norm, workspace, bytes, x, n->lengths, n->weight, n->bias, n->mean, n->variance,
             NULL, dy, dx, dweight, dbias, NULL);
}

cfund_status cfund_layer_norm_workspace(const cfund_layer_norm *n, ptrdiff_t *bytes) {
    if (!n) return CFUND_BAD_ARGUMENT;
    const cfund_layer_norm_spec spec = {CFUND_FLOAT64, n->rows, n->columns, n->eps, .backward = 1};
    cfund_plan *plan;
    return size_once(cfund_plan_layer_norm(&ANY_CONTEXT, &spec, &plan), &plan, bytes);
}

cfund_status cfund_layer_norm_forward(const cfund_context *context, cfund_dtype dtype,
                                      const cfund_layer_norm *n, const void *x, void *y) {
    if (!n) return CFUND_BAD_ARGUMENT;
    const cfund_layer_norm_spec spec = {dtype, n->rows, n->columns, n->eps, .backward = 0};
    RUN_ONCE(layer_norm, NULL, 0, x, n->weight, n->bias, y);
}

cfund_status cfund_layer_norm_backward(const cfund_context *context, cfund_dtype dtype,
                                       const cfund_layer_norm *n, const void *dy, const void *x,
                                       void *dx, void *dweight, void *dbias, void *workspace,
                                       ptrdiff_t bytes) {
    if (!n) return CFUND_BAD_ARGUMENT;
    const cfund_layer_norm_spec spec = {dtype, n->rows, n->columns, n->eps, .backward = 1};
    RUN_ONCE(layer_norm, workspace, bytes, x, n->weight, dy, dx, dweight, dbias);
}

/* ---- Optimizers and losses ---- */

/* Runs a step on one parameter, whose averages are the first of these that are not NULL. */
static cfund_status step_once(const cfund_context *context, cfund_dtype dtype,
                              cfund_status (*plan_step)(const cfund_context *,
                                                        const cfund_arrays_spec *, cfund_plan **),
                              const void *settings, cfund_update *u, void *m, void *v,
                              void *largest_v) {
    const cfund_arrays_spec spec = {dtype, 1, &u->count, !m ? 0 : !v ? 1 : !largest_v ? 2 : 3};
    double squares = 0;
    const void *arrays[] = {&squares,   settings, u->weights, u->gradient,
                            u->updated, m,        v,          largest_v};
    cfund_plan *plan;
    const cfund_status status =
        run_once(plan_step(context, &spec, &plan), &plan, (void *const *)arrays, NULL, 0);
    u->overflowed = 0;
    for (ptrdiff_t i = 0; !isfinite(squares) && i < u->count; i++)
        u->overflowed |=
            isfinite(get_real(dtype, u->weights, i)) && !isfinite(get_real(dtype, u->updated, i));
    return status;
}

cfund_status cfund_sgd_step(const cfund_context *context, cfund_dtype dtype, const cfund_sgd *o,
                            cfund_update *u, void *b) {
    if (!o || !u) return CFUND_BAD_ARGUMENT;
    const cfund_sgd_settings settings = {o->lr, o->weight_decay, o->momentum, o->dampening,
                                         o->nesterov};
    return step_once(context, dtype, cfund_plan_sgd, &settings, u, b, NULL, NULL);
}

cfund_status cfund_adam_step(const cfund_context *context, cfund_dtype dtype, const cfund_adam *o,
                             cfund_update *u, void *m, void *v, void *largest_v) {
    if (!o || !u) return CFUND_BAD_ARGUMENT;
    const cfund_adam_settings settings = {o->lr,    o->weight_decay, o->decoupled_decay, o->beta1,
                                          o->beta2, o->eps,          (double)o->step};
    return step_once(context, dtype, cfund_plan_adam, &settings, u, m, v, largest_v);
}

cfund_status cfund_sum_of_squares(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                                  const void *x, double *sum) {
    const cfund_arrays_spec spec = {dtype, 1, &count, 0};
    RUN_ONCE(sum_of_squares, NULL, 0, sum, x);
}

cfund_status cfund_cross_entropy(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_labelled_logits *b) {
    if (!b) return CFUND_BAD_ARGUMENT;
    const cfund_cross_entropy_spec spec = {dtype, b->rows, b->classes};
    RUN_ONCE(cross_entropy, NULL, 0, &b->scale, b->logits, b->labels, b->weights, b->losses,
             b->gradient);
}

cfund_status cfund_pairwise_loss(const cfund_context *context, cfund_dtype dtype,
                                 const cfund_pairs *p, double *sum) {
    if (!p) return CFUND_BAD_ARGUMENT;
    const cfund_pairwise_loss_spec spec = {dtype, p->kind, p->count};
    RUN_ONCE(pairwise_loss, NULL, 0, &p->scale, p->outputs, p->targets, p->weights,
             p->positive_weights, p->losses, p->gradient, sum);
}

/* ---- Signal filtering ---- */

cfund_status cfund_filter_needs(const cfund_context *context, const cfund_filter *filter,
                                ptrdiff_t *workspace_bytes, double *cycles) {
    if (!cycles) return CFUND_BAD_ARGUMENT;
    cfund_plan *plan;
    const cfund_status status = cfund_plan_filter(context, filter, &plan);
    if (plan) *cycles = plan->info.cycles;
    return size_once(status, &plan, workspace_bytes);
}

cfund_status cfund_filter_apply(const cfund_context *context, const cfund_filter *filter,
                                const void *x, const void *kernel, void *y, void *workspace,
                                ptrdiff_t bytes) {
    if (!filter) return CFUND_BAD_ARGUMENT;
    const cfund_filter spec = *filter;
    RUN_ONCE(filter, workspace, bytes, x, kernel, y);
}

cfund_status cfund_filter_spectra(const cfund_context *context, const cfund_spectra *spectra,
                                  void *x, const void *kernel) {
    if (!spectra) return CFUND_BAD_ARGUMENT;
    const cfund_spectra spec = *spectra;
    RUN_ONCE(spectra, NULL, 0, kernel, x);
}

cfund_status cfund_filter_range(const cfund_context *context, cfund_dtype dtype, const void *x,
                                ptrdiff_t count, double range[2]) {
    const cfund_flat_spec spec = {dtype, count};
    RUN_ONCE(range, NULL, 0, x, range);
}

cfund_status cfund_filter_census(const cfund_context *context, cfund_dtype dtype, const void *x,
                                 ptrdiff_t count, const double limits[CFUND_CENSUS_LIMITS],
                                 ptrdiff_t below[CFUND_CENSUS_LIMITS]) {
    const cfund_flat_spec spec = {dtype, count};
    RUN_ONCE(census, NULL, 0, x, limits, below);
}
