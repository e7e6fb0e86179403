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
    ptrdiff_t first_step, end_step, chunk_rows; /* the chunk at hand */
    ptrdiff_t rows_done;                        /* backward: those of the task's earlier chunks */
    ptrdiff_t chunk_offset;                     /* of its copy of the chunk's parts */
    real *tape;                                 /* its first row's record, or NULL */
} rnn_group;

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

static inline real *chunk_part(const rnn_group *group, ptrdiff_t offset) {
    return group_part(group, group->chunk_offset + offset);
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

/* Copies the first `rows` sequences' features at one step to consecutive rows of workspace, and
 * prefetches those `ahead` steps on. */
static void gather_rows(const rnn_group *group, real *to, ptrdiff_t to_row, cfund_sequences from,
                        ptrdiff_t features, ptrdiff_t rows, ptrdiff_t step, ptrdiff_t ahead) {
    const uintptr_t offset = (uintptr_t)ahead * step_bytes(group, &from);
    const ptrdiff_t whole = features / LANES * LANES, stride = from.strides[2];
    for (ptrdiff_t row = 0; row < rows; row++, to += to_row) {
        const real *at = sequence_at(&from, time_of(group, row, step), group->index[row]);
        if (stride != 1) {
            for (ptrdiff_t i = 0; i < features; i++) to[i] = at[i * stride];
            continue;
        }
        for (ptrdiff_t i = 0; i < whole; i += LANES) {
            vstore(to + i, vload(at + i));
            cfund_prefetch((const void *)((uintptr_t)(at + i) + offset));
        }
        if (whole == features) continue;
        vstore(to + whole, vload_part(at + whole, features - whole));
        cfund_prefetch((const void *)((uintptr_t)(at + whole) + offset));
    }
}

static inline void meet(cfund_member member) {
    if (member.size > 1) cfund_team_meet(member);
}

/* The two parts of a chunk's work: its steps, and the products that cover all its rows at once. */
typedef struct {
    int (*advance)(rnn_group *group); /* moves to the next chunk, if there is one */
    void (*steps)(const rnn_group *group, cfund_member member);
    void (*products)(const rnn_group *group, cfund_member member);
    int products_first;
} chunk_work;

typedef struct {
    const chunk_work *work;
    const rnn_group *entering, *leaving; /* the chunks for the first and the second part; or NULL */
} chunk_job;

static void run_both_parts(void *argument, cfund_member member) {
    const chunk_job *job = argument;
    const chunk_work *work = job->work;
    (work->products_first ? work->products : work->steps)(job->entering, member);
    (work->products_first ? work->steps : work->products)(job->entering, member);
}

/* The steps are task 0, so they stay on the calling thread, whose cache holds their weights. */
static void run_one_part(void *argument, ptrdiff_t is_products, int worker) {
    const chunk_job *job = argument;
    const rnn_group *group =
        is_products == job->work->products_first ? job->entering : job->leaving;
    (void)worker;
    if (group) (is_products ? job->work->products : job->work->steps)(group, CFUND_ALONE);
}

static void for_each_chunk(rnn_group *group, const chunk_work *work) {
    const rnn_pass *pass = &group->job->plan->pass;
    cfund_pool *pool = group->job->plan->context->pool;
    chunk_job job = {work, group, NULL};
    group->chunk_offset = group->chunk_rows = 0;
    if (!pass->pipelined) {
        while (work->advance(group) && !cfund_is_interrupted())
            cfund_team_run(pool, pass->team, run_both_parts, &job);
        return;
    }
    rnn_group before;
    while ((job.entering = work->advance(group) ? group : NULL) != NULL || job.leaving) {
        if (cfund_is_interrupted()) return;
        cfund_pool_run(pool, job.entering && job.leaving ? 2 : 1, 2, run_one_part, &job);
        before = *group;
        job.leaving = job.entering ? &before : NULL;
        group->chunk_offset = pass->chunk_bytes - group->chunk_offset;
    }
}

/* In a pipeline the other thread had the sums last, so a step asks early for a later one's. */
static inline void claim_sums(const rnn_group *group, const real *sums, ptrdiff_t first,
                              ptrdiff_t rows, int towards) {
    const ptrdiff_t stride = group->job->plan->sum_row;
    first += towards * most(rows, ceil_div(4096, stride * (ptrdiff_t)sizeof(real)));
    if (first >= 0 && first + rows <= group->chunk_rows)
        prefetch_run(sums + first * stride, 0, rows * stride, 1);
}

/* Takes each group of a task through `run`, with its tape at the group's first record.
 * Returns the last group's rows_done. */
static ptrdiff_t for_each_group(const rnn_job *job, ptrdiff_t task, void (*run)(rnn_group *)) {
    const rnn_plan *plan = job->plan;
    const ptrdiff_t groups = plan->shares * plan->groups, size = plan->batch;
    rnn_group group;
    group.job = job;
    group.task = task;
    group.direction = task >= plan->shares;
    group.rows_done = 0;
    if (size == 0) return 0;

    const ptrdiff_t first = (task - group.direction * plan->shares) * plan->groups;
    const ptrdiff_t each = size / groups, larger = size % groups;
    ptrdiff_t index = first * each + least(first, larger);
    ptrdiff_t rows_before = group.direction * plan->total_rows;
    for (ptrdiff_t i = 0; i < index; i++) rows_before += sequence_length(job, i);

    for (ptrdiff_t number = first; number < first + plan->groups; number++) {
        group.tape =
            job->tape && plan->record ? (real *)job->tape + rows_before * plan->record : NULL;
        for (group.size = 0; group.size < each + (number < larger); group.size++, index++) {
            const ptrdiff_t length = sequence_length(job, index);
            ptrdiff_t place = group.size;
            for (; place > 0 && group.length[place - 1] < length; place--) {
                group.length[place] = group.length[place - 1];
                group.index[place] = group.index[place - 1];
            }
            group.length[place] = length;
            group.index[place] = index;
            rows_before += length;
        }
        if (group.size > 0) run(&group);
    }
    return group.rows_done;
}

#endif
