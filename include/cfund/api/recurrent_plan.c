/* Cuts a recurrent layer's work up, as api/recurrent.h describes. */
#include "cfund/api/recurrent.h"

#include <math.h>

#include "cfund/api/recurrent_cost.h"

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
    int recorded = 0; /* values on the tape for each unit; see kernels/recurrent/cells.h */
    switch (layer->cell) {
    case CFUND_LSTM: add_stage(plan, UPDATE_LSTM, 0, 4), recorded = 5; break;
    case CFUND_GRU: add_stage(plan, UPDATE_GRU, 0, 3), recorded = 4; break;
    case CFUND_GRU_RESET_BEFORE:
        add_stage(plan, UPDATE_GRU_GATES, 0, 2);
        add_stage(plan, UPDATE_GRU_CANDIDATE, 2, 1), recorded = 3;
        break;
    case CFUND_ELMAN_RELU: add_stage(plan, UPDATE_RELU, 0, 1); break;
    case CFUND_ELMAN_SIGMOID: add_stage(plan, UPDATE_SIGMOID, 0, 1); break;
    default: add_stage(plan, UPDATE_TANH, 0, 1);
    }
    const rnn_stage *first = plan->stages, *last = first + plan->stage_count - 1;
    plan->unit_grain = kernels->lanes;
    while (plan->unit_grain * first->gates % first->panel ||
           plan->unit_grain * last->gates % last->panel)
        plan->unit_grain += kernels->lanes;
    plan->record = round_up(recorded * layer->hidden, kernels->lanes);
    plan->input_panel = panel_for(kernels, layer->inputs);
    plan->hidden_panel = panel_for(kernels, layer->hidden);
    plan->packed_size = capped_product(plan->columns, layer->inputs + layer->hidden + 2);
    plan->x_row = spread(layer->inputs + 1, layer->dtype);
    plan->h_row = spread(layer->hidden + 1, layer->dtype);
    plan->sum_row = spread(plan->columns, layer->dtype);
}

/* This follows from the layer alone, since its packed weights serve every shape. A short product
 * would gain less than its rounding costs, and a pair of units must not span two gates. */
static void plan_precision(rnn_plan *plan, int is_allowed) {
    const cfund_rnn *layer = &plan->layer;
    const cfund_context *context = plan->context;
    if (!is_allowed || layer->dtype != CFUND_FLOAT32 || !context->bfloat16 ||
        context->dot_time > 1 || layer->hidden < 32 || layer->hidden % 2)
        return;
    plan->rounds[HIDDEN_MATRIX] = 1;
    plan->rounds[INPUT_MATRIX] = layer->inputs >= 32;
    plan->pair_row = spread(most(plan->x_row, plan->sum_row) / 2 + 64, layer->dtype);
}

/* Groups are as small as makes good use of the weights that each step reads, which leaves the most
 * tasks. This must not depend on the threads: it settles the order of the gradients' sums. */
static void plan_groups(rnn_plan *plan) {
    const ptrdiff_t size = plan->batch, hidden = plan->layer.hidden;
    const ptrdiff_t bytes = plan->columns * hidden * dtype_bytes(plan->layer.dtype);
    const ptrdiff_t fewest_to_split = bytes <= resident_bytes(L2_BYTES) ? 3 : 32;
    /* Each task has its own copy of the weights and of their gradients, which its rows must pay
     * for: in time, and past two tasks in memory as well. */
    const ptrdiff_t rows = plan->total_rows / plan->layer.directions;
    const ptrdiff_t depth = plan->layer.inputs + hidden;
    const ptrdiff_t affordable = least(least(rows / 48, most(rows / (2 * depth), 2)), MAX_SHARES);
    const int halves = plan->layer.directions == 1 && size >= fewest_to_split;
    /* A narrow layer's chunks are too brief to cut many ways, and small groups cost it little. */
    const ptrdiff_t fewest_shares = !halves ? 1 : bytes <= 2 * L1_BYTES && size >= 32 ? 4 : 2;
    const ptrdiff_t wanted = most(size / 16, fewest_shares);
    const ptrdiff_t shares = least(wanted, affordable);
    plan->shares = shares < 2 ? 1 : shares / 2 * 2;
    plan->groups = ceil_div(size, plan->shares * RNN_MAX_GROUP);
    plan->group_size = size ? ceil_div(size, plan->shares * plan->groups) : 0;
}

/* ---- Sharing the work ---- */

static int lanes_of(const rnn_pass *pass) {
    return pass->tasks * (seats_of(pass->sharing) + pass->sharing.side_tasks);
}

/* Rounded down to whole steps. */
static ptrdiff_t chunk_rows(const rnn_plan *plan, ptrdiff_t group_size, ptrdiff_t rows) {
    return most(least(rows / most(group_size, 1), plan->steps), 1) * group_size;
}

/* Fills in what follows from the sharing. The backward pass's chunks settle the order of its sums,
 * so they follow from the shapes alone. */
static void share_as(rnn_plan *plan, int is_backward, rnn_sharing sharing, int workers) {
    rnn_pass *pass = &plan->pass;
    const ptrdiff_t item = dtype_bytes(plan->layer.dtype);
    const ptrdiff_t cache = resident_bytes(plan->context->l2_bytes);
    pass->sharing = sharing;
    pass->tasks = (int)(plan->layer.directions * plan->shares * sharing.splits);
    pass->workers = (int)least(workers, lanes_of(pass));
    pass->group_size = ceil_div(plan->group_size, sharing.splits);
    pass->streams_weights =
        plan->columns * plan->layer.hidden * weight_bytes(plan) / sharing.team > cache;

    /* A panel of 96 rows fills half of the nearest cache. */
    ptrdiff_t rows = is_backward ? 96 : 48;
    /* Narrow layers take more in a lone task, to pay for handing each chunk to another thread. */
    if (pass->tasks == 1 && (is_backward || sharing.side_tasks))
        rows = most(rows, least(LONE_CHUNK_SUMS / plan->sum_row, 256));
    /* A group that fills the tile by itself keeps its sums in the nearest cache, step by step. */
    if (!is_backward && !is_in_lanes(sharing) && pass->group_size >= 8 &&
        plan->packed_size * item <= cache)
        rows = pass->group_size;
    pass->chunk_rows = chunk_rows(plan, pass->group_size, rows);
    pass->job_chunks = job_chunks(plan, is_backward);
}

/* Takes the sharing that ends first, and returns its cycles. Near ties go to the simpler. */
static double choose_sharing(rnn_plan *plan, int is_backward, int threads) {
    rnn_sharing best = {1, 1, 1, 0};
    share_as(plan, is_backward, best, 1);
    const int tasks = plan->pass.tasks;
    plan->cycles = pass_cycles(plan, is_backward);
    const int workers = (int)least(threads, workers_for(plan->context, plan->cycles));
    share_as(plan, is_backward, best, workers);
    double least_cycles = pass_cycles(plan, is_backward);
    const ptrdiff_t most_cuts = workers == 1 ? 0 : least(plan->group_size, RNN_MAX_TASKS / tasks);
    for (int cuts = 1; cuts <= most_cuts && tasks * cuts <= 2 * workers; cuts++) {
        for (int team = 1; team <= CFUND_MAX_TEAM; team++) {
            const int most_side = (int)ceil_div(2 * workers, tasks);
            for (int side = 0; side <= most_side; side += 1 + side / 8) {
                const rnn_sharing sharing = {is_backward ? 1 : cuts, is_backward ? cuts : 1, team,
                                             side};
                if (is_in_lanes(sharing) && tasks * cuts * team > most(workers, tasks)) break;
                if (is_backward && side == 0) continue;
                share_as(plan, is_backward, sharing, workers);
                const double cycles = pass_cycles(plan, is_backward);
                if (cycles < 0.97 * least_cycles) best = sharing, least_cycles = cycles;
            }
        }
    }
    share_as(plan, is_backward, best, workers);
    return least_cycles;
}

/* ---- The workspace ---- */

/* Keeps apart what two threads may write. */
static void leave_gap(const rnn_pass *pass, ptrdiff_t *bytes) {
    if (pass->workers > 1) reserve(bytes, THREAD_GAP, 1);
}

static void lay_out_task(const rnn_plan *plan, int is_backward, rnn_pass *pass) {
    const ptrdiff_t item = dtype_bytes(plan->layer.dtype), rows = pass->chunk_rows;
    const int is_gru = plan->layer.cell == CFUND_GRU;
    ptrdiff_t bytes = 0;
    pass->input_sums = pass->hidden_sums = reserve(&bytes, rows * plan->sum_row, item);
    if (is_backward && is_gru) pass->hidden_sums = reserve(&bytes, rows * plan->sum_row, item);
    if (is_backward)
        pass->reset_h = reserve(&bytes, (plan->stage_count - 1) * rows * plan->h_row, item);
    if (pass->sharing.side_tasks) {
        leave_gap(pass, &bytes);
        pass->chunk_bytes = reserve(&bytes, PIPELINE_DEPTH - 1, bytes);
    }

    const ptrdiff_t size = pass->group_size;
    if (!is_backward && is_gru) pass->hidden_sums = reserve(&bytes, size * plan->sum_row, item);
    pass->h = reserve(&bytes, (is_backward ? 1 : 2) * size * plan->h_row, item);
    pass->c = reserve(&bytes, size * plan->h_row, item);
    if (is_backward) {
        pass->transposed = reserve(&bytes, plan->columns * (plan->x_row + plan->h_row), item);
        if (pass->sharing.side_tasks) leave_gap(pass, &bytes);
        pass->weight_sums = reserve(&bytes, plan->packed_size, item);
    }
    leave_gap(pass, &bytes);
    pass->task_bytes = bytes;
}

static void lay_out(const rnn_plan *plan, int is_backward, rnn_pass *pass) {
    const ptrdiff_t item = dtype_bytes(plan->layer.dtype), rows = pass->chunk_rows;
    lay_out_task(plan, is_backward, pass);
    pass->x = reserve(&pass->scratch_bytes, rows * plan->x_row, item);
    pass->previous_h = reserve(&pass->scratch_bytes, is_backward * rows * plan->h_row, item);
    pass->dx = reserve(&pass->scratch_bytes, is_backward * rows * plan->x_row, item);
    pass->pairs = reserve(&pass->scratch_bytes, (rows + 1) * plan->pair_row, item);
    leave_gap(pass, &pass->scratch_bytes);

    pass->bytes = capped_product(pass->task_bytes, pass->tasks);
    pass->scratch = reserve(&pass->bytes, pass->workers, pass->scratch_bytes);
    const ptrdiff_t teams = pass->sharing.team > 1 ? pass->tasks * pass->sharing.slices : 0;
    pass->teams = reserve(&pass->bytes, teams, sizeof(cfund_team));
    const ptrdiff_t lanes = is_in_lanes(pass->sharing) ? lanes_of(pass) : 0;
    pass->progress = reserve(&pass->bytes, lanes, sizeof(cfund_counter));
    pass->cursors = reserve(&pass->bytes, lanes, RNN_CURSOR_BYTES);
    if (!is_backward) return;
    pass->zeros = reserve(&pass->bytes, plan->h_row, item);
    const ptrdiff_t reverse_rows = (plan->layer.directions - 1) * plan->total_rows;
    pass->reverse_dx = reserve(&pass->bytes, reverse_rows * plan->layer.inputs, item);
}

double cfund_rnn_plan_layer(const cfund_context *context, const cfund_rnn_stack *stack,
                            ptrdiff_t inputs, int in_wavefront, rnn_plan *plan) {
    const int is_backward = stack->pass == CFUND_RNN_BACKWARD;
    *plan = (rnn_plan){context, stack->bottom, stack->steps, stack->batch,
                       .total_rows = stack->steps * stack->batch};
    plan->layer.inputs = inputs;
    plan_weights(plan);
    plan_precision(plan, stack->bfloat16);
    plan_groups(plan);
    rnn_pass *pass = &plan->pass;
    const double cycles = choose_sharing(plan, is_backward, in_wavefront ? 1 : CFUND_MAX_THREADS);
    if (in_wavefront) {
        /* The layer above starts a chunk late, and each chunk costs about a step to set up. */
        const ptrdiff_t rows = round_up((ptrdiff_t)sqrt((double)plan->total_rows), 6);
        pass->chunk_rows = least(pass->chunk_rows, chunk_rows(plan, pass->group_size, rows));
    }
    lay_out(plan, is_backward, pass);
    if (in_wavefront) reserve(&pass->bytes, THREAD_GAP, 1);
    return cycles;
}
