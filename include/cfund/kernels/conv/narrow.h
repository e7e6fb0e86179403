/* The direct sum for a few target channels, which would leave half a vector empty.
 *
 * Each channel gets two lanes, one for the even steps and one for the odd. So a vector takes half
 * as many channels, and one broadcast serves two steps. The two lanes are added at the end. */
#ifndef CFUND_CONV_NARROW_H
#define CFUND_CONV_NARROW_H

#include "cfund/kernels/conv/blocks.h"

#if defined(HAS_LANE_PAIRS)

/* Interleaves each two rows of weights that were packed for the direct algorithm, as one panel. */
static void interleave_steps(const conv_plan *p, real *w) {
    const ptrdiff_t width = p->matrix.pitch;
    real rows[2 * PANEL];
    for (ptrdiff_t step = 0; step < direct_depth(p); step += 2, w += 2 * width) {
        copy_run(rows, w, 2 * width);
        for (ptrdiff_t c = 0; c < width; c += LANES) {
            vstore(w + 2 * c, vzip_low(vload(rows + c), vload(rows + width + c)));
            vstore(w + 2 * c + LANES, vzip_high(vload(rows + c), vload(rows + width + c)));
        }
    }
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
    for (const ptrdiff_t *at = p->steps, *end = at + p->depth; at < end; at += 2, b += b_step) {
        vec columns[TILE_MAX_VECS];
        EACH_VEC(v, vecs, columns[v] = vload(b + v * LANES));
        EACH_ROW(r, rows, {
            const vec factors = vset_pair(starts[r] + *at);
            EACH_VEC(v, vecs, sums[r][v] = vfma(factors, columns[v], sums[r][v]));
        });
    }

    p = next->product;
    EACH_ROW(r, rows, EACH_VEC(v, halved, {
                 const vec sum = vadd_pairs(sums[r][2 * v], sums[r][2 * v + (2 * v + 1 < vecs)]);
                 sums[r][v] = vadd(sum, vload(p->bias + col + v * LANES));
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

#else /* The planner does not offer it. */
static void interleave_steps(const conv_plan *p, real *w) { (void)p, (void)w; }
static void multiply_narrow(const product *p) { (void)p; }
#endif

#endif
