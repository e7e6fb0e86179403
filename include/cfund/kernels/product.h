/* The matrix product C = A B, as loops around the register tile.
 *
 * Lists of offsets stand in for strides where the rows or the steps of the sum are not evenly
 * spaced. That is how a convolution becomes a product without copying its input once a tap.
 * Each element of C is summed in an order that depends on `depth` alone. */
#ifndef CFUND_PRODUCT_H
#define CFUND_PRODUCT_H

#include "cfund/kernels/copy.h"

/* Steps between visits to C. This keeps B's panel in cache, and the rounding error low. */
#define DEPTH_BLOCK 256

typedef enum {
    STRIDED,  /* step k reads A at k * a_step and B at k * b_step */
    A_LISTED, /* step k reads A at steps[k] */
    B_LISTED, /* step k reads B at steps[k] */
    LANEWISE  /* as A_LISTED, but column j reads A at steps[k] + j */
} product_kind;

typedef struct {
    product_kind kind;
    ptrdiff_t rows, cols, depth;
    const ptrdiff_t *steps;

    const real *a;
    ptrdiff_t a_row, a_step;
    const ptrdiff_t *a_rows; /* if not NULL, row i is at a_rows[i], not at i * a_row */

    const real *b;    /* read in whole vectors, up to LANES - 1 elements past the last column */
    ptrdiff_t b_step; /* 0: B is packed (see pack_rows) */

    real *c;
    ptrdiff_t c_row;
    const ptrdiff_t *c_rows;

    int accumulate;   /* adds to C */
    const real *bias; /* or NULL; one a column, read in whole vectors; one a row if B_LISTED */
} product;

/* Rows `first` to `end` of one panel and one block of depth. A last tile that is not full repeats
 * its last row, and does not store the repeats. */
CFUND_INLINE void multiply_tiles(const product *p, product_kind kind, int rows, int vecs,
                                 ptrdiff_t first, ptrdiff_t end) {
    const ptrdiff_t last_lanes = p->cols - (vecs - 1) * LANES;
    for (ptrdiff_t i = first; i < end; i += rows) {
        tile sums;
        const real *a[TILE_MAX_ROWS];
        CFUND_UNROLL
        for (int r = 0; r < rows; r++) {
            const ptrdiff_t row = least(i + r, end - 1);
            a[r] = p->a + (p->a_rows ? p->a_rows[row] : row * p->a_row);
            CFUND_UNROLL
            for (int v = 0; v < vecs; v++)
                sums[r][v] = !p->bias           ? vset(0)
                             : kind == B_LISTED ? vset(p->bias[row])
                                                : vload(p->bias + v * LANES);
        }

        const real *b = p->b;
        if (kind == STRIDED) {
            for (ptrdiff_t k = p->depth, at = 0; k > 0; k--, at += p->a_step, b += p->b_step)
                tile_step(sums, rows, vecs, a, at, b);
        } else if (kind == B_LISTED) {
            for (ptrdiff_t k = 0; k < p->depth; k++)
                tile_step(sums, rows, vecs, a, k, b + p->steps[k]);
        } else {
            for (const ptrdiff_t *at = p->steps, *stop = at + p->depth; at < stop;
                 at++, b += p->b_step) {
                if (kind == LANEWISE)
                    tile_step_lanewise(sums, rows, vecs, a, *at, b);
                else
                    tile_step(sums, rows, vecs, a, *at, b);
            }
        }

        /* Vector stores may alias anything, so read what they need beforehand. */
        real *const c = p->c;
        const ptrdiff_t c_row = p->c_row, *const c_rows = p->c_rows;
        const int accumulate = p->accumulate;
        CFUND_UNROLL
        for (int r = 0; r < rows; r++) {
            if (r > 0 && i + r >= end) break;
            real *to = c + (c_rows ? c_rows[i + r] : (i + r) * c_row);
            CFUND_UNROLL
            for (int v = 0; v < vecs; v++, to += LANES) {
                const vec sum = sums[r][v];
                if (v < vecs - 1 || last_lanes == LANES)
                    vstore(to, accumulate ? vadd(sum, vload(to)) : sum);
                else
                    vstore_part(to, accumulate ? vadd(sum, vload_part(to, last_lanes)) : sum,
                                last_lanes);
            }
        }
    }
}

CFUND_INLINE void multiply_rows(const product *p, product_kind kind, int vecs) {
    const int full = TILE_ROWS(vecs);
    const ptrdiff_t left = p->rows % full, done = left > 4 ? p->rows : p->rows - left;
    multiply_tiles(p, kind, full, vecs, 0, done);
    if (left == 4)
        multiply_tiles(p, kind, 4, vecs, done, p->rows);
    else if (left == 3 || left == 2)
        multiply_tiles(p, kind, 3, vecs, done, p->rows);
    else if (left == 1)
        multiply_tiles(p, kind, 1, vecs, done, p->rows);
}

CFUND_INLINE void multiply_panel(const product *p, product_kind kind) {
    if (p->cols <= LANES)
        multiply_rows(p, kind, 1);
    else if (p->cols <= 2 * LANES || PANEL_VECS == 2)
        multiply_rows(p, kind, 2);
    else if (p->cols <= 3 * LANES)
        multiply_rows(p, kind, 3);
    else
        multiply_rows(p, kind, 4);
}

CFUND_NOINLINE void multiply_strided(const product *p) { multiply_panel(p, STRIDED); }
CFUND_NOINLINE void multiply_a_listed(const product *p) { multiply_panel(p, A_LISTED); }
CFUND_NOINLINE void multiply_b_listed(const product *p) { multiply_panel(p, B_LISTED); }
CFUND_NOINLINE void multiply_lanewise(const product *p) { multiply_panel(p, LANEWISE); }

/* With B_LISTED, a_step must be 1. */
static inline void multiply(const product *p) {
    const ptrdiff_t block =
        p->depth <= DEPTH_BLOCK ? p->depth : ceil_div(p->depth, ceil_div(p->depth, DEPTH_BLOCK));
    const int packed = p->b_step == 0 && p->kind != B_LISTED;
    product part = *p;
    for (ptrdiff_t j = 0; j < p->cols; j += PANEL) {
        part.cols = least(PANEL, p->cols - j);
        part.c = p->c + j;
        if (packed) part.b_step = panel_width(p->cols, j);
        ptrdiff_t k = 0;
        do {
            part.depth = least(block, p->depth - k);
            part.steps = p->steps ? p->steps + k : NULL;
            part.b = p->b + (packed ? j * p->depth : j) + k * part.b_step;
            part.accumulate = p->accumulate || k > 0;
            part.bias = !p->bias || k > 0 ? NULL : p->kind == B_LISTED ? p->bias : p->bias + j;
            switch (p->kind) {
            case STRIDED:
                part.a = p->a + k * p->a_step;
                multiply_strided(&part);
                break;
            case A_LISTED: multiply_a_listed(&part); break;
            case B_LISTED:
                part.a = p->a + k;
                multiply_b_listed(&part);
                break;
            case LANEWISE:
                part.a = p->a + j;
                multiply_lanewise(&part);
                break;
            }
        } while ((k += block) < p->depth);
    }
}

#endif
