/* The plans of stacks of recurrent layers: their checks, their arrays, and each layer's job. */
#include "cfund/api/recurrent.h"

#include <string.h>

/* Far more than any model has, and few enough to count the arrays in an int. */
#define MAX_LAYERS (1 << 20)
/* To start a wavefront and to end it. */
#define WAVEFRONT_CYCLES 8000

typedef struct {
    cfund_plan header;
    cfund_rnn_stack s;
    rnn_plan bottom, upper;
    ptrdiff_t width;         /* of each layer's y */
    ptrdiff_t between_bytes; /* of the y that one layer hands to the next, or of its gradient */
    ptrdiff_t gates_bytes;   /* Each layer's tape is its gates, and then that y. */
    ptrdiff_t counters, lengths, between; /* in the workspace, after the layers' own */
    int is_wavefront;    /* Layers run side by side, each a chunk of steps behind the one below. */
    int packing_threads; /* A plan keeps only the threads that it uses itself. */
} stack_plan;

static const rnn_plan *layer_plan(const stack_plan *p, int layer) {
    return layer == 0 ? &p->bottom : &p->upper;
}

static ptrdiff_t item_bytes(const stack_plan *p) { return dtype_bytes(p->s.bottom.dtype); }

static const struct recurrent_kernels *kernels_of(const stack_plan *p) {
    return p->header.context.kernels[p->s.bottom.dtype]->recurrent;
}

/* Of the packed weights of the layers below this one. */
static ptrdiff_t packed_bytes(const stack_plan *p, int layer) {
    const ptrdiff_t each = p->s.bottom.directions * item_bytes(p);
    const ptrdiff_t upper = round_up(each * p->upper.packed_size, CFUND_ALIGNMENT);
    const ptrdiff_t bottom = round_up(each * p->bottom.packed_size, CFUND_ALIGNMENT);
    return layer == 0 ? 0 : bottom + capped_product(layer - 1, upper);
}

/* ---- Running ---- */

static void *offset_by(void *array, ptrdiff_t bytes) {
    return array ? (char *)array + bytes : NULL;
}

static cfund_sequences strided(void *data, const ptrdiff_t *strides) {
    return (cfund_sequences){data, {strides[0], strides[1], strides[2]}};
}

static cfund_sequences between_layers(const stack_plan *p, char *data) {
    return (cfund_sequences){data, {p->s.batch * p->width, p->width, 1}};
}

static char *layer_tape(const stack_plan *p, void *tape, int layer) {
    return offset_by(tape, layer * (p->gates_bytes + p->between_bytes));
}

static cfund_sequences y_on_tape(const stack_plan *p, void *tape, int layer) {
    return between_layers(p, offset_by(layer_tape(p, tape, layer), p->gates_bytes));
}

/* Layers that run in turn need two places at most: one to read, and one to write. */
static ptrdiff_t places_between(const stack_plan *p) {
    if (p->s.pass == CFUND_RNN_RECORD) return 0;
    return p->is_wavefront ? p->s.layers - 1 : least(p->s.layers - 1, 2);
}

static cfund_sequences y_in_workspace(const stack_plan *p, char *workspace, int layer) {
    return between_layers(p, workspace + p->between + layer % places_between(p) * p->between_bytes);
}

static void *if_lstm(const stack_plan *p, void *array) {
    return p->s.bottom.cell == CFUND_LSTM ? array : NULL;
}

static void set_states(const stack_plan *p, int layer, cfund_rnn_arrays *to, void *first_h,
                       void *first_c, void *last_h, void *last_c) {
    const ptrdiff_t at = layer * p->s.batch * p->width * item_bytes(p);
    to->first_h = offset_by(first_h, at), to->first_c = offset_by(if_lstm(p, first_c), at);
    to->last_h = offset_by(last_h, at), to->last_c = offset_by(if_lstm(p, last_c), at);
}

static void set_weights(cfund_rnn_weights *to, const stack_plan *p, int layer, void *const *arrays,
                        int each) {
    arrays += layer * p->s.bottom.directions * each;
    for (int i = 0; i < p->s.bottom.directions; i++, arrays += each) {
        to[i] = (cfund_rnn_weights){arrays[0], arrays[1], NULL, NULL};
        if (each == RNN_WEIGHTS) to[i].input_bias = arrays[2], to[i].hidden_bias = arrays[3];
    }
}

/* Replaces the lengths with a copy, which no other thread can change once it is checked. */
static int check_lengths(const stack_plan *p, char *workspace, const ptrdiff_t **lengths) {
    if (!*lengths || p->s.batch == 0) return 1;
    *lengths = memcpy(workspace + p->lengths, *lengths, (size_t)p->s.batch * sizeof **lengths);
    for (ptrdiff_t i = 0; i < p->s.batch; i++)
        if ((*lengths)[i] < 0 || (*lengths)[i] > p->s.steps) return 0;
    return 1;
}

static cfund_status run_packing(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const stack_plan *p = (const stack_plan *)plan;
    char *packed = arrays[plan->info.array_count - 1];
    (void)workspace, (void)bytes;
    for (int layer = 0; layer < p->s.layers; layer++) {
        cfund_rnn_weights weights[2];
        set_weights(weights, p, layer, arrays, RNN_WEIGHTS);
        kernels_of(p)->pack(layer_plan(p, layer), weights, packed + packed_bytes(p, layer));
    }
    return CFUND_OK;
}

typedef struct {
    const stack_plan *plan;
    char *workspace;
    const ptrdiff_t *lengths;
    void *arrays[RNN_TAPE + 1];
    cfund_atomic layers_taken;
} forward_run;

static cfund_sequences y_of(const forward_run *run, int layer) {
    const stack_plan *p = run->plan;
    if (layer == p->s.layers - 1) return strided(run->arrays[RNN_Y], p->s.y_strides);
    return p->s.pass == CFUND_RNN_RECORD ? y_on_tape(p, run->arrays[RNN_TAPE], layer)
                                         : y_in_workspace(p, run->workspace, layer);
}

static ptrdiff_t layer_workspace_bytes(const stack_plan *p) {
    return most(p->bottom.pass.bytes, p->upper.pass.bytes);
}

static void forward_layer(const forward_run *run, int layer) {
    const stack_plan *p = run->plan;
    void *const *arrays = run->arrays;
    const int is_top = layer == p->s.layers - 1;
    rnn_job job;
    job.plan = layer_plan(p, layer);
    job.workspace = run->workspace;
    job.lengths = run->lengths;
    job.packed = (char *)arrays[RNN_PACKED] + packed_bytes(p, layer);
    job.tape = layer_tape(p, arrays[RNN_TAPE], layer);
    job.values.x = layer ? y_of(run, layer - 1) : strided(arrays[RNN_X], p->s.x_strides);
    job.values.y = y_of(run, layer);
    job.values.cells = strided(is_top ? if_lstm(p, arrays[RNN_CELLS]) : NULL, p->s.cells_strides);
    set_states(p, layer, &job.values, arrays[RNN_FIRST_H], arrays[RNN_FIRST_C], arrays[RNN_LAST_H],
               arrays[RNN_LAST_C]);
    job.progress = job.progress_below = NULL;
    if (p->is_wavefront) {
        cfund_counter *counters = (cfund_counter *)(run->workspace + p->counters);
        job.workspace += layer * layer_workspace_bytes(p);
        if (!is_top) job.progress = counters + layer;
        if (layer > 0) job.progress_below = counters + layer - 1;
    }
    kernels_of(p)->forward(&job);
    if (job.progress) cfund_counter_raise(job.progress, INT64_MAX); /* even if interrupted */
}

/* Tasks take the layers in the order that they start, so none waits for one yet to start. */
static void forward_next_layer(void *argument, ptrdiff_t task, int worker) {
    forward_run *run = argument;
    (void)task, (void)worker;
    forward_layer(run, (int)cfund_atomic_add(&run->layers_taken, 1));
}

static cfund_status run_forward(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const stack_plan *p = (const stack_plan *)plan;
    forward_run run = {p, workspace, arrays[RNN_LENGTHS], {NULL}, 0};
    (void)bytes;
    memcpy(run.arrays, arrays, RNN_TAPE * sizeof *arrays);
    if (p->s.pass == CFUND_RNN_RECORD) run.arrays[RNN_TAPE] = arrays[RNN_TAPE];
    if (!check_lengths(p, workspace, &run.lengths)) return CFUND_BAD_SHAPE;
    if (p->is_wavefront) {
        for (int i = 0; i < p->s.layers; i++)
            ((cfund_counter *)(workspace + p->counters))[i].count = 0;
        run_on_workers(plan, p->s.layers, forward_next_layer, &run);
    } else {
        for (int layer = 0; layer < p->s.layers; layer++) forward_layer(&run, layer);
    }
    return CFUND_OK;
}

static int wants_any(const cfund_rnn_weights *dweights, int directions) {
    for (const cfund_rnn_weights *d = dweights; d < dweights + directions; d++)
        if (d->input || d->hidden || d->input_bias || d->hidden_bias) return 1;
    return 0;
}

static cfund_status run_backward(const cfund_plan *plan, void *const *arrays, char *workspace,
                                 ptrdiff_t bytes) {
    const stack_plan *p = (const stack_plan *)plan;
    const cfund_rnn_stack *s = &p->s;
    void *const *outputs = arrays + RNN_MATRICES + 2 * s->layers * s->bottom.directions;
    void *tape = arrays[RNN_SAVED_TAPE];
    cfund_rnn_weights dweights[2];
    rnn_job job = {.workspace = workspace, .gradients.truncate = s->truncate};
    cfund_rnn_arrays *d = &job.gradients.arrays;
    (void)bytes;
    job.lengths = arrays[RNN_LENGTHS];
    if (!check_lengths(p, workspace, &job.lengths)) return CFUND_BAD_SHAPE;
    job.values.y = strided(arrays[RNN_SAVED_Y], s->y_strides);
    d->y = strided(arrays[RNN_DY], s->dy_strides);
    d->cells = strided(if_lstm(p, arrays[RNN_DCELLS]), s->dcells_strides);
    for (int layer = s->layers - 1; layer >= 0; layer--) {
        job.plan = layer_plan(p, layer);
        job.tape = layer_tape(p, tape, layer);
        job.values.x = layer ? y_on_tape(p, tape, layer - 1) : strided(arrays[RNN_X], s->x_strides);
        d->x = layer ? y_in_workspace(p, workspace, layer - 1)
                     : strided(outputs[RNN_DX], s->dx_strides);
        const ptrdiff_t flow = layer * s->steps * s->batch * p->width * item_bytes(p);
        job.gradients.flow = strided(offset_by(outputs[RNN_FLOW], flow), s->flow_strides);
        set_states(p, layer, &job.values, arrays[RNN_FIRST_H], NULL, NULL, NULL);
        set_states(p, layer, d, outputs[RNN_DFIRST_H], outputs[RNN_DFIRST_C], arrays[RNN_DLAST_H],
                   arrays[RNN_DLAST_C]);
        set_weights(job.weights, p, layer, arrays + RNN_MATRICES, 2);
        set_weights(dweights, p, layer, outputs + RNN_DWEIGHTS, RNN_WEIGHTS);
        job.gradients.weights = wants_any(dweights, s->bottom.directions) ? dweights : NULL;
        kernels_of(p)->backward(&job);
        job.values.y = job.values.x, d->y = d->x, d->cells.data = NULL;
    }
    return CFUND_OK;
}

/* ---- Listing the arrays ---- */

/* An array with no elements may always be NULL. */
static int optional_if(int is_empty) { return is_empty ? ARRAY_OPTIONAL : 0; }

static void add_sequences(stack_plan *p, const char *name, int layers, ptrdiff_t features,
                          const ptrdiff_t *strides, int use) {
    const cfund_rnn_stack *s = &p->s;
    const ptrdiff_t shape[] = {layers, s->steps, s->batch, features};
    const ptrdiff_t all[] = {s->steps * s->batch * features, strides[0], strides[1], strides[2]};
    cfund_add_strided_array(&p->header, name, reals(s->bottom.dtype), 4, shape, all,
                            use | optional_if(s->steps * s->batch == 0));
}

static void add_state(stack_plan *p, const char *name, int use) {
    add_array(&p->header, name, reals(p->s.bottom.dtype),
              capped_product(p->s.layers, p->s.batch * p->width), use | ARRAY_OPTIONAL);
}

static void add_weights(stack_plan *p, int each, int use) {
    const cfund_elements elements = reals(p->s.bottom.dtype);
    for (int i = 0; i < p->s.layers * p->s.bottom.directions; i++) {
        const rnn_plan *layer = layer_plan(p, i / p->s.bottom.directions);
        const rnn_stage *last = &layer->stages[layer->stage_count - 1];
        const ptrdiff_t rows = (last->first_gate + last->gates) * layer->layer.hidden;
        add_array(&p->header, "weight_ih", elements, rows * layer->layer.inputs, use);
        add_array(&p->header, "weight_hh", elements, rows * layer->layer.hidden, use);
        if (each < RNN_WEIGHTS) continue;
        add_array(&p->header, "bias_ih", elements, rows, use | ARRAY_OPTIONAL);
        add_array(&p->header, "bias_hh", elements, rows, use | ARRAY_OPTIONAL);
    }
}

static void add_tape(stack_plan *p, int use) {
    const ptrdiff_t bytes =
        p->gates_bytes + capped_product(p->s.layers - 1, p->gates_bytes + p->between_bytes);
    add_array(&p->header, "tape", CFUND_BYTES, bytes, use | optional_if(bytes == 0));
}

static void add_arrays(stack_plan *p) {
    const cfund_rnn_stack *s = &p->s;
    const int input = ARRAY_OPTIONAL, output = ARRAY_WRITTEN | ARRAY_OPTIONAL;
    add_sequences(p, "x", 1, s->bottom.inputs, s->x_strides, ARRAY_READ);
    add_array(&p->header, "lengths", CFUND_INTEGERS, s->batch, input);
    add_state(p, "first_h", input);
    if (s->pass != CFUND_RNN_BACKWARD) {
        add_state(p, "first_c", input);
        add_array(&p->header, "packed", CFUND_BYTES, packed_bytes(p, s->layers), ARRAY_READ);
        add_sequences(p, "y", 1, p->width, s->y_strides, output);
        add_state(p, "last_h", output), add_state(p, "last_c", output);
        add_sequences(p, "cells", 1, p->width, s->cells_strides, output);
        if (s->pass == CFUND_RNN_RECORD) add_tape(p, ARRAY_WRITTEN);
        return;
    }
    add_sequences(p, "y", 1, p->width, s->y_strides, ARRAY_READ);
    add_tape(p, ARRAY_READ);
    add_sequences(p, "dy", 1, p->width, s->dy_strides, input);
    add_state(p, "dlast_h", input), add_state(p, "dlast_c", input);
    add_sequences(p, "dcells", 1, p->width, s->dcells_strides, input);
    add_weights(p, 2, ARRAY_READ);
    add_sequences(p, "dx", 1, s->bottom.inputs, s->dx_strides, output);
    add_state(p, "dfirst_h", output), add_state(p, "dfirst_c", output);
    add_sequences(p, "flow", s->layers, p->width, s->flow_strides, output);
    add_weights(p, RNN_WEIGHTS, output);
}

/* ---- Planning ---- */

static int has_adjacent_features(const cfund_rnn_stack *s, ptrdiff_t width) {
    if (s->steps == 0 || s->batch == 0) return 1;
    if (s->pass != CFUND_RNN_BACKWARD)
        return width == 1 || (s->y_strides[2] == 1 && s->cells_strides[2] == 1);
    return (s->bottom.inputs == 1 || s->dx_strides[2] == 1) &&
           (width == 1 || (s->y_strides[2] == 1 && s->dy_strides[2] == 1 &&
                           s->dcells_strides[2] == 1 && s->flow_strides[2] == 1));
}

static cfund_status check_stack(const cfund_rnn_stack *s) {
    const cfund_rnn *layer = &s->bottom;
    if (!is_dtype(layer->dtype) || (unsigned)layer->cell >= CFUND_CELL_COUNT ||
        layer->directions < 1 || layer->directions > 2 || s->truncate < 0)
        return CFUND_BAD_ARGUMENT;
    if (layer->inputs < 1 || layer->hidden < 1 || s->layers < 1 || s->steps < 0 || s->batch < 0)
        return CFUND_BAD_SHAPE;
    /* Weights, tapes and workspace take less than this many bytes for each pair counted below. */
    const ptrdiff_t pair_bytes = 256, rows = capped_product(most(s->steps, 1), most(s->batch, 1));
    const ptrdiff_t features = least(most(layer->inputs, layer->hidden), CFUND_SIZE_LIMIT) + 32;
    const ptrdiff_t pairs = capped_product(features, most(rows, layer->hidden));
    if (s->layers > MAX_LAYERS || capped_product(pairs, pair_bytes) >= CFUND_SIZE_LIMIT)
        return CFUND_TOO_LARGE;
    return has_adjacent_features(s, layer->directions * layer->hidden) ? CFUND_OK
                                                                       : CFUND_BAD_ARGUMENT;
}

/* Returns roughly the cycles from start to end. */
static double plan_layers(stack_plan *p, int as_wavefront) {
    const cfund_context *context = &p->header.context;
    const cfund_rnn_stack *s = &p->s;
    const double bottom =
        cfund_rnn_plan_layer(context, s, s->bottom.inputs, as_wavefront, &p->bottom);
    const double upper =
        s->layers > 1 ? cfund_rnn_plan_layer(context, s, p->width, as_wavefront, &p->upper) : 0;
    const double in_turn = bottom + (s->layers - 1) * upper;
    p->is_wavefront = as_wavefront;
    p->header.info.cycles = p->bottom.cycles + (s->layers - 1) * p->upper.cycles;
    p->header.info.workers = (int)most(p->bottom.pass.workers, p->upper.pass.workers);
    if (!as_wavefront) return in_turn;

    const int workers = p->header.info.workers =
        (int)least(workers_for(context, in_turn), s->layers);
    const double lag =
        (double)((workers - 1) * p->upper.pass.chunk_rows) / (double)p->upper.total_rows;
    return (bottom > upper ? bottom : upper) * ((double)ceil_div(s->layers, workers) + lag) +
           WAVEFRONT_CYCLES;
}

static int is_one_group(const rnn_plan *plan) {
    return plan->layer.directions * plan->shares * plan->groups == 1;
}

static stack_plan *begin_stack(const cfund_context *context, const cfund_rnn_stack *s,
                               const char *name, plan_runner *run) {
    const int arrays = RNN_MATRICES + RNN_DWEIGHTS + 2 * (2 + RNN_WEIGHTS) * s->layers;
    stack_plan *p = cfund_plan_begin(context, sizeof *p, arrays, name, run);
    if (!p) return NULL;
    p->s = *s;
    p->width = s->bottom.directions * s->bottom.hidden;
    const double in_turn = plan_layers(p, 0);
    if (s->pass != CFUND_RNN_BACKWARD && s->steps > 1 && is_one_group(&p->bottom) &&
        is_one_group(&p->upper) && plan_layers(p, 1) >= in_turn)
        plan_layers(p, 0);
    return p;
}

static double packing_cycles(const stack_plan *p) {
    return p->s.bottom.directions *
           (moving_cycles(&p->bottom) + (p->s.layers - 1) * moving_cycles(&p->upper));
}

static cfund_status plan_packing(const cfund_plan *reader, cfund_plan **plan) {
    const stack_plan *theirs = (const stack_plan *)reader;
    cfund_context context = reader->context;
    context.threads = theirs->packing_threads;
    stack_plan *p = begin_stack(&context, &theirs->s, "rnn packing", run_packing);
    if (!p) return CFUND_NO_MEMORY;
    choose_workers(&p->header, packing_cycles(p));
    add_weights(p, RNN_WEIGHTS, ARRAY_READ);
    add_array(&p->header, "packed", CFUND_BYTES, packed_bytes(p, p->s.layers), ARRAY_WRITTEN);
    return cfund_plan_finish(&p->header, plan);
}

static const char *pass_name(cfund_rnn_pass pass) {
    switch (pass) {
    case CFUND_RNN_INFER: return "rnn";
    case CFUND_RNN_RECORD: return "rnn with tape";
    case CFUND_RNN_BACKWARD: return "rnn backward";
    }
    return NULL;
}

cfund_status cfund_plan_rnn(const cfund_context *context, const cfund_rnn_stack *s,
                            cfund_plan **plan) {
    if (!can_plan(context, s, plan) || !pass_name(s->pass)) return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_stack(s);
    if (status != CFUND_OK) return status;
    const int is_backward = s->pass == CFUND_RNN_BACKWARD;
    stack_plan *p =
        begin_stack(context, s, pass_name(s->pass), is_backward ? run_backward : run_forward);
    if (!p) return CFUND_NO_MEMORY;
    cfund_plan_info *info = &p->header.info;
    const ptrdiff_t rows = s->steps * s->batch, item = item_bytes(p);
    reserve(&p->between_bytes, rows * p->width, item);
    reserve(&p->gates_bytes, s->bottom.directions * rows * p->bottom.record, item);
    add_arrays(p);

    ptrdiff_t *bytes = &info->workspace_bytes;
    reserve(bytes, p->is_wavefront ? s->layers : 1, layer_workspace_bytes(p));
    p->counters = reserve(bytes, p->is_wavefront ? s->layers : 0, sizeof(cfund_counter));
    p->lengths = reserve(bytes, s->batch, sizeof(ptrdiff_t));
    p->between = reserve(bytes, places_between(p), p->between_bytes);

    const rnn_stage *last = &p->bottom.stages[p->bottom.stage_count - 1];
    const double depth = (double)s->bottom.inputs + (double)(s->layers - 1) * (double)p->width +
                         (double)s->layers * (double)s->bottom.hidden;
    info->flops = (is_backward ? 4 : 2) * (last->first_gate + last->gates) *
                  (double)(rows * p->width) * depth;
    if (p->bottom.rounds[HIDDEN_MATRIX]) info->algorithm = "bfloat16";
    if (!is_backward) {
        p->packing_threads = workers_for(&p->header.context, packing_cycles(p));
        p->header.plan_packing = plan_packing;
        info->packing = 1 + p->bottom.rounds[HIDDEN_MATRIX];
    }
    return cfund_plan_finish(&p->header, plan);
}
