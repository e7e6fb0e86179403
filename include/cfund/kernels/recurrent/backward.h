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
    for (ptrdiff_t r = 0, rows = step->rows; r < rows; r++) {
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
    for (ptrdiff_t r = 0; r < step->rows; r++) {
        const ptrdiff_t at = r * group->job->plan->h_row + first;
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
        if ((time_of(group, r, step->step) + group->direction) % window != 0) continue;
        const ptrdiff_t at = r * group->job->plan->h_row + step->units.first;
        fill(step->first_row.h + at, 0, step->units.end - step->units.first);
        fill(step->first_row.c + at, 0, step->units.end - step->units.first);
    }
}

static void backward_step(const rnn_step *step, cfund_member member) {
    const rnn_job *job = step->group->job;
    const rnn_plan *plan = job->plan;
    const cell_row *row = &step->first_row;
    if (job->gradients.arrays.cells.data || job->gradients.flow.data) exchange_extras(step);
    for (int i = plan->stage_count - 1; i >= 0; i--) {
        const rnn_stage *stage = &plan->stages[i];
        differentiate_states(stage->update, step);
        meet(member);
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
            .lone_row = step->rows == 1,
            .backwards = step->step & 1,
            .streaming = plan->streams_weights,
        };
        const ptrdiff_t records = step->rows * plan->record;
        multiply_by_panels(&p, &range, i == 0 ? row->h : row->c,
                           row->tape && i == 0 && step->step > 0 && member.size == 1
                               ? spread_over(&p, &range, row->tape - records, records)
                               : nothing_after(row->h));
    }
    if (job->gradients.truncate && step->step > 0) truncate_gradient(step, job->gradients.truncate);
}

/* What the weights multiplied: x and the state before, each with a 1 after it for the bias. */
static void gather_operands(const rnn_group *group, cfund_member member) {
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const ptrdiff_t steps = group->end_step - group->first_step, hidden = plan->layer.hidden;
    cfund_sequences y = job->values.y;
    y.data = (real *)y.data + group->direction * hidden;
    for (ptrdiff_t i = 0, first = 0, rows; i < steps; i++, first += rows) {
        const ptrdiff_t step = group->first_step + i;
        rows = rows_at(group, step);
        if (member.size > 1 && i * member.size / steps != member.rank) continue;
        real *x = group_part(group, job->plan->pass.x) + first * plan->x_row;
        real *h = group_part(group, job->plan->pass.previous_h) + first * plan->h_row;
        gather_rows(group, x, plan->x_row, job->values.x, plan->layer.inputs, rows, step, -steps);
        if (step > 0) gather_rows(group, h, plan->h_row, y, hidden, rows, step - 1, -steps);
        for (ptrdiff_t r = 0; r < rows; r++, x += plan->x_row, h += plan->h_row) {
            if (step == 0) copy_run(h, state_in_y(group, r, 0), hidden);
            x[plan->layer.inputs] = h[hidden] = 1;
        }
    }
    meet(member);
}

/* sums += (operands)^T (gradients of a stage's sums), for `features` rows of the panels. */
static void add_weight_gradient(const rnn_group *group, const rnn_stage *stage, unit_range units,
                                real *sums, ptrdiff_t height, const real *operands,
                                ptrdiff_t operand_row, ptrdiff_t features, const real *gradients) {
    const ptrdiff_t end = units.end * stage->gates;
    product p = {
        .rows = features,
        .depth = group->chunk_rows,
        .a = operands,
        .a_row = 1,
        .a_step = operand_row,
        .b_step = group->job->plan->sum_row,
        .accumulate = group->rows_done > 0,
    };
    for (ptrdiff_t j = units.first * stage->gates; j < end; j += stage->panel) {
        p.cols = p.c_row = least(stage->panel, round_up(end - j, LANES));
        p.b = gradients + stage->column + j;
        p.c = sums + j * height;
        /* Each tile fetches the sums of the next. */
        lookahead fetch = {(uintptr_t)p.c + TILE_SUMS * sizeof(vec),
                           TILE_SUMS * sizeof(vec) / (uintptr_t)p.depth};
        multiply_padded(&p, &fetch);
    }
}

static void add_weight_gradients(const rnn_group *group, cfund_member member) {
    const rnn_plan *plan = group->job->plan;
    const rnn_pass *pass = &group->job->plan->pass;
    const ptrdiff_t inputs = plan->layer.inputs, hidden = plan->layer.hidden;
    const unit_range units = forward_units(plan, member);
    real *const sums = group_part(group, pass->weight_sums);
    for (int i = 0; i < plan->stage_count; i++) {
        const rnn_stage *stage = &plan->stages[i];
        add_weight_gradient(group, stage, units, sums + packed_input(plan, stage), inputs + 1,
                            group_part(group, pass->x), plan->x_row, inputs + 1,
                            chunk_part(group, pass->input_sums));
        add_weight_gradient(
            group, stage, units, sums + packed_hidden(plan, stage), hidden + 1,
            i == 0 ? group_part(group, pass->previous_h) : chunk_part(group, pass->reset_h),
            plan->h_row, hidden + has_hidden_bias(plan), chunk_part(group, pass->hidden_sums));
    }
}

/* The reverse direction runs at the same time as the other, so it writes its dx to the side. */
static inline cfund_sequences dx_view(const rnn_job *job, int direction) {
    const ptrdiff_t inputs = job->plan->layer.inputs;
    if (direction == 0 || !job->gradients.arrays.x.data) return job->gradients.arrays.x;
    return (cfund_sequences){job->workspace + job->plan->pass.reverse_dx,
                             {job->plan->batch * inputs, inputs, 1}};
}

static void write_input_gradients(const rnn_group *group, cfund_member member) {
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const ptrdiff_t first = group->chunk_rows * member.rank / member.size,
                    inputs = plan->layer.inputs;
    const ptrdiff_t end = group->chunk_rows * (member.rank + 1) / member.size;
    const real *const sums = chunk_part(group, job->plan->pass.input_sums) + first * plan->sum_row;
    real *const dx = group_part(group, job->plan->pass.dx);
    for (int i = 0; end > first && i < plan->stage_count; i++) {
        const rnn_stage *stage = &plan->stages[i];
        product p;
        set_rows(&p, end - first, stage->columns, sums + stage->column, plan->sum_row, plan->x_row,
                 i > 0);
        const panel_range range = {
            .data = group_part(group, job->plan->pass.transposed) + transposed_input(plan, stage),
            .height = stage->columns,
            .panel = plan->input_panel,
            .end = inputs,
            .lone_row = group->chunk_rows == 1,
        };
        multiply_by_panels(&p, &range, dx + first * plan->x_row, nothing_after(sums));
    }
    const cfund_sequences view = dx_view(job, group->direction);
    const uintptr_t next_chunk =
        (uintptr_t)(group->first_step - group->end_step) * step_bytes(group, &view);
    for (ptrdiff_t step = group->first_step, row = 0; row < end; step++) {
        for (ptrdiff_t r = 0, rows = rows_at(group, step); r < rows; r++, row++) {
            if (row < first || row >= end) continue;
            real *to = sequence_at(&view, time_of(group, r, step), group->index[r]);
            copy_run(to, dx + row * plan->x_row, inputs);
            prefetch_run(to, next_chunk, inputs, 1);
        }
    }
}

static void backward_steps(const rnn_group *group, cfund_member member) {
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const rnn_pass *pass = &job->plan->pass;
    const int last = plan->stage_count - 1;
    rnn_step step = {group, 0, 0, units_of(plan, member, plan->hidden_panel), {0}};
    cell_row *row = &step.first_row;
    row->h = group_part(group, pass->h);
    row->c = group_part(group, pass->c);
    row->dy = zero_row(job);
    ptrdiff_t first = group->chunk_rows;
    for (step.step = group->end_step - 1; step.step >= group->first_step; step.step--) {
        first -= step.rows = rows_at(group, step.step);
        if (pass->pipelined)
            claim_sums(group, chunk_part(group, pass->input_sums), first, step.rows, -1);
        if (pass->pipelined && pass->hidden_sums != pass->input_sums)
            claim_sums(group, chunk_part(group, pass->hidden_sums), first, step.rows, -1);
        row->sums = chunk_part(group, pass->input_sums) + first * plan->sum_row;
        row->hidden_sums = chunk_part(group, pass->hidden_sums) + first * plan->sum_row +
                           plan->stages[last].column;

        row->reset_h = last ? chunk_part(group, pass->reset_h) + first * plan->h_row : NULL;
        row->tape = group->tape ? group->tape + first * plan->record : NULL;
        backward_step(&step, member);
    }
}

static void backward_products(const rnn_group *group, cfund_member member) {
    const rnn_job *job = group->job;
    /* The products would fetch the other thread's results a few lines at a time. */
    const ptrdiff_t count = job->plan->pass.pipelined ? group->chunk_rows * job->plan->sum_row : 0;
    prefetch_run(chunk_part(group, job->plan->pass.input_sums), 0, count, 0);
    if (has_hidden_bias(job->plan))
        prefetch_run(chunk_part(group, job->plan->pass.hidden_sums), 0, count, 0);
    if (job->gradients.weights) {
        gather_operands(group, member);
        add_weight_gradients(group, member);
    }
    if (job->gradients.arrays.x.data) write_input_gradients(group, member);
}

static int previous_chunk(rnn_group *group) {
    const rnn_job *job = group->job;
    group->rows_done += group->chunk_rows;
    group->end_step = group->first_step;
    for (group->chunk_rows = 0; group->first_step > 0; group->first_step--) {
        const ptrdiff_t rows = rows_at(group, group->first_step - 1);
        if (group->chunk_rows + rows > job->plan->pass.chunk_rows) break;
        group->chunk_rows += rows;
    }
    if (group->tape) group->tape -= group->chunk_rows * job->plan->record;
    return group->chunk_rows > 0;
}

static void backward_group(rnn_group *group) {
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const cfund_rnn_arrays *gradients = &job->gradients.arrays;
    real *const dh = group_part(group, job->plan->pass.h), *const dc =
                                                               group_part(group, job->plan->pass.c);
    for (ptrdiff_t r = 0; r < group->size; r++) {
        load_state(group, dh + r * plan->h_row, gradients->last_h, r);
        load_state(group, dc + r * plan->h_row, gradients->last_c, r);
        if (group->tape) group->tape += group->length[r] * plan->record;
    }
    static const chunk_work work = {previous_chunk, backward_steps, backward_products, 0};
    group->first_step = group->length[0];
    for_each_chunk(group, &work);
    for (ptrdiff_t r = 0; r < group->size; r++) {
        store_state(group, gradients->first_h, dh + r * plan->h_row, r);
        store_state(group, gradients->first_c, dc + r * plan->h_row, r);
    }
    if (group->direction == 0) clear_padding(group, &gradients->x, 0, plan->layer.inputs);
    clear_state_padding(group, &job->gradients.flow);
}

static void backward_task(void *argument, ptrdiff_t task, int worker) {
    const rnn_job *job = argument;
    (void)worker;
    cut_weights(job, task);
    if (for_each_group(job, task, backward_group) == 0 && job->gradients.weights)
        fill(task_part(job, task, job->plan->pass.weight_sums), 0, job->plan->packed_size);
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

    cfund_pool_run(pool, job->plan->pass.workers, plan->layer.directions * plan->shares,
                   backward_task, job);
    if (job->gradients.weights) visit_runs(plan, collect_run, job);
    if (plan->layer.directions == 2 && job->gradients.arrays.x.data && plan->total_rows > 0)
        cfund_pool_run(
            pool, workers_for(plan->context, (double)plan->total_rows * (double)plan->x_row / 4),
            plan->steps, add_reverse_dx, job);
}

static const struct recurrent_kernels RECURRENT_KERNELS = {rnn_pack, rnn_forward, rnn_backward};

#endif
