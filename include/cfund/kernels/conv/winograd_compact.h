/* Winograd's products from weights that are not transformed beforehand.
 *
 * Transformed 3×3 weights are four times as large. A wide layer on a small image spends its time
 * reading them, and does better to transform each weight in registers whenever it is used. The tile
 * here is one vector of target channels, by one row of six points, by a few Winograd tiles. */
#ifndef CFUND_WINOGRAD_COMPACT_H
#define CFUND_WINOGRAD_COMPACT_H

#include "cfund/kernels/conv/winograd_tiles.h"

#define COMPACT_TILES (TILE_SUMS / WINOGRAD_POINTS)
/* Source channels at a time: their weights stay in L1 for all the rows and tiles. */
#define COMPACT_DEPTH 32

typedef struct {
    const real *weights; /* [source channel][3][3][lane] */
    const real *source;  /* [tile][point][source channel] */
    real *target;        /* [tile][point][target channel] */
    const real *ahead;   /* the weights to prefetch */
    ptrdiff_t depth, tiles, plane, pitch;
    int accumulate;
} compact_product;

/* Points 6 * row to 6 * row + 5 of the first tiles. Tiles past the last repeat it. */
CFUND_NOINLINE void multiply_compact_row(const compact_product *p, int row) {
    static const real POINTS[WINOGRAD_POINTS] = {0, POINT_P, -POINT_P, POINT_Q, -POINT_Q, 0};
    /* The value at infinity is the value at 0 with the coefficients reversed. */
    const ptrdiff_t first = row == 5 ? 6 * LANES : 0, last = 6 * LANES - first, plane = p->plane;
    const vec point = vset(POINTS[row]);
    const real *source[COMPACT_TILES], *w = p->weights;
    vec sums[COMPACT_TILES][WINOGRAD_POINTS];
    CFUND_UNROLL
    for (int t = 0; t < COMPACT_TILES; t++) {
        source[t] = p->source + least(t, p->tiles - 1) * p->pitch + 6 * row * plane;
        CFUND_UNROLL
        for (int j = 0; j < 6; j++) sums[t][j] = vset(0);
    }

    for (ptrdiff_t k = 0; k < p->depth; k++, w += 9 * LANES) {
        const real *ahead = p->ahead + (row * p->depth + k) * 3 * LANES / 2;
        cfund_prefetch_far(ahead);
        cfund_prefetch_far(ahead + LANES);
        vec u[WINOGRAD_POINTS];
        CFUND_UNROLL
        for (int j = 0; j < 3; j++) {
            const real *column = w + j * LANES;
            u[j] = vfma(vfma(vload(column + last), point, vload(column + 3 * LANES)), point,
                        vload(column + first));
        }
        evaluate_at_points(u, 1, 3);
        CFUND_UNROLL
        for (int j = 0; j < 6; j++) {
            ptrdiff_t at = k + j * plane;
            CFUND_OPAQUE(at);
            CFUND_UNROLL
            for (int t = 0; t < COMPACT_TILES; t++)
                sums[t][j] = vfma(vset(source[t][at]), u[j], sums[t][j]);
        }
    }

    const double row_scale = point_scale(row);
    CFUND_UNROLL
    for (int t = 0; t < COMPACT_TILES; t++) {
        if (t >= p->tiles) break;
        real *to = p->target + t * p->pitch + 6 * row * plane;
        CFUND_UNROLL
        for (int j = 0; j < 6; j++, to += plane)
            vstore(to, times_plus(row_scale * point_scale(j), sums[t][j],
                                  p->accumulate ? vload(to) : vset(0)));
    }
}

/* All 36 products. The weights are [vector of target channels][term, source channel][3][3][lane].
 */
static void multiply_compact(const conv_task *t, const real *weights, const real *source,
                             real *target, ptrdiff_t tiles) {
    const conv_plan *p = t->plan;
    const ptrdiff_t depth = p->winograd.terms * p->sources;
    compact_product job = {.plane = p->winograd.plane, .pitch = p->winograd.pitch};
    for (ptrdiff_t o = 0; o < t->targets; o += LANES) {
        for (ptrdiff_t k = 0; k < depth; k += COMPACT_DEPTH) {
            job.depth = least(COMPACT_DEPTH, depth - k);
            job.weights = weights + 9 * (o * depth + k * LANES);
            job.ahead = job.weights + 9 * LANES * job.depth;
            job.accumulate = k > 0;
            for (ptrdiff_t first = 0; first < tiles; first += COMPACT_TILES) {
                job.tiles = tiles - first;
                job.source = source + first * job.pitch + k;
                job.target = target + first * job.pitch + o;
                for (int row = 0; row < WINOGRAD_POINTS; row++) multiply_compact_row(&job, row);
            }
        }
    }
}

#endif
