/* Work in two stages that overlap, for many chunks in one job of the pool and with no barrier.
 *
 * A stream is a series of chunks, and each stage has some lanes in it. A lane does its part of
 * every chunk, in order. It may start a chunk in the second stage once all the stream's lanes in
 * the first have finished it. The first stage keeps within PIPELINE_DEPTH chunks of the second, so
 * that so many buffers can take turns between them. */
#ifndef CFUND_PIPELINE_H
#define CFUND_PIPELINE_H

#include "cfund/runtime/team.h"

#define PIPELINE_DEPTH 2

/* Lanes count through all the streams of kind 0, and then through those of kind 1. They are dealt
 * to the workers like cards, and a worker prefers the earliest of its own. */
typedef struct {
    int workers, streams;
    int lanes[2];            /* of each kind, in one stream */
    int first_stage;         /* the kind of its lanes */
    cfund_counter *progress; /* one for each lane, which starts at 0 */
    /* Does the lane's next chunk, and tells whether it has more. */
    int (*run)(void *job, int lane, int worker);
    void *job;
    int64_t limit; /* The first stage pauses after so many chunks, and the second after one less. */
} cfund_pipeline;

/* The first lane of a kind in a stream. */
static inline int lane_at(const cfund_pipeline *p, int kind, int stream) {
    return kind * p->streams * p->lanes[0] + stream * p->lanes[kind];
}

/* Runs to the end or to the limit, and tells whether it has paused there. Any one worker can do it
 * all, since it takes others' lanes whenever its own must wait. So a lane's work may never wait for
 * a lane that has not started. */
int cfund_pipeline_run(cfund_pool *pool, cfund_pipeline *pipeline);

#endif
