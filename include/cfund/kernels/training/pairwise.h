/* Losses that compare each output with its own target. public/training.h has the equations. */
#ifndef CFUND_PAIRWISE_H
#define CFUND_PAIRWISE_H

#include "cfund/kernels/activation.h"
#include "cfund/kernels/lanes.h"

/* A term of weight zero counts for nothing, even if it is infinite. */
CFUND_INLINE vec weighted(vec weight, vec term) {
    return vselect(vequal(weight, vset(0)), weight, vmul(weight, term));
}

/* Writes the gradient of n elements from i on, and returns their losses. */
CFUND_INLINE vec pairwise_vector(const pairwise_job *pairs, ptrdiff_t i, ptrdiff_t n) {
    const real *weights = pairs->weights, *positive_weights = pairs->positive_weights;
    const vec z = load_lanes((const real *)pairs->outputs + i, n), zero = vset(0), one = vset(1);
    const vec y = load_lanes((const real *)pairs->targets + i, n);
    vec loss, slope;
    if (pairs->kind == CFUND_SQUARED_ERROR) {
        const vec error = vsub(z, y);
        loss = vmul(error, error);
        slope = vadd(error, error);
    } else {
        /* With e = exp(-|z|), nothing overflows: -log sigmoid(+-z) = log(1 + e) + max(-+z, 0),
         * and sigmoid(+-|z|) are 1 / (1 + e) and e / (1 + e). */
        const vec e = vexp(vsub(zero, vabs(z))), excess = log1p_of_fraction(e);
        const vec high = vdiv(one, vadd(one, e)), low = vmul(e, high), no = vsub(one, y);
        const vec yes = positive_weights ? vmul(y, load_lanes(positive_weights + i, n)) : y;
        const vmask below = vless(z, zero);
        loss = vfma(vadd(yes, no), excess, weighted(vselect(below, yes, no), vabs(z)));
        slope = vfnma(yes, vselect(below, high, low), vmul(no, vselect(below, low, high)));
    }
    if (weights) {
        const vec weight = load_lanes(weights + i, n);
        loss = weighted(weight, loss);
        slope = weighted(weight, slope);
    }
    store_lanes((real *)pairs->gradient + i, vmul(slope, vset((real)pairs->scale)), n);
    if (pairs->losses) store_lanes((real *)pairs->losses + i, loss, n);
    return loss;
}

/* Finite losses must not overflow in the sum, so each first shrinks by the length of a block. The
 * plain sum is kept where it is finite, since the smallest losses would vanish. */
static double pairwise_block(const void *job, int array, ptrdiff_t i, ptrdiff_t end) {
    const pairwise_job pairs = *(const pairwise_job *)job; /* A copy, which no store aliases. */
    vec sum = vset(0), shrunk = vset(0);
    (void)array;
    while (i < end) { /* In short runs, since a sum's rounding grows with its length. */
        vec run = vset(0), shrunk_run = vset(0);
        for (int k = 0; k < 32 && i < end; k++, i += LANES) {
            const vec loss = end - i >= LANES
                                 ? pairwise_vector(&pairs, i, LANES)
                                 : keep_lanes(pairwise_vector(&pairs, i, end - i), end - i, 0);
            run = vadd(run, loss);
            shrunk_run = vfma(loss, vset((real)1 / STREAM_BLOCK), shrunk_run);
        }
        sum = vadd(sum, run);
        shrunk = vadd(shrunk, shrunk_run);
    }
    const real plain = vsum(sum);
    return plain <= REAL_MAX ? plain : (double)vsum(shrunk) * STREAM_BLOCK;
}

#endif
