/* Each worker has a mailbox of one cache line. It carries the job there, counts down the worker's
 * tasks and carries the news back, so a job moves few lines between cores, and none to the workers
 * that it does not need. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* pthread_setaffinity_np */
#endif

#include "cfund/runtime/pool.h"

#include <stdlib.h>

#include "cfund/runtime/sizes.h"
#include "cfund/runtime/threads.h"

/* Long enough to span the Python between two kernels, since waking a thread costs about 50 µs. */
#define SPIN_SECONDS 300e-6
/* A worker that some jobs leave out stays awake this long, if they go on. */
#define LONGEST_SPIN_SECONDS 2e-3
#define SPINS_PER_CHECK 64
/* A worker that loses its core in a task stalls the job for a whole time slice. So it offers the
 * core between jobs: once it has waited this long, or worked for a turn shorter than a slice. */
#define EAGER_SECONDS 20e-6
#define TURN_SECONDS 1e-3
/* Between two questions to a watch. An answer may have to wait for a lock, such as Python's. */
#define WATCH_SECONDS 0.1
/* The workers that each one wakes. That takes microseconds apiece, too long for the caller alone.
 */
#define FAN_OUT 8
/* Lines of a job's arguments that a worker fetches at once, rather than miss them one by one. */
#define ARGUMENT_LINES 4

typedef struct {
    cfund_task *run;
    void *job;
    ptrdiff_t count;
    int workers;
    uint64_t fp_control;
    cfund_watch *watch;
} posting;

/* The caller makes IDLE into POSTED, and takes that back if the worker has not made it WORKING.
 * The other bits of POSTED give the line of the job's arguments, to fetch while the claim travels.
 */
enum { IDLE, POSTED, WORKING, RETIRED, STATE_BITS = CFUND_ALIGNMENT - 1 };

typedef struct {
    cfund_atomic state;
    cfund_atomic left; /* of this worker's stretch of tasks; at most 0 between jobs */
    posting posting;
} mailbox;

typedef struct {
    cfund_atomic asleep;
    os_monitor monitor;
    os_thread thread;
    cfund_pool *pool;
} sleeper;

/* CPUs fetch cache lines in pairs. */
enum { PAIR_BYTES = 128 };
#define IN_OWN_LINES(type)                                                                         \
    union {                                                                                        \
        type is;                                                                                   \
        char lines[(sizeof(type) + PAIR_BYTES - 1) / PAIR_BYTES * PAIR_BYTES];                     \
    }

struct cfund_pool {
    IN_OWN_LINES(mailbox) mailboxes[CFUND_MAX_THREADS]; /* The caller is worker 0. */
    IN_OWN_LINES(sleeper) sleepers[CFUND_MAX_THREADS];
    cfund_atomic owner; /* `generation` while a caller holds the pool */
    cfund_atomic jobs;  /* that have been posted */
    int64_t started_in; /* the generation that the threads belong to */
    int most_workers;
    int started;        /* workers so far */
    cfund_cpu_set cpus; /* where they run, whatever the thread that starts them is bound to */
    void *allocation;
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
    watch->due = rough_seconds_now() + WATCH_SECONDS;
}

int cfund_is_interrupted(void) {
    cfund_watch *watch = watching;
    if (!watch) return 0;
    if (watch->thread == &watching && watch->should_stop && !watch->stopped) {
        const double now = rough_seconds_now();
        if (watch->due == 0) watch->due = now + WATCH_SECONDS;
        if (now > watch->due) ask(watch);
    }
    return (int)cfund_atomic_load(&watch->stopped);
}

static CFUND_THREAD_LOCAL int works_alone;

static int64_t nanoseconds_now(void) { return (int64_t)(1e9 * seconds_now()); }

cfund_attempt cfund_begin_attempt(const cfund_trial *trial) {
    const int is_alone = (int)cfund_atomic_load(&trial->is_alone);
    const cfund_attempt attempt = {nanoseconds_now(), is_alone, works_alone};
    works_alone |= is_alone;
    return attempt;
}

void cfund_end_attempt(cfund_trial *trial, cfund_attempt attempt) {
    works_alone = attempt.was_alone;
    if (!works_alone) note_run(trial, attempt.is_alone, nanoseconds_now() - attempt.start);
}

/* Where a worker's stretch starts, and so where the one before ends. */
static ptrdiff_t stretch_start(const posting *job, int worker) {
    return job->count * worker / job->workers;
}

static void run_stretch(cfund_pool *pool, const posting *job, int owner, int worker) {
    cfund_atomic *left = &pool->mailboxes[owner].is.left;
    const ptrdiff_t end = stretch_start(job, owner + 1);
    while (cfund_atomic_load(left) > 0) {
        if (cfund_is_interrupted()) cfund_atomic_store(left, 0);
        const ptrdiff_t before = (ptrdiff_t)cfund_atomic_add(left, -1);
        if (before > 0) job->run(job->job, end - before, worker);
    }
}

/* The caller takes what others have left from the first stretch up, and they from the last down.
 * Where threads take turns on a core, the data then stays on its side, whichever of them runs. */
static void run_tasks(cfund_pool *pool, const posting *job, int worker) {
    if (worker == 0) {
        for (int owner = 0; owner < job->workers; owner++) run_stretch(pool, job, owner, 0);
        return;
    }
    run_stretch(pool, job, worker, worker);
    /* The caller starts at once, so if it has one task only, a look would be wasted. */
    const int lowest = job->count < 2 * job->workers;
    for (int owner = job->workers - 1; owner >= lowest; owner--)
        if (owner != worker) run_stretch(pool, job, owner, worker);
}

static void wake(sleeper *worker) {
    if (!cfund_atomic_load(&worker->asleep)) return;
    monitor_enter(&worker->monitor);
    cfund_atomic_store(&worker->asleep, 0);
    monitor_leave(&worker->monitor);
    monitor_wake(&worker->monitor);
}

static void wake_followers(cfund_pool *pool, int worker, int workers) {
    for (int i = worker * FAN_OUT + 1; i <= (worker + 1) * FAN_OUT && i < workers; i++)
        wake(&pool->sleepers[i].is);
}

static void sleep_until_woken(sleeper *self, const mailbox *mail) {
    monitor_enter(&self->monitor);
    cfund_atomic_store(&self->asleep, 1);
    if (cfund_atomic_load(&mail->state) != IDLE) cfund_atomic_store(&self->asleep, 0);
    while (cfund_atomic_load(&self->asleep)) monitor_wait(&self->monitor);
    monitor_leave(&self->monitor);
}

/* Whether a job is under way, or has been since the one with this number, which it updates. */
static int has_gone_on(const cfund_pool *pool, int64_t *latest_job) {
    const int64_t before = *latest_job;
    *latest_job = cfund_atomic_load(&pool->jobs);
    return *latest_job != before || cfund_atomic_load(&pool->owner) != 0;
}

/* Returns POSTED or RETIRED. */
static int64_t await_mail(sleeper *self, const mailbox *mail, double idle_since) {
    int64_t latest_job = 0;
    for (double limit = 0;;) {
        for (int i = 0; i < SPINS_PER_CHECK; i++) {
            const int64_t state = cfund_atomic_load(&mail->state);
            if (state != IDLE) return state;
            cfund_pause();
        }
        const double idle = seconds_now() - idle_since;
        if (idle < EAGER_SECONDS) continue;
        if (idle < limit) {
            thread_yield();
        } else if (limit < LONGEST_SPIN_SECONDS &&
                   (has_gone_on(self->pool, &latest_job) || limit == 0)) {
            limit = idle + SPIN_SECONDS;
        } else {
            sleep_until_woken(self, mail);
            idle_since = seconds_now(); /* If it is too late for this job, more may follow. */
            limit = 0;
        }
    }
}

static void worker_main(void *argument) {
    sleeper *self = argument;
    cfund_pool *pool = self->pool;
    const int index = (int)(((char *)self - (char *)pool->sleepers) / sizeof *pool->sleepers);
    mailbox *mail = &pool->mailboxes[index].is;
    double idle_since = seconds_now(), turn_start = idle_since;
    for (int64_t posted; (posted = await_mail(self, mail, idle_since)) != RETIRED;) {
        for (uintptr_t i = 0; i < ARGUMENT_LINES; i++)
            cfund_prefetch((const void *)((uintptr_t)posted + i * CFUND_ALIGNMENT));
        if (cfund_atomic_replace(&mail->state, posted, WORKING)) {
            const posting job = mail->posting;
            wake_followers(pool, index, job.workers);
            if (cfund_fp_get() != job.fp_control) cfund_fp_set(job.fp_control);
            watching = job.watch;
            run_tasks(pool, &job, index);
            cfund_atomic_publish(&mail->state, IDLE);
        }
        if ((idle_since = seconds_now()) > turn_start + TURN_SECONDS) {
            thread_yield();
            idle_since = turn_start = seconds_now();
        }
    }
}

static int start_worker(cfund_pool *pool, int index) {
    sleeper *worker = &pool->sleepers[index].is;
    worker->pool = pool;
    monitor_init(&worker->monitor);
    if (thread_start(&worker->thread, worker, &pool->cpus, index)) return 1;
    monitor_destroy(&worker->monitor);
    return 0;
}

static void forget_threads(cfund_pool *pool) {
    for (int i = 0; i < pool->started; i++) {
        pool->mailboxes[i].is.state = IDLE;
        pool->mailboxes[i].is.left = pool->sleepers[i].is.asleep = 0;
    }
    pool->started_in = cfund_atomic_load(&generation);
    pool->started = 1;
}

/* Takes the pool and starts any missing threads. Returns how many of `workers` there are, or 0 if
 * the pool is in a job already. */
static int acquire(cfund_pool *pool, int workers) {
    const int64_t now = cfund_atomic_load(&generation), owner = cfund_atomic_load(&pool->owner);
    if (owner == now || !cfund_atomic_replace(&pool->owner, owner, now)) return 0;
    if (pool->started_in != now) forget_threads(pool);
    workers = (int)least(workers, pool->most_workers);
    while (pool->started < workers && start_worker(pool, pool->started)) pool->started++;
    return (int)least(workers, pool->started);
}

void cfund_pool_spin(unsigned spins) {
    cfund_pool_give_way(1);
    if (spins % (32 * SPINS_PER_CHECK) == 0) thread_yield();
    cfund_pause();
}

/* From the last worker down, so that each has its mail before another comes to wake it. */
static void post(cfund_pool *pool, const posting *job) {
    const int64_t posted = (int64_t)((uintptr_t)job->job & ~(uintptr_t)STATE_BITS) | POSTED;
    for (int i = job->workers - 1; i > 0; i--) {
        mailbox *mail = &pool->mailboxes[i].is;
        const ptrdiff_t tasks = stretch_start(job, i + 1) - stretch_start(job, i);
        mail->posting = *job;
        cfund_atomic_publish(&mail->left, tasks);
        cfund_atomic_publish(&mail->state, posted);
    }
    /* One full barrier for all those stores, so that no worker falls asleep unseen. */
    cfund_atomic_store(&pool->mailboxes[0].is.left, stretch_start(job, 1));
    wake_followers(pool, 0, job->workers);
}

/* Waits only for a worker that has joined, so a sleeping or starved one delays nobody. */
static void dismiss(mailbox *mail) {
    int64_t state;
    for (unsigned spins = 1; (state = cfund_atomic_load(&mail->state)) != IDLE; spins++) {
        if (state != WORKING && cfund_atomic_replace(&mail->state, state, IDLE)) return;
        if (spins % SPINS_PER_CHECK == 0) cfund_is_interrupted(); /* Only this thread can ask. */
        cfund_pool_spin(spins);
    }
}

void cfund_pool_run(cfund_pool *pool, int workers, ptrdiff_t count, cfund_task *run, void *job) {
    workers = (int)least(least(workers, count), CFUND_MAX_THREADS);
    if (workers > 1 && cfund_modelled_pool) {
        cfund_modelled_pool->run(workers, count, run, job);
        return;
    }
    if (workers < 2 || works_alone || (workers = acquire(pool, workers)) == 0) {
        for (ptrdiff_t task = 0; task < count && !cfund_is_interrupted(); task++) run(job, task, 0);
        return;
    }
    const posting posted = {run, job, count, workers, cfund_fp_get(), watching};
    post(pool, &posted);
    cfund_atomic_publish(&pool->jobs, cfund_atomic_load(&pool->jobs) + 1);
    run_tasks(pool, &posted, 0);
    for (int i = 1; i < workers; i++) dismiss(&pool->mailboxes[i].is);
    cfund_atomic_publish(&pool->owner, 0);
}

cfund_pool *cfund_pool_create(int most_workers) {
    if (cfund_atomic_replace(&generation, 0, 1)) on_fork(next_generation);
    char *allocation = calloc(1, sizeof(cfund_pool) + PAIR_BYTES);
    if (!allocation) return NULL;
    cfund_pool *pool = (cfund_pool *)(allocation + PAIR_BYTES - (uintptr_t)allocation % PAIR_BYTES);
    pool->allocation = allocation;
    pool->most_workers = (int)most(most_workers, 1);
    cfund_allowed_cpus(&pool->cpus);
    forget_threads(pool);
    return pool;
}

void cfund_pool_destroy(cfund_pool *pool) {
    if (!pool) return;
    if (pool->started_in != cfund_atomic_load(&generation)) forget_threads(pool);
    for (int i = 1; i < pool->started; i++) {
        sleeper *worker = &pool->sleepers[i].is;
        cfund_atomic_store(&pool->mailboxes[i].is.state, RETIRED);
        wake(worker);
        thread_join(worker->thread);
        monitor_destroy(&worker->monitor);
    }
    free(pool->allocation);
}
