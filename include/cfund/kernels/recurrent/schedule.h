/* Who does which part of a pass, and when.
 *
 * Usually each task runs alone from start to end. Otherwise it is a stream of a pipeline, with a
 * lane for each member of each slice's team, which makes the steps, and one for each side task. */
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
    chunk->offset += pass->chunk_bytes;
    if (chunk->offset == PIPELINE_DEPTH * pass->chunk_bytes) chunk->offset = 0;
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
} lane_job;

static inline cfund_team *teams_of(const rnn_job *job) {
    return (cfund_team *)(job->workspace + job->plan->pass.teams);
}

typedef char cursor_has_room[sizeof(rnn_chunk) <= RNN_CURSOR_BYTES ? 1 : -1];

/* The chunk that a lane does next. */
static inline rnn_chunk *chunk_of(const rnn_job *job, int lane) {
    return (rnn_chunk *)(job->workspace + job->plan->pass.cursors + lane * RNN_CURSOR_BYTES);
}

static int run_lane(void *argument, int lane, int worker) {
    const rnn_job *job = ((const lane_job *)argument)->job;
    const pass_work *work = ((const lane_job *)argument)->work;
    const rnn_sharing sharing = job->plan->pass.sharing;
    const int team = lane / sharing.team, side = lane - job->plan->pass.tasks * seats_of(sharing);
    rnn_chunk *chunk = chunk_of(job, lane);
    cfund_member member = CFUND_ALONE;
    if (chunk->rows == 0) return 0;
    if (side >= 0)
        work->side_products(chunk,
                            (work_part){side % sharing.side_tasks, sharing.side_tasks, worker});
    else if (sharing.team == 1 ||
             cfund_team_join(teams_of(job) + team, lane % sharing.team, sharing.team, &member))
        work->steps(chunk, (work_part){team % sharing.slices, sharing.slices, worker}, &member);
    return advance(chunk, work->is_backward);
}

/* Puts all of a task's lanes at the first chunk of a group. */
static void start_lanes(const cfund_pipeline *pipeline, const rnn_group *group, int is_backward,
                        int is_first) {
    const int task = (int)group->task;
    rnn_chunk first = {0};
    if (!is_first) first = *chunk_of(group->job, lane_at(pipeline, 0, task)); /* for rows_done */
    start_chunks(&first, group, is_backward);
    advance(&first, is_backward);
    for (int kind = 0; kind < 2; kind++)
        for (int lane = lane_at(pipeline, kind, task); lane < lane_at(pipeline, kind, task + 1);
             lane++) {
            *chunk_of(group->job, lane) = first;
            pipeline->progress[lane].count = 0;
        }
}

static void run_in_lanes(const rnn_job *job, const pass_work *work) {
    const rnn_plan *plan = job->plan;
    const rnn_pass *pass = &plan->pass;
    const rnn_sharing sharing = pass->sharing;
    rnn_group groups[RNN_MAX_TASKS];
    lane_job lanes = {job, work};
    cfund_pipeline pipeline = {.workers = pass->workers,
                               .streams = pass->tasks,
                               .lanes = {seats_of(sharing), sharing.side_tasks},
                               .first_stage = sharing.side_tasks && !work->is_backward,
                               .progress = (cfund_counter *)(job->workspace + pass->progress),
                               .run = run_lane,
                               .job = &lanes};
    for (ptrdiff_t number = 0; number < plan->groups; number++) {
        for (int task = 0; task < pass->tasks; task++) {
            find_group(job, task, number, &groups[task]);
            work->begin(&groups[task]);
            start_lanes(&pipeline, &groups[task], work->is_backward, number == 0);
        }
        pipeline.limit = 0;
        do {
            /* A team meets for one chunk, so with teams a job has only one. */
            for (int team = 0; sharing.team > 1 && team < pass->tasks * sharing.slices; team++)
                cfund_team_open(teams_of(job) + team, sharing.team);
            pipeline.limit += pass->job_chunks;
        } while (cfund_pipeline_run(plan->context->pool, &pipeline));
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
