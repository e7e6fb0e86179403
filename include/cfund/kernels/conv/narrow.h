/* Products for a few target channels, which would leave half a vector empty.
 *
 * Each channel gets two lanes, one for the even steps and one for the odd. So a vector takes half
 * as many channels, and one broadcast serves two steps. The two lanes are added at the end. */
#ifndef CFUND_CONV_NARROW_H
#define CFUND_CONV_NARROW_H

#include "cfund/kernels/conv/blocks.h"

#if defined(HAS_LANE_PAIRS)

/* Interleaves each two rows of a packed panel. */
static void interleave_steps(real *w, ptrdiff_t depth, ptrdiff_t width) {
    real rows[2 * PANEL];
    for (ptrdiff_t step = 0; step < depth; step += 2, w += 2 * width) {
        copy_run(rows, w, 2 * width);
        for (ptrdiff_t c = 0; c < width; c += LANES) {
            vstore(w + 2 * c, vzip_low(vload(rows + c), vload(rows + width + c)));
            vstore(w + 2 * c + LANES, vzip_high(vload(rows + c), vload(rows + width + c)));
        }
    }
}

/* As tile_step, for two steps. */
CFUND_INLINE void narrow_step(tile sums, int vecs, real *const *a, ptrdiff_t at, const real *b) {
    vec columns[TILE_MAX_VECS];
    EACH_VEC(v, vecs, columns[v] = vload(b + v * LANES));
    EACH_ROW(r, TILE_MAX_ROWS, {
        const vec factors = vset_pair(a[r] + at);
        EACH_VEC(v, vecs, sums[r][v] = vfma(factors, columns[v], sums[r][v]));
    });
}

/* Vector v of a row's columns, with one lane for each. */
CFUND_INLINE vec whole_sums(const vec *row, int vecs, int v) {
    return vadd_pairs(row[2 * v], row[2 * v + (2 * v + 1 < vecs)]);
}

/* A tile of up to `vecs` half vectors of columns, from `col` on. */
CFUND_INLINE void multiply_narrow_tile(tile_cursor *next, ptrdiff_t col, int vecs) {
    const int rows = TILE_MAX_ROWS, halved = (vecs + 1) / 2;
    const product *p = next->product;
    const ptrdiff_t b_step = 2 * round_up(p->cols, LANES);
    const real *b = p->b + 2 * col;
    real *starts[TILE_MAX_ROWS];
    tile sums;
    find_rows(starts, rows, p->a, p->a_rows, 0, next->row);
    EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vset(0)));
    for (const ptrdiff_t *at = p->steps, *end = at + p->depth; at < end; at += 2, b += b_step)
        narrow_step(sums, vecs, starts, *at, b);

    p = next->product;
    EACH_ROW(r, rows, EACH_VEC(v, halved, {
                 sums[r][v] = vadd(whole_sums(sums[r], vecs, v), vload(p->bias + col + v * LANES));
             }));
    const ptrdiff_t lanes = least(p->cols - col, vecs * LANES / 2) - (halved - 1) * LANES;
    find_rows(starts, rows, p->c + col, p->c_rows, 0, next->row);
    if (p->addend)
        add_to_tile(sums, rows, halved, starts, (uintptr_t)p->addend - (uintptr_t)p->c, lanes);
    finish_tile(sums, rows, halved, &p->end, col, lanes);
    store_tile(sums, rows, halved, starts, lanes);
}

/* A call for each tile, since constants that were kept across tiles would crowd out the sums. */
CFUND_NOINLINE void multiply_narrow_row(const product *p, ptrdiff_t row) {
    tile_cursor next = {p, row};
    ptrdiff_t left = ceil_div(p->cols, LANES / 2), col = 0;
    for (; left == 2 || left > 3; left -= 2, col += LANES) multiply_narrow_tile(&next, col, 2);
    if (left == 3) multiply_narrow_tile(&next, col, 3);
    if (left == 1) multiply_narrow_tile(&next, col, 1);
}

/* An A_LISTED product of one panel, whose steps adjoin in pairs, and whose lists fill whole tiles.
 */
static void multiply_narrow(const product *p) {
    for (ptrdiff_t row = 0; row < p->rows; row += TILE_MAX_ROWS) multiply_narrow_row(p, row);
}

/* Winograd's products for a few tiles at all points, in the manner of multiply_shallow_tile. */
CFUND_INLINE void multiply_narrow_points(const conv_plan *p, const ptrdiff_t *depths,
                                         const real *weights, real *planes, ptrdiff_t tiles,
                                         int vecs) {
    const int rows = TILE_MAX_ROWS, halved = (vecs + 1) / 2;
    real *a[TILE_MAX_ROWS];
    EACH_ROW(r, rows, a[r] = planes + least(r, tiles - 1) * p->winograd.pitch; CFUND_OPAQUE(a[r]));
    for (int point = 0; point < p->winograd.points; point++) {
        const real *w = weights + point * p->winograd.weight_plane;
        tile sums;
        EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vset(0)));
        ptrdiff_t at = (point + 1) * p->winograd.plane;
        for (const ptrdiff_t end = at + depths[point]; at < end; at += 2, w += 2 * halved * LANES) {
            CFUND_OPAQUE(at);
            narrow_step(sums, vecs, a, at, w);
        }
        at = point * p->winograd.plane;
        CFUND_OPAQUE(at);
        EACH_ROW(r, rows,
                 EACH_VEC(v, halved, vstore(a[r] + at + v * LANES, whole_sums(sums[r], vecs, v))));
    }
}

CFUND_NOINLINE void multiply_narrow_planes(const conv_plan *p, const ptrdiff_t *depths,
                                           const real *weights, real *planes, ptrdiff_t tiles) {
    for (; tiles > 0; tiles -= TILE_MAX_ROWS, planes += TILE_MAX_ROWS * p->winograd.pitch) {
        if (p->targets <= LANES / 2)
            multiply_narrow_points(p, depths, weights, planes, tiles, 1);
        else if (p->targets <= LANES)
            multiply_narrow_points(p, depths, weights, planes, tiles, 2);
        else
            multiply_narrow_points(p, depths, weights, planes, tiles, 3);
    }
}

static void pack_narrow(const conv_plan *p, real *packed) {
    for (ptrdiff_t g = 0; g < p->groups; g++, packed += p->matrix.size) {
        if (p->algorithm == CONV_NARROW) interleave_steps(packed, direct_depth(p), p->matrix.pitch);
        for (ptrdiff_t i = 0; p->winograd.is_narrow && i < p->phases * p->winograd.points; i++)
            interleave_steps(packed + i * p->winograd.weight_plane, p->winograd.terms * p->sources,
                             p->matrix.pitch);
    }
}

static inline int suits_row_pairs(const product *p, ptrdiff_t run) {
    return p->cols <= LANES / 2 && run > 1 && p->rows > TILE_MAX_ROWS;
}

/* A weight gradient's product, of at most half a vector of columns. Its rows come in runs of `run`
 * that adjoin in A, and a column's two lanes take two of those. The bits are those of `multiply`.
 */
CFUND_NOINLINE void multiply_row_pairs(const product *p, ptrdiff_t run) {
    const int rows = TILE_MAX_ROWS;
    for (ptrdiff_t next = 0, place = 0; next < p->rows;) {
        real *a[TILE_MAX_ROWS];
        ptrdiff_t upper[TILE_MAX_ROWS], done = next; /* A run's last pair may repeat a row. */
        tile sums;
        EACH_ROW(r, rows, {
            upper[r] = least(next - (place + 1 == run), p->rows - 2);
            a[r] = (real *)p->a + p->a_rows[upper[r]];
            next = upper[r] + 2, place = place + 2 < run ? place + 2 : 0;
            sums[r][0] = vset(0);
        });
        const real *b = p->b;
        for (const ptrdiff_t *at = p->steps, *end = at + p->depth; at < end; at++, b += p->b_step) {
            const vec columns = vzip_low(vload(b), vload(b));
            EACH_ROW(r, rows, sums[r][0] = vfma(vset_pair(a[r] + *at), columns, sums[r][0]));
        }
        real both[TILE_MAX_ROWS][LANES];
        EACH_ROW(r, rows, vstore(both[r], vpart_pairs(sums[r][0])));
        for (int r = 0; r < rows; r++) {
            for (; done < upper[r] + 2; done++) {
                real *c = p->c + p->c_rows[done];
                const vec sum = vload_part(both[r] + (done - upper[r]) * LANES / 2, p->cols);
                vstore_part(c, p->accumulate ? vadd(sum, vload_part(c, p->cols)) : sum, p->cols);
            }
        }
    }
}

#else /* The planner does not offer it. */
#define suits_row_pairs(p, run) ((void)(run), 0)
#define multiply_row_pairs(...) (void)0
#define pack_narrow(...) (void)0
#define multiply_narrow_planes(...) (void)0
#define multiply_narrow(...) (void)0
#endif

#endif
