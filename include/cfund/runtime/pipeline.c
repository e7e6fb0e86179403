/* A lane's progress is twice the chunks that it has finished, plus one while a worker has it. */
#include "cfund/runtime/pipeline.h"

/* Counts as the chunks of a lane that has no more, so that nothing waits for it. */
#define PIPELINE_END ((int64_t)1 << 60)

static int64_t progress_of(const cfund_pipeline *p, int lane) {
    return cfund_atomic_load(&p->progress[lane].count);
}

/* The chunks that a lane of this kind does before it pauses. */
static int64_t limit_of(const cfund_pipeline *p, int kind) {
    return p->limit - (kind != p->first_stage);
}

/* The same, or as many as the other stage allows for now. */
static int64_t allowance(const cfund_pipeline *p, int kind, int stream) {
    int64_t done = PIPELINE_END;
    for (int lane = lane_at(p, !kind, stream); lane < lane_at(p, !kind, stream + 1); lane++) {
        const int64_t its = progress_of(p, lane) / 2;
        if (its < done) done = its;
    }
    if (kind == p->first_stage) done += PIPELINE_DEPTH;
    return done < limit_of(p, kind) ? done : limit_of(p, kind);
}

/* Tells whether the worker got the lane. It holds on to one of its own for as long as that can go
 * on, since its cache has the lane's data. */
static int try_lane(const cfund_pipeline *p, int lane, int is_own, int worker) {
    const int kind = lane >= lane_at(p, 1, 0);
    const int stream = (lane - lane_at(p, kind, 0)) / p->lanes[kind];
    const int64_t found = progress_of(p, lane);
    int64_t done = found / 2;
    if (found % 2 || done >= allowance(p, kind, stream) ||
        !cfund_atomic_replace(&p->progress[lane].count, found, found + 1))
        return 0;
    for (int holds = 1; holds;) {
        done = p->run(p->job, lane, worker) ? done + 1 : PIPELINE_END;
        cfund_pool_give_way(0);
        holds = is_own && done < allowance(p, kind, stream) && !cfund_is_interrupted();
        cfund_atomic_publish(&p->progress[lane].count, 2 * done + holds);
    }
    return 1;
}

typedef enum { NONE_LEFT, NOT_NOW, WORKED } attempt;

static attempt try_lanes(const cfund_pipeline *p, int home, int worker) {
    for (int lane = home; lane < lane_at(p, 1, p->streams); lane += p->workers)
        if (try_lane(p, lane, 1, worker)) return WORKED;
    /* Where fewer workers come than were planned for, each should keep to streams of its own. */
    const int first = home * p->streams / p->workers;
    attempt result = NONE_LEFT;
    for (int i = 0; i < p->streams; i++)
        for (int kind = 0, stream = (first + i) % p->streams; kind < 2; kind++) {
            const int64_t allowed = allowance(p, kind, stream), limit = limit_of(p, kind);
            for (int lane = lane_at(p, kind, stream); lane < lane_at(p, kind, stream + 1); lane++) {
                const int64_t found = progress_of(p, lane);
                if (found % 2 == 0 && found / 2 < allowed && try_lane(p, lane, 0, worker))
                    return WORKED;
                if ((found + 1) / 2 < limit) result = NOT_NOW;
            }
        }
    return result;
}

static void work(void *pipeline, ptrdiff_t home, int worker) {
    for (unsigned spins = 0; !cfund_is_interrupted();) {
        const attempt result = try_lanes(pipeline, (int)home, worker);
        if (result == NONE_LEFT) return;
        if (result == NOT_NOW) cfund_pool_spin(++spins);
    }
}

int cfund_pipeline_run(cfund_pool *pool, cfund_pipeline *p) {
    cfund_pool_run(pool, p->workers, p->workers, work, p);
    for (int lane = 0; lane < lane_at(p, 1, p->streams); lane++) {
        const int64_t done = progress_of(p, lane) / 2;
        if (done == limit_of(p, lane >= lane_at(p, 1, 0))) return 1;
    }
    return 0;
}
