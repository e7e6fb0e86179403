/* Winograd's products from weights that are not transformed beforehand.
 *
 * Transformed 3×3 weights are four times as large. A wide layer on a small image spends its time
 * reading them, and does better to transform each weight in registers whenever it is used. The tile
 * here is one vector of target channels, by one row of six points, by a few Winograd tiles.
 *
 * With a few more tiles, the best form lies between the two: six rows of three, transformed down
 * the columns beforehand and along the rows here. */
#ifndef CFUND_WINOGRAD_COMPACT_H
#define CFUND_WINOGRAD_COMPACT_H

#include "cfund/kernels/conv/winograd_tiles.h"

#define COMPACT_TILES (TILE_SUMS / WINOGRAD_POINTS)

typedef struct {
    const real *weights; /* [source channel][taps][lane] */
    const real *source;  /* [tile][point][source channel] */
    real *target;        /* [tile][point][target channel] */
    const real *ahead;   /* the weights to prefetch */
    ptrdiff_t ahead_step, depth, tiles, plane, pitch;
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

/* Six points of the first tiles, from 6 * row on. Tiles past the last repeat it. A source channel
 * has 9 taps; or else the 3 of one transformed row, and then `row` is 0. */
CFUND_INLINE void multiply_compact_row(const compact_product *p, int row, int taps) {
    const ptrdiff_t plane = p->plane, ahead_step = p->ahead_step;
    const real *source[COMPACT_TILES], *w = p->weights;
    const real *ahead = p->ahead + row * p->depth * ahead_step;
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

    for (ptrdiff_t k = 0; k < p->depth; k++, w += taps * LANES, ahead += ahead_step) {
        cfund_prefetch_far(ahead);
        cfund_prefetch_far(ahead + LANES);
        vec u[3];
        EACH_ROW(j, 3, {
            u[j] = vload(w + j * LANES);
            if (taps == 9)
                u[j] =
                    value_at(row, u[j], vload(w + (3 + j) * LANES), vload(w + (6 + j) * LANES), f);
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
                vstore(to, times_plus((taps == 9 ? point_scale(row) : 1) * point_scale(j),
                                      sums[t][j], vload(to)));
                to += plane;
            });
        }
    });
}

CFUND_NOINLINE void add_six_rows(compact_product job) {
    EACH_ROW(row, WINOGRAD_POINTS, multiply_compact_row(&job, row, 9));
}

CFUND_NOINLINE void add_one_row(compact_product job) { multiply_compact_row(&job, 0, 3); }

/* All 36 products, with the weights read from end to end. */
static void multiply_compact(const conv_task *t, const real *weights, const real *source,
                             real *target, ptrdiff_t tiles) {
    const conv_plan *p = t->plan;
    const ptrdiff_t depth = p->winograd.terms * p->sources, turns = ceil_div(tiles, COMPACT_TILES);
    const int by_row = p->winograd.compact_rows == WINOGRAD_POINTS;
    const ptrdiff_t taps = by_row ? 3 : 9, rows = by_row ? 1 : WINOGRAD_POINTS;
    const ptrdiff_t block = compact_depth(p);
    compact_product job = {.weights =
                               weights + t->packed_target * depth * 3 * p->winograd.compact_rows,
                           .ahead_step = ceil_div(taps * LANES, rows * turns),
                           .plane = p->winograd.plane,
                           .pitch = p->winograd.pitch};
    for (ptrdiff_t o = 0; o < t->targets; o += LANES) {
        for (ptrdiff_t point = 0; point < p->winograd.points; point += 6 * rows) {
            const ptrdiff_t plane = point * job.plane;
            for (ptrdiff_t i = 0; i < tiles; i++)
                for (ptrdiff_t j = 0; j < 6 * rows; j++)
                    vstore(target + i * job.pitch + plane + j * job.plane + o, vset(0));
            for (ptrdiff_t k = 0; k < depth; k += block, job.weights += taps * LANES * job.depth) {
                job.depth = least(block, depth - k);
                job.ahead = job.weights + block * taps * LANES;
                for (ptrdiff_t first = 0; first < tiles; first += COMPACT_TILES) {
                    job.tiles = tiles - first;
                    job.source = source + first * job.pitch + plane + k;
                    job.target = target + first * job.pitch + plane + o;
                    (by_row ? add_one_row : add_six_rows)(job);
                    job.ahead += rows * job.depth * job.ahead_step;
                }
            }
        }
    }
}

#endif
