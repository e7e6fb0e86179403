/* Every task runs once, on a worker of its own, whatever the pool was doing before. */
#include <string.h>

#include "check.h"
#include "cfund/runtime/context.h"

enum { MOST_TASKS = 97, MOST_WORKERS = 5 };

typedef struct {
    cfund_pool *pool;
    int workers;
    int runs[MOST_TASKS];
    cfund_atomic busy[MOST_WORKERS];
    uint64_t flush;
} counting_job;

static void count(void *argument, ptrdiff_t task, int worker) {
    counting_job *job = argument;
    CHECK(worker < job->workers && cfund_atomic_add(&job->busy[worker], 1) == 0);
    CHECK((cfund_fp_get() & CFUND_FP_FLUSH) == job->flush);
    job->runs[task]++;
    for (int i = 0; i < 20; i++) cfund_pause();
    cfund_atomic_add(&job->busy[worker], -1);
}

static void check_job(cfund_pool *pool, int workers, int tasks) {
    counting_job job = {.pool = pool, .workers = workers, .flush = cfund_fp_get() & CFUND_FP_FLUSH};
    cfund_pool_run(pool, workers, tasks, count, &job);
    for (int i = 0; i < MOST_TASKS; i++) CHECK(job.runs[i] == (i < tasks));
}

static void call_shared_pool(void *pool, ptrdiff_t task, int worker) {
    for (int i = 0; i < 20; i++) check_job(pool, 2 + worker, (int)task + i);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    for (int i = 0; i < 300; i++) {
        const uint64_t saved = i % 2 ? cfund_flush_denormals() : cfund_fp_get();
        check_job(context->pool, 1 + i % MOST_WORKERS, i % MOST_TASKS);
        cfund_fp_set(saved);
    }

    /* Several threads at once, and tasks that start jobs of their own. */
    cfund_pool *callers = dtype == CFUND_FLOAT32 ? cfund_pool_create() : context->pool;
    cfund_pool_run(callers, 4, 8, call_shared_pool, context->pool);
    if (callers != context->pool) cfund_pool_destroy(callers);

    cfund_context *none;
    CHECK(cfund_context_create("mmx", &none) == CFUND_UNSUPPORTED_ISA && !none);
    CHECK(cfund_set_num_threads(context, 0) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK && cfund_get_num_threads(context) == 3);
}
