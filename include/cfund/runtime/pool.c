#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "cfund/runtime/pool.h"

#include <stdlib.h>

#include "cfund/runtime/sizes.h"
#include "cfund/runtime/threads.h"

/* Long enough to span the Python between two kernels, since waking a thread costs about 50 µs. */
#define SPIN_SECONDS 300e-6
#define SPINS_PER_CHECK 64
/* A worker that loses its core in a task stalls the job for a whole time slice. So it offers the
 * core between jobs: once it has waited this long, or worked for a turn shorter than a slice. */
#define EAGER_SECONDS 20e-6
#define TURN_SECONDS 1e-3
/* Between two questions to a watch. An answer may have to wait for a lock, such as Python's. */
#define WATCH_SECONDS 0.1
/* Added to `inside` while workers may join the job. */
#define OPEN ((int64_t)1 << 32)

typedef struct {
    cfund_atomic next; /* of this worker's stretch of tasks */
    ptrdiff_t end;
    cfund_pool *pool;
    os_thread thread;
    char own_cache_lines[96];
} worker;

struct cfund_pool {
    cfund_atomic owner; /* `generation` while a caller holds the pool */
    int64_t started_in; /* the generation that the threads belong to */
    int started;        /* workers so far; the caller is worker 0 */
    os_monitor monitor;
    char own_cache_lines[64];

    cfund_atomic posted; /* jobs so far, times 1024, plus the last one's workers; -1 to stop */
    cfund_atomic inside; /* OPEN, plus the threads in the job besides the caller */
    cfund_atomic sleepers;
    cfund_task *run;
    void *job;
    int job_workers;
    uint64_t fp_control;
    cfund_watch *watch;
    char own_cache_lines_too[64];

    worker workers[CFUND_MAX_THREADS];
};

const cfund_pool_model *cfund_modelled_pool;

/* Counts forks. A child inherits a pool's memory, perhaps mid-job, but none of its threads. */
static cfund_atomic generation;
static void next_generation(void) { cfund_atomic_add(&generation, 1); }

/* The watch over the call that this thread works for, or NULL. Its address names the thread. */
static CFUND_THREAD_LOCAL cfund_watch *watching;

void cfund_watch_begin(cfund_watch *watch, int (*should_stop)(void *argument), void *argument) {
    *watch = (cfund_watch){should_stop, argument, watching, &watching, cfund_fp_get(), 0, 0};
    watching = watch;
}

cfund_status cfund_watch_end(cfund_watch *watch) {
    watching = watch->outer;
    return watch->stopped ? CFUND_INTERRUPTED : CFUND_OK;
}

/* The answer comes from the caller's own code, which must not see the state of the kernel. */
static void ask(cfund_watch *watch) {
    const uint64_t control = cfund_fp_get();
    watching = NULL;
    cfund_fp_set(watch->fp_control);
    if (watch->should_stop(watch->argument)) cfund_atomic_store(&watch->stopped, 1);
    cfund_fp_set(control);
    watching = watch;
    watch->due = seconds_now() + WATCH_SECONDS;
}

int cfund_is_interrupted(void) {
    cfund_watch *watch = watching;
    if (!watch) return 0;
    if (watch->thread == &watching && watch->should_stop && !watch->stopped) {
        const double now = seconds_now();
        if (watch->due == 0) watch->due = now + WATCH_SECONDS;
        if (now > watch->due) ask(watch);
    }
    return (int)cfund_atomic_load(&watch->stopped);
}

static void run_tasks(cfund_pool *pool, int index) {
    for (int i = 0; i < pool->job_workers; i++) {
        worker *from = &pool->workers[(index + i) % pool->job_workers];
        while (cfund_atomic_load(&from->next) < from->end) {
            if (cfund_is_interrupted()) return;
            const ptrdiff_t task = (ptrdiff_t)cfund_atomic_add(&from->next, 1);
            if (task < from->end) pool->run(pool->job, task, index);
        }
    }
}

static int64_t await_job(cfund_pool *pool, int64_t seen, double idle_since) {
    int64_t posted;
    for (double idle = 0; idle < SPIN_SECONDS; idle = seconds_now() - idle_since) {
        if (idle > EAGER_SECONDS) thread_yield();
        for (int i = 0; i < SPINS_PER_CHECK; i++) {
            if ((posted = cfund_atomic_load(&pool->posted)) != seen) return posted;
            cfund_pause();
        }
    }

    monitor_enter(&pool->monitor);
    cfund_atomic_add(&pool->sleepers, 1);
    while ((posted = cfund_atomic_load(&pool->posted)) == seen) monitor_wait(&pool->monitor);
    cfund_atomic_add(&pool->sleepers, -1);
    monitor_leave(&pool->monitor);
    return posted;
}

static void worker_main(void *argument) {
    const worker *self = argument;
    cfund_pool *pool = self->pool;
    const int index = (int)(self - pool->workers);
    double idle_since = 0, turn_start = 0;
    for (int64_t seen = 0; (seen = await_job(pool, seen, idle_since)) >= 0;) {
        if (index >= seen % 1024) continue;
        /* A late worker may find the job closed, or a later and narrower one open. */
        if (cfund_atomic_add(&pool->inside, 1) >= OPEN && index < pool->job_workers) {
            cfund_fp_set(pool->fp_control);
            watching = pool->watch;
            run_tasks(pool, index);
        }
        cfund_atomic_add(&pool->inside, -1);
        if ((idle_since = seconds_now()) > turn_start + TURN_SECONDS) {
            thread_yield();
            idle_since = turn_start = seconds_now();
        }
    }
}

static void post(cfund_pool *pool, int64_t posted) {
    cfund_atomic_store(&pool->posted, posted);
    if (cfund_atomic_load(&pool->sleepers) == 0) return;
    monitor_enter(&pool->monitor);
    monitor_leave(&pool->monitor);
    monitor_wake_all(&pool->monitor);
}

static void forget_threads(cfund_pool *pool) {
    pool->started_in = cfund_atomic_load(&generation);
    pool->started = 1;
    pool->posted = pool->inside = pool->sleepers = 0;
    monitor_init(&pool->monitor);
}

/* Takes the pool and starts any missing threads, unless another caller has it. */
static int acquire(cfund_pool *pool, int workers) {
    const int64_t now = cfund_atomic_load(&generation), owner = cfund_atomic_load(&pool->owner);
    if (owner == now || !cfund_atomic_replace(&pool->owner, owner, now)) return 0;
    if (pool->started_in != now) forget_threads(pool);
    for (; pool->started < workers; pool->started++) {
        worker *next = &pool->workers[pool->started];
        next->pool = pool;
        if (!thread_start(&next->thread, next)) break; /* The others take its tasks. */
    }
    return 1;
}

void cfund_pool_spin(unsigned spins) {
    cfund_pool_give_way(1);
    if (spins % (32 * SPINS_PER_CHECK) == 0) thread_yield();
    cfund_pause();
}

void cfund_pool_run(cfund_pool *pool, int workers, ptrdiff_t count, cfund_task *run, void *job) {
    workers = (int)least(least(workers, count), CFUND_MAX_THREADS);
    if (workers > 1 && cfund_modelled_pool) {
        cfund_modelled_pool->run(workers, count, run, job);
        return;
    }
    if (workers < 2 || !acquire(pool, workers)) {
        for (ptrdiff_t task = 0; task < count && !cfund_is_interrupted(); task++) run(job, task, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    pool->job_workers = workers;
    pool->fp_control = cfund_fp_get();
    pool->watch = watching;
    for (int i = 0; i < workers; i++) {
        pool->workers[i].next = count * i / workers;
        pool->workers[i].end = count * (i + 1) / workers;
    }
    cfund_atomic_add(&pool->inside, OPEN);
    post(pool, (cfund_atomic_load(&pool->posted) / 1024 + 1) * 1024 + workers);

    run_tasks(pool, 0);

    /* Only workers that have joined are waited for, so a sleeping or starved one delays nobody. */
    cfund_atomic_add(&pool->inside, -OPEN);
    for (unsigned spins = 1; cfund_atomic_load(&pool->inside) != 0; spins++) {
        if (spins % SPINS_PER_CHECK == 0) cfund_is_interrupted(); /* Only this thread can ask. */
        cfund_pool_spin(spins);
    }
    cfund_atomic_store(&pool->owner, 0);
}

cfund_pool *cfund_pool_create(void) {
    if (cfund_atomic_replace(&generation, 0, 1)) on_fork(next_generation);
    cfund_pool *pool = calloc(1, sizeof *pool);
    if (pool) forget_threads(pool);
    return pool;
}

void cfund_pool_destroy(cfund_pool *pool) {
    if (pool && pool->started_in == cfund_atomic_load(&generation)) {
        post(pool, -1);
        for (int i = 1; i < pool->started; i++) thread_join(pool->workers[i].thread);
        monitor_destroy(&pool->monitor);
    }
    free(pool);
}
