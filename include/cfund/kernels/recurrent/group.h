/* A group of sequences on its way through time, and what both passes do with one. */
#ifndef CFUND_RECURRENT_GROUP_H
#define CFUND_RECURRENT_GROUP_H

#include "cfund/kernels/recurrent/panel.h"
#include "cfund/kernels/recurrent/weights.h"

/* The longest sequence comes first, so those that are still running at any step are the first few.
 * Steps count from the end of each sequence in the reverse direction. */
typedef struct {
    const rnn_job *job;
    ptrdiff_t task;
    int direction;
    ptrdiff_t size, index[RNN_MAX_GROUP], length[RNN_MAX_GROUP];
    real *tape;          /* the record of its first row at step 0, or NULL */
    ptrdiff_t tape_step; /* elements from there to the next step's */
} rnn_group;

typedef struct {
    const rnn_group *group;
    ptrdiff_t first_step, end_step, rows;
    ptrdiff_t rows_done; /* those of the task's earlier chunks */
    ptrdiff_t offset;    /* of its copy of the chunk's parts */
} rnn_chunk;

static inline ptrdiff_t sequence_length(const rnn_job *job, ptrdiff_t index) {
    return job->lengths ? job->lengths[index] : job->plan->steps;
}

static inline ptrdiff_t rows_at(const rnn_group *group, ptrdiff_t step) {
    ptrdiff_t rows = group->size;
    while (rows > 0 && group->length[rows - 1] <= step) rows--;
    return rows;
}

static inline ptrdiff_t time_of(const rnn_group *group, ptrdiff_t row, ptrdiff_t step) {
    return group->direction ? group->length[row] - 1 - step : step;
}

static inline real *sequence_at(const cfund_sequences *view, ptrdiff_t time, ptrdiff_t index) {
    return (real *)view->data + time * view->strides[0] + index * view->strides[1];
}

/* This direction's part of y, or of an array like it; NULL if there is none. */
static inline real *state_at(const rnn_group *group, const cfund_sequences *view, ptrdiff_t row,
                             ptrdiff_t step) {
    if (!view->data) return NULL;
    return sequence_at(view, time_of(group, row, step), group->index[row]) +
           group->direction * group->job->plan->layer.hidden;
}

/* Bytes from a row of `view` to the same sequence's next step. */
static inline uintptr_t step_bytes(const rnn_group *group, const cfund_sequences *view) {
    return (uintptr_t)(group->direction ? -view->strides[0] : view->strides[0]) * sizeof(real);
}

static inline real *group_part(const rnn_group *group, ptrdiff_t offset) {
    return task_part(group->job, group->task, offset);
}

static inline real *chunk_part(const rnn_chunk *chunk, ptrdiff_t offset) {
    return group_part(chunk->group, chunk->offset + offset);
}

static inline real *scratch_part(const rnn_job *job, int worker, ptrdiff_t offset) {
    const rnn_pass *pass = &job->plan->pass;
    return (real *)(job->workspace + pass->scratch + worker * pass->scratch_bytes + offset);
}

static inline real *tape_at(const rnn_group *group, ptrdiff_t row, ptrdiff_t step) {
    if (!group->tape) return NULL;
    return group->tape + step * group->tape_step + row * group->job->plan->record;
}

/* A row's place in a first or last state. */
static inline ptrdiff_t end_state_offset(const rnn_group *group, ptrdiff_t row) {
    const rnn_plan *plan = group->job->plan;
    return (group->direction * plan->batch + group->index[row]) * plan->layer.hidden;
}

/* Fills a whole row of workspace, so that no lane of a state starts with stale bits. */
static void load_state(const rnn_group *group, real *to, const real *from, ptrdiff_t row) {
    const ptrdiff_t hidden = group->job->plan->layer.hidden;
    fill(to, 0, round_up(hidden, LANES));
    if (from) copy_run(to, from + end_state_offset(group, row), hidden);
}

static void store_state(const rnn_group *group, real *to, const real *from, ptrdiff_t row) {
    if (to) copy_run(to + end_state_offset(group, row), from, group->job->plan->layer.hidden);
}

static void clear_padding(const rnn_group *group, const cfund_sequences *view, ptrdiff_t first,
                          ptrdiff_t features) {
    for (ptrdiff_t row = 0; view->data && row < group->size; row++)
        for (ptrdiff_t time = group->length[row]; time < group->job->plan->steps; time++)
            fill(sequence_at(view, time, group->index[row]) + first, 0, features);
}

static void clear_state_padding(const rnn_group *group, const cfund_sequences *view) {
    const ptrdiff_t hidden = group->job->plan->layer.hidden;
    clear_padding(group, view, group->direction * hidden, hidden);
}

/* Prefetches the elements that lie `offset` bytes from a run. Rows of other threads lie next to
 * ours in the caller's arrays, and their hardware prefetchers take copies of our lines. */
CFUND_INLINE void prefetch_run(const real *at, uintptr_t offset, ptrdiff_t count, int to_write) {
    const uintptr_t start = (uintptr_t)at + offset, end = start + (size_t)count * sizeof(real);
    for (uintptr_t line = start; line < end; line += CFUND_ALIGNMENT)
        to_write ? cfund_prefetch_to_write((const void *)line) : cfund_prefetch((const void *)line);
}

/* Copies `count` features, from `first` on, to a row of workspace for each row of these steps. They
 * come from `lag` steps before the row's own. Those `ahead` steps on are prefetched. */
static void gather_rows(const rnn_group *group, unit_range steps, real *to, ptrdiff_t to_row,
                        const cfund_sequences *view, ptrdiff_t first, ptrdiff_t count,
                        ptrdiff_t lag, ptrdiff_t ahead) {
    const cfund_sequences from = *view;
    const uintptr_t offset = (uintptr_t)ahead * step_bytes(group, &from);
    const ptrdiff_t whole = count / LANES * LANES, stride = from.strides[2];
    for (ptrdiff_t step = steps.first; step < steps.end; step++) {
        for (ptrdiff_t r = 0, rows = rows_at(group, step); r < rows; r++, to += to_row) {
            const real *at =
                sequence_at(&from, time_of(group, r, step - lag), group->index[r]) + first * stride;
            if (stride != 1) {
                for (ptrdiff_t i = 0; i < count; i++) to[i] = at[i * stride];
                continue;
            }
            for (ptrdiff_t i = 0; i < whole; i += LANES) {
                vstore(to + i, vload(at + i));
                cfund_prefetch((const void *)((uintptr_t)(at + i) + offset));
            }
            if (whole == count) continue;
            vstore(to + whole, vload_part(at + whole, count - whole));
            cfund_prefetch((const void *)((uintptr_t)(at + whole) + offset));
        }
    }
}

/* A side task had the sums last, so a step asks early for a later one's. */
static inline void claim_sums(const rnn_chunk *chunk, const real *sums, ptrdiff_t first,
                              ptrdiff_t rows, ptrdiff_t step_rows, int towards) {
    const ptrdiff_t stride = chunk->group->job->plan->sum_row;
    first += towards * step_rows * ceil_div(4096, step_rows * stride * (ptrdiff_t)sizeof(real));
    if (first >= 0 && first + rows <= chunk->rows)
        prefetch_run(sums + first * stride, 0, rows * stride, 1);
}

/* Finds the group of a task that has this `number`. Its tape has a place for every step, whatever
 * the lengths, and is the same however many tasks split the group. */
static void find_group(const rnn_job *job, ptrdiff_t task, ptrdiff_t number, rnn_group *group) {
    const rnn_plan *plan = job->plan;
    const ptrdiff_t splits = plan->pass.sharing.splits, groups = plan->shares * plan->groups;
    ptrdiff_t first = 0, size = plan->batch, share = splits > 1 ? task / splits : task;
    group->job = job, group->task = task, group->direction = share >= plan->shares;
    if (groups > 1) { /* Divisions would show in a single step. */
        number += (share - group->direction * plan->shares) * plan->groups;
        first = number * (size / groups) + least(number, size % groups);
        size = size / groups + (number < size % groups);
    }
    for (ptrdiff_t i = 0; i < size; i++) {
        const ptrdiff_t length = sequence_length(job, first + i);
        ptrdiff_t place = i;
        for (; place > 0 && group->length[place - 1] < length; place--) {
            group->length[place] = group->length[place - 1];
            group->index[place] = group->index[place - 1];
        }
        group->length[place] = length;
        group->index[place] = first + i;
    }
    ptrdiff_t skipped = 0;
    group->size = size;
    if (splits > 1) {
        skipped = size * (task % splits) / splits;
        group->size = size * (task % splits + 1) / splits - skipped;
        memmove(group->index, group->index + skipped, (size_t)group->size * sizeof *group->index);
        memmove(group->length, group->length + skipped,
                (size_t)group->size * sizeof *group->length);
    }
    const ptrdiff_t rows_before = (group->direction * plan->batch + first) * plan->steps + skipped;
    group->tape = job->tape && plan->record ? (real *)job->tape + rows_before * plan->record : NULL;
    group->tape_step = size * plan->record;
}

static inline ptrdiff_t group_steps(const rnn_group *group) {
    return group->size > 0 ? group->length[0] : 0;
}

#endif
