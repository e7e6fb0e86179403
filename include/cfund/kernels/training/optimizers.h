/* Optimizer steps, each in one pass over memory, and the sum of squares that vets their gradients.
 * public/training.h has the equations. */
#ifndef CFUND_OPTIMIZERS_H
#define CFUND_OPTIMIZERS_H

#include "cfund/kernels/training/streams.h"

typedef struct {
    const real *weights, *gradient;
    real *updated, *m, *v, *largest_v; /* m is also SGD's b */
    real weight_decay;
    real m_keep, m_take, v_keep, v_take; /* average = keep * average + take * news */
    real w_keep, rate, root_scale, eps;
    int nesterov;
} update_terms;

CFUND_INLINE vec update_average(real *at, real keep, real take, vec news, ptrdiff_t n) {
    const vec average = vfma(vset(keep), load_lanes(at, n), vmul(vset(take), news));
    store_lanes(at, average, n);
    return average;
}

/* Updates n elements from i on. Returns NaN where a finite weight has overflowed, and else zero. */
CFUND_INLINE vec update_vector(const update_terms *t, ptrdiff_t i, ptrdiff_t n) {
    const vec w = load_lanes(t->weights + i, n);
    vec g = load_lanes(t->gradient + i, n);
    if (t->weight_decay != 0) g = vfma(vset(t->weight_decay), w, g);
    vec direction = t->m ? update_average(t->m + i, t->m_keep, t->m_take, g, n) : g;
    if (t->v) {
        vec v = update_average(t->v + i, t->v_keep, t->v_take, vmul(g, g), n);
        if (t->largest_v) {
            v = vmax(load_lanes(t->largest_v + i, n), v);
            store_lanes(t->largest_v + i, v, n);
        }
        direction = vdiv(direction, vfma(vsqrt(v), vset(t->root_scale), vset(t->eps)));
    } else if (t->nesterov) {
        direction = vfma(vset(t->m_keep), direction, g);
    }
    const vec updated = vfnma(vset(t->rate), direction, vmul(w, vset(t->w_keep)));
    store_lanes(t->updated + i, updated, n);
    return vselect(vless(vabs(w), vset(REAL_MAX)), vmul(updated, vset(0)), vset(0));
}

static real update_block(const void *arrays, ptrdiff_t i, ptrdiff_t end) {
    const update_terms terms = *(const update_terms *)arrays; /* A copy, which no store aliases. */
    vec alarm = vset(0);
    for (; i + LANES <= end; i += LANES) alarm = vadd(alarm, update_vector(&terms, i, LANES));
    if (i < end) alarm = vadd(alarm, update_vector(&terms, i, end - i));
    return vsum(alarm);
}

static int update_run(const cfund_plan *plan, update_terms terms, const update_arrays *arrays) {
    terms.weights = arrays->weights, terms.gradient = arrays->gradient;
    terms.updated = arrays->updated;
    terms.m = arrays->m, terms.v = arrays->v, terms.largest_v = arrays->largest_v;
    return stream_sum(plan, arrays->count, update_block, &terms) != 0;
}

static int sgd_step(const cfund_plan *plan, const cfund_sgd_settings *options, int nesterov,
                    const update_arrays *arrays) {
    const update_terms terms = {
        .weight_decay = (real)options->weight_decay,
        .m_keep = (real)options->momentum,
        .m_take = (real)(1 - options->dampening),
        .w_keep = 1,
        .rate = (real)options->lr,
        .nesterov = nesterov,
    };
    return update_run(plan, terms, arrays);
}

static int adam_step(const cfund_plan *plan, const cfund_adam_settings *options,
                     const update_arrays *arrays) {
    const double step = options->step;
    const update_terms terms = {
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
    return update_run(plan, terms, arrays);
}

static real squares_block(const void *array, ptrdiff_t i, ptrdiff_t end) {
    const real *x = array;
    vec even = vset(0), odd = vset(0);
    for (; i + 2 * LANES <= end; i += 2 * LANES) {
        const vec a = vload(x + i), b = vload(x + i + LANES);
        even = vfma(a, a, even);
        odd = vfma(b, b, odd);
    }
    for (; i < end; i += LANES) {
        const vec a = vload_part(x + i, least(LANES, end - i));
        even = vfma(a, a, even);
    }
    return vsum(vadd(even, odd));
}

static double squares_total(const cfund_plan *plan, ptrdiff_t count, const void *x) {
    return stream_sum(plan, count, squares_block, x);
}

#endif
