/* Stands in for the pool, and models many cores on one. See scaling.py.
 *
 * Each worker is a coroutine with its own clock, which advances by the real time of whatever it
 * runs. The one whose clock is earliest goes next, so tasks are claimed, stolen and waited for in
 * the order that real cores would. */
#define _GNU_SOURCE
#include <time.h>
#include <ucontext.h>

#include "cfund.h"
#include "cfund/runtime/pool.h"

/* Seconds: to post a job and to see it finished, for each of its workers; for a write to reach
 * another core; to claim a task; for a sleeping worker to start; and before an idle one sleeps,
 * if the pool is idle too and if it is not. */
#define POST 0.05e-6
#define SIGNAL 0.25e-6
#define CLAIM 0.02e-6
#define WAKE 50e-6
#define SPIN 300e-6
#define LONGEST_SPIN 2e-3

enum { STACK_BYTES = 1 << 20 };
typedef enum { READY, WAITING, DONE } worker_state;

typedef struct {
    ucontext_t context;
    worker_state state;
    int has_news; /* what it does next may end the others' waits */
    double clock, resumed;
    ptrdiff_t next, end;
} worker;

static worker workers[CFUND_MAX_THREADS], *running;
static char stacks[CFUND_MAX_THREADS][STACK_BYTES];
static ucontext_t scheduler;
static struct {
    int workers;
    cfund_task *run;
    void *job;
} posted;
static double saved;                /* the real time of all jobs so far, less their modelled time */
static double busy_since, finished; /* of the jobs since the last pause, and of the last job */

double slowdown = 1; /* of the last worker */
int is_dry;          /* Then jobs are skipped, and said to take a second. */

static double real_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double modelled_seconds(void) { return real_seconds() - saved; }

/* The clock is read whenever a Python function starts or ends, which begins a new stretch, and
 * after each job. */
enum { MOST_READINGS = 1 << 16 };
double readings[MOST_READINGS];
int stretches[MOST_READINGS], reading_count;

static void read_clock(int begins_stretch) {
    if (reading_count == MOST_READINGS) return;
    stretches[reading_count] = reading_count ? stretches[reading_count - 1] + begins_stretch : 0;
    readings[reading_count++] = modelled_seconds();
}

int profiling_hook(void *unused, void *frame, int event, void *argument) {
    (void)unused, (void)frame, (void)event, (void)argument;
    read_clock(1);
    return 0;
}

static worker *earliest(worker_state state) {
    worker *best = NULL;
    for (worker *w = workers; w < workers + posted.workers; w++)
        if (w->state == state && (!best || w->clock < best->clock)) best = w;
    return best;
}

static void give_way(int is_waiting) {
    worker *self = running;
    if (!self) return;
    const double pace = self == &workers[posted.workers - 1] ? slowdown : 1;
    self->clock += pace * (real_seconds() - self->resumed);
    self->state = is_waiting ? WAITING : READY;
    self->has_news = !is_waiting;
    swapcontext(&self->context, &scheduler);
    self->resumed = real_seconds();
}

/* A real core keeps its worker's scratch memory in its own cache. One cache cannot hold that of
 * all the workers, so a task borrows the first that no unfinished task has. */
static void run_task(ptrdiff_t task) {
    static char is_lent[CFUND_MAX_THREADS];
    int scratch = 0;
    while (is_lent[scratch]) scratch++;
    is_lent[scratch] = 1;
    posted.run(posted.job, task, scratch);
    is_lent[scratch] = 0;
}

static void work(void) {
    worker *self = running;
    const int index = (int)(self - workers);
    for (int i = 0; i < posted.workers + (index > 0); i++) { /* in the order of run_tasks */
        worker *from = &workers[i == 0 ? index : index == 0 ? i : posted.workers - i];
        while (from->next < from->end) {
            self->clock += i ? SIGNAL : CLAIM;
            self->resumed = real_seconds();
            run_task(from->next++);
            give_way(0);
        }
    }
    self->state = DONE;
}

static void start(int index, ptrdiff_t count, double now) {
    worker *w = &workers[index];
    const int is_asleep = w->clock < busy_since || now - w->clock > LONGEST_SPIN;
    w->clock = now + (index == 0 ? 0 : is_asleep ? WAKE : SIGNAL);
    w->state = READY;
    w->has_news = 1;
    w->next = count * index / posted.workers;
    w->end = count * (index + 1) / posted.workers;
    w->resumed = 0;
    getcontext(&w->context); /* with the caller's floating-point control word */
    w->context.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    w->context.uc_link = &scheduler;
    makecontext(&w->context, work, 0);
}

static void run_job(int count_of_workers, ptrdiff_t count, cfund_task *run, void *job) {
    if (is_dry) {
        saved -= 1;
        return;
    }
    if (running) { /* The pool is busy. */
        for (ptrdiff_t task = 0; task < count; task++) run(job, task, 0);
        return;
    }
    const double began = modelled_seconds() + POST * count_of_workers;
    if (began - finished > SPIN) busy_since = began;
    posted.workers = count_of_workers, posted.run = run, posted.job = job;
    for (int i = 0; i < posted.workers; i++) start(i, count, began);

    finished = began;
    while ((running = earliest(READY)) || (running = earliest(WAITING))) {
        for (worker *w = workers; running->has_news && w < workers + posted.workers; w++) {
            if (w->state != WAITING) continue;
            w->state = READY;
            if (w->clock < running->clock + SIGNAL) w->clock = running->clock + SIGNAL;
        }
        swapcontext(&scheduler, &running->context);
        /* Nobody waits for a worker that came too late for any task. */
        if (running->resumed && running->clock > finished) finished = running->clock;
    }
    saved = real_seconds() - (finished + SIGNAL);
    read_clock(0);
}

const cfund_pool_model model = {run_job, give_way};
