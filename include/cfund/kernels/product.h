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
    B_LISTED  /* step k reads B at steps[k] */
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
    ptrdiff_t unused_rows; /* that a packed B has after the first `depth` */
    /* For a packed B that is not in cache: what will be read after it. Otherwise NULL. */
    const real *next_b;

    real *c;
    ptrdiff_t c_row;
    const ptrdiff_t *c_rows;

    int accumulate;   /* adds to C */
    const real *bias; /* or NULL; one a column, read in whole vectors; one a row if B_LISTED */
} product;

CFUND_INLINE void store_tile(tile sums, int rows, int vecs, real *const *c, int accumulate,
                             ptrdiff_t last_lanes) {
    CFUND_UNROLL
    for (int r = 0; r < rows; r++) {
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) {
            real *to = c[r] + v * LANES;
            const ptrdiff_t lanes = v < vecs - 1 ? LANES : last_lanes;
            store_lanes(to, accumulate ? vadd(sums[r][v], load_lanes(to, lanes)) : sums[r][v],
                        lanes);
        }
    }
}

/* One tile, from row i on, of one panel and one block of depth. */
CFUND_INLINE void multiply_tile(const product *p, product_kind kind, int rows, int vecs,
                                ptrdiff_t i) {
    tile sums;
    const real *a[TILE_MAX_ROWS], *b = p->b;
    CFUND_OPAQUE(i);
    CFUND_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = p->a + (p->a_rows ? p->a_rows[i + r] : (i + r) * p->a_row);
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++)
            sums[r][v] = !p->bias           ? vset(0)
                         : kind == B_LISTED ? vset(p->bias[i + r])
                                            : vload(p->bias + v * LANES);
    }

    if (kind != B_LISTED && vecs == PANEL_VECS && p->next_b) {
        /* Each tile fetches its share of the next panel, so that memory is busy all the while. */
        const ptrdiff_t share = PANEL * rows / p->rows + 1;
        const real *ahead = p->next_b + PANEL * i / p->rows * p->depth;
        for (ptrdiff_t k = 0, at = 0; k < p->depth;
             k++, at += p->a_step, b += PANEL, ahead += share) {
            CFUND_OPAQUE(at);
            cfund_prefetch_far(ahead);
            cfund_prefetch_far(ahead + 64 / sizeof(real));
            tile_step(sums, rows, vecs, a, kind == STRIDED ? at : p->steps[k], b);
        }
    } else if (kind == STRIDED) {
        for (ptrdiff_t k = p->depth, at = 0; k > 0; k--, at += p->a_step, b += p->b_step) {
            CFUND_OPAQUE(at);
            tile_step(sums, rows, vecs, a, at, b);
        }
    } else if (kind == B_LISTED) {
        for (ptrdiff_t k = 0; k < p->depth; k++) {
            CFUND_OPAQUE(k);
            tile_step(sums, rows, vecs, a, k, b + p->steps[k]);
        }
    } else {
        for (const ptrdiff_t *at = p->steps, *end = at + p->depth; at < end; at++, b += p->b_step)
            tile_step(sums, rows, vecs, a, *at, b);
    }

    real *c[TILE_MAX_ROWS];
    CFUND_UNROLL
    for (int r = 0; r < rows; r++)
        c[r] = p->c + (p->c_rows ? p->c_rows[i + r] : (i + r) * p->c_row);
    if (p->cols < vecs * LANES)
        store_tile(sums, rows, vecs, c, p->accumulate, p->cols - (vecs - 1) * LANES);
    else if (p->accumulate)
        store_tile(sums, rows, vecs, c, 1, LANES);
    else
        store_tile(sums, rows, vecs, c, 0, LANES);
}

/* Full tiles, and then the remainder in as few and as even ones as possible. */
CFUND_INLINE void multiply_rows(const product *p, product_kind kind, int vecs) {
    const int full = TILE_ROWS(vecs);
    ptrdiff_t i = 0, left = p->rows;
    for (; left >= full && (left == full || left > full + 2); i += full, left -= full)
        multiply_tile(p, kind, full, vecs, i);
    for (ptrdiff_t rows; left > 0; i += rows, left -= rows) {
        rows = left <= 5 ? left : (left + 1) / 2;
        if (rows == 5)
            multiply_tile(p, kind, 5, vecs, i);
        else if (rows == 4)
            multiply_tile(p, kind, 4, vecs, i);
        else if (rows == 3)
            multiply_tile(p, kind, 3, vecs, i);
        else if (rows == 2)
            multiply_tile(p, kind, 2, vecs, i);
        else
            multiply_tile(p, kind, 1, vecs, i);
    }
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

/* With B_LISTED, a_step must be 1. */
static inline void multiply(const product *p) {
    if (p->kind == STRIDED && p->b_step && p->cols <= PANEL && p->depth <= DEPTH_BLOCK) {
        multiply_strided(
            p); /* Winograd's products can be so short that cutting them up would show. */
        return;
    }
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
            part.b = p->b + (packed ? j * (p->depth + p->unused_rows) : j) + k * part.b_step;
            if (p->next_b)
                part.next_b = k + block < p->depth ? part.b + block * part.b_step
                              : j + PANEL < p->cols
                                  ? p->b + (j + PANEL) * (p->depth + p->unused_rows)
                                  : p->next_b;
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
            }
        } while ((k += block) < p->depth);
    }
}

#endif
