/* The tapwise algorithm's product, which fetches strided memory as it goes. */
#ifndef CFUND_CONV_TAPWISE_PRODUCT_H
#define CFUND_CONV_TAPWISE_PRODUCT_H

#include "cfund/kernels/fetch.h"
#include "cfund/kernels/product.h"

/* As `product`, for one panel, but both A and B have lists of steps. */
typedef struct paired_product {
    ptrdiff_t rows, cols, depth;
    const real *a, *b, *bias;
    real *c;
    const ptrdiff_t *a_rows, *c_rows, *a_steps, *b_steps;
    int accumulate;
    fetch_cursor fetch;
} paired_product;

#define PAIRED_ROWS TILE_ROWS(PANEL_VECS)
#define FEW_PAIRED_ROWS 4

/* Volatile for the same reason as a tile_cursor. */
typedef volatile struct {
    paired_product *product;
    ptrdiff_t row;
    fetch_cursor fetch;
} paired_cursor;

/* Rows past the last repeat it, sums and all. */
CFUND_INLINE void find_paired_rows(real **to, int rows, const real *matrix, const ptrdiff_t *list,
                                   ptrdiff_t left) {
    EACH_ROW(r, rows, to[r] = (real *)matrix + list[least(r, left - 1)]);
    EACH_ROW(r, rows, CFUND_OPAQUE(to[r]));
}

CFUND_INLINE void multiply_paired_tile(paired_cursor *next, int rows, int vecs) {
    const paired_product *p = next->product;
    tile sums;
    real *a[TILE_MAX_ROWS], *c[TILE_MAX_ROWS];
    find_paired_rows(a, rows, p->a, p->a_rows + next->row, p->rows - next->row);
    EACH_ROW(r, rows,
             EACH_VEC(v, vecs, sums[r][v] = p->bias ? vload(p->bias + v * LANES) : vset(0)));

    const ptrdiff_t *a_steps = p->a_steps + p->depth, *b_steps = p->b_steps + p->depth;
    const real *const panel = p->b;
    uintptr_t ahead = next->fetch.at;
    for (ptrdiff_t k = -p->depth; k < 0; k++) {
        const real *b = panel + b_steps[k];
        CFUND_OPAQUE(b);
        tile_step(sums, rows, vecs, (const real *const *)a, a_steps[k], b);
        ahead = fetch_line(ahead, &next->fetch);
        if (rows < PAIRED_ROWS) ahead = fetch_line(ahead, &next->fetch);
    }
    next->fetch.at = ahead;

    p = next->product;
    find_paired_rows(c, rows, p->c, p->c_rows + next->row, p->rows - next->row);
    next->row += rows;
    const ptrdiff_t lanes = p->cols - (vecs - 1) * LANES;
    if (p->accumulate) add_to_tile(sums, rows, vecs, c, 0, lanes);
    store_tile(sums, rows, vecs, c, lanes);
}

CFUND_INLINE void multiply_paired_rows(paired_product *p, int vecs) {
    paired_cursor next = {p, 0, p->fetch};
    for (ptrdiff_t left; (left = next.product->rows - next.row) > 0;) {
        if (left <= FEW_PAIRED_ROWS || (left > PAIRED_ROWS && left <= 2 * FEW_PAIRED_ROWS))
            multiply_paired_tile(&next, FEW_PAIRED_ROWS, vecs);
        else
            multiply_paired_tile(&next, PAIRED_ROWS, vecs);
    }
    next.product->fetch = next.fetch;
}

CFUND_NOINLINE void multiply_paired(paired_product *p) {
    if (p->cols <= LANES)
        multiply_paired_rows(p, 1);
    else if (p->cols <= 2 * LANES || PANEL_VECS == 2)
        multiply_paired_rows(p, 2);
    else if (p->cols <= 3 * LANES)
        multiply_paired_rows(p, 3);
    else
        multiply_paired_rows(p, 4);
}

#endif
