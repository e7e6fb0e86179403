/* The side products of the backward pass. After a chunk of steps, while the gradients of its sums
 * are in cache, one product each gives the gradients of x and of the weights. */
#ifndef CFUND_RECURRENT_GRADIENTS_H
#define CFUND_RECURRENT_GRADIENTS_H

#include "cfund/kernels/recurrent/schedule.h"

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

/* What the weights multiplied: x and the state before, each with a 1 after it for the bias. Of
 * these features, counted on through both, only the `wanted` ones need be there. */
static void gather_operands(const rnn_chunk *chunk, real *x, real *h, unit_range wanted) {
    const rnn_group *group = chunk->group;
    const rnn_job *job = group->job;
    const rnn_plan *plan = job->plan;
    const ptrdiff_t ahead = chunk->first_step - chunk->end_step;
    const ptrdiff_t inputs = plan->layer.inputs, hidden = plan->layer.hidden;
    const ptrdiff_t x_first = least(wanted.first, inputs) / LANES * LANES;
    const ptrdiff_t h_first = most(wanted.first - inputs - 1, 0) / LANES * LANES;
    const ptrdiff_t x_count = wanted.first < inputs ? least(wanted.end, inputs) - x_first : 0;
    const ptrdiff_t h_count = least(wanted.end - inputs - 1, hidden) - h_first;
    unit_range steps = {chunk->first_step, chunk->end_step};
    if (x_count > 0)
        gather_rows(group, steps, x + x_first, plan->x_row, &job->values.x, x_first, x_count, 0,
                    ahead);
    const ptrdiff_t starting = steps.first == 0 ? rows_at(group, steps.first++) : 0;
    for (ptrdiff_t r = 0; r < starting; r++)
        copy_run(h + r * plan->h_row, state_in_y(group, r, 0), hidden);
    if (h_count > 0)
        gather_rows(group, steps, h + starting * plan->h_row + h_first, plan->h_row, &job->values.y,
                    group->direction * hidden + h_first, h_count, 1, ahead);
    for (ptrdiff_t r = 0; r < chunk->rows; r++)
        x[r * plan->x_row + inputs] = h[r * plan->h_row + hidden] = 1;
}

/* From the first to the last of the features whose weights a part has, in any panel. */
static unit_range features_of_part(const rnn_plan *plan, work_part part, ptrdiff_t features) {
    unit_range all = {features, 0};
    for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++)
        for (ptrdiff_t j = 0; j < stage->columns; j += stage->panel) {
            const ptrdiff_t width = least(stage->panel, stage->columns - j);
            const unit_range rows = rows_of_part(part, j, width, stage->columns, features);
            if (rows.first < rows.end)
                all = (unit_range){least(all.first, rows.first), most(all.end, rows.end)};
        }
    return all;
}

/* One matrix's side of a weight gradient. Its sums lie in panels of `height` rows. */
typedef struct {
    const real *operands, *gradients;
    ptrdiff_t operand_row, features, height;
    real *sums, *pairs;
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
    multiply_outer(chunk->group->job->plan, of->pairs, &p, fetch);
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
    const ptrdiff_t features = inputs + 1 + hidden + has_hidden_bias(plan);
    gather_operands(chunk, x, h, features_of_part(plan, part, features));
    for (const rnn_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        const outer_products input = {x,
                                      chunk_part(chunk, pass->input_sums) + stage->column,
                                      plan->x_row,
                                      inputs + 1,
                                      inputs + 1,
                                      sums + packed_input(plan, stage),
                                      pairs_for(job, part.worker, INPUT_MATRIX)};
        const outer_products state = {stage == plan->stages ? h : chunk_part(chunk, pass->reset_h),
                                      chunk_part(chunk, pass->hidden_sums) + stage->column,
                                      plan->h_row,
                                      hidden + has_hidden_bias(plan),
                                      hidden + 1,
                                      sums + packed_hidden(plan, stage),
                                      pairs_for(job, part.worker, HIDDEN_MATRIX)};
        for (ptrdiff_t j = 0; j < stage->columns; j += stage->panel) {
            const ptrdiff_t width = least(stage->panel, round_up(stage->columns - j, LANES));
            const unit_range rows = rows_of_part(part, j, width, stage->columns, features);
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
    const ptrdiff_t panel = plan->input_panel, inputs = plan->layer.inputs;
    real *const dx = scratch_part(job, part.worker, plan->pass.dx);
    for (ptrdiff_t j = 0; j < inputs; j += panel) {
        const unit_range features = {j, least(j + panel, inputs)};
        const unit_range rows = rows_of_part(part, j, features.end - j, inputs, chunk->rows);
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
            multiply_by_weights(plan, pairs_for(job, part.worker, INPUT_MATRIX), &p, &range,
                                dx + rows.first * plan->x_row, nothing_after(sums));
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

#endif
