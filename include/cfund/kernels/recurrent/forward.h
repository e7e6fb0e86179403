/* The forward pass of a recurrent layer. */
#ifndef CFUND_RECURRENT_FORWARD_H
#define CFUND_RECURRENT_FORWARD_H

#include "cfund/kernels/recurrent/cells.h"
#include "cfund/kernels/recurrent/schedule.h"

/* h takes turns between two places, so that one member can write it while another still reads. */
static inline real *state_before(const rnn_group *group, ptrdiff_t step) {
    const rnn_plan *plan = group->job->plan;
    return group_part(group, group->job->plan->pass.h) +
           (step & 1) * plan->pass.group_size * plan->h_row;
}

typedef struct {
    const rnn_group *group;
    ptrdiff_t step, skipped, rows; /* A slice starts after the first few of the group. */
    unit_range units;
    cell_row first_row;
    real *pairs; /* for the hidden matrix: see pairs_for */
} rnn_step;

CFUND_INLINE void update_units(rnn_update update, int half, const cell_row *row, unit_range units) {
    ptrdiff_t unit = units.first;
    for (; unit + LANES <= units.end; unit += LANES) cell_forward(update, half, row, unit, LANES);
    if (unit < units.end) cell_forward(update, half, row, unit, units.end - unit);
}

CFUND_INLINE void update_rows(rnn_update update, int half, const rnn_step *step) {
    const rnn_group *group = step->group;
    const rnn_plan *plan = group->job->plan;
    const cfund_sequences *y = &group->job->values.y;
    const ptrdiff_t sum_row = plan->sum_row, h_row = plan->h_row, record = plan->record;
    const unit_range units = step->units;
    const int writes_y = is_elman(update) || update == UPDATE_GRU_CANDIDATE || half;
    cell_row row = step->first_row;
    for (ptrdiff_t r = 0, rows = step->rows; r < rows; r++) {
        if (writes_y && (row.y = state_at(group, y, r, step->step)) != NULL)
            prefetch_run(row.y + units.first, step_bytes(group, y), units.end - units.first, 1);
        update_units(update, half, &row, units);
        row.sums += sum_row, row.hidden_sums += sum_row;
        row.h += h_row, row.c += h_row, row.previous_h += h_row;
        if (row.tape) row.tape += record;
    }
}

CFUND_NOINLINE void update_states(rnn_update update, const rnn_step *step) {
    switch (update) {
    case UPDATE_TANH: update_rows(UPDATE_TANH, 0, step); break;
    case UPDATE_RELU: update_rows(UPDATE_RELU, 0, step); break;
    case UPDATE_SIGMOID: update_rows(UPDATE_SIGMOID, 0, step); break;
    case UPDATE_LSTM: update_rows(UPDATE_LSTM, 0, step), update_rows(UPDATE_LSTM, 1, step); break;
    case UPDATE_GRU: update_rows(UPDATE_GRU, 0, step), update_rows(UPDATE_GRU, 1, step); break;
    case UPDATE_GRU_GATES: update_rows(UPDATE_GRU_GATES, 0, step); break;
    case UPDATE_GRU_CANDIDATE: update_rows(UPDATE_GRU_CANDIDATE, 0, step); break;
    }
}

static inline panel_range stage_panels(const real *panels, const rnn_stage *stage, ptrdiff_t depth,
                                       unit_range units) {
    return (panel_range){.data = panels,
                         .height = depth + 1,
                         .panel = stage->panel,
                         .first = units.first * stage->gates,
                         .end = units.end * stage->gates};
}

static inline const real *direction_weights(const rnn_group *group) {
    return (const real *)group->job->packed + group->direction * group->job->plan->packed_size;
}

/* Gathers the chunk's x, and returns where. */
static const real *gather_inputs(const rnn_chunk *chunk, int worker) {
    const rnn_job *job = chunk->group->job;
    const rnn_plan *plan = job->plan;
    real *const x = scratch_part(job, worker, plan->pass.x);
    /* Lines that the layer below has yet to write must stay in its cache. */
    const ptrdiff_t ahead = job->progress_below ? 0 : chunk->end_step - chunk->first_step;
    if (job->progress_below) cfund_counter_await(job->progress_below, chunk->end_step);
    gather_rows(chunk->group, (unit_range){chunk->first_step, chunk->end_step}, x, plan->x_row,
                &job->values.x, 0, plan->layer.inputs, 0, ahead);
    return x;
}

/* The sums of W x + b, for some units in some rows of the chunk. */
static void project(const rnn_chunk *chunk, int worker, const real *x, unit_range units,
                    unit_range rows) {
    const rnn_plan *plan = chunk->group->job->plan;
    real *const pairs = pairs_for(chunk->group->job, worker, INPUT_MATRIX);
    real *const sums = chunk_part(chunk, plan->pass.input_sums) + rows.first * plan->sum_row;
    for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        product p;
        set_rows(&p, rows.end - rows.first, plan->layer.inputs, x + rows.first * plan->x_row,
                 plan->x_row, plan->sum_row, 0);
        panel_range range = stage_panels(
            direction_weights(chunk->group) + packed_input(plan, stage), stage, p.depth, units);
        range.has_bias = 1;
        range.lone_row = plan->total_rows == 1;
        range.streaming = plan->pass.streams_weights;
        multiply_by_weights(plan, pairs, &p, &range, sums + stage->column, nothing_after(x));
    }
}

static void project_part(const rnn_chunk *chunk, work_part part) {
    const rnn_plan *plan = chunk->group->job->plan;
    const ptrdiff_t grain = plan->unit_grain, hidden = plan->layer.hidden;
    const real *x = gather_inputs(chunk, part.worker);
    for (ptrdiff_t unit = 0; unit < hidden; unit += grain) {
        const unit_range units = {unit, least(hidden, unit + grain)};
        const unit_range rows = rows_of_part(part, unit, units.end - unit, hidden, chunk->rows);
        if (rows.first < rows.end) project(chunk, part.worker, x, units, rows);
    }
}

static void batch_step(const rnn_step *step, cfund_member *member) {
    const rnn_group *group = step->group;
    const rnn_plan *plan = group->job->plan;
    const cell_row *row = &step->first_row;
    for (int i = 0; i < plan->stage_count; i++) {
        const rnn_stage *stage = &plan->stages[i];
        const int apart = stage->update == UPDATE_GRU;
        real *const sums = apart ? row->hidden_sums : row->sums + stage->column;
        product p;
        set_rows(&p, step->rows, plan->layer.hidden, i == 0 ? row->previous_h : row->c, plan->h_row,
                 plan->sum_row, !apart);
        panel_range range = stage_panels(direction_weights(group) + packed_hidden(plan, stage),
                                         stage, p.depth, step->units);
        range.has_bias = apart;
        range.lone_row = plan->group_size == 1;
        range.backwards = step->step & 1;
        range.streaming = plan->pass.streams_weights;
        multiply_by_weights(plan, step->pairs, &p, &range, sums,
                            row->tape && i == 0 && member->size == 1
                                ? spread_over(&p, &range, row->tape, step->rows * plan->record)
                                : nothing_after(sums));
        update_states(stage->update, step);
        cfund_team_meet(member);
    }
    const cfund_sequences *cells = &group->job->values.cells;
    const ptrdiff_t first = step->units.first;
    for (ptrdiff_t r = 0; cells->data && r < step->rows; r++)
        copy_run(state_at(group, cells, r, step->step) + first, row->c + r * plan->h_row + first,
                 step->units.end - first);
}

/* The layer below is at least a chunk ahead, so what it has just written can start on its way. */
static inline void fetch_from_below(const rnn_chunk *chunk, ptrdiff_t step) {
    const rnn_group *group = chunk->group;
    const rnn_job *job = group->job;
    const uintptr_t ahead =
        (uintptr_t)(chunk->end_step - chunk->first_step) * step_bytes(group, &job->values.x);
    for (ptrdiff_t r = 0; r < group->size; r++)
        prefetch_run(sequence_at(&job->values.x, step, group->index[r]), ahead,
                     job->plan->layer.inputs, 0);
    if (step + 4 >= chunk->end_step) cfund_prefetch(job->progress_below);
}

/* The step of one narrow sequence is so short that finding its arrays anew would show. */
CFUND_INLINE void lone_steps_of(rnn_update update, const rnn_chunk *chunk, real *pairs) {
    const rnn_group *group = chunk->group;
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const int apart = update == UPDATE_GRU;
    const unit_range units = {0, plan->layer.hidden};
    panel_range range = stage_panels(direction_weights(group) + packed_hidden(plan, plan->stages),
                                     plan->stages, units.end, units);
    range.has_bias = apart, range.lone_row = 1;
    const int turns = units.end * plan->columns * (ptrdiff_t)sizeof(real) > L1_BYTES;
    const uintptr_t y_step = step_bytes(group, &job->values.y);
    real *const sums = chunk_part(chunk, plan->pass.input_sums);
    cell_row row = {sums, group_part(group, plan->pass.hidden_sums),
                    state_before(group, chunk->first_step), group_part(group, plan->pass.c),
                    .y = NULL};
    real *next_h = state_before(group, chunk->first_step + 1);
    row.y = state_at(group, &job->values.y, 0, chunk->first_step);
    row.tape = tape_at(group, 0, chunk->first_step);
    for (ptrdiff_t step = chunk->first_step; step < chunk->end_step; step++) {
        real *const h = row.h;
        row.previous_h = h, row.h = next_h, next_h = h;
        if (row.y) prefetch_run(row.y, y_step, units.end, 1);
        if (plan->pass.sharing.side_tasks)
            claim_sums(chunk, sums, step - chunk->first_step, 1, 1, 1);
        if (job->progress_below) fetch_from_below(chunk, step);
        range.backwards = turns && step & 1;
        product p;
        set_rows(&p, 1, units.end, h, 0, 0, !apart);
        multiply_by_weights(plan, pairs, &p, &range, apart ? row.hidden_sums : row.sums,
                            nothing_after(h));
        update_units(update, 0, &row, units);
        update_units(update, 1, &row, units);
        row.sums += plan->sum_row;
        if (row.y) row.y = (real *)((uintptr_t)row.y + y_step);
        if (row.tape) row.tape += group->tape_step;
    }
}

CFUND_NOINLINE void lone_steps(const rnn_chunk *chunk, real *pairs) {
    if (chunk->group->job->plan->layer.cell == CFUND_LSTM)
        lone_steps_of(UPDATE_LSTM, chunk, pairs);
    else
        lone_steps_of(UPDATE_GRU, chunk, pairs);
}

static void batch_steps(const rnn_chunk *chunk, unit_range units, cfund_member *member,
                        real *pairs) {
    const rnn_group *group = chunk->group;
    const rnn_plan *plan = group->job->plan;
    const rnn_pass *pass = &plan->pass;
    real *const sums = chunk_part(chunk, pass->input_sums);
    rnn_step step = {group, chunk->first_step, 0, 0, units, {0}, pairs};
    cell_row *row = &step.first_row;
    row->c = group_part(group, pass->c);
    for (ptrdiff_t first = 0; step.step < chunk->end_step; step.step++, first += step.rows) {
        step.rows = rows_at(group, step.step);
        if (pass->sharing.side_tasks && member->size == 1)
            claim_sums(chunk, sums, first, step.rows, step.rows, 1);
        if (group->job->progress_below) fetch_from_below(chunk, step.step);
        row->sums = sums + first * plan->sum_row;
        row->hidden_sums = plan->layer.cell == CFUND_GRU
                               ? group_part(group, pass->hidden_sums)
                               : row->sums + plan->stages[plan->stage_count - 1].column;
        row->previous_h = state_before(group, step.step);
        row->h = state_before(group, step.step + 1);
        row->tape = tape_at(group, 0, step.step);
        batch_step(&step, member);
    }
}

static void forward_steps(const rnn_chunk *chunk, work_part slice, cfund_member *member) {
    const rnn_job *job = chunk->group->job;
    const rnn_plan *plan = job->plan;
    const unit_range units = units_of(plan, member->rank, member->size, plan->unit_grain);
    if (!plan->pass.sharing.side_tasks)
        project(chunk, slice.worker, gather_inputs(chunk, slice.worker), units,
                (unit_range){0, chunk->rows});
    real *const pairs = pairs_for(job, slice.worker, HIDDEN_MATRIX);
    const int has_halves = plan->layer.cell == CFUND_LSTM || plan->layer.cell == CFUND_GRU;
    if (plan->group_size == 1 && member->size == 1 && has_halves && !job->values.cells.data)
        lone_steps(chunk, pairs);
    else
        batch_steps(chunk, units, member, pairs);
    if (job->progress) cfund_counter_raise(job->progress, chunk->end_step);
}

static void load_first_states(const rnn_group *group) {
    const rnn_plan *plan = group->job->plan;
    const cfund_rnn_arrays *values = &group->job->values;
    for (ptrdiff_t r = 0; r < group->size; r++) {
        load_state(group, state_before(group, 0) + r * plan->h_row, values->first_h, r);
        load_state(group, group_part(group, plan->pass.c) + r * plan->h_row, values->first_c, r);
    }
}

static void store_last_states(const rnn_group *group) {
    const rnn_plan *plan = group->job->plan;
    const cfund_rnn_arrays *values = &group->job->values;
    for (ptrdiff_t r = 0; r < group->size; r++) {
        const real *h = state_before(group, group->length[r]);
        store_state(group, values->last_h, h + r * plan->h_row, r);
        store_state(group, values->last_c, group_part(group, plan->pass.c) + r * plan->h_row, r);
    }
    if (!group->job->lengths) return;
    clear_state_padding(group, &values->y);
    clear_state_padding(group, &values->cells);
}

static const pass_work FORWARD_WORK = {0, load_first_states, forward_steps, project_part,
                                       store_last_states};

static void forward_task(void *job, ptrdiff_t task, int worker) {
    run_alone(job, &FORWARD_WORK, task, worker);
}

static void rnn_forward(rnn_job *job) {
    const rnn_pass *pass = &job->plan->pass;
    if (is_in_lanes(pass->sharing))
        run_in_lanes(job, &FORWARD_WORK);
    else
        cfund_pool_run(job->plan->context->pool, pass->workers, pass->tasks, forward_task, job);
}

#endif
