/* Who does which part of a pass, and when.
 *
 * Usually each task runs alone from start to end. In rounds, all tasks advance by one chunk in each
 * job of the pool. That job has a task for each member of each slice's team, which makes the
 * chunk's steps, and side tasks for the side products of the chunk before or after it. */
#ifndef CFUND_RECURRENT_SCHEDULE_H
#define CFUND_RECURRENT_SCHEDULE_H

#include "cfund/kernels/recurrent/bfloat16.h"

/* One of several equal parts of some work, and the worker that does it. */
typedef struct {
    int index, count, worker;
} work_part;

typedef struct {
    int is_backward; /* Then chunks go from last to first, and steps come before side products. */
    void (*begin)(const rnn_group *group);
    void (*steps)(const rnn_chunk *chunk, work_part slice, cfund_member *member);
    void (*side_products)(const rnn_chunk *chunk, work_part part);
    void (*end)(const rnn_group *group);
} pass_work;

/* Puts a chunk with no steps at the place where the pass starts. */
static inline void start_chunks(rnn_chunk *chunk, const rnn_group *group, int is_backward) {
    chunk->group = group;
    chunk->first_step = chunk->end_step = is_backward ? group_steps(group) : 0;
}

/* Moves on by as many steps as fit, and tells whether there were any. */
static inline int advance(rnn_chunk *chunk, int is_backward) {
    const rnn_group *group = chunk->group;
    const rnn_pass *pass = &group->job->plan->pass;
    ptrdiff_t *const edge = is_backward ? &chunk->first_step : &chunk->end_step;
    chunk->first_step = chunk->end_step = *edge;
    chunk->rows_done += chunk->rows;
    chunk->offset = pass->chunk_bytes - chunk->offset;
    for (chunk->rows = 0; *edge > 0 || !is_backward; *edge += is_backward ? -1 : 1) {
        const ptrdiff_t rows = rows_at(group, *edge - is_backward);
        if (rows == 0 || chunk->rows + rows > pass->chunk_rows) break;
        chunk->rows += rows;
    }
    return chunk->rows > 0;
}

CFUND_INLINE void run_alone(const rnn_job *job, const pass_work *work, ptrdiff_t task, int worker) {
    const work_part whole = {0, 1, worker};
    cfund_member member = CFUND_ALONE;
    rnn_group group;
    rnn_chunk chunk = {0};
    for (ptrdiff_t number = 0; number < job->plan->groups; number++) {
        find_group(job, task, number, &group);
        work->begin(&group);
        start_chunks(&chunk, &group, work->is_backward);
        while (advance(&chunk, work->is_backward) && !(chunk.rows_done && cfund_is_interrupted())) {
            work->steps(&chunk, whole, &member);
            if (work->is_backward) work->side_products(&chunk, whole);
        }
        work->end(&group);
    }
}

typedef struct {
    const rnn_job *job;
    const pass_work *work;
    struct {
        rnn_chunk leading, trailing; /* for the part of the work that comes first, and the other */
    } chunks[RNN_MAX_TASKS];
} rnn_round;

static inline cfund_team *teams_of(const rnn_job *job) {
    return (cfund_team *)(job->workspace + job->plan->pass.teams);
}

static inline int items_for_each_worker(const rnn_pass *pass) {
    const rnn_sharing *sharing = &pass->sharing;
    return (int)ceil_div(pass->tasks * (sharing->slices * sharing->team + sharing->side_tasks),
                         pass->workers);
}

/* The items are dealt to the workers' stretches like cards, steps first, so that the members of a
 * team start together and stay on their cores from round to round. */
static void run_item(void *argument, ptrdiff_t place, int worker) {
    const rnn_round *round = argument;
    const rnn_pass *pass = &round->job->plan->pass;
    const rnn_sharing sharing = pass->sharing;
    const int each = items_for_each_worker(pass),
              seats = pass->tasks * sharing.slices * sharing.team;
    const int item = (int)place % each * pass->workers + (int)place / each;
    const int steps_lead = round->work->is_backward || !sharing.side_tasks;
    if (item < seats) {
        const int team = item / sharing.team, task = team / sharing.slices;
        const rnn_chunk *chunk =
            steps_lead ? &round->chunks[task].leading : &round->chunks[task].trailing;
        cfund_member member = CFUND_ALONE;
        if (chunk->rows > 0 &&
            (sharing.team == 1 || cfund_team_join(teams_of(round->job) + team, item % sharing.team,
                                                  sharing.team, &member)))
            round->work->steps(chunk, (work_part){team % sharing.slices, sharing.slices, worker},
                               &member);
    } else if (item - seats < pass->tasks * sharing.side_tasks) {
        const int task = (item - seats) / sharing.side_tasks,
                  part = (item - seats) % sharing.side_tasks;
        const rnn_chunk *chunk =
            steps_lead ? &round->chunks[task].trailing : &round->chunks[task].leading;
        if (chunk->rows > 0)
            round->work->side_products(chunk, (work_part){part, sharing.side_tasks, worker});
    }
}

/* Tells whether the round has any work. */
static int next_round(rnn_round *round) {
    const rnn_pass *pass = &round->job->plan->pass;
    int has_work = 0;
    for (int task = 0; task < pass->tasks; task++) {
        rnn_chunk *leading = &round->chunks[task].leading;
        round->chunks[task].trailing = *leading;
        has_work |= pass->sharing.side_tasks && leading->rows > 0;
        has_work |= advance(leading, round->work->is_backward);
    }
    for (int team = 0; pass->sharing.team > 1 && team < pass->tasks * pass->sharing.slices; team++)
        cfund_team_open(teams_of(round->job) + team, pass->sharing.team);
    return has_work && !cfund_is_interrupted();
}

static void run_in_rounds(const rnn_job *job, const pass_work *work) {
    const rnn_plan *plan = job->plan;
    const rnn_pass *pass = &plan->pass;
    rnn_group groups[RNN_MAX_TASKS];
    rnn_round round;
    round.job = job, round.work = work;
    memset(round.chunks, 0, (size_t)pass->tasks * sizeof *round.chunks);
    for (ptrdiff_t number = 0; number < plan->groups; number++) {
        for (int task = 0; task < pass->tasks; task++) {
            find_group(job, task, number, &groups[task]);
            work->begin(&groups[task]);
            start_chunks(&round.chunks[task].leading, &groups[task], work->is_backward);
        }
        while (next_round(&round))
            cfund_pool_run(plan->context->pool, pass->workers,
                           pass->workers * items_for_each_worker(pass), run_item, &round);
        for (int task = 0; task < pass->tasks; task++) work->end(&groups[task]);
    }
}

/* The rows of a panel that a part has, when the rows of all panels are dealt out in order, each by
 * its width. So few parts take whole panels, and many take a few rows each. The panel has `width`
 * of all the `columns`, from `column` on. */
static inline unit_range rows_of_part(work_part part, ptrdiff_t column, ptrdiff_t width,
                                      ptrdiff_t columns, ptrdiff_t rows) {
    if (part.count == 1) return (unit_range){0, rows};
    const ptrdiff_t all = round_up(columns, LANES) * rows, before = column * rows;
    width = round_up(width, LANES);
    return (unit_range){most(all * part.index / part.count - before, 0) / width,
                        least(most(all * (part.index + 1) / part.count - before, 0) / width, rows)};
}

#endif
