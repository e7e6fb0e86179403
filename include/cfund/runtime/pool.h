/* A small thread pool. OpenMP would hang after fork, and clash with PyTorch's copy on macOS. */
#ifndef CFUND_POOL_H
#define CFUND_POOL_H

#include "cfund/runtime/trial.h"

typedef struct cfund_pool cfund_pool;

/* `worker` is below the limit given to cfund_pool_run, and no two running tasks share one, so it
 * can index scratch memory. Results must not depend on it. */
typedef void cfund_task(void *job, ptrdiff_t task, int worker);

/* No job gets more than `most_workers` threads, however many it asks for. */
cfund_pool *cfund_pool_create(int most_workers);
void cfund_pool_destroy(cfund_pool *pool);

/* Runs tasks 0 to count - 1 on at most `workers` threads, the caller among them, under the
 * caller's floating-point control word. Each worker starts on its own stretch of the tasks, so
 * successive jobs find their data in the same core's cache, and then takes what others have left.
 * The caller may end up running every task, so a task must never wait for one yet to start.
 * While the pool is in a job, a task or another thread that starts one runs it alone, as worker 0.
 * Once cfund_is_interrupted, the tasks that have not started are skipped. */
void cfund_pool_run(cfund_pool *pool, int workers, ptrdiff_t count, cfund_task *run, void *job);

/* Between these two, the thread runs its jobs alone if the trial has found that to be quicker. */
typedef struct {
    int64_t start;
    int is_alone, was_alone; /* the latter is the thread's state before */
} cfund_attempt;

cfund_attempt cfund_begin_attempt(const cfund_trial *trial);
void cfund_end_attempt(cfund_trial *trial, cfund_attempt attempt);

/* Whether the call that this thread works for has been told to stop (see cfund_watch). The pool
 * asks between tasks, so only a task that can run for long need ask too. It costs a look at the
 * clock. */
int cfund_is_interrupted(void);

/* One turn of a loop that waits for a running task. `spins` counts the turns, from 1. */
void cfund_pool_spin(unsigned spins);

/* benchmarks/scaling.py sets this, to model many cores on one. Otherwise it is NULL. */
typedef struct {
    void (*run)(int workers, ptrdiff_t count, cfund_task *run, void *job);
    void (*give_way)(int is_waiting);
} cfund_pool_model;
extern CFUND_VISIBLE const cfund_pool_model *cfund_modelled_pool;

/* Lets the model's other workers catch up. A task calls it in each turn of a wait for another task,
 * and, with is_waiting 0, just before a write that may end such a wait. */
static inline void cfund_pool_give_way(int is_waiting) {
    if (cfund_modelled_pool) cfund_modelled_pool->give_way(is_waiting);
}

#endif
