/* Moving weights and their gradients between PyTorch's layout and the panels of the products. */
#ifndef CFUND_RECURRENT_WEIGHTS_H
#define CFUND_RECURRENT_WEIGHTS_H

#include "cfund/api/recurrent.h"
#include "cfund/kernels/bfloat16.h"

/* Packed weights are the input matrix and then the hidden one, each transposed, with its bias as a
 * last row. These give where a stage's panels start. */
static inline ptrdiff_t packed_input(const rnn_plan *plan, const rnn_stage *stage) {
    return stage->column * (plan->layer.inputs + 1);
}

static inline ptrdiff_t packed_hidden(const rnn_plan *plan, const rnn_stage *stage) {
    return plan->columns * (plan->layer.inputs + 1) + stage->column * (plan->layer.hidden + 1);
}

/* The backward products take the matrices as they are, cut into panels of features, with their
 * rows in the order of the sums. */
static inline ptrdiff_t transposed_input(const rnn_plan *plan, const rnn_stage *stage) {
    return stage->column * plan->x_row;
}

static inline ptrdiff_t transposed_hidden(const rnn_plan *plan, const rnn_stage *stage) {
    return plan->columns * plan->x_row + stage->column * plan->h_row;
}

/* A member's part of the hidden units. */
typedef struct {
    ptrdiff_t first, end;
} unit_range;

/* Part `rank` of `size`. Parts end at multiples of `grain` units, or with the last unit. */
static inline unit_range units_of(const rnn_plan *plan, ptrdiff_t rank, ptrdiff_t size,
                                  ptrdiff_t grain) {
    const ptrdiff_t hidden = plan->layer.hidden;
    if (size == 1) return (unit_range){0, hidden};
    const ptrdiff_t grains = ceil_div(hidden, grain);
    return (unit_range){least(hidden, grains * rank / size * grain),
                        least(hidden, grains * (rank + 1) / size * grain)};
}

/* Columns of a stage's sums that are also consecutive rows of PyTorch's matrices. */
typedef struct {
    const rnn_stage *stage;
    int direction;
    ptrdiff_t column, row, count;
    ptrdiff_t panel_column, width; /* of the panel that holds them */
} gate_run;

typedef struct {
    const rnn_plan *plan;
    void (*visit)(const void *job, const gate_run *run);
    const void *job;
    int first_direction;
} run_visitor;

/* One task for each block of units in each direction. No run crosses the edge of a vector. */
static void visit_block(void *argument, ptrdiff_t task, int worker) {
    const run_visitor *visitor = argument;
    const rnn_plan *plan = visitor->plan;
    const ptrdiff_t hidden = plan->layer.hidden, blocks = ceil_div(hidden, LANES);
    const ptrdiff_t unit = task % blocks * LANES, units = least(LANES, hidden - unit);
    gate_run run = {.direction = visitor->first_direction + (int)(task / blocks)};
    (void)worker;
    for (run.stage = plan->stages; run.stage < plan->stages + plan->stage_count; run.stage++) {
        const rnn_stage *stage = run.stage;
        for (ptrdiff_t at = 0; at < stage->gates * units; at += run.count) {
            run.column = unit * stage->gates + at;
            run.row = (stage->first_gate + at / units) * hidden + unit + at % units;
            run.count = least(units - at % units, LANES - at % LANES);
            run.panel_column = run.column / stage->panel * stage->panel;
            run.width = least(stage->panel, round_up(stage->columns - run.panel_column, LANES));
            visitor->visit(visitor->job, &run);
        }
    }
}

static void visit_runs(const rnn_plan *plan, void (*visit)(const void *, const gate_run *),
                       const void *job) {
    const int directions = plan->layer.directions;
    run_visitor visitor = {plan, visit, job, 0};
    cfund_pool_run(plan->context->pool,
                   workers_for(plan->context, directions * moving_cycles(plan)),
                   directions * ceil_div(plan->layer.hidden, LANES), visit_block, &visitor);
}

/* Where a run starts in packed panels of `depth` rows and a bias. */
static inline ptrdiff_t run_offset(const gate_run *run, ptrdiff_t depth) {
    return run->panel_column * (depth + 1) + run->column - run->panel_column;
}

/* ---- For the forward pass ---- */

typedef struct {
    const rnn_plan *plan;
    const cfund_rnn_weights *weights;
    real *packed;
} packing_job;

/* Returns the place of the run's bias, which starts as zeros. */
static real *pack_matrix_run(const rnn_plan *plan, rnn_matrix which, real *panels,
                             const gate_run *run, const real *matrix) {
    const ptrdiff_t depth = which == INPUT_MATRIX ? plan->layer.inputs : plan->layer.hidden;
    real *to = panels + run_offset(run, depth);
    if (run->column + run->count == run->stage->columns)
        for (ptrdiff_t k = 0; k <= depth; k++)
            fill(to + k * run->width + run->count, 0, -run->stage->columns & (LANES - 1));
    transpose(to, run->width, matrix + run->row * depth, depth, run->count, depth);
    fill(to + depth * run->width, 0, run->count);
    const ptrdiff_t end = run->column + run->count;
    if (HAS_BFLOAT16 && plan->rounds[which] && (end % LANES == 0 || end == run->stage->columns)) {
        real *vector = to - run->column % LANES; /* which this run completes */
        plan->context->bfloat16->pair_across(vector, run->width,
                                             &(float_rows){vector, NULL, run->width, depth, LANES});
    }
    return to + depth * run->width;
}

/* Only a GRU's reset gate needs the two biases apart; otherwise the input's takes both. */
static inline int has_hidden_bias(const rnn_plan *plan) { return plan->layer.cell == CFUND_GRU; }

static void pack_run(const void *argument, const gate_run *run) {
    const packing_job *job = argument;
    const rnn_plan *plan = job->plan;
    const cfund_rnn_weights *weights = &job->weights[run->direction];
    real *packed = job->packed + run->direction * plan->packed_size;
    real *input_bias = pack_matrix_run(plan, INPUT_MATRIX, packed + packed_input(plan, run->stage),
                                       run, weights->input);
    real *hidden_bias = pack_matrix_run(
        plan, HIDDEN_MATRIX, packed + packed_hidden(plan, run->stage), run, weights->hidden);
    if (weights->input_bias)
        add_run(input_bias, (const real *)weights->input_bias + run->row, run->count);
    if (weights->hidden_bias)
        add_run(has_hidden_bias(plan) ? hidden_bias : input_bias,
                (const real *)weights->hidden_bias + run->row, run->count);
}

static void rnn_pack(const rnn_plan *plan, const cfund_rnn_weights *weights, void *packed) {
    const packing_job job = {plan, weights, packed};
    visit_runs(plan, pack_run, &job);
}

/* ---- For the backward pass ---- */

static inline real *task_part(const rnn_job *job, ptrdiff_t task, ptrdiff_t offset) {
    return (real *)(job->workspace + task * job->plan->pass.task_bytes + offset);
}

/* Features `first` to `end` of a run's rows, which start and end with panels. */
static void cut_matrix_run(const rnn_plan *plan, rnn_matrix which, real *panels,
                           const gate_run *run, const real *matrix, ptrdiff_t first,
                           ptrdiff_t end) {
    const ptrdiff_t features = which == INPUT_MATRIX ? plan->layer.inputs : plan->layer.hidden;
    const ptrdiff_t panel = which == INPUT_MATRIX ? plan->input_panel : plan->hidden_panel;
    for (ptrdiff_t j = first; j < end; j += panel) {
        const ptrdiff_t used = least(panel, features - j), width = round_up(used, LANES);
        real *to = panels + j * run->stage->columns;
        if (HAS_BFLOAT16 && plan->rounds[which]) {
            const float_rows rows = {matrix + run->row * features + j, NULL, features, run->count,
                                     used};
            plan->context->bfloat16->pair_across(to + run->column / 2 * width, width, &rows);
            continue;
        }
        to += run->column * width;
        for (ptrdiff_t i = 0; i < run->count; i++, to += width) {
            if (used < width) vstore(to + width - LANES, vset(0));
            copy_run(to, matrix + (run->row + i) * features + j, used);
        }
    }
}

typedef struct {
    const rnn_job *job;
    ptrdiff_t task;
    unit_range units; /* those whose gradient this thread will compute */
} cutting_job;

static void cut_run(const void *argument, const gate_run *run) {
    const cutting_job *cutting = argument;
    const rnn_job *job = cutting->job;
    const rnn_plan *plan = job->plan;
    const cfund_rnn_weights *weights = &job->weights[run->direction];
    const unit_range units = cutting->units;
    const ptrdiff_t inputs = plan->layer.inputs, unit = run->row % plan->layer.hidden;
    real *to = task_part(job, cutting->task, plan->pass.transposed);
    if (job->gradients.arrays.x.data && unit >= units.first && unit < units.end)
        cut_matrix_run(plan, INPUT_MATRIX, to + transposed_input(plan, run->stage), run,
                       weights->input, 0, inputs);
    cut_matrix_run(plan, HIDDEN_MATRIX, to + transposed_hidden(plan, run->stage), run,
                   weights->hidden, units.first, units.end);
}

/* Part `part` of `parts` of a task's weights. Each member of a team cuts the panels that it will
 * read, which costs less than fetching another core's. */
static void cut_weights(const rnn_job *job, ptrdiff_t task, ptrdiff_t part, ptrdiff_t parts) {
    const rnn_plan *plan = job->plan;
    const ptrdiff_t team = plan->pass.sharing.team;
    const unit_range rows = units_of(plan, part / team, parts / team, LANES);
    const cutting_job cutting = {job, task, units_of(plan, part % team, team, plan->hidden_panel)};
    run_visitor visitor = {plan, cut_run, &cutting, task >= plan->shares};
    for (ptrdiff_t unit = rows.first; unit < rows.end; unit += LANES)
        visit_block(&visitor, unit / LANES, 0);
}

/* to[k] = the sum, in the tasks' order, of row `first + k` of their sums for a run. */
static void add_shares(const rnn_job *job, const gate_run *run, ptrdiff_t at, ptrdiff_t first,
                       ptrdiff_t rows, real *to) {
    const ptrdiff_t shares = job->plan->shares, width = run->width, count = run->count;
    for (ptrdiff_t share = 0; share < shares; share++) {
        const real *from =
            task_part(job, run->direction * shares + share, job->plan->pass.weight_sums) + at +
            first * width;
        for (ptrdiff_t k = 0; k < rows; k++, from += width) {
            const vec part = vload_part(from, count);
            vstore(to + k * LANES, share ? vadd(vload(to + k * LANES), part) : part);
        }
    }
}

/* Writes a run's rows of one matrix's gradient, and leaves that of its bias in `bias`. */
static void collect_matrix_run(const rnn_job *job, const gate_run *run, ptrdiff_t panels,
                               real *matrix, ptrdiff_t depth, real *bias) {
    enum { STRIP = 128 }; /* Long enough to keep many loads from other cores under way. */
    CFUND_ALIGNED real strip[STRIP * LANES];
    const ptrdiff_t at = panels + run_offset(run, depth);
    for (ptrdiff_t first = 0; matrix && first < depth; first += STRIP) {
        const ptrdiff_t rows = least(STRIP, depth - first);
        add_shares(job, run, at, first, rows, strip);
        transpose(matrix + run->row * depth + first, depth, strip, LANES, rows, run->count);
    }
    if (bias) add_shares(job, run, at, depth, 1, bias);
}

static void collect_run(const void *argument, const gate_run *run) {
    const rnn_job *job = argument;
    const rnn_plan *plan = job->plan;
    const cfund_rnn_weights *to = &job->gradients.weights[run->direction];
    real bias[LANES];
    collect_matrix_run(job, run, packed_input(plan, run->stage), to->input, plan->layer.inputs,
                       bias);
    if (to->input_bias) copy_run((real *)to->input_bias + run->row, bias, run->count);
    collect_matrix_run(job, run, packed_hidden(plan, run->stage), to->hidden, plan->layer.hidden,
                       has_hidden_bias(plan) ? bias : NULL);
    if (to->hidden_bias) copy_run((real *)to->hidden_bias + run->row, bias, run->count);
}

#endif
