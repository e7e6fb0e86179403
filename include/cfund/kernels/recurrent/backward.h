/* Backpropagation through time. Each step turns the state's gradient into that of its sums, and
 * those into the gradient of the state before. */
#ifndef CFUND_RECURRENT_BACKWARD_H
#define CFUND_RECURRENT_BACKWARD_H

#include "cfund/kernels/recurrent/forward.h"
#include "cfund/kernels/recurrent/gradients.h"

CFUND_INLINE void differentiate_rows(rnn_update update, const rnn_step *step) {
    const rnn_group *group = step->group;
    const rnn_plan *plan = group->job->plan;
    const cfund_sequences *y = &group->job->values.y, *dy = &group->job->gradients.arrays.y;
    const ptrdiff_t sum_row = plan->sum_row, h_row = plan->h_row, record = plan->record;
    const unit_range units = step->units;
    cell_row row = step->first_row;
    for (ptrdiff_t r = step->skipped, end = r + step->rows; r < end; r++) {
        if (is_elman(update))
            row.previous_h = row.y = state_at(group, y, r, step->step);
        else if (update != UPDATE_LSTM)
            row.previous_h = state_in_y(group, r, step->step);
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
        if (!is_elman(update)) row.tape += record;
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
        multiply_by_weights(
            plan, step->pairs, &p, &range, i == 0 ? row->h : row->c,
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
    rnn_step step = {group,
                     0,
                     skipped,
                     0,
                     units_of(plan, member->rank, member->size, plan->hidden_panel),
                     {0},
                     pairs_for(group->job, slice.worker, HIDDEN_MATRIX)};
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

/* The parts in which a task's weights are cut: enough for the workers, and alike for each member.
 */
static inline ptrdiff_t starting_parts(const rnn_pass *pass) {
    return round_up(ceil_div(pass->workers, pass->tasks), pass->sharing.team);
}

/* A task that runs alone has one part, which goes on to the end. */
static void start_backward(void *argument, ptrdiff_t item, int worker) {
    const rnn_job *job = argument;
    const rnn_pass *pass = &job->plan->pass;
    const ptrdiff_t parts = starting_parts(pass), task = item / parts;
    cut_weights(job, task, item % parts, parts);
    if (item % parts == 0) clear_idle_sums(job, task);
    if (!is_in_lanes(pass->sharing)) run_alone(job, &BACKWARD_WORK, task, worker);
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

    const rnn_pass *pass = &plan->pass;
    cfund_pool_run(pool, pass->workers, pass->tasks * starting_parts(pass), start_backward, job);
    if (is_in_lanes(pass->sharing)) run_in_lanes(job, &BACKWARD_WORK);
    if (job->gradients.weights) visit_runs(plan, collect_run, job);
    if (plan->layer.directions == 2 && job->gradients.arrays.x.data && plan->total_rows > 0)
        cfund_pool_run(
            pool, workers_for(plan->context, (double)plan->total_rows * (double)plan->x_row / 2),
            plan->steps, add_reverse_dx, job);
}

static const struct recurrent_kernels RECURRENT_KERNELS = {rnn_pack, rnn_forward, rnn_backward};

#endif
