/* Backpropagation through time. Each step turns the state's gradient into that of its sums, and
 * those into the gradient of the state before. After a chunk of steps, while the gradients of the
 * sums are in cache, one product each gives the gradients of x and of the weights. */
#ifndef CFUND_RECURRENT_BACKWARD_H
#define CFUND_RECURRENT_BACKWARD_H

#include "cfund/kernels/recurrent/forward.h"

static inline const real *zero_row(const rnn_job *job) {
    return (const real *)(job->workspace + job->plan->pass.zeros);
}

/* The h that a step started from. */
static inline const real *state_in_y(const rnn_group *group, ptrdiff_t row, ptrdiff_t step) {
    const cfund_rnn_arrays *values = &group->job->values;
    if (step > 0) return state_at(group, &values->y, row, step - 1);
    if (!values->first_h) return zero_row(group->job);
    return (const real *)values->first_h + end_state_offset(group, row);
}

CFUND_INLINE void differentiate_rows(rnn_update update, const rnn_step *step) {
    const rnn_group *group = step->group;
    const rnn_plan *plan = group->job->plan;
    const cfund_sequences *y = &group->job->values.y, *dy = &group->job->gradients.arrays.y;
    const ptrdiff_t sum_row = plan->sum_row, h_row = plan->h_row, record = plan->record;
    const unit_range units = step->units;
    cell_row row = step->first_row;
    for (ptrdiff_t r = step->skipped, end = r + step->rows; r < end; r++) {
        if (update < UPDATE_LSTM) row.previous_h = row.y = state_at(group, y, r, step->step);
        if (update > UPDATE_LSTM) row.previous_h = state_in_y(group, r, step->step);
        if (update != UPDATE_LSTM)
            prefetch_run(row.previous_h + units.first, -step_bytes(group, y),
                         units.end - units.first, 0);
        if (update != UPDATE_GRU_GATES && dy->data) {
            row.dy = state_at(group, dy, r, step->step);
            prefetch_run(row.dy + units.first, -step_bytes(group, dy), units.end - units.first, 0);
        }
        ptrdiff_t unit = units.first;
        for (; unit + LANES <= units.end; unit += LANES) cell_backward(update, &row, unit, LANES);
        if (unit < units.end) cell_backward(update, &row, unit, units.end - unit);
        row.sums += sum_row, row.hidden_sums += sum_row;
        row.h += h_row, row.c += h_row;
        if (update == UPDATE_GRU_GATES) row.reset_h += h_row;
        if (update >= UPDATE_LSTM) row.tape += record;
    }
}

CFUND_NOINLINE void differentiate_states(rnn_update update, const rnn_step *step) {
    switch (update) {
    case UPDATE_TANH: differentiate_rows(UPDATE_TANH, step); break;
    case UPDATE_RELU: differentiate_rows(UPDATE_RELU, step); break;
    case UPDATE_SIGMOID: differentiate_rows(UPDATE_SIGMOID, step); break;
    case UPDATE_LSTM: differentiate_rows(UPDATE_LSTM, step); break;
    case UPDATE_GRU: differentiate_rows(UPDATE_GRU, step); break;
    case UPDATE_GRU_GATES: differentiate_rows(UPDATE_GRU_GATES, step); break;
    case UPDATE_GRU_CANDIDATE: differentiate_rows(UPDATE_GRU_CANDIDATE, step); break;
    }
}

/* Takes in the gradient of the step's cells, and reports the flow, where those are asked for. */
static void exchange_extras(const rnn_step *step) {
    const rnn_group *group = step->group;
    const cfund_rnn_gradients *gradients = &group->job->gradients;
    const ptrdiff_t first = step->units.first, count = step->units.end - first;
    for (ptrdiff_t r = step->skipped; r < step->skipped + step->rows; r++) {
        const ptrdiff_t at = (r - step->skipped) * group->job->plan->h_row + first;
        const real *dcells = state_at(group, &gradients->arrays.cells, r, step->step);
        const real *dy = state_at(group, &gradients->arrays.y, r, step->step);
        real *flow = state_at(group, &gradients->flow, r, step->step);
        if (dcells) add_run(step->first_row.c + at, dcells + first, count);
        if (flow) copy_run(flow + first, step->first_row.h + at, count);
        if (flow && dy) add_run(flow + first, dy + first, count);
    }
}

/* Drops the state's gradient where the step before lies in another window. */
static void truncate_gradient(const rnn_step *step, ptrdiff_t window) {
    const rnn_group *group = step->group;
    for (ptrdiff_t r = 0; r < step->rows; r++) {
        if ((time_of(group, step->skipped + r, step->step) + group->direction) % window != 0)
            continue;
        const ptrdiff_t at = r * group->job->plan->h_row + step->units.first;
        fill(step->first_row.h + at, 0, step->units.end - step->units.first);
        fill(step->first_row.c + at, 0, step->units.end - step->units.first);
    }
}

static void backward_step(const rnn_step *step, cfund_member *member) {
    const rnn_job *job = step->group->job;
    const rnn_plan *plan = job->plan;
    const cell_row *row = &step->first_row;
    if (job->gradients.arrays.cells.data || job->gradients.flow.data) exchange_extras(step);
    for (int i = plan->stage_count - 1; i >= 0; i--) {
        const rnn_stage *stage = &plan->stages[i];
        differentiate_states(stage->update, step);
        cfund_team_meet(member);
        /* A GRU's h has a direct path as well, whose gradient is already there. */
        const int adds = stage->update == UPDATE_GRU || stage->update == UPDATE_GRU_GATES;
        product p;
        set_rows(&p, step->rows, stage->columns,
                 stage->update == UPDATE_GRU ? row->hidden_sums : row->sums + stage->column,
                 plan->sum_row, plan->h_row, adds);
        const panel_range range = {
            .data = group_part(step->group, job->plan->pass.transposed) +
                    transposed_hidden(plan, stage),
            .height = stage->columns,
            .panel = plan->hidden_panel,
            .first = step->units.first,
            .end = step->units.end,
            .lone_row = plan->group_size == 1,
            .backwards = step->step & 1,
            .streaming = plan->pass.streams_weights,
        };
        const ptrdiff_t records = step->rows * plan->record;
        multiply_by_panels(
            &p, &range, i == 0 ? row->h : row->c,
            row->tape && i == 0 && step->step > 0 && member->size == 1
                ? spread_over(&p, &range, row->tape - step->group->tape_step, records)
                : nothing_after(row->h));
    }
    if (job->gradients.truncate && step->step > 0) truncate_gradient(step, job->gradients.truncate);
}

static void backward_steps(const rnn_chunk *chunk, work_part slice, cfund_member *member) {
    const rnn_group *group = chunk->group;
    const rnn_plan *plan = group->job->plan;
    const rnn_pass *pass = &plan->pass;
    const int last = plan->stage_count - 1;
    const ptrdiff_t skipped = group->size * slice.index / slice.count;
    const ptrdiff_t end = group->size * (slice.index + 1) / slice.count;
    rnn_step step = {
        group, 0, skipped, 0, units_of(plan, member->rank, member->size, plan->hidden_panel), {0}};
    cell_row *row = &step.first_row;
    row->h = group_part(group, pass->h) + skipped * plan->h_row;
    row->c = group_part(group, pass->c) + skipped * plan->h_row;
    row->dy = zero_row(group->job);
    real *const sums = chunk_part(chunk, pass->input_sums), *const hidden_sums = chunk_part(
                                                                chunk, pass->hidden_sums);
    ptrdiff_t first = chunk->rows + skipped;
    for (step.step = chunk->end_step - 1; step.step >= chunk->first_step; step.step--) {
        const ptrdiff_t rows = rows_at(group, step.step);
        first -= rows;
        if ((step.rows = least(rows, end) - skipped) <= 0) continue;
        if (pass->sharing.side_tasks && member->size == 1) {
            claim_sums(chunk, sums, first, step.rows, rows, -1);
            if (hidden_sums != sums) claim_sums(chunk, hidden_sums, first, step.rows, rows, -1);
        }
        row->sums = sums + first * plan->sum_row;
        row->hidden_sums = hidden_sums + first * plan->sum_row + plan->stages[last].column;
        row->reset_h = last ? chunk_part(chunk, pass->reset_h) + first * plan->h_row : NULL;
        row->tape = tape_at(group, skipped, step.step);
        backward_step(&step, member);
    }
}

/* ---- A chunk's side products ---- */

/* What the weights multiplied: x and the state before, each with a 1 after it for the bias. */
static void gather_operands(const rnn_chunk *chunk, real *x, real *h) {
    const rnn_group *group = chunk->group;
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const ptrdiff_t steps = chunk->end_step - chunk->first_step, hidden = plan->layer.hidden;
    cfund_sequences y = job->values.y;
    y.data = (real *)y.data + group->direction * hidden;
    for (ptrdiff_t step = chunk->first_step; step < chunk->end_step; step++) {
        const ptrdiff_t rows = rows_at(group, step);
        gather_rows(group, x, plan->x_row, job->values.x, plan->layer.inputs, rows, step, -steps);
        if (step > 0) gather_rows(group, h, plan->h_row, y, hidden, rows, step - 1, -steps);
        for (ptrdiff_t r = 0; r < rows; r++, x += plan->x_row, h += plan->h_row) {
            if (step == 0) copy_run(h, state_in_y(group, r, 0), hidden);
            x[plan->layer.inputs] = h[hidden] = 1;
        }
    }
}

/* One matrix's side of a weight gradient. Its sums lie in panels of `height` rows. */
typedef struct {
    const real *operands, *gradients;
    ptrdiff_t operand_row, features, height;
    real *sums;
} outer_products;

/* sums += (operands)^T (gradients), for some features of the panel that starts at `column`. */
static void add_outer_products(const rnn_chunk *chunk, const outer_products *of, ptrdiff_t column,
                               ptrdiff_t width, ptrdiff_t first, ptrdiff_t end) {
    first = most(first, 0), end = least(end, of->features);
    if (first >= end) return;
    product p;
    set_rows(&p, end - first, chunk->rows, of->operands + first, 1, width, chunk->rows_done > 0);
    p.a_step = of->operand_row;
    p.b = of->gradients + column, p.b_step = chunk->group->job->plan->sum_row, p.bias = NULL;
    p.c = of->sums + column * of->height + first * width, p.cols = width;
    /* Each tile fetches the sums of the next. */
    lookahead fetch = {(uintptr_t)p.c + TILE_SUMS * sizeof(vec),
                       TILE_SUMS * sizeof(vec) / (uintptr_t)p.depth};
    multiply_padded(&p, &fetch);
}

static void add_weight_gradients(const rnn_chunk *chunk, work_part part) {
    const rnn_job *job = chunk->group->job;
    const rnn_plan *plan = job->plan;
    const rnn_pass *pass = &plan->pass;
    const ptrdiff_t inputs = plan->layer.inputs, hidden = plan->layer.hidden;
    real *const x = scratch_part(job, part.worker, pass->x), *const h =
                                                                 scratch_part(job, part.worker,
                                                                              pass->previous_h);
    real *const sums = group_part(chunk->group, pass->weight_sums);
    gather_operands(chunk, x, h);
    for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        const outer_products input = {
            x,           chunk_part(chunk, pass->input_sums) + stage->column,
            plan->x_row, inputs + 1,
            inputs + 1,  sums + packed_input(plan, stage)};
        const outer_products state = {stage == plan->stages ? h : chunk_part(chunk, pass->reset_h),
                                      chunk_part(chunk, pass->hidden_sums) + stage->column,
                                      plan->h_row,
                                      hidden + has_hidden_bias(plan),
                                      hidden + 1,
                                      sums + packed_hidden(plan, stage)};
        const ptrdiff_t panels = ceil_div(stage->columns, stage->panel);
        for (ptrdiff_t i = 0, j = 0; i < panels; i++, j += stage->panel) {
            const ptrdiff_t width = least(stage->panel, round_up(stage->columns - j, LANES));
            const unit_range rows = rows_of_part(part, i, panels, input.features + state.features);
            add_outer_products(chunk, &input, j, width, rows.first, rows.end);
            add_outer_products(chunk, &state, j, width, rows.first - input.features,
                               rows.end - input.features);
        }
    }
}

/* The reverse direction runs at the same time as the other, so it writes its dx to the side. */
static inline cfund_sequences dx_view(const rnn_job *job, int direction) {
    const ptrdiff_t inputs = job->plan->layer.inputs;
    if (direction == 0 || !job->gradients.arrays.x.data) return job->gradients.arrays.x;
    return (cfund_sequences){job->workspace + job->plan->pass.reverse_dx,
                             {job->plan->batch * inputs, inputs, 1}};
}

/* Copies some features of some rows of the chunk's dx to their places. */
static void scatter_dx(const rnn_chunk *chunk, const real *dx, unit_range rows,
                       unit_range features) {
    const rnn_group *group = chunk->group;
    const cfund_sequences view = dx_view(group->job, group->direction);
    const ptrdiff_t count = features.end - features.first, x_row = group->job->plan->x_row;
    const uintptr_t next_chunk =
        (uintptr_t)(chunk->first_step - chunk->end_step) * step_bytes(group, &view);
    for (ptrdiff_t step = chunk->first_step, row = 0; row < rows.end; step++) {
        for (ptrdiff_t r = 0, running = rows_at(group, step); r < running; r++, row++) {
            if (row < rows.first || row >= rows.end) continue;
            real *to =
                sequence_at(&view, time_of(group, r, step), group->index[r]) + features.first;
            copy_run(to, dx + row * x_row + features.first, count);
            prefetch_run(to, next_chunk, count, 1);
        }
    }
}

static void write_input_gradients(const rnn_chunk *chunk, work_part part) {
    const rnn_job *job = chunk->group->job;
    const rnn_plan *plan = job->plan;
    const ptrdiff_t panel = plan->input_panel, panels = ceil_div(plan->layer.inputs, panel);
    real *const dx = scratch_part(job, part.worker, plan->pass.dx);
    for (ptrdiff_t i = 0; i < panels; i++) {
        const unit_range rows = rows_of_part(part, i, panels, chunk->rows);
        const unit_range features = {i * panel, least((i + 1) * panel, plan->layer.inputs)};
        if (rows.first >= rows.end) continue;
        const real *const sums =
            chunk_part(chunk, plan->pass.input_sums) + rows.first * plan->sum_row;
        for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count;
             stage++) {
            product p;
            set_rows(&p, rows.end - rows.first, stage->columns, sums + stage->column, plan->sum_row,
                     plan->x_row, stage > plan->stages);
            const panel_range range = {
                .data =
                    group_part(chunk->group, plan->pass.transposed) + transposed_input(plan, stage),
                .height = stage->columns,
                .panel = panel,
                .first = features.first,
                .end = features.end,
                .lone_row = chunk->rows == 1,
            };
            multiply_by_panels(&p, &range, dx + rows.first * plan->x_row, nothing_after(sums));
        }
        scatter_dx(chunk, dx, rows, features);
    }
}

static void backward_products(const rnn_chunk *chunk, work_part part) {
    const rnn_job *job = chunk->group->job;
    const rnn_pass *pass = &job->plan->pass;
    /* The products would fetch another thread's results a few lines at a time. */
    const ptrdiff_t count = pass->sharing.side_tasks == 1 ? chunk->rows * job->plan->sum_row : 0;
    prefetch_run(chunk_part(chunk, pass->input_sums), 0, count, 0);
    if (has_hidden_bias(job->plan)) prefetch_run(chunk_part(chunk, pass->hidden_sums), 0, count, 0);
    if (job->gradients.weights) add_weight_gradients(chunk, part);
    if (job->gradients.arrays.x.data) write_input_gradients(chunk, part);
}

/* ---- The whole pass ---- */

static void load_last_gradients(const rnn_group *group) {
    const rnn_plan *plan = group->job->plan;
    const cfund_rnn_arrays *gradients = &group->job->gradients.arrays;
    for (ptrdiff_t r = 0; r < group->size; r++) {
        load_state(group, group_part(group, plan->pass.h) + r * plan->h_row, gradients->last_h, r);
        load_state(group, group_part(group, plan->pass.c) + r * plan->h_row, gradients->last_c, r);
    }
}

static void store_first_gradients(const rnn_group *group) {
    const rnn_plan *plan = group->job->plan;
    const cfund_rnn_arrays *gradients = &group->job->gradients.arrays;
    for (ptrdiff_t r = 0; r < group->size; r++) {
        store_state(group, gradients->first_h, group_part(group, plan->pass.h) + r * plan->h_row,
                    r);
        store_state(group, gradients->first_c, group_part(group, plan->pass.c) + r * plan->h_row,
                    r);
    }
    if (group->direction == 0) clear_padding(group, &gradients->x, 0, plan->layer.inputs);
    clear_state_padding(group, &group->job->gradients.flow);
}

static const pass_work BACKWARD_WORK = {1, load_last_gradients, backward_steps, backward_products,
                                        store_first_gradients};

/* A task's first rows overwrite its sums, so only one that has none must clear them. */
static void clear_idle_sums(const rnn_job *job, ptrdiff_t task) {
    rnn_group group;
    for (ptrdiff_t number = 0; number < job->plan->groups; number++) {
        find_group(job, task, number, &group);
        if (group_steps(&group) > 0) return;
    }
    fill(task_part(job, task, job->plan->pass.weight_sums), 0, job->plan->packed_size);
}

/* In rounds, a task has a part for each worker of its steps. Otherwise it has one, which goes on.
 */
static void start_backward(void *argument, ptrdiff_t item, int worker) {
    const rnn_job *job = argument;
    const rnn_sharing sharing = job->plan->pass.sharing;
    const ptrdiff_t parts = sharing.slices * sharing.team, task = item / parts;
    cut_weights(job, task, item % parts, parts);
    if (item % parts == 0) clear_idle_sums(job, task);
    if (!is_in_rounds(sharing)) run_alone(job, &BACKWARD_WORK, task, worker);
}

static void add_reverse_dx(void *argument, ptrdiff_t time, int worker) {
    const rnn_job *job = argument;
    const cfund_sequences dx = dx_view(job, 0), reverse = dx_view(job, 1);
    const ptrdiff_t inputs = job->plan->layer.inputs;
    (void)worker;
    for (ptrdiff_t index = 0; index < job->plan->batch; index++) {
        if (time >= sequence_length(job, index)) continue;
        add_run(sequence_at(&dx, time, index), sequence_at(&reverse, time, index), inputs);
    }
}

static void rnn_backward(rnn_job *job) {
    const rnn_plan *plan = job->plan;
    cfund_pool *pool = plan->context->pool;
    fill((real *)(job->workspace + job->plan->pass.zeros), 0, plan->h_row);

    const rnn_sharing sharing = plan->pass.sharing;
    cfund_pool_run(pool, plan->pass.workers, plan->pass.tasks * sharing.slices * sharing.team,
                   start_backward, job);
    if (is_in_rounds(sharing)) run_in_rounds(job, &BACKWARD_WORK);
    if (job->gradients.weights) visit_runs(plan, collect_run, job);
    if (plan->layer.directions == 2 && job->gradients.arrays.x.data && plan->total_rows > 0)
        cfund_pool_run(
            pool, workers_for(plan->context, (double)plan->total_rows * (double)plan->x_row / 4),
            plan->steps, add_reverse_dx, job);
}

static const struct recurrent_kernels RECURRENT_KERNELS = {rnn_pack, rnn_forward, rnn_backward};

#endif
