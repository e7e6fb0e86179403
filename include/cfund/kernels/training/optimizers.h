/* Optimizer steps, each in one pass over memory, and the sum of squares that vets their gradients.
 * cfund.h has the equations. */
#ifndef CFUND_OPTIMIZERS_H
#define CFUND_OPTIMIZERS_H

#define UPDATE_TASK_SIZE 4096

typedef struct {
    const real *weights, *gradient;
    real *updated, *m, *v, *largest_v; /* m is also SGD's b */
    real weight_decay;
    real m_keep, m_take, v_keep, v_take; /* average = keep * average + take * news */
    real w_keep, rate, root_scale, eps;
    int nesterov;
} update_terms;

typedef struct {
    update_terms terms;
    ptrdiff_t count;
    cfund_atomic overflowed;
} update_job;

CFUND_INLINE vec update_load(const real *at, ptrdiff_t n) {
    return n == LANES ? vload(at) : vload_part(at, n);
}

CFUND_INLINE vec update_store(real *at, vec x, ptrdiff_t n) {
    if (n == LANES)
        vstore(at, x);
    else
        vstore_part(at, x, n);
    return x;
}

CFUND_INLINE vec update_average(real *at, real keep, real take, vec news, ptrdiff_t n) {
    return update_store(at, vfma(vset(keep), update_load(at, n), vmul(vset(take), news)), n);
}

/* Updates n elements from i on. Returns NaN where a finite weight has overflowed, and else zero. */
CFUND_INLINE vec update_vector(const update_terms *t, ptrdiff_t i, ptrdiff_t n) {
    const vec w = update_load(t->weights + i, n);
    vec g = update_load(t->gradient + i, n);
    if (t->weight_decay != 0) g = vfma(vset(t->weight_decay), w, g);
    vec direction = t->m ? update_average(t->m + i, t->m_keep, t->m_take, g, n) : g;
    if (t->v) {
        vec v = update_average(t->v + i, t->v_keep, t->v_take, vmul(g, g), n);
        if (t->largest_v)
            v = update_store(t->largest_v + i, vmax(update_load(t->largest_v + i, n), v), n);
        direction = vdiv(direction, vfma(vsqrt(v), vset(t->root_scale), vset(t->eps)));
    } else if (t->nesterov) {
        direction = vfma(vset(t->m_keep), direction, g);
    }
    const vec updated = vfnma(vset(t->rate), direction, vmul(w, vset(t->w_keep)));
    update_store(t->updated + i, updated, n);
    return vselect(vless(vabs(w), vset(REAL_MAX)), vmul(updated, vset(0)), vset(0));
}

static void update_task(void *argument, ptrdiff_t task, int worker) {
    (void)worker;
    update_job *job = argument;
    const update_terms terms = job->terms; /* A copy, which vector stores cannot alias. */
    const ptrdiff_t end = least((task + 1) * UPDATE_TASK_SIZE, job->count);
    ptrdiff_t i = task * UPDATE_TASK_SIZE;
    vec alarm = vset(0);
    for (; i + LANES <= end; i += LANES) alarm = vadd(alarm, update_vector(&terms, i, LANES));
    if (i < end) alarm = vadd(alarm, update_vector(&terms, i, end - i));
    if (vsum(alarm) != 0) cfund_atomic_store(&job->overflowed, 1);
}

static void update_run(const cfund_context *context, update_terms terms, cfund_update *update) {
    update_job job = {.terms = terms, .count = update->count};
    job.terms.weights = update->weights;
    job.terms.gradient = update->gradient;
    job.terms.updated = update->updated;
    const uint64_t control = cfund_flush_denormals();
    cfund_pool_run(context->pool, workers_for(context, 8.0 * (double)job.count / LANES),
                   ceil_div(job.count, UPDATE_TASK_SIZE), update_task, &job);
    cfund_fp_set(control);
    update->overflowed = cfund_atomic_load(&job.overflowed) != 0;
}

static void sgd_step(const cfund_context *context, const cfund_sgd *options, cfund_update *update,
                     void *b) {
    const update_terms terms = {
        .m = b,
        .weight_decay = (real)options->weight_decay,
        .m_keep = (real)options->momentum,
        .m_take = (real)(1 - options->dampening),
        .w_keep = 1,
        .rate = (real)options->lr,
        .nesterov = options->nesterov,
    };
    update_run(context, terms, update);
}

static void adam_step(const cfund_context *context, const cfund_adam *options, cfund_update *update,
                      void *m, void *v, void *largest_v) {
    const double step = (double)options->step;
    const update_terms terms = {
        .m = m,
        .v = v,
        .largest_v = largest_v,
        .weight_decay = (real)options->weight_decay,
        .m_keep = (real)options->beta1,
        .m_take = (real)(1 - options->beta1),
        .v_keep = (real)options->beta2,
        .v_take = (real)(1 - options->beta2),
        .w_keep = (real)(1 - options->lr * options->decoupled_decay),
        .rate = (real)(options->lr / (1 - pow(options->beta1, step))),
        .root_scale = (real)(1 / sqrt(1 - pow(options->beta2, step))),
        .eps = options->eps > REAL_MIN ? (real)options->eps : REAL_MIN, /* never 0 / 0 */
    };
    update_run(context, terms, update);
}

/* ---- Sum of squares ---- */

#define SQUARES_MAX_TASKS 64
#define SQUARES_BLOCK (64 * LANES) /* summed in `real`; the blocks are summed in double */

typedef struct {
    const real *x;
    ptrdiff_t count, task_size;
    double sums[SQUARES_MAX_TASKS];
} squares_job;

static real squares_of_block(const real *x, ptrdiff_t count) {
    vec even = vset(0), odd = vset(0);
    ptrdiff_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        const vec a = vload(x + i), b = vload(x + i + LANES);
        even = vfma(a, a, even);
        odd = vfma(b, b, odd);
    }
    for (; i < count; i += LANES) {
        const vec a = vload_part(x + i, least(LANES, count - i));
        even = vfma(a, a, even);
    }
    return vsum(vadd(even, odd));
}

static void squares_task(void *argument, ptrdiff_t task, int worker) {
    (void)worker;
    squares_job *job = argument;
    const ptrdiff_t end = least((task + 1) * job->task_size, job->count);
    double sum = 0;
    for (ptrdiff_t i = task * job->task_size; i < end; i += SQUARES_BLOCK)
        sum += squares_of_block(job->x + i, least(SQUARES_BLOCK, end - i));
    job->sums[task] = sum;
}

static double squares_total(const cfund_context *context, ptrdiff_t count, const void *x) {
    squares_job job = {.x = x, .count = count};
    job.task_size = round_up(count / SQUARES_MAX_TASKS + 1, UPDATE_TASK_SIZE);
    const ptrdiff_t tasks = ceil_div(count, job.task_size);
    const uint64_t control = cfund_flush_denormals();
    cfund_pool_run(context->pool, workers_for(context, 2.0 * (double)count / LANES), tasks,
                   squares_task, &job);
    cfund_fp_set(control);
    double sum = 0;
    for (ptrdiff_t task = 0; task < tasks; task++) sum += job.sums[task];
    return sum;
}

#endif
