/* Every task runs once, on a worker of its own, whatever the pool was doing before. */
#define _GNU_SOURCE /* sched_setaffinity */
#include <string.h>
#if defined(__linux__)
#include <sched.h>
#endif

#include "check.h"
#include "cfund/runtime/context.h"
#include "cfund/runtime/pipeline.h"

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

/* Ends only once every task has started, and so only if every worker comes. */
static void await_all(void *missing, ptrdiff_t task, int worker) {
    (void)task, (void)worker;
    cfund_atomic_add(missing, -1);
    for (unsigned spins = 1; cfund_atomic_load(missing) > 0; spins++) cfund_pool_spin(spins);
}

/* So many workers wake each other. The second job comes after they have all gone to sleep. */
static void check_waking(void) {
    enum { WORKERS = 12 };
    cfund_pool *pool = cfund_pool_create(CFUND_MAX_THREADS);
    for (int i = 0; i < 2; i++) {
        cfund_atomic missing = WORKERS;
        cfund_pool_run(pool, WORKERS, WORKERS, await_all, (void *)&missing);
        CHECK(missing == 0);
        for (unsigned spins = 1; spins < 200000; spins++) cfund_pool_spin(spins);
    }
    cfund_pool_destroy(pool);
}

/* A job that asks for more workers than the pool may have, or that a trial keeps alone. */
static void check_limits(void) {
    cfund_pool *pool = cfund_pool_create(2);
    cfund_trial trial = {.is_alone = 1};
    counting_job job = {.pool = pool, .workers = 1, .flush = cfund_fp_get() & CFUND_FP_FLUSH};
    const cfund_attempt attempt = cfund_begin_attempt(&trial);
    for (int i = 0; i < 100; i++) cfund_pool_run(pool, MOST_WORKERS, MOST_TASKS, count, &job);
    cfund_end_attempt(&trial, attempt);
    job.workers = 2;
    for (int i = 0; i < 100; i++) cfund_pool_run(pool, MOST_WORKERS, MOST_TASKS, count, &job);
    for (int i = 0; i < MOST_TASKS; i++) CHECK(job.runs[i] == 200);
    cfund_atomic missing = 2;
    cfund_pool_run(pool, 2, 2, await_all, (void *)&missing);
    cfund_pool_destroy(pool);
}

/* Returns how many of so many runs are alone, if they take these times. */
static int runs_alone(cfund_trial *trial, int runs, int64_t shared, int64_t alone) {
    int found = 0;
    for (int i = 0; i < runs; i++) {
        found += (int)trial->is_alone;
        note_run(trial, (int)trial->is_alone, trial->is_alone ? alone : shared);
    }
    return found;
}

static void check_trial(void) {
    cfund_trial trial = {0};
    CHECK(runs_alone(&trial, 10000, 6000, 10000) == 2);
    CHECK(runs_alone(&trial, 10000, 14000, 10000) > 9700);
    CHECK(runs_alone(&trial, 10000, 6000, 10000) <= LAP_RUNS * MOST_LAPS_ALONE);
    /* A brief disturbance costs little. */
    const int disturbed = runs_alone(&trial, 2 * LAP_RUNS, 90000, 10000);
    CHECK(disturbed + runs_alone(&trial, 10000, 6000, 10000) <= LAP_RUNS);
}

#if defined(__linux__)
typedef struct {
    cfund_atomic missing;
    cpu_set_t cpus[2];
} affinity_job;

static void note_affinity(void *argument, ptrdiff_t task, int worker) {
    affinity_job *job = argument;
    await_all((void *)&job->missing, task, worker);
    sched_getaffinity(0, sizeof(cpu_set_t), &job->cpus[worker]);
}

/* A worker has the CPUs of the pool's creator, though a thread bound to one CPU started it. */
static void check_affinity(void) {
    cpu_set_t all, one;
    affinity_job job = {.missing = 2};
    cfund_pool *pool = cfund_pool_create(CFUND_MAX_THREADS);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    cfund_pool_run(pool, 2, 2, note_affinity, &job);
    CHECK(CPU_EQUAL(&job.cpus[0], &one) && CPU_EQUAL(&job.cpus[1], &all));
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0);
    cfund_pool_destroy(pool);
}
#else
static void check_affinity(void) {}
#endif

enum { STREAMS = 3, MOST_LANES = 3 };

/* The first stage fills buffers that take turns, and each lane of the second reads them all.
 * Nothing here is atomic, so ThreadSanitizer checks the pipeline's order too. */
typedef struct {
    cfund_pipeline pipeline;
    int done[2 * STREAMS * MOST_LANES];
    int buffers[STREAMS][PIPELINE_DEPTH][MOST_LANES];
} relay;

static int chunks_in(int stream) { return 1 + 6 * stream; }

static int pass_on(void *argument, int lane, int worker) {
    relay *job = argument;
    const cfund_pipeline *p = &job->pipeline;
    const int kind = lane >= STREAMS * p->lanes[0], place = lane - kind * STREAMS * p->lanes[0];
    const int stream = place / p->lanes[kind], chunk = job->done[lane]++;
    int *buffer = job->buffers[stream][chunk % PIPELINE_DEPTH];
    CHECK(worker < p->workers && chunk + (kind != p->first_stage) < p->limit);
    if (kind == p->first_stage)
        buffer[place % p->lanes[kind]] = chunk + 1;
    else
        for (int i = 0; i < p->lanes[!kind]; i++) CHECK(buffer[i] == chunk + 1);
    return chunk + 1 < chunks_in(stream);
}

static void check_pipeline(cfund_pool *pool, int workers, int lanes, int others, int first_stage,
                           int job_chunks) {
    cfund_counter progress[2 * STREAMS * MOST_LANES] = {{0}};
    relay job = {
        .pipeline = {workers, STREAMS, {lanes, others}, first_stage, progress, pass_on, &job, 0}};
    do job.pipeline.limit += job_chunks;
    while (cfund_pipeline_run(pool, &job.pipeline));
    for (int i = 0; i < STREAMS * lanes; i++) CHECK(job.done[i] == chunks_in(i / lanes));
    for (int i = 0; i < STREAMS * others; i++)
        CHECK(job.done[STREAMS * lanes + i] == chunks_in(i / others));
}

/* A pool of one thread stands for workers that never turn up. */
static void check_pipelines(int threads) {
    cfund_pool *pool = cfund_pool_create(threads);
    for (int workers = 1; workers <= MOST_WORKERS; workers += 2)
        for (int lanes = 1; lanes <= MOST_LANES; lanes++)
            for (int others = 0; others <= MOST_LANES; others++)
                for (int job_chunks = 1; job_chunks <= 16; job_chunks *= 4)
                    check_pipeline(pool, workers, lanes, others, others && (lanes + others) % 2,
                                   job_chunks);
    cfund_pool_destroy(pool);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    for (int i = 0; i < 300; i++) {
        const uint64_t saved = cfund_fp_get();
        if (i % 2) cfund_fp_set(saved | CFUND_FP_FLUSH);
        check_job(context->pool, 1 + i % MOST_WORKERS, i % MOST_TASKS);
        cfund_fp_set(saved);
    }

    /* Several threads at once, and tasks that start jobs of their own. */
    cfund_pool *callers =
        dtype == CFUND_FLOAT32 ? cfund_pool_create(CFUND_MAX_THREADS) : context->pool;
    cfund_pool_run(callers, 4, 8, call_shared_pool, context->pool);
    if (callers != context->pool) cfund_pool_destroy(callers);

    check_watch(context->pool, dtype == CFUND_FLOAT32 ? 3 : 1);

    check_pipelines(dtype == CFUND_FLOAT32 ? MOST_WORKERS : 1);
    check_waking();
    check_limits();
    check_trial();
    check_affinity();

    cfund_context *none;
    CHECK(cfund_context_create("mmx", &none) == CFUND_UNSUPPORTED_ISA && !none);
    CHECK(cfund_set_num_threads(context, 0) == CFUND_BAD_ARGUMENT);
    CHECK(cfund_set_num_threads(context, 3) == CFUND_OK && cfund_get_num_threads(context) == 3);
}
