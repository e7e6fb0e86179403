/* Optimizer steps, each in one pass over memory, and the sum of squares that vets their gradients.
 * public/training.h has the equations. */
#ifndef CFUND_OPTIMIZERS_H
#define CFUND_OPTIMIZERS_H

#include "cfund/kernels/lanes.h"

/* An update_job for one parameter, in its dtype. */
typedef struct {
    const real *weights, *gradient;
    real *updated, *m, *v, *largest_v;
    real weight_decay, m_keep, m_take, v_keep, v_take, w_keep, rate, root_scale, eps;
    int nesterov, streams;
} update_terms;

/* The CPU's own fetching stops at the end of each page. */
CFUND_INLINE void fetch_later(const real *at) { cfund_prefetch(at + 32 * LINE_BYTES / sizeof *at); }

CFUND_INLINE vec update_average(real *at, real keep, real take, vec news, ptrdiff_t n) {
    const vec average = vfma(vset(keep), load_lanes(at, n), vmul(vset(take), news));
    fetch_later(at);
    store_lanes(at, average, n);
    return average;
}

/* Updates n elements from i on. Returns their new values. */
CFUND_INLINE vec update_vector(const update_terms *t, ptrdiff_t i, ptrdiff_t n) {
    const vec w = load_lanes(t->weights + i, n);
    vec g = load_lanes(t->gradient + i, n);
    fetch_later(t->weights + i), fetch_later(t->gradient + i);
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
    if (t->streams && n == LANES)
        vstream(t->updated + i, updated);
    else
        store_lanes(t->updated + i, updated, n);
    return updated;
}

static double update_block(const void *argument, int array, ptrdiff_t i, ptrdiff_t end) {
    const update_job *job = argument;
    const update_terms terms = {job->weights[array],
                                job->gradient[array],
                                job->updated[array],
                                job->m ? job->m[array] : NULL,
                                job->v ? job->v[array] : NULL,
                                job->largest_v ? job->largest_v[array] : NULL,
                                (real)job->weight_decay,
                                (real)job->m_keep,
                                (real)job->m_take,
                                (real)job->v_keep,
                                (real)job->v_take,
                                (real)job->w_keep,
                                (real)job->rate,
                                (real)job->root_scale,
                                job->eps > REAL_MIN ? (real)job->eps : REAL_MIN, /* never 0 / 0 */
                                job->nesterov,
                                job->bypasses_cache && is_aligned(job->updated[array])};
    vec squares = vset(0);
    for (; i < end; i += LANES) {
        const vec w =
            end - i >= LANES ? update_vector(&terms, i, LANES) : update_vector(&terms, i, end - i);
        squares = vfma(w, w, squares);
    }
    return vsum(squares);
}

static double squares_block(const void *arrays, int array, ptrdiff_t i, ptrdiff_t end) {
    const real *x = ((void *const *)arrays)[array];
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

#endif
