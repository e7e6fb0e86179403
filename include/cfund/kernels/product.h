/* The matrix product C = A B, as loops around the register tile.
 *
 * Lists of offsets stand in for strides where the rows or the steps of the sum are not evenly
 * spaced. That is how a convolution becomes a product without copying its input once a tap.
 * Each element of C is summed in an order that depends on `depth` alone, however C is cut up. */
#ifndef CFUND_PRODUCT_H
#define CFUND_PRODUCT_H

#include "cfund/kernels/copy.h"
#include "cfund/kernels/epilogue.h"

typedef enum {
    STRIDED,  /* step k reads A at k * a_step and B at k * b_step */
    A_LISTED, /* step k reads A at steps[k] */
    B_LISTED, /* step k reads B at steps[k] */
    PADDED    /* STRIDED for short sums in workspace: no lists, and C takes whole vectors */
} product_kind;

/* Memory that a product brings into cache as it goes, for whatever follows it. */
typedef struct {
    uintptr_t at, step; /* an address, and its bytes for each step of a tile */
} lookahead;

typedef struct {
    product_kind kind;
    ptrdiff_t rows, cols, depth;
    const ptrdiff_t *steps;

    const real *a;
    ptrdiff_t a_row, a_step;
    const ptrdiff_t *a_rows; /* if A_LISTED and not NULL, row i is at a_rows[i], not at i * a_row */

    const real *b;    /* read in whole vectors, up to LANES - 1 elements past the last column */
    ptrdiff_t b_step; /* 0: B is packed (see panel_width) */
    ptrdiff_t unused_rows; /* that a packed B has after the first `depth` */
    /* For a packed B that is not in cache: what will be read after it. Otherwise NULL. */
    const real *next_b;
    lookahead *fetch; /* or NULL; for A_LISTED alone */

    real *c;
    ptrdiff_t c_row;
    const ptrdiff_t *c_rows;

    int accumulate;   /* adds to C */
    const real *bias; /* or NULL; one a column, read in whole vectors; one a row if B_LISTED */

    /* The epilogue, for A_LISTED alone. The addend is NULL, or laid out as C. It may be C itself
     * if `depth` is at most DEPTH_BLOCK. */
    const real *addend;
    epilogue end;
} product;

/* The last vector of each row has `lanes` lanes. Adds what lies `bytes` on from the rows of C. */
CFUND_INLINE void add_to_tile(tile sums, int rows, int vecs, real *const *c, uintptr_t bytes,
                              ptrdiff_t lanes) {
    const int last = vecs - 1;
    CFUND_OPAQUE(bytes);
#define TERM(r, v) ((const real *)((uintptr_t)c[r] + bytes) + (v) * LANES)
    EACH_ROW(r, rows, EACH_VEC(v, last, sums[r][v] = vadd(sums[r][v], vload(TERM(r, v)))));
    if (lanes >= LANES) {
        EACH_ROW(r, rows, sums[r][last] = vadd(sums[r][last], vload(TERM(r, last))));
    } else {
        EACH_ROW(r, rows, sums[r][last] = vadd(sums[r][last], vload_part(TERM(r, last), lanes)));
    }
#undef TERM
}

CFUND_INLINE void store_tile(tile sums, int rows, int vecs, real *const *c, ptrdiff_t lanes) {
    const int last = vecs - 1;
    if (lanes >= LANES) {
        EACH_ROW(r, rows, EACH_VEC(v, vecs, vstore(c[r] + v * LANES, sums[r][v])));
        return;
    }
    EACH_ROW(r, rows, {
        EACH_VEC(v, last, vstore(c[r] + v * LANES, sums[r][v]));
        vstore_part(c[r] + last * LANES, sums[r][last], lanes);
    });
}

/* Points to a tile's rows, from row i on: by the list if there is one, or else `stride` apart. */
CFUND_INLINE void find_rows(real **to, int rows, const real *matrix, const ptrdiff_t *list,
                            ptrdiff_t stride, ptrdiff_t i) {
    if (list) {
        EACH_ROW(r, rows, to[r] = (real *)matrix + (list + i)[r]);
    } else {
        EACH_ROW(r, rows, to[r] = r ? to[r ? r - 1 : 0] + stride : (real *)matrix + i * stride);
    }
    EACH_ROW(r, rows, CFUND_OPAQUE(to[r]));
}

/* Where the loop over the tiles has got to. A tile's steps need every general register, and unless
 * this is volatile the compiler parks it in vector registers, behind all their arithmetic. */
typedef volatile struct {
    const product *product;
    ptrdiff_t row;
} tile_cursor;

/* One tile of one panel and one block of depth. */
CFUND_INLINE void multiply_tile(tile_cursor *next, product_kind kind, int rows, int vecs,
                                lookahead *fetch) {
    const product *p = next->product;
    ptrdiff_t i = next->row;
    tile sums;
    real *starts[TILE_MAX_ROWS];
    const real *const *a = (const real *const *)starts, *b = p->b;
    find_rows(starts, rows, p->a, kind == A_LISTED ? p->a_rows : NULL, p->a_row, i);
    if (!p->bias) {
        EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vset(0)));
    } else if (kind == B_LISTED) {
        EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vset(p->bias[i + r])));
    } else {
        EACH_ROW(r, rows, EACH_VEC(v, vecs, sums[r][v] = vload(p->bias + v * LANES)));
    }

    if (kind == PADDED) {
        uintptr_t ahead = fetch->at;
        for (ptrdiff_t at = 0, end = p->depth * p->a_step; at != end;
             at += p->a_step, b += p->b_step, ahead += fetch->step) {
            CFUND_OPAQUE(at);
            tile_step(sums, rows, vecs, a, at, b);
            cfund_prefetch((const void *)ahead);
        }
        fetch->at = ahead;
    } else if (kind == A_LISTED && p->fetch) {
        volatile const uintptr_t step = p->fetch->step; /* No register is left for it. */
        uintptr_t ahead = p->fetch->at;
        p->fetch->at += (uintptr_t)p->depth * step;
        for (const ptrdiff_t *at = p->steps, *end = at + p->depth; at < end;
             at++, b += p->b_step, ahead += step) {
            tile_step(sums, rows, vecs, a, *at, b);
            cfund_prefetch_far((const void *)ahead);
        }
    } else if (kind != B_LISTED && vecs == PANEL_VECS && p->next_b) {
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

    p = next->product, i = next->row;
    next->row = i + rows;
    real *c[TILE_MAX_ROWS];
    find_rows(c, rows, p->c, kind == A_LISTED ? p->c_rows : NULL, p->c_row, i);
    const ptrdiff_t lanes = kind == PADDED ? LANES : p->cols - (vecs - 1) * LANES;
    if (p->accumulate) add_to_tile(sums, rows, vecs, c, 0, lanes);
    if (kind == A_LISTED && p->addend)
        add_to_tile(sums, rows, vecs, c, (uintptr_t)p->addend - (uintptr_t)p->c, lanes);
    if (kind == A_LISTED) finish_tile(sums, rows, vecs, &p->end, 0, lanes);
    store_tile(sums, rows, vecs, c, lanes);
}

/* As few tiles as can be, and the last ones of nearly equal height: a short one is slow.
 * Heights between `tallest` and `full` are not on offer. */
CFUND_INLINE int tile_height(ptrdiff_t left, int full, int tallest) {
    if (left > full * tallest) return full;
    const int rows = (int)left, tiles = (rows + full - 1) / full;
    if (rows > tallest * tiles) return rows < full ? rows / 2 : full;
    return (rows + tiles - 1) / tiles;
}

CFUND_INLINE void multiply_rows(const product *p, product_kind kind, int vecs, lookahead *fetch) {
    /* Each height is compiled. Only PADDED products have so few rows that all are worth it. */
    const int full = TILE_ROWS(vecs), tallest = kind == PADDED || full <= 5 ? full - 1 : 5;
    tile_cursor next = {p, 0};
    for (ptrdiff_t left; (left = next.product->rows - next.row) > 0;) {
        const int rows = tile_height(left, full, tallest);
        if (rows == full)
            multiply_tile(&next, kind, full, vecs, fetch);
        else if (tallest >= 7 && rows == 7)
            multiply_tile(&next, kind, 7, vecs, fetch);
        else if (tallest >= 6 && rows == 6)
            multiply_tile(&next, kind, 6, vecs, fetch);
        else if (tallest >= 5 && rows == 5)
            multiply_tile(&next, kind, 5, vecs, fetch);
        else if (tallest >= 4 && rows == 4)
            multiply_tile(&next, kind, 4, vecs, fetch);
        else if (rows == 3)
            multiply_tile(&next, kind, 3, vecs, fetch);
        else if (rows == 2)
            multiply_tile(&next, kind, 2, vecs, fetch);
        else
            multiply_tile(&next, kind, 1, vecs, fetch);
    }
}

/* At most PANEL columns. A PADDED product may have 3 vectors in any case, for a GRU's gates. */
CFUND_INLINE void multiply_panel(const product *p, product_kind kind, lookahead *fetch) {
    const int widest = kind == PADDED && PANEL_VECS < 3 ? 3 : PANEL_VECS;
    if (p->cols <= LANES)
        multiply_rows(p, kind, 1, fetch);
    else if (p->cols <= 2 * LANES || widest == 2)
        multiply_rows(p, kind, 2, fetch);
    else if (p->cols <= 3 * LANES || widest == 3)
        multiply_rows(p, kind, 3, fetch);
    else
        multiply_rows(p, kind, 4, fetch);
}

CFUND_NOINLINE void multiply_strided(const product *p) { multiply_panel(p, STRIDED, NULL); }
CFUND_NOINLINE void multiply_a_listed(const product *p) { multiply_panel(p, A_LISTED, NULL); }
CFUND_NOINLINE void multiply_b_listed(const product *p) { multiply_panel(p, B_LISTED, NULL); }
CFUND_NOINLINE void multiply_padded(const product *p, lookahead *fetch) {
    multiply_panel(p, PADDED, fetch);
}

/* One row has too few sums to hide the latency of an FMA, so it deals the steps out to several. */
CFUND_INLINE void deal_steps(const product *p, int vecs) {
    const int ways = TILE_SUMS / vecs < 4 ? TILE_SUMS / vecs : 4;
    const ptrdiff_t a_step = p->a_step, b_step = p->b_step;
    const real *a = p->a, *b = p->b;
    real *const c = p->c;
    tile sums;
    EACH_ROW(w, ways, EACH_VEC(v, vecs, sums[w][v] = vset(0)));
    if (p->bias) {
        EACH_VEC(v, vecs, sums[0][v] = vload(p->bias + v * LANES));
    }
    ptrdiff_t left = p->depth;
    for (; left >= ways; left -= ways, a += ways * a_step, b += ways * b_step) {
        EACH_ROW(w, ways, tile_step(sums + w, 1, vecs, &a, w * a_step, b + w * b_step));
    }
    for (; left > 0; left--, a += a_step, b += b_step) tile_step(sums, 1, vecs, &a, 0, b);
    EACH_VEC(v, vecs, {
        const vec rest = ways == 4 ? vadd(sums[2][v], sums[3][v]) : sums[2][v];
        sums[0][v] = vadd(vadd(sums[0][v], sums[1][v]), rest);
    });
    if (p->accumulate) add_to_tile(sums, 1, vecs, &c, 0, LANES);
    store_tile(sums, 1, vecs, &c, LANES);
}

/* A PADDED product of one row, faster but summed in another order. So the choice of it must
 * follow from the shapes, and never from a thread's share of them. */
CFUND_NOINLINE void multiply_lone_row(const product *p) {
    if (p->cols <= LANES)
        deal_steps(p, 1);
    else if (p->cols <= 2 * LANES)
        deal_steps(p, 2);
    else if (p->cols <= 3 * LANES || PANEL_VECS < 4)
        deal_steps(p, 3);
    else
        deal_steps(p, 4);
}

/* A product of any size, and of any kind but PADDED. With B_LISTED, a_step must be 1. */
CFUND_INLINE void multiply_as(const product *p, product_kind kind) {
    /* Winograd's products can be so short that cutting them up would show. */
    if (kind == STRIDED && p->b_step && p->cols <= PANEL && p->depth <= DEPTH_BLOCK) {
        multiply_strided(p);
        return;
    }
    const ptrdiff_t block = depth_block(p->depth);
    const int packed = p->b_step == 0 && kind != B_LISTED;
    product part = *p;
    for (ptrdiff_t j = 0; j < p->cols; j += part.cols) {
        const ptrdiff_t within = (size_t)j % PANEL, panel = j - within;
        part.cols = least(PANEL - within, p->cols - j);
        /* After so few steps, a smaller tile's stores overlap the next one's sums better. */
        if (p->kind == A_LISTED && p->depth <= 32 && part.cols > 3 * LANES) part.cols = 2 * LANES;
        part.c = p->c + j;
        if (packed) part.b_step = panel_width(p->cols, panel);
        ptrdiff_t k = 0;
        do {
            part.depth = least(block, p->depth - k);
            part.steps = p->steps ? p->steps + k : NULL;
            part.b = p->b + (packed ? panel * (p->depth + p->unused_rows) + within : j) +
                     k * part.b_step;
            if (p->next_b)
                part.next_b = k + block < p->depth ? part.b + block * part.b_step
                              : j + PANEL < p->cols
                                  ? p->b + (j + PANEL) * (p->depth + p->unused_rows)
                                  : p->next_b;
            part.accumulate = p->accumulate || k > 0;
            part.bias = !p->bias || k > 0 ? NULL : kind == B_LISTED ? p->bias : p->bias + j;
            const int is_last = k + block >= p->depth;
            part.addend = is_last && p->addend ? p->addend + j : NULL;
            part.end = is_last ? from_column(p->end, j) : (epilogue){0};
            switch (kind) {
            case STRIDED:
                part.a = p->a + k * p->a_step;
                multiply_strided(&part);
                break;
            case A_LISTED: multiply_a_listed(&part); break;
            default:
                part.a = p->a + k;
                multiply_b_listed(&part);
                break;
            }
        } while ((k += block) < p->depth);
    }
}

static inline void multiply(const product *p) { multiply_as(p, p->kind); }

#endif
