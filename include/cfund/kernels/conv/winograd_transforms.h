/* Winograd's minimal filtering on six points: m outputs of an r-tap filter, with m + r = 7, from
 * six multiplications.
 *
 *   y = Aᵀ [(F G w) ⊙ (Bᵀ x)]        dw = Gᵀ F [(A dy) ⊙ (Bᵀ x)]
 *
 * G and A both evaluate a polynomial at the points, F is a scale for each point, and Bᵀ depends on
 * the points alone. So three small functions serve every r, and all three passes. Two axes apply
 * them along each in turn.
 *
 * The points are 0, ±P, ±Q and infinity. These have a third of the error of the usual ±1, ±2. */
#ifndef CFUND_WINOGRAD_TRANSFORMS_H
#define CFUND_WINOGRAD_TRANSFORMS_H

#include "cfund/api/conv.h"

#define POINT_P 0.625
#define POINT_Q 1.5
#define POINT_PP (POINT_P * POINT_P)
#define POINT_QQ (POINT_Q * POINT_Q)

/* Vectors by position in a tile, row by row. With one transformed axis there is one row. */
typedef vec patch[WINOGRAD_POINTS * WINOGRAD_POINTS];

CFUND_INLINE vec times_plus(double factor, vec x, vec y) { return vfma(vset((real)factor), x, y); }
CFUND_INLINE vec times(double factor, vec x) { return vmul(vset((real)factor), x); }

/* Half of Bᵀ x, into three vectors that lie `s` apart: the points 0 and ±P, which need no x[5], or
 * ±Q and infinity, which need no x[0]. The halves share no arithmetic. */
CFUND_INLINE void transform_half(vec *to, int s, const vec *x, int half) {
    const vec point = vset(half ? POINT_Q : POINT_P), own = vset(half ? POINT_QQ : POINT_PP);
    const vec other = vset(half ? POINT_PP : POINT_QQ);
    const vec even = vfnma(other, x[2], x[4]), odd = vfnma(other, x[1], x[3]);
    to[(1 - half) * s] = vfma(point, odd, even);
    to[(2 - half) * s] = vfnma(point, odd, even);
    if (half)
        to[2 * s] = vfnma(own, odd, vfnma(other, x[3], x[5]));
    else
        to[0] = vfnma(own, vfnma(other, x[0], x[2]), even);
}

/* Replaces n coefficients, from 2 to 5, by their polynomial's values at the six points. */
CFUND_INLINE void evaluate_at_points(vec *x, int s, int n) {
    vec even[2], odd[2];
    CFUND_UNROLL
    for (int i = 0; i < 2; i++) {
        const double square = i ? POINT_QQ : POINT_PP;
        even[i] = n > 2 ? times_plus(square, x[2 * s], x[0]) : x[0];
        if (n > 4) even[i] = times_plus(square * square, x[4 * s], even[i]);
        odd[i] = n > 3 ? times_plus(square, x[3 * s], x[s]) : x[s];
    }
    x[5 * s] = x[(n - 1) * s];
    x[s] = times_plus(POINT_P, odd[0], even[0]);
    x[2 * s] = times_plus(-POINT_P, odd[0], even[0]);
    x[3 * s] = times_plus(POINT_Q, odd[1], even[1]);
    x[4 * s] = times_plus(-POINT_Q, odd[1], even[1]);
}

/* The transpose of that: replaces six values by n sums, x[j] = sum of point^j * value. */
CFUND_INLINE void collect_from_points(vec *x, int s, int n) {
    const vec p[2] = {vadd(x[s], x[2 * s]), vsub(x[s], x[2 * s])};
    const vec q[2] = {vadd(x[3 * s], x[4 * s]), vsub(x[3 * s], x[4 * s])};
    double power_p = POINT_P, power_q = POINT_Q;
    x[0] = vadd(vadd(x[0], p[0]), q[0]);
    CFUND_UNROLL
    for (int j = 1; j < n; j++, power_p *= POINT_P, power_q *= POINT_Q) {
        const vec part =
            j == n - 1 ? times_plus(power_p, p[j % 2], x[5 * s]) : times(power_p, p[j % 2]);
        x[j * s] = times_plus(power_q, q[j % 2], part);
    }
}

/* F: the reciprocal of the product of a point's distances to the other finite points. */
CFUND_INLINE double point_scale(int point) {
    return point == 0   ? 1 / (POINT_PP * POINT_QQ)
           : point <= 2 ? 1 / (2 * POINT_PP * (POINT_PP - POINT_QQ))
           : point <= 4 ? 1 / (2 * POINT_QQ * (POINT_QQ - POINT_PP))
                        : 1;
}

/* The same on whole patches. `rows` is 6, or 1 with one transformed axis. */

CFUND_INLINE int patch_size(int rows, int n) { return rows > 1 ? n * n : n; }

CFUND_INLINE void scale_patch(vec *x, int rows) {
    CFUND_UNROLL
    for (int k = 0; k < rows * 6; k++)
        x[k] = times((rows > 1 ? point_scale(k / 6) : 1) * point_scale(k % 6), x[k]);
}

CFUND_INLINE void evaluate_patch(vec *x, int rows, int n) {
    CFUND_UNROLL
    for (int j = 0; j < n; j++)
        if (rows > 1) evaluate_at_points(x + j, 6, n);
    CFUND_UNROLL
    for (int i = 0; i < rows; i++) evaluate_at_points(x + 6 * i, 1, n);
}

CFUND_INLINE void store_patch(real *to, ptrdiff_t plane, const vec *x, int rows) {
    CFUND_UNROLL
    for (int i = 0; i < rows; i++, to += 6 * plane) {
        CFUND_OPAQUE(to);
        CFUND_UNROLL
        for (int j = 0; j < 6; j++) vstore(to + j * plane, x[6 * i + j]);
    }
}

/* Loads the six or 36 points, `plane` apart, and collects each row of them to n. */
CFUND_INLINE void collect_rows(vec *x, int rows, int n, const real *from, ptrdiff_t plane,
                               int scaled) {
    CFUND_UNROLL
    for (int i = 0; i < rows; i++, from += 6 * plane) {
        CFUND_OPAQUE(from);
        CFUND_UNROLL
        for (int j = 0; j < 6; j++) {
            x[6 * i + j] = vload(from + j * plane);
            CFUND_OPAQUE_VECTOR(x[6 * i + j]);
            if (scaled)
                x[6 * i + j] =
                    times((rows > 1 ? point_scale(i) : 1) * point_scale(j), x[6 * i + j]);
        }
        collect_from_points(x + 6 * i, 1, n);
    }
}

/* And then each column, which leaves n or n by n. */
CFUND_INLINE void collect_patch(vec *x, int rows, int n, const real *from, ptrdiff_t plane,
                                int scaled) {
    collect_rows(x, rows, n, from, plane, scaled);
    CFUND_UNROLL
    for (int j = 0; j < n; j++)
        if (rows > 1) collect_from_points(x + j, 6, n);
}

/* Calls function(..., rows, n) with those two as constants, where n is from 2 to 5. */
#define WITH_CONSTANT_SIZES(plan, n, function, ...)                                                \
    do {                                                                                           \
        const int two_axes = (plan)->winograd.points > WINOGRAD_POINTS;                            \
        switch (n) {                                                                               \
        case 2: two_axes ? function(__VA_ARGS__, 6, 2) : function(__VA_ARGS__, 1, 2); break;       \
        case 3: two_axes ? function(__VA_ARGS__, 6, 3) : function(__VA_ARGS__, 1, 3); break;       \
        case 4: two_axes ? function(__VA_ARGS__, 6, 4) : function(__VA_ARGS__, 1, 4); break;       \
        default: two_axes ? function(__VA_ARGS__, 6, 5) : function(__VA_ARGS__, 1, 5);             \
        }                                                                                          \
    } while (0)

#endif
