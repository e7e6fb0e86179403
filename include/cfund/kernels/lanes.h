/* Vectors that may be partly filled. Where n is the constant LANES, the checks compile away. */
#ifndef CFUND_LANES_H
#define CFUND_LANES_H

CFUND_INLINE vec load_lanes(const real *at, ptrdiff_t n) {
    return n >= LANES ? vload(at) : vload_part(at, n);
}

CFUND_INLINE void store_lanes(real *at, vec x, ptrdiff_t n) {
    if (n >= LANES)
        vstore(at, x);
    else
        vstore_part(at, x, n);
}

/* Adds the first n lanes to as many doubles. */
CFUND_INLINE void add_lanes(double *totals, vec x, ptrdiff_t n) {
    real lanes[LANES];
    vstore(lanes, x);
    if (n >= LANES) {
        CFUND_AS_VECTORS
        for (int i = 0; i < LANES; i++) totals[i] += lanes[i];
    } else {
        for (int i = 0; i < n; i++) totals[i] += lanes[i];
    }
}

static const real LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/* The first n lanes of x, and `rest` after them. */
CFUND_INLINE vec keep_lanes(vec x, ptrdiff_t n, real rest) {
    return n >= LANES ? x : vselect(vless(vload(LANE_NUMBERS), vset((real)n)), x, vset(rest));
}

/* The lanes from `begin` up to `end`: those within half that range of its middle. */
CFUND_INLINE vmask lanes_between(ptrdiff_t begin, ptrdiff_t end) {
    const vec distance = vabs(vsub(vload(LANE_NUMBERS), vset((real)(begin + end - 1) / 2)));
    return vless(distance, vset((real)(end - begin) / 2));
}

/* The greatest lane, in every lane. A NaN may be passed over. */
CFUND_INLINE vec greatest_lane(vec x) {
    CFUND_UNROLL
    for (int stage = 0; stage < 4; stage++)
        if (LANES >> stage > 1) x = vmax(vzip_low(x, x), vzip_high(x, x));
    return x;
}

#endif
