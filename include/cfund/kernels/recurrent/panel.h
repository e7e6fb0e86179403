/* The product of a few rows and one panel, which is where a recurrent layer spends its time.
 *
 * Its depths are short and its operands all lie in padded workspace, so it does without the
 * general product's lists, masks and blocking. It fetches memory for later as it goes. */
#ifndef CFUND_RECURRENT_PANEL_H
#define CFUND_RECURRENT_PANEL_H

#include "cfund/kernels/tile.h"

/* c = a b + addend, in whole vectors. */
typedef struct {
    ptrdiff_t rows, depth;
    const real *a;
    ptrdiff_t a_row, a_step;
    const real *b;
    ptrdiff_t b_step;
    const real *addend; /* may be c */
    ptrdiff_t addend_row;
    real *c;
    ptrdiff_t c_row;
    uintptr_t ahead, ahead_step; /* an address to prefetch, and its bytes for each step of a tile */
} panel_product;

CFUND_INLINE void panel_tile(panel_product *p, int rows, int vecs, ptrdiff_t first) {
    tile sums;
    const real *a[TILE_MAX_ROWS], *b = p->b;
    CFUND_UNROLL
    for (int r = 0; r < rows; r++) {
        a[r] = p->a + (first + r) * p->a_row;
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) sums[r][v] = vset(0);
    }
    uintptr_t ahead = p->ahead;
    for (ptrdiff_t at = 0, end = p->depth * p->a_step; at != end; at += p->a_step, b += p->b_step) {
        tile_step(sums, rows, vecs, a, at, b);
        cfund_prefetch((const void *)ahead);
        ahead += p->ahead_step;
    }
    p->ahead = ahead;

    const ptrdiff_t c_row = p->c_row, addend_row = p->addend_row;
    const real *addend = p->addend + first * addend_row;
    real *c = p->c + first * c_row;
    CFUND_UNROLL
    for (int r = 0; r < rows; r++, c += c_row, addend += addend_row) {
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++)
            vstore(c + v * LANES, vadd(sums[r][v], vload(addend + v * LANES)));
    }
}

/* One row has too few sums to hide the latency of an FMA, so it deals the steps out to several. */
CFUND_INLINE void panel_row(panel_product *p, int vecs) {
    const int ways = TILE_SUMS / vecs < 4 ? TILE_SUMS / vecs : 4;
    const ptrdiff_t a_step = p->a_step, b_step = p->b_step;
    const real *a = p->a, *b = p->b;
    tile sums;
    CFUND_UNROLL
    for (int w = 0; w < ways; w++) {
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) sums[w][v] = vset(0);
    }
    ptrdiff_t left = p->depth, at = 0;
    for (; left >= ways; left -= ways) {
        CFUND_UNROLL
        for (int w = 0; w < ways; w++, at += a_step, b += b_step)
            tile_step(sums + w, 1, vecs, &a, at, b);
    }
    for (; left > 0; left--, at += a_step, b += b_step) tile_step(sums, 1, vecs, &a, at, b);

    const real *addend = p->addend;
    real *c = p->c;
    CFUND_UNROLL
    for (int v = 0; v < vecs; v++) {
        const vec rest = ways == 4 ? vadd(sums[2][v], sums[3][v]) : sums[2][v];
        const vec sum = vadd(vadd(sums[0][v], sums[1][v]), rest);
        vstore(c + v * LANES, vadd(sum, vload(addend + v * LANES)));
    }
}

/* Tiles of nearly equal height: a short last one would be slow. */
CFUND_INLINE void panel_tiles(panel_product *p, int vecs) {
    const int full = TILE_ROWS(vecs);
    if (p->rows == 1) {
        panel_row(p, vecs);
        return;
    }
    for (ptrdiff_t first = 0, left, rows; (left = p->rows - first) > 0; first += rows) {
        rows = left <= full ? left : left < 2 * full ? (left + 1) / 2 : full;
        switch (rows) {
        case 2: panel_tile(p, 2, vecs, first); break;
        case 3: panel_tile(p, 3, vecs, first); break;
        case 4:
            if (full >= 4) panel_tile(p, 4, vecs, first);
            break;
        case 5:
            if (full >= 5) panel_tile(p, 5, vecs, first);
            break;
        case 6:
            if (full >= 6) panel_tile(p, 6, vecs, first);
            break;
        case 7:
            if (full >= 7) panel_tile(p, 7, vecs, first);
            break;
        default:
            if (full >= 8) panel_tile(p, 8, vecs, first);
        }
    }
}

/* `width` is at most PANEL, or 3 vectors. */
CFUND_NOINLINE void multiply_by_panel(panel_product *p, ptrdiff_t width) {
    if (width == LANES)
        panel_tiles(p, 1);
    else if (width == 2 * LANES)
        panel_tiles(p, 2);
    else if (width == 3 * LANES || PANEL_VECS < 4)
        panel_tiles(p, 3);
    else
        panel_tiles(p, 4);
}

/* Columns `first` to `end` of a matrix whose panels hold `height` rows each. */
typedef struct {
    const real *data;
    ptrdiff_t height, panel, first, end;
} panel_range;

/* Spreads the prefetching of `count` elements over the product of p's rows with `range`. */
static inline void prefetch_during(panel_product *p, const panel_range *range, const real *start,
                                   ptrdiff_t count) {
    /* A tile step makes TILE_SUMS vector FMAs at most. */
    const float steps = (float)(p->rows * p->depth * (range->end - range->first));
    const float bytes = (float)count * (float)(sizeof(real) * TILE_SUMS * LANES) / (steps + 1);
    p->ahead = (uintptr_t)start;
    p->ahead_step = bytes < CFUND_ALIGNMENT ? (uintptr_t)bytes + 1 : CFUND_ALIGNMENT;
}

/* p gives c and the addend from column 0. A NULL addend stands for the row after each panel's
 * depth, which holds the bias. Going `backwards` in every other call starts on the panels that are
 * still in cache. With `streaming`, each panel prefetches the next. */
static inline void multiply_by_panels(panel_product p, const panel_range *range, int backwards,
                                      int streaming) {
    const real *const addend = p.addend;
    real *const c = p.c;
    const ptrdiff_t span = range->end - range->first, panel = range->panel;
    if (span <= 0) return;
    const ptrdiff_t stride = backwards ? -panel : panel;
    ptrdiff_t j = backwards ? range->first + (span - 1) / panel * panel : range->first;
    if (!p.ahead) p.ahead = (uintptr_t)c;
    for (; j >= range->first && j < range->end; j += stride) {
        const ptrdiff_t width = least(panel, round_up(range->end - j, LANES));
        p.b = range->data + j * range->height;
        p.b_step = width;
        p.addend = addend ? addend + j : p.b + p.depth * width;
        p.c = c + j;
        if (streaming) {
            p.ahead = (uintptr_t)p.b + (uintptr_t)(stride * range->height) * sizeof(real);
            p.ahead_step = CFUND_ALIGNMENT;
        }
        multiply_by_panel(&p, width);
    }
}

#endif
