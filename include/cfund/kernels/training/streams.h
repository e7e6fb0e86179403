/* One pass over flat arrays, on the thread pool, that ends in a sum. */
#ifndef CFUND_STREAMS_H
#define CFUND_STREAMS_H

#include "cfund/api/training.h"
#include "cfund/kernels/lanes.h"

#define STREAM_TASK_SIZE 4096
#define STREAM_MAX_SUMS 64
#define STREAM_BLOCK (64 * LANES) /* summed in `real`; the blocks are summed in double */

typedef real stream_block_sum(const void *arrays, ptrdiff_t first, ptrdiff_t end);

typedef struct {
    stream_block_sum *block_sum;
    const void *arrays;
    ptrdiff_t count, task_size;
    double sums[STREAM_MAX_SUMS];
} stream_job;

static void stream_task(void *argument, ptrdiff_t task, int worker) {
    (void)worker;
    stream_job *job = argument;
    const ptrdiff_t end = least((task + 1) * job->task_size, job->count);
    double sum = 0;
    for (ptrdiff_t i = task * job->task_size; i < end; i += STREAM_BLOCK)
        sum += job->block_sum(job->arrays, i, least(i + STREAM_BLOCK, end));
    job->sums[task] = sum;
}

/* Runs block_sum over `count` elements, and adds its results in an order set by `count` alone. */
static double stream_sum(const cfund_plan *plan, ptrdiff_t count, stream_block_sum *block_sum,
                         const void *arrays) {
    stream_job job = {.block_sum = block_sum, .arrays = arrays, .count = count};
    job.task_size = round_up(count / STREAM_MAX_SUMS + 1, STREAM_TASK_SIZE);
    const ptrdiff_t tasks = ceil_div(count, job.task_size);
    run_on_workers(plan, tasks, stream_task, &job);
    double sum = 0;
    for (ptrdiff_t task = 0; task < tasks; task++) sum += job.sums[task];
    return sum;
}

#endif
