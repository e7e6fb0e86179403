/* Winograd's products from weights that are not transformed beforehand.
 *
 * Transformed 3×3 weights are four times as large. A wide layer on a small image spends its time
 * reading them, and does better to transform each weight in registers whenever it is used. The tile
 * here is one vector of target channels, by one row of six points, by a few Winograd tiles. */
#ifndef CFUND_WINOGRAD_COMPACT_H
#define CFUND_WINOGRAD_COMPACT_H

#include "cfund/kernels/conv/winograd_tiles.h"

#define COMPACT_TILES (TILE_SUMS / WINOGRAD_POINTS)

typedef struct {
    const real *weights; /* [source channel][3][3][lane] */
    const real *source;  /* [tile][point][source channel] */
    real *target;        /* [tile][point][target channel] */
    const real *ahead;   /* the weights to prefetch */
    ptrdiff_t depth, tiles, plane, pitch;
} compact_product;

typedef struct {
    vec pp, qq, q_over_p;
} point_factors;

/* A filter's value at one point. Its middle tap comes multiplied by P, which turns half of the
 * multiply-adds that it takes part in into additions. Many CPUs have units to spare for those. */
CFUND_INLINE vec value_at(int point, vec first, vec middle, vec last, point_factors f) {
    switch (point) {
    case 0: return first;
    case 1: return vadd(vfma(f.pp, last, first), middle);
    case 2: return vsub(vfma(f.pp, last, first), middle);
    case 3: return vfma(f.q_over_p, middle, vfma(f.qq, last, first));
    case 4: return vfnma(f.q_over_p, middle, vfma(f.qq, last, first));
    default: return last;
    }
}

/* Points 6 * row to 6 * row + 5 of the first tiles. Tiles past the last repeat it. */
CFUND_INLINE void multiply_compact_row(const compact_product *p, int row) {
    const ptrdiff_t plane = p->plane;
    const real *source[COMPACT_TILES], *w = p->weights;
    const real *ahead = p->ahead + row * p->depth * 3 * LANES / 2;
    vec sums[COMPACT_TILES][WINOGRAD_POINTS];
    point_factors f = {vset(POINT_PP), vset(POINT_QQ), vset((real)(POINT_Q / POINT_P))};
    if (VECTOR_REGISTERS > 16) { /* The loop has no loads to spare. */
        CFUND_OPAQUE_VECTOR(f.pp);
        CFUND_OPAQUE_VECTOR(f.qq);
        CFUND_OPAQUE_VECTOR(f.q_over_p);
    }
    EACH_ROW(t, COMPACT_TILES, {
        source[t] = p->source + least(t, p->tiles - 1) * p->pitch + 6 * row * plane;
        EACH_ROW(j, 6, sums[t][j] = vset(0));
    });

    for (ptrdiff_t k = 0; k < p->depth; k++, w += 9 * LANES, ahead += 3 * LANES / 2) {
        cfund_prefetch_far(ahead);
        cfund_prefetch_far(ahead + LANES);
        vec u[3];
        EACH_ROW(j, 3, {
            u[j] = value_at(row, vload(w + j * LANES), vload(w + (3 + j) * LANES),
                            vload(w + (6 + j) * LANES), f);
            CFUND_OPAQUE_VECTOR(u[j]);
        });
        ptrdiff_t at = k;
        EACH_ROW(j, 6, {
            CFUND_OPAQUE(at);
            const vec weight = value_at(j, u[0], u[1], u[2], f);
            EACH_ROW(t, COMPACT_TILES, sums[t][j] = vfma(vset(source[t][at]), weight, sums[t][j]));
            at += plane;
        });
    }

    EACH_ROW(t, COMPACT_TILES, {
        real *to = p->target + t * p->pitch + 6 * row * plane;
        if (t < p->tiles) {
            EACH_ROW(j, 6, {
                CFUND_OPAQUE(to);
                vstore(to, times_plus(point_scale(row) * point_scale(j), sums[t][j], vload(to)));
                to += plane;
            });
        }
    });
}

CFUND_NOINLINE void add_compact_products(compact_product job) {
    EACH_ROW(row, WINOGRAD_POINTS, multiply_compact_row(&job, row));
}

/* All 36 products. The weights are [vector of target channels][term, source channel][3][3][lane].
 */
static void multiply_compact(const conv_task *t, const real *weights, const real *source,
                             real *target, ptrdiff_t tiles) {
    const conv_plan *p = t->plan;
    const ptrdiff_t depth = p->winograd.terms * p->sources;
    compact_product job = {.plane = p->winograd.plane, .pitch = p->winograd.pitch};
    for (ptrdiff_t o = 0; o < t->targets; o += LANES) {
        for (ptrdiff_t i = 0; i < tiles; i++)
            for (int point = 0; point < p->winograd.points; point++)
                vstore(target + i * job.pitch + point * job.plane + o, vset(0));
        for (ptrdiff_t k = 0; k < depth; k += COMPACT_DEPTH) {
            job.depth = least(COMPACT_DEPTH, depth - k);
            job.weights = weights + 9 * (o * depth + k * LANES);
            job.ahead = job.weights + 9 * LANES * job.depth;
            for (ptrdiff_t first = 0; first < tiles; first += COMPACT_TILES) {
                job.tiles = tiles - first;
                job.source = source + first * job.pitch + k;
                job.target = target + first * job.pitch + o;
                add_compact_products(job);
            }
        }
    }
}

#endif
