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

static int say_stop(void *questions) { return ++*(int *)questions; }

/* Ends only when the watch says so. */
static void run_until_stopped(void *started, ptrdiff_t task, int worker) {
    (void)task, (void)worker;
    cfund_atomic_add(started, 1);
    while (!cfund_is_interrupted()) cfund_pause();
}

static void check_watch(cfund_pool *pool, int workers) {
    cfund_watch outer, inner;
    cfund_atomic started = 0;
    int questions = 0;
    cfund_watch_begin(&outer, say_stop, &questions);
    cfund_pool_run(pool, workers, MOST_TASKS, run_until_stopped, (void *)&started);
    cfund_pool_run(pool, workers, MOST_TASKS, run_until_stopped, (void *)&started);
    CHECK(questions == 1 && started >= 1 && started <= workers);

    cfund_watch_begin(&inner, NULL, NULL);
    check_job(pool, workers, MOST_TASKS);
    CHECK(cfund_watch_end(&inner) == CFUND_OK && cfund_watch_end(&outer) == CFUND_INTERRUPTED);
    check_job(pool, workers, MOST_TASKS);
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

    check_watch(context->pool, dtype == CFUND_FLOAT32 ? 3 : 1);

    cfund_context *none;
    CHECK(cfund_context_create("mmx", &none) == CFUND_UNSUPPORTED_ISA && !none);
    CHECK(cfund_set_num_threads(context, 0) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK && cfund_get_num_threads(context) == 3);
}
