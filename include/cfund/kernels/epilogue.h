/* What follows a sum before it is left behind: target = activation(sum + addend) * scale + shift.
 * The addend may come last instead.
 *
 * A kernel applies the short steps in registers, once the addend is in. All else follows while the
 * stored sums are in cache. */
#ifndef CFUND_EPILOGUE_H
#define CFUND_EPILOGUE_H

#include "cfund/kernels/activation.h"
#include "cfund/kernels/lanes.h"
#include "cfund/kernels/tile.h"

/* Whether more than a clamp runs in registers. Each tile has its own copy of that code, so only
 * float32 vectors get it. */
#define HAS_LONG_EPILOGUE (CFUND_BITS == 32 && LANES > 1)

/* What a kernel does in registers. Zeros do nothing. */
typedef struct {
    cfund_activation_kind kind; /* the identity, a clamp (as ReLU6), a leaky ReLU or Hardswish */
    real parameter;             /* the clamp's ceiling, or the slope */
    const real *scale, *shift;  /* by column, or NULL */
} epilogue;

/* Moves an activation to the registers, if it is short, and leaves the identity in its place. */
static inline epilogue take_activation(cfund_activation *activation) {
    const cfund_activation whole = spelt_out(*activation);
    const int is_long = whole.kind == CFUND_LEAKY_RELU || whole.kind == CFUND_HARDSWISH;
    *activation = (cfund_activation){CFUND_IDENTITY, 0};
    if (whole.kind == CFUND_RELU) return (epilogue){CFUND_RELU6, (real)INFINITY, NULL, NULL};
    if (whole.kind == CFUND_RELU6) return (epilogue){CFUND_RELU6, 6, NULL, NULL};
    if (HAS_LONG_EPILOGUE && is_long)
        return (epilogue){whole.kind, (real)whole.parameter, NULL, NULL};
    *activation = whole;
    return (epilogue){CFUND_IDENTITY, 0, NULL, NULL};
}

/* The same for a matrix that starts at column `first`. */
CFUND_INLINE epilogue from_column(epilogue end, ptrdiff_t first) {
    if (end.scale) end.scale += first, end.shift += first;
    return end;
}

/* A tile that starts at column `first`, and whose last vector has `lanes` lanes. */
CFUND_INLINE void finish_tile(tile sums, int rows, int vecs, const epilogue *end, ptrdiff_t first,
                              ptrdiff_t lanes) {
#define EACH_SUM(formula) EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = formula))
    if (end->kind == CFUND_RELU6) {
        EACH_SUM(vclamp(sums[r][v], 0, end->parameter));
    } else if (HAS_LONG_EPILOGUE && end->kind == CFUND_HARDSWISH) {
        EACH_SUM(vactivate(sums[r][v], CFUND_HARDSWISH, 0));
    } else if (HAS_LONG_EPILOGUE && end->kind == CFUND_LEAKY_RELU) {
        EACH_SUM(vactivate(sums[r][v], CFUND_LEAKY_RELU, end->parameter));
    }
#undef EACH_SUM
    if (!HAS_LONG_EPILOGUE || !end->scale) return;
    EACH_VEC(v, vecs, {
        const vec scale = load_lanes(end->scale + first + v * LANES, v + 1 < vecs ? LANES : lanes);
        const vec shift = load_lanes(end->shift + first + v * LANES, v + 1 < vecs ? LANES : lanes);
        EACH_ROW(r, rows, sums[r][v] = vfma(sums[r][v], scale, shift));
    });
}

/* The same on a few vectors of the same columns, which lie `step` apart in y. */
CFUND_INLINE void finish_line(vec *y, int count, int step, const epilogue *end, ptrdiff_t first,
                              ptrdiff_t lanes) {
    tile sums;
    EACH_ROW(r, count, sums[r][0] = y[r * step]);
    finish_tile(sums, count, 1, end, first, lanes);
    EACH_ROW(r, count, y[r * step] = sums[r][0]);
}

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

/* Partial vectors go last, since a load would wait for such a store just before it. */
CFUND_INLINE void finish_vectors(stored_sums s, cfund_activation_kind kind, int scales, int adds) {
    const ptrdiff_t rest = (size_t)s.cols % LANES, whole = s.cols - rest;
    for (ptrdiff_t i = 0; i < s.rows; i++)
        for (ptrdiff_t j = 0; j < whole; j += LANES)
            finish_vector(&s, i, j, LANES, kind, scales, adds);
    for (ptrdiff_t first = 0; rest && first < 4; first++)
        for (ptrdiff_t i = first; i < s.rows; i += 4)
            finish_vector(&s, i, whole, rest, kind, scales, adds);
}

CFUND_NOINLINE void finish_rows(stored_sums s, cfund_activation activation) {
    if (!s.scale && s.stride == s.cols && (!s.addend || s.addend_stride == s.cols))
        s.cols *= s.rows, s.rows = 1;
    if (s.addend && !s.adds_last) {
        finish_vectors(s, CFUND_IDENTITY, 0, 1);
        s.addend = NULL;
    }
    if (activation.kind == CFUND_SILU && s.addend && !s.scale) { /* a common pair, in one pass */
        finish_vectors(s, CFUND_SILU, 0, 1);
        return;
    }
    if (activation.kind != CFUND_IDENTITY)
        activate_rows(&(operand_rows){s.at, {s.at}, s.stride, {s.stride}, s.rows, s.cols},
                      activation);
    if (s.scale) finish_vectors(s, CFUND_IDENTITY, 1, 0);
    if (s.addend) finish_vectors(s, CFUND_IDENTITY, 0, 1);
}

#endif
