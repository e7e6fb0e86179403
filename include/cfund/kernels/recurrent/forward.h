/* The forward pass of a recurrent layer. */
#ifndef CFUND_RECURRENT_FORWARD_H
#define CFUND_RECURRENT_FORWARD_H

#include "cfund/kernels/recurrent/cells.h"
#include "cfund/kernels/recurrent/group.h"

/* h takes turns between two places, so that one member can write it while another still reads. */
static inline real *state_before(const rnn_group *group, ptrdiff_t step) {
    const rnn_plan *plan = group->job->plan;
    return group_part(group, group->job->plan->pass.h) +
           (step & 1) * plan->group_size * plan->h_row;
}

typedef struct {
    const rnn_group *group;
    ptrdiff_t step, rows;
    unit_range units;
    cell_row first_row;
} rnn_step;

CFUND_INLINE void update_rows(rnn_update update, int half, const rnn_step *step) {
    const rnn_group *group = step->group;
    const rnn_plan *plan = group->job->plan;
    const cfund_sequences *y = &group->job->values.y;
    const ptrdiff_t sum_row = plan->sum_row, h_row = plan->h_row, record = plan->record;
    const unit_range units = step->units;
    const int writes_y = update < UPDATE_LSTM || update == UPDATE_GRU_CANDIDATE || half;
    cell_row row = step->first_row;
    for (ptrdiff_t r = 0, rows = step->rows; r < rows; r++) {
        if (writes_y && (row.y = state_at(group, y, r, step->step)) != NULL)
            prefetch_run(row.y + units.first, step_bytes(group, y), units.end - units.first, 1);
        ptrdiff_t unit = units.first;
        for (; unit + LANES <= units.end; unit += LANES)
            cell_forward(update, half, &row, unit, LANES);
        if (unit < units.end) cell_forward(update, half, &row, unit, units.end - unit);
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

/* The sums of W x + b, for every row of the chunk. */
static void project_inputs(const rnn_group *group, cfund_member member) {
    const rnn_plan *plan = group->job->plan;
    const unit_range units = forward_units(plan, member);
    real *const x = group_part(group, group->job->plan->pass.x);
    const ptrdiff_t steps = group->end_step - group->first_step, inputs = plan->layer.inputs;
    for (ptrdiff_t i = 0, row = 0; i < steps; row += rows_at(group, group->first_step + i), i++)
        if (member.size == 1 || i * member.size / steps == member.rank)
            gather_rows(group, x + row * plan->x_row, plan->x_row, group->job->values.x, inputs,
                        rows_at(group, group->first_step + i), group->first_step + i, steps);
    meet(member);
    for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        product p;
        set_rows(&p, group->chunk_rows, inputs, x, plan->x_row, plan->sum_row, 0);
        panel_range range = stage_panels(direction_weights(group) + packed_input(plan, stage),
                                         stage, inputs, units);
        range.has_bias = 1;
        range.lone_row = plan->total_rows == 1;
        range.streaming = plan->streams_weights;
        multiply_by_panels(&p, &range,
                           chunk_part(group, group->job->plan->pass.input_sums) + stage->column,
                           nothing_after(x));
    }
}

static void forward_step(const rnn_step *step, cfund_member member) {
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
        range.lone_row = step->rows == 1;
        range.backwards = step->step & 1;
        range.streaming = plan->streams_weights;
        multiply_by_panels(&p, &range, sums,
                           row->tape && i == 0 && member.size == 1
                               ? spread_over(&p, &range, row->tape, step->rows * plan->record)
                               : nothing_after(sums));
        update_states(stage->update, step);
        meet(member);
    }
    const cfund_sequences *cells = &group->job->values.cells;
    const ptrdiff_t first = step->units.first;
    for (ptrdiff_t r = 0; cells->data && r < step->rows; r++)
        copy_run(state_at(group, cells, r, step->step) + first, row->c + r * plan->h_row + first,
                 step->units.end - first);
}

static void forward_steps(const rnn_group *group, cfund_member member) {
    const rnn_plan *plan = group->job->plan;
    const rnn_pass *pass = &group->job->plan->pass;
    real *const sums = chunk_part(group, pass->input_sums);
    rnn_step step = {group, group->first_step, 0, forward_units(plan, member), {0}};
    cell_row *row = &step.first_row;
    row->c = group_part(group, pass->c);
    for (ptrdiff_t first = 0; step.step < group->end_step; step.step++, first += step.rows) {
        step.rows = rows_at(group, step.step);
        if (pass->pipelined) claim_sums(group, sums, first, step.rows, 1);
        row->sums = sums + first * plan->sum_row;
        row->hidden_sums = plan->layer.cell == CFUND_GRU
                               ? group_part(group, pass->hidden_sums)
                               : row->sums + plan->stages[plan->stage_count - 1].column;
        row->previous_h = state_before(group, step.step);
        row->h = state_before(group, step.step + 1);
        row->tape = group->tape ? group->tape + first * plan->record : NULL;
        forward_step(&step, member);
    }
}

static int next_chunk(rnn_group *group) {
    const rnn_job *job = group->job;
    if (group->tape) group->tape += group->chunk_rows * job->plan->record;
    group->first_step = group->end_step;
    for (group->chunk_rows = 0; group->end_step < group->length[0]; group->end_step++) {
        const ptrdiff_t rows = rows_at(group, group->end_step);
        if (group->chunk_rows + rows > job->plan->pass.chunk_rows) break;
        group->chunk_rows += rows;
    }
    return group->chunk_rows > 0;
}

static void forward_group(rnn_group *group) {
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const cfund_rnn_arrays *values = &job->values;
    real *const c = group_part(group, job->plan->pass.c);
    for (ptrdiff_t r = 0; r < group->size; r++) {
        load_state(group, state_before(group, 0) + r * plan->h_row, values->first_h, r);
        load_state(group, c + r * plan->h_row, values->first_c, r);
    }
    static const chunk_work work = {next_chunk, forward_steps, project_inputs, 1};
    group->end_step = 0;
    for_each_chunk(group, &work);
    for (ptrdiff_t r = 0; r < group->size; r++) {
        const real *h = state_before(group, group->length[r]);
        store_state(group, values->last_h, h + r * plan->h_row, r);
        store_state(group, values->last_c, c + r * plan->h_row, r);
    }
    clear_state_padding(group, &values->y);
    clear_state_padding(group, &values->cells);
}

static void forward_task(void *job, ptrdiff_t task, int worker) {
    (void)worker;
    for_each_group(job, task, forward_group);
}

static void rnn_forward(rnn_job *job) {
    const rnn_plan *plan = job->plan;
    cfund_pool_run(plan->context->pool, job->plan->pass.workers,
                   plan->layer.directions * plan->shares, forward_task, job);
}

#endif
