/* A recurrent layer's products, in float32 or in bfloat16 as its plan says of each matrix.
 *
 * A panel of weights in bfloat16 is where it would be in float32, with its pairs in the first half
 * and its bias in the last row. The other operand is rounded for each product, so that the state
 * itself stays float32. */
#ifndef CFUND_RECURRENT_BFLOAT16_H
#define CFUND_RECURRENT_BFLOAT16_H

#include "cfund/kernels/bfloat16.h"
#include "cfund/kernels/recurrent/group.h"

/* The worker's memory for rounded operands, or NULL if the matrix's products are in float32. */
CFUND_INLINE real *pairs_for(const rnn_job *job, int worker, rnn_matrix matrix) {
    if (!HAS_BFLOAT16 || !job->plan->rounds[matrix]) return NULL;
    return scratch_part(job, worker, job->plan->pass.pairs);
}

CFUND_INLINE void multiply_by_weights(const rnn_plan *plan, real *pairs, product *p,
                                      const panel_range *range, real *c, lookahead fetch) {
    if (HAS_BFLOAT16 && pairs)
        plan->context->bfloat16->multiply_by_panels(p, range, c, &fetch, pairs, plan->pair_row);
    else
        multiply_by_panels(p, range, c, fetch);
}

/* A PADDED product of one panel, whose steps are the rows of both operands. */
static inline void multiply_outer(const rnn_plan *plan, real *pairs, product *p, lookahead fetch) {
    const struct bfloat16_kernels *kernels = plan->context->bfloat16;
    if (!HAS_BFLOAT16 || !pairs) {
        multiply_padded(p, &fetch);
        return;
    }
    const float_rows a = {p->a, NULL, p->a_step, p->depth, p->rows};
    const float_rows b = {p->b, NULL, p->b_step, p->depth, p->cols};
    p->depth = ceil_div(p->depth, 2), fetch.step *= 2;
    real *const a_pairs = pairs + p->depth * p->cols;
    kernels->pair_across(pairs, p->b_step = p->cols, &b);
    kernels->pair_across(a_pairs, p->a_step = spread(p->rows, CFUND_FLOAT32), &a);
    p->a = a_pairs, p->b = pairs;
    kernels->multiply_padded(p, &fetch);
}

#endif
