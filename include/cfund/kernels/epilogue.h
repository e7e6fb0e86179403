/* What follows a sum before it is left behind: target = activation(sum + addend) * scale + shift.
 * The addend may come last instead.
 *
 * A *clamp* (ReLU or ReLU6) is so short that a kernel applies it in registers, once the addend is
 * in. All else follows while the stored sums are in cache. */
#ifndef CFUND_EPILOGUE_H
#define CFUND_EPILOGUE_H

#include "cfund/kernels/activation.h"
#include "cfund/kernels/lanes.h"

typedef struct {
    real ceiling;          /* of the clamp, or 0 if there is none */
    cfund_activation rest; /* what is left for finish_rows */
} epilogue;

/* A kernel that leaves an addend to finish_rows may not clamp. */
static inline epilogue split_activation(cfund_activation activation, int may_clamp) {
    if (may_clamp && activation.kind == CFUND_RELU) return (epilogue){.ceiling = (real)INFINITY};
    if (may_clamp && activation.kind == CFUND_RELU6) return (epilogue){.ceiling = 6};
    return (epilogue){.rest = activation};
}

CFUND_INLINE vec clamp_sum(vec sum, real ceiling) { return vclamp(sum, 0, ceiling); }

/* Rows of stored sums, and the operands of their epilogue. Each pointer but `at` may be NULL. */
typedef struct {
    real *at;
    const real *addend;
    ptrdiff_t stride, addend_stride, rows, cols;
    int adds_last;
    const real *scale, *shift; /* one for each column, or if `is_by_row` for each row */
    int is_by_row;
} stored_sums;

CFUND_INLINE void finish_vector(const stored_sums *s, ptrdiff_t i, ptrdiff_t j, ptrdiff_t lanes,
                                cfund_activation_kind kind, int scales, int adds) {
    real *at = s->at + i * s->stride + j;
    vec y = vactivate(load_lanes(at, lanes), kind, 0);
    if (scales && s->is_by_row)
        y = vfma(y, vset(s->scale[i]), vset(s->shift[i]));
    else if (scales)
        y = vfma(y, load_lanes(s->scale + j, lanes), load_lanes(s->shift + j, lanes));
    if (adds) y = vadd(y, load_lanes(s->addend + i * s->addend_stride + j, lanes));
    store_lanes(at, y, lanes);
}

CFUND_INLINE void finish_vectors(stored_sums s, cfund_activation_kind kind, int scales, int adds) {
    for (ptrdiff_t i = 0; i < s.rows; i++) {
        ptrdiff_t j = 0;
        for (; j + LANES <= s.cols; j += LANES) finish_vector(&s, i, j, LANES, kind, scales, adds);
        if (j < s.cols) finish_vector(&s, i, j, s.cols - j, kind, scales, adds);
    }
}

/* The commonest pairs of an activation and what follows it share one pass. */
CFUND_NOINLINE void finish_rows(stored_sums s, cfund_activation activation) {
    if (!s.scale && s.stride == s.cols && (!s.addend || s.addend_stride == s.cols))
        s.cols *= s.rows, s.rows = 1;
    if (s.addend && !s.adds_last) {
        finish_vectors(s, CFUND_IDENTITY, 0, 1);
        s.addend = NULL;
    }
    if (activation.kind == CFUND_HARDSWISH && s.scale) {
        finish_vectors(s, CFUND_HARDSWISH, 1, 0);
    } else if (activation.kind == CFUND_SILU && s.addend && !s.scale) {
        finish_vectors(s, CFUND_SILU, 0, 1);
        return;
    } else {
        if (activation.kind != CFUND_IDENTITY)
            activate_rows(&(operand_rows){s.at, {s.at}, s.stride, {s.stride}, s.rows, s.cols},
                          activation);
        if (s.scale) finish_vectors(s, CFUND_IDENTITY, 1, 0);
    }
    if (s.addend) finish_vectors(s, CFUND_IDENTITY, 0, 1);
}

#endif
