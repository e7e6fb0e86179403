/* One pass over flat arrays, on the thread pool, that ends in a sum. */
#include "cfund/api/training.h"

#define SMALLEST_TASK 4096
#define MOST_TASKS 128

typedef struct {
    const cfund_plan *plan;
    const ptrdiff_t *starts;
    stream_block *run;
    const void *job;
    int is_mirrored;
    ptrdiff_t total, task_size, tasks;
    double sums[MOST_TASKS];
} stream_job;

/* A task takes the blocks that start in its stretch. */
static void stream_task(void *argument, ptrdiff_t task, int worker) {
    stream_job *job = argument;
    const ptrdiff_t *starts = job->starts;
    (void)worker;
    if (job->is_mirrored) task = mirrored_task(job->plan, job->tasks, task);
    const ptrdiff_t first = task * job->task_size, end = least(first + job->task_size, job->total);
    double sum = 0;
    for (int array = 0; starts[array] < end; array++) {
        if (starts[array + 1] <= first) continue;
        const ptrdiff_t size = starts[array + 1] - starts[array];
        const ptrdiff_t stop = least(end - starts[array], size);
        for (ptrdiff_t i = round_up(most(first - starts[array], 0), STREAM_BLOCK); i < stop;
             i += STREAM_BLOCK)
            sum += job->run(job->job, array, i, least(i + STREAM_BLOCK, size));
    }
    job->sums[task] = sum;
}

double cfund_stream_sum(const cfund_plan *plan, int count, const ptrdiff_t *starts,
                        stream_block *run, const void *job, int is_mirrored) {
    stream_job stream = {plan, starts, run, job, is_mirrored, .total = starts[count]};
    stream.task_size = round_up(stream.total / MOST_TASKS + 1, SMALLEST_TASK);
    stream.tasks = ceil_div(stream.total, stream.task_size);
    run_on_workers(plan, stream.tasks, stream_task, &stream);
    double sum = 0;
    for (ptrdiff_t task = 0; task < stream.tasks; task++) sum += stream.sums[task];
    return sum;
}
