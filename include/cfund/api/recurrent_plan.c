/* Cuts a recurrent layer's work up, as api/recurrent.h describes. */
#include "cfund/api/recurrent.h"

/* Weights up to this size stay in a core's second-level cache beside a step's other data. */
#define CACHED_BYTES (768 * 1024)
/* A team's member needs this much work in a step to pay for meeting the others after it. */
#define MEMBER_CYCLES 3000
/* And a pipeline this much in a chunk's products, to pay for handing the chunk over. */
#define HANDOVER_CYCLES 8000
#define LONE_CHUNK_SUMS 16384
#define MAX_SHARES 16
/* Bytes between two threads' workspaces: further than a hardware prefetcher runs ahead. */
#define THREAD_GAP 32768

/* The widest panel that the register tile takes, unless one of 3 vectors cuts more evenly. */
static ptrdiff_t panel_for(const cfund_kernels *kernels, ptrdiff_t columns) {
    const ptrdiff_t vecs = ceil_div(columns, kernels->lanes);
    const int threes = kernels->panel_vecs == 4 && (vecs == 5 || (vecs <= 12 && vecs % 3 == 0));
    return (threes ? 3 : kernels->panel_vecs) * kernels->lanes;
}

/* An odd number of cache lines, so that the rows of a tile fall in different sets. */
static ptrdiff_t row_stride(const rnn_plan *plan, ptrdiff_t count) {
    const ptrdiff_t line = CFUND_ALIGNMENT / dtype_bytes(plan->layer.dtype);
    return (ceil_div(count, line) | 1) * line;
}

static void add_stage(rnn_plan *plan, rnn_update update, int first_gate, int gates) {
    const cfund_kernels *kernels = plan->context->kernels[plan->layer.dtype];
    const ptrdiff_t columns = gates * plan->layer.hidden;
    const ptrdiff_t panel = gates == 3 ? 3 * kernels->lanes : panel_for(kernels, columns);
    plan->stages[plan->stage_count++] =
        (rnn_stage){update, first_gate, gates, plan->columns, columns, panel};
    plan->columns += round_up(columns, kernels->lanes);
}

static void plan_weights(rnn_plan *plan) {
    const cfund_rnn *layer = &plan->layer;
    const cfund_kernels *kernels = plan->context->kernels[layer->dtype];
    plan->stage_count = 0;
    plan->columns = 0;
    int recorded = 0; /* values on the tape for each unit; see kernels/recurrent/cells.h */
    switch (layer->cell) {
    case CFUND_LSTM: add_stage(plan, UPDATE_LSTM, 0, 4), recorded = 5; break;
    case CFUND_GRU: add_stage(plan, UPDATE_GRU, 0, 3), recorded = 4; break;
    case CFUND_GRU_RESET_BEFORE:
        add_stage(plan, UPDATE_GRU_GATES, 0, 2);
        add_stage(plan, UPDATE_GRU_CANDIDATE, 2, 1), recorded = 3;
        break;
    default: add_stage(plan, (rnn_update)layer->cell, 0, 1);
    }
    plan->record = round_up(recorded * layer->hidden, kernels->lanes);
    plan->input_panel = panel_for(kernels, layer->inputs);
    plan->hidden_panel = panel_for(kernels, layer->hidden);
    plan->packed_size = capped_product(plan->columns, layer->inputs + layer->hidden + 2);
    plan->x_row = row_stride(plan, layer->inputs + 1);
    plan->h_row = row_stride(plan, layer->hidden + 1);
    plan->sum_row = row_stride(plan, plan->columns);
}

/* Roughly what one core takes to multiply rows by `depth` rows of weights. With few rows, it is
 * the time to read the weights. */
static double product_cycles(const rnn_plan *plan, ptrdiff_t rows, ptrdiff_t depth) {
    const int lanes = plan->context->kernels[plan->layer.dtype]->lanes;
    return (double)most(rows, 2) * (double)depth * (double)plan->columns / (2 * lanes);
}

/* Groups are as small as makes good use of the weights that each step reads, which leaves the most
 * tasks. This must not depend on the threads: it settles the order of the gradients' sums. */
static void plan_groups(rnn_plan *plan) {
    const ptrdiff_t size = plan->batch, hidden = plan->layer.hidden;
    const ptrdiff_t bytes = plan->columns * hidden * dtype_bytes(plan->layer.dtype);
    const ptrdiff_t fewest_to_split = bytes <= CACHED_BYTES ? 3 : 32;
    /* Each task has its own copy of the weights and of their gradients, which its rows must pay
     * for: in time, and past two tasks in memory as well. */
    const ptrdiff_t rows = plan->total_rows / plan->layer.directions;
    const ptrdiff_t depth = plan->layer.inputs + hidden;
    const ptrdiff_t affordable = least(least(rows / 48, most(rows / (2 * depth), 2)), MAX_SHARES);
    const int halves = plan->layer.directions == 1 && size >= fewest_to_split;
    const ptrdiff_t wanted = most(size / 16, halves ? 2 : 1);
    const ptrdiff_t shares = least(wanted, affordable);
    plan->shares = shares < 2 ? 1 : shares / 2 * 2;
    plan->groups = ceil_div(size, plan->shares * RNN_MAX_GROUP);
    plan->group_size = size ? ceil_div(size, plan->shares * plan->groups) : 0;
    plan->streams_weights = bytes > CACHED_BYTES;
}

/* A lone task of several chunks can be pipelined. */
static int could_pipeline(const rnn_plan *plan, const rnn_pass *pass) {
    return plan->layer.directions * plan->shares == 1 && plan->total_rows > pass->chunk_rows;
}

/* `side_depth` is that of the products which do not wait for the state. */
static void plan_threads(const rnn_plan *plan, rnn_pass *pass, ptrdiff_t side_depth) {
    const ptrdiff_t tasks = plan->layer.directions * plan->shares;
    const ptrdiff_t depth = plan->layer.inputs + plan->layer.hidden;
    const double cycles = plan->layer.directions * product_cycles(plan, plan->total_rows, depth);
    const int useful = workers_for(plan->context, cycles);
    const double members =
        product_cycles(plan, plan->group_size, plan->layer.hidden) / MEMBER_CYCLES;
    const int team = members < useful ? (int)members : useful;
    pass->team = team > tasks ? team : 1;
    pass->workers = pass->team > 1 ? 1 : useful;
    pass->pipelined = pass->workers > 1 && could_pipeline(plan, pass) &&
                      product_cycles(plan, pass->chunk_rows, side_depth) > HANDOVER_CYCLES;
}

/* Chunks of `rows`, rounded down to whole steps. Narrow layers take more in a lone task, to pay for
 * handing each chunk to another thread. */
static void plan_chunks(const rnn_plan *plan, rnn_pass *pass, ptrdiff_t rows) {
    if (plan->layer.directions * plan->shares == 1)
        rows = most(rows, least(LONE_CHUNK_SUMS / plan->sum_row, 256));
    const ptrdiff_t steps = least(rows / most(plan->group_size, 1), plan->steps);
    pass->chunk_rows = most(steps, 1) * plan->group_size;
}

/* Keeps apart what two threads may write, if the pass can have two. */
static void leave_gap(const rnn_plan *plan, const rnn_pass *pass, ptrdiff_t *bytes) {
    if (plan->layer.directions * plan->shares > 1 || could_pipeline(plan, pass))
        reserve(bytes, THREAD_GAP, 1);
}

/* Ends the parts of a chunk, and reserves their second copy. */
static void end_chunk_parts(const rnn_plan *plan, rnn_pass *pass, ptrdiff_t *bytes) {
    pass->chunk_bytes = 0;
    if (!could_pipeline(plan, pass)) return;
    leave_gap(plan, pass, bytes);
    pass->chunk_bytes = reserve(bytes, *bytes, 1);
}

static void plan_forward(const rnn_plan *plan, rnn_pass *pass) {
    const ptrdiff_t item = dtype_bytes(plan->layer.dtype), size = plan->group_size;
    /* A group that fills the tile by itself keeps its sums in the nearest cache, step by step. */
    const int fills_tile = size >= 8 && plan->packed_size * item <= CACHED_BYTES;
    plan_chunks(plan, pass, fills_tile ? size : 48);
    ptrdiff_t bytes = 0;
    pass->input_sums = reserve(&bytes, pass->chunk_rows * plan->sum_row, item);
    end_chunk_parts(plan, pass, &bytes);
    pass->hidden_sums =
        reserve(&bytes, plan->layer.cell == CFUND_GRU ? size * plan->sum_row : 0, item);
    pass->h = reserve(&bytes, 2 * size * plan->h_row, item);
    pass->c = reserve(&bytes, size * plan->h_row, item);
    if (could_pipeline(plan, pass)) leave_gap(plan, pass, &bytes);
    pass->x = reserve(&bytes, pass->chunk_rows * plan->x_row, item);
    leave_gap(plan, pass, &bytes);
    pass->task_bytes = bytes;
    pass->bytes = capped_product(bytes, plan->layer.directions * plan->shares);
}

static void plan_backward(const rnn_plan *plan, rnn_pass *pass) {
    const cfund_rnn *layer = &plan->layer;
    const ptrdiff_t item = dtype_bytes(layer->dtype);
    plan_chunks(plan, pass, 96); /* A panel of so many rows fills half of the nearest cache. */
    const ptrdiff_t rows = pass->chunk_rows;
    ptrdiff_t bytes = 0;
    pass->reset_h = reserve(&bytes, (plan->stage_count - 1) * rows * plan->h_row, item);
    pass->input_sums = pass->hidden_sums = reserve(&bytes, rows * plan->sum_row, item);
    if (layer->cell == CFUND_GRU) pass->hidden_sums = reserve(&bytes, rows * plan->sum_row, item);
    end_chunk_parts(plan, pass, &bytes);
    pass->h = reserve(&bytes, plan->group_size * plan->h_row, item);
    pass->c = reserve(&bytes, plan->group_size * plan->h_row, item);
    pass->transposed =
        reserve(&bytes, capped_product(plan->columns, plan->x_row + plan->h_row), item);
    if (could_pipeline(plan, pass)) leave_gap(plan, pass, &bytes);
    pass->x = reserve(&bytes, rows * plan->x_row, item);
    pass->previous_h = reserve(&bytes, rows * plan->h_row, item);
    pass->dx = reserve(&bytes, rows * plan->x_row, item);
    pass->weight_sums = reserve(&bytes, plan->packed_size, item);
    leave_gap(plan, pass, &bytes);
    pass->task_bytes = bytes;

    bytes = capped_product(bytes, layer->directions * plan->shares);
    pass->zeros = reserve(&bytes, plan->h_row, item);
    const ptrdiff_t reverse_rows = (layer->directions - 1) * plan->steps * plan->batch;
    pass->reverse_dx = reserve(&bytes, reverse_rows * layer->inputs, item);
    pass->bytes = bytes;
}

int cfund_rnn_plan_layer(const cfund_context *context, const cfund_rnn_stack *stack,
                         ptrdiff_t inputs, rnn_plan *plan) {
    *plan = (rnn_plan){context, stack->bottom, stack->steps, stack->batch,
                       .total_rows = stack->steps * stack->batch};
    plan->layer.inputs = inputs;
    plan_weights(plan);
    plan_groups(plan);
    const int is_backward = stack->pass == CFUND_RNN_BACKWARD;
    (is_backward ? plan_backward : plan_forward)(plan, &plan->pass);
    plan_threads(plan, &plan->pass, is_backward ? 2 * inputs + plan->layer.hidden : inputs);
    return (int)most(plan->pass.workers, plan->pass.team);
}
