/* The walk over a member's panels of weights, which is where a recurrent layer spends its time. */
#ifndef CFUND_RECURRENT_PANEL_H
#define CFUND_RECURRENT_PANEL_H

#include "cfund/kernels/product.h"

/* Columns `first` to `end` of a matrix in panels of `height` rows, and how to walk them. */
typedef struct panel_range {
    const real *data;
    ptrdiff_t height, panel, first, end;
    int has_bias;  /* in each panel's last row */
    int lone_row;  /* see multiply_row_by_panels */
    int backwards; /* in every other call, to start on the panels that are still in cache */
    int streaming; /* each panel prefetches the next */
} panel_range;

/* A PADDED product of rows with adjacent elements, whose B and C come panel by panel. The fields
 * that it does not read stay unset: clearing them would show in a step of 30 ns. */
CFUND_INLINE void set_rows(product *p, ptrdiff_t rows, ptrdiff_t depth, const real *a,
                           ptrdiff_t a_row, ptrdiff_t c_row, int accumulate) {
    p->rows = rows, p->depth = depth;
    p->a = a, p->a_row = a_row, p->a_step = 1;
    p->c_row = c_row, p->accumulate = accumulate;
}

/* Spreads the prefetching of `count` elements over the product of p's rows with `range`. */
static inline lookahead spread_over(const product *p, const panel_range *range, const real *start,
                                    ptrdiff_t count) {
    const int tile_rows = range->panel == 3 * LANES ? TILE_ROWS(3) : TILE_ROWS(PANEL_VECS);
    const ptrdiff_t tiles =
        ceil_div(p->rows, tile_rows) * ceil_div(range->end - range->first, range->panel);
    const float bytes = (float)count * (float)sizeof(real) / (float)(tiles * p->depth + 1);
    return (lookahead){(uintptr_t)start,
                       bytes < CFUND_ALIGNMENT ? (uintptr_t)bytes + 1 : CFUND_ALIGNMENT};
}

static inline lookahead nothing_after(const real *cached) {
    return (lookahead){(uintptr_t)cached, 0};
}

/* With its strides as constants, which a step of 100 ns needs. */
CFUND_INLINE void multiply_row_by_panel(product p, int vecs) {
    p.a_step = 1, p.b_step = vecs * LANES;
    deal_steps(&p, vecs);
}

static inline ptrdiff_t first_panel(const panel_range *range) {
    const ptrdiff_t span = range->end - range->first;
    return range->first + (range->backwards ? (span - 1) / range->panel * range->panel : 0);
}

/* This sums as multiply_lone_row does, and so the same holds for the choice of it. */
CFUND_NOINLINE void multiply_row_by_panels(const real *a, ptrdiff_t depth, const panel_range *range,
                                           real *c, int accumulate) {
    const ptrdiff_t stride = range->backwards ? -range->panel : range->panel;
    for (ptrdiff_t j = first_panel(range); j >= range->first && j < range->end; j += stride) {
        const ptrdiff_t width = least(range->panel, (range->end - j + LANES - 1) & -LANES);
        product p = {.a = a,
                     .depth = depth,
                     .b = range->data + j * range->height,
                     .c = c + j,
                     .accumulate = accumulate};
        if (range->has_bias) p.bias = p.b + (range->height - 1) * width;
        if (width == 4 * LANES && PANEL_VECS == 4)
            multiply_row_by_panel(p, 4);
        else if (width == 3 * LANES)
            multiply_row_by_panel(p, 3);
        else if (width == 2 * LANES)
            multiply_row_by_panel(p, 2);
        else
            multiply_row_by_panel(p, 1);
    }
}

/* `c` is the place of column 0. */
CFUND_INLINE void multiply_by_panels(product *p, const panel_range *range, real *c,
                                     lookahead fetch) {
    if (range->end <= range->first) return;
    if (range->lone_row) {
        multiply_row_by_panels(p->a, p->depth, range, c, p->accumulate);
        return;
    }
    const ptrdiff_t panel = range->panel, stride = range->backwards ? -panel : panel;
    for (ptrdiff_t j = first_panel(range); j >= range->first && j < range->end; j += stride) {
        p->cols = p->b_step = least(panel, round_up(range->end - j, LANES));
        p->b = range->data + j * range->height;
        p->bias = range->has_bias ? p->b + (range->height - 1) * p->b_step : NULL;
        p->c = c + j;
        if (range->streaming) {
            fetch.at = (uintptr_t)p->b + (uintptr_t)(stride * range->height) * sizeof(real);
            fetch.step = CFUND_ALIGNMENT;
        }
        multiply_padded(p, &fetch);
    }
}

#endif
