/* The direct sum by Winograd's inner product, which trades a multiplication for two additions:
 *
 *   x u + y v = (x + v) (y + u) - x y - u v
 *
 * Summed over the steps, the last two terms depend on the pixel alone and on the column alone.
 * Where a CPU has two adders beside its two multipliers, a pair of steps and a third in the
 * plain way keep all four busy, and three steps take the time of two.
 *
 * The error is about twice the direct sum's, provided that x and u are of one size. So both are
 * scaled by powers of two: the weights by row and by column, and each pixel as it is staged. A
 * pixel's outputs in a panel *stand* if one of them is large beside the error. Others, such as
 * those that cancel or are not finite, take a plain sum. No pixel's bits depend on another pixel.
 */
#ifndef CFUND_CONV_TRIPLES_H
#define CFUND_CONV_TRIPLES_H

#include "cfund/kernels/conv/triples_weights.h"
#include "cfund/kernels/conv/phases.h"

/* The tile has this many pixels, and two vectors of columns. */
#define TRIPLE_ROWS ((LANES + 1) / 2)

/* A sum's error is at most 1.2 * 2^-24 * sqrt(pixel's energy * panel's energy), and 2e-5 is
 * promised. So outputs stand if one of them passes this share of that root. */
#define TRIPLE_SHARE (1.2 * 0x1p-24 / 2e-5)

/* The staged pixels of one tile. In lane 2 * row, each has its scale and the inverse of that, the
 * sum of its x y, and its energy times TRIPLE_SHARE^2. */
typedef struct {
    real scales[LANES], inverses[LANES], offsets[LANES], errors[LANES];
    real channels[]; /* [group][row][third][lane] */
} triple_pixels;

/* The sum of x[row]'s lanes, in lane 2 * row. */
CFUND_INLINE vec sum_each_row(vec *x) {
    CFUND_UNROLL
    for (int stage = 1; stage < 4; stage++) {
        const int half = TRIPLE_ROWS >> stage;
        EACH_ROW(r, half, x[r] = vadd(vzip_low(x[r], x[r + half]), vzip_high(x[r], x[r + half])));
    }
    return vadd(vzip_low(x[0], x[0]), vzip_high(x[0], x[0]));
}

/* One group of a pixel's channels, or of their factors. The last group has `left` channels. */
CFUND_INLINE void load_group(vec *x, const real *from, ptrdiff_t left, int is_last) {
    const ptrdiff_t third = third_of_group(left, 0);
    EACH_VEC(i, 3, {
        x[i] = is_last ? vload_part(from + i * third, most(least(third, left - i * third), 0))
                       : vload(from + i * LANES);
    });
}

CFUND_INLINE void add_energies(vec *energies, const real *const *rows, const real *factors,
                               ptrdiff_t k, ptrdiff_t left, int is_last) {
    vec factor[3], x[3];
    load_group(factor, factors + k, left, is_last);
    EACH_ROW(r, TRIPLE_ROWS, {
        load_group(x, rows[r] + k, left, is_last);
        EACH_VEC(i, 3, x[i] = vmul(x[i], factor[i]), energies[r] = vfma(x[i], x[i], energies[r]));
    });
}

CFUND_INLINE void stage_group(real *to, vec *offsets, vec *squares, const real *const *rows,
                              const real *factors, const real *inverses, ptrdiff_t k,
                              ptrdiff_t left, int is_last) {
    vec factor[3], x[3];
    load_group(factor, factors + k, left, is_last);
    EACH_ROW(r, TRIPLE_ROWS, {
        load_group(x, rows[r] + k, left, is_last);
        EACH_VEC(i, 3, {
            x[i] = vmul(vmul(x[i], factor[i]), vset(inverses[2 * r]));
            vstore(to + k * TRIPLE_ROWS + (3 * r + i) * LANES, x[i]);
        });
        const vec pair = vmul(x[0], x[1]);
        offsets[r] = vadd(offsets[r], pair), squares[r] = vfma(pair, pair, squares[r]);
    });
}

CFUND_NOINLINE int is_all_zeros(const real *x, ptrdiff_t count) {
    int is_zero = 1;
    for (ptrdiff_t k = 0; k < count && is_zero; k += LANES)
        is_zero = !vany(vless(vset(0), vabs(load_lanes(x + k, count - k))));
    return is_zero;
}

CFUND_INLINE void choose_scales(triple_pixels *to, const real *const *rows, const real *factors,
                                ptrdiff_t depth) {
    const ptrdiff_t left = (size_t)depth % (3 * LANES), whole = depth - left;
    vec sums[TILE_MAX_ROWS];
    EACH_ROW(r, TRIPLE_ROWS, sums[r] = vset(0));
    for (ptrdiff_t k = 0; k < whole; k += 3 * LANES) add_energies(sums, rows, factors, k, 0, 0);
    if (left) add_energies(sums, rows, factors, whole, left, 1);
    const vec mean_square = vmul(sum_each_row(sums), vset(1 / (real)depth));
    const vec exponent = exponent_of_root(mean_square, 50);
    vstore(to->errors, vfma(mean_square, vset(0), vset((real)depth))); /* NaN, if it overflows */
    vstore(to->scales, vscale(vset(1), exponent));
    vstore(to->inverses, vscale(vset(1), vsub(vset(0), exponent)));
}

CFUND_INLINE void stage_pixels(triple_pixels *to, const real *const *rows, const real *factors,
                               ptrdiff_t depth) {
    const ptrdiff_t left = (size_t)depth % (3 * LANES), whole = depth - left;
    vec sums[TILE_MAX_ROWS], squares[TILE_MAX_ROWS];
    EACH_ROW(r, TRIPLE_ROWS, sums[r] = squares[r] = vset(0));
    for (ptrdiff_t k = 0; k < whole; k += 3 * LANES)
        stage_group(to->channels, sums, squares, rows, factors, to->inverses, k, 0, 0);
    if (left) stage_group(to->channels, sums, squares, rows, factors, to->inverses, whole, left, 1);
    vstore(to->offsets, sum_each_row(sums));
    const vec energy = vadd(sum_each_row(squares), vload(to->errors));
    vstore(to->errors, vmul(energy, vset((real)(TRIPLE_SHARE * TRIPLE_SHARE))));

    /* A pixel of zeros has no scale, and its sums always stand. */
    if (!vany(vequal(vload(to->scales), vset(0x1p-50f)))) return;
    EACH_ROW(r, TRIPLE_ROWS, {
        if (to->errors[2 * r] > 0 && is_all_zeros(rows[r], depth))
            to->scales[2 * r] = 0, to->errors[2 * r] = -1;
    });
}

/* One panel, on the tiles of a strip of pixels. */
typedef struct {
    const conv_task *task;
    const real *source;
    real *staged;
    const ptrdiff_t *source_rows, *target_rows, *taps;
    ptrdiff_t rows, triples, tile_size;
    ptrdiff_t begin, end; /* the triples whose weights are now in the nearest cache */
    real *partial_sums;
    ptrdiff_t col, cols; /* among the task's targets */
    const real *weights, *bias;
    real *target;
    uintptr_t to_addend; /* 1 + the bytes from the target to the addend, or 0 if there is none */
    lookahead fetch;
} triple_product;

/* A pixel's operands, as [tap][source channel]. Those of several taps are copied to `room`. */
CFUND_INLINE real *find_operands(const triple_product *p, ptrdiff_t row, real *room) {
    const conv_task *t = p->task;
    const real *corner = p->source + p->source_rows[row];
    if (t->plan->taps == 1) return (real *)corner;
    for (ptrdiff_t tap = 0, taps = t->plan->taps, count = t->sources; tap < taps; tap++)
        copy_run(room + tap * count, corner + p->taps[tap], count);
    return room;
}

/* A tile is staged once the next has its scales, since those take long to arrive. */
CFUND_NOINLINE void stage_strip(const triple_product *p, const real *factors) {
    const ptrdiff_t depth = direct_depth(p->task->plan), pitch = triple_pitch(p->task->plan);
    const real *two_tiles[2 * TILE_MAX_ROWS];
    real *staged = p->staged, *room = CONV_SCRATCH(p->task, real, target_planes);
    for (ptrdiff_t i = 0; i < p->rows + TRIPLE_ROWS; i += TRIPLE_ROWS, staged += p->tile_size) {
        const ptrdiff_t half = i & TRIPLE_ROWS;
        if (i < p->rows) {
            for (ptrdiff_t r = 0; r < TRIPLE_ROWS; r++)
                two_tiles[half + r] = find_operands(p, i + r, room + (half + r) * pitch);
            choose_scales((triple_pixels *)staged, two_tiles + half, factors, depth);
        }
        if (i > 0)
            stage_pixels((triple_pixels *)(staged - p->tile_size), two_tiles + TRIPLE_ROWS - half,
                         factors, depth);
    }
}

/* A pixel's plain sums, from the caller's weights. */
static void sum_plainly(const triple_product *p, ptrdiff_t row, real *sums) {
    const conv_task *t = p->task;
    const ptrdiff_t depth = direct_depth(t->plan);
    const real *x = find_operands(p, row, CONV_SCRATCH(t, real, target_planes));
    for (ptrdiff_t c = 0; c < p->cols; c++) {
        const real *w = order_columns(t, t->first_target + p->col + c, 1);
        vec sum = vset(0);
        for (ptrdiff_t k = 0; k < depth; k += LANES)
            sum = vfma(load_lanes(x + k, depth - k), load_lanes(w + k, depth - k), sum);
        sums[c] = vsum(sum) + p->bias[c];
    }
}

/* Stores a pixel's outputs if the square of some sum passes `limit`, and else plain sums. */
CFUND_NOINLINE void settle_pixel(const triple_product *p, ptrdiff_t row, real *sums, real scale,
                                 real limit) {
    int stands = 0;
    for (ptrdiff_t c = 0; c < p->cols; c += LANES) {
        const vec y = vload(sums + c);
        stands |= vany(vless(vset(limit), vmul(y, y)));
        vstore(sums + c, vfma(y, vset(scale), vload(p->bias + c)));
    }
    if (!stands) sum_plainly(p, row, sums);
    finish_pixel(p->task, p->target + p->target_rows[row], sums, p->col, p->cols);
}

CFUND_INLINE void add_triple(tile sums, int rows, int vecs, const real *x, const real *w) {
    vec u[2], v[2];
    EACH_VEC(c, vecs, {
        u[c] = vload(w + c * LANES), v[c] = vload(w + (vecs + c) * LANES);
        CFUND_OPAQUE_VECTOR(u[c]);
        CFUND_OPAQUE_VECTOR(v[c]);
    });
    EACH_ROW(r, rows, {
        const vec first = vset(x[3 * r * LANES]), second = vset(x[(3 * r + 1) * LANES]);
        EACH_VEC(c, vecs, {
            sums[r][c] = vfma(vadd(first, v[c]), vadd(second, u[c]), sums[r][c]);
            CFUND_IN_ORDER(sums[r][c]);
        });
    });
    EACH_VEC(c, vecs, u[c] = vload(w + (2 * vecs + c) * LANES));
    EACH_ROW(r, rows, {
        vec third = vset(x[(3 * r + 2) * LANES]);
        EACH_VEC(c, vecs, {
            sums[r][c] = vfma(third, u[c], sums[r][c]);
            CFUND_IN_ORDER(sums[r][c]);
        });
        CFUND_IN_ORDER(third); /* Otherwise its register takes a sum, which must then move back. */
    });
}

/* The tile that starts at row `first`. */
CFUND_INLINE void multiply_triple_tile(triple_product *p, const triple_pixels *pixels,
                                       ptrdiff_t first, int rows, int vecs, int fetches) {
    const ptrdiff_t width = vecs * LANES;
    const real *w = p->weights + 3 * p->begin * width, *extra = p->weights + 3 * p->triples * width;
    const real *x = pixels->channels + 3 * p->begin * TRIPLE_ROWS;
    real *const partial = p->partial_sums + first * TRIPLE_COLS;
    tile sums;
    if (p->begin == 0) {
        EACH_ROW(r, rows, EACH_VEC(c, vecs, {
                     const vec offset = vload(extra + OFFSET_ROW * width + c * LANES);
                     sums[r][c] = vsub(offset, vset(pixels->offsets[2 * r]));
                 }));
    } else {
        EACH_ROW(r, rows,
                 EACH_VEC(c, vecs, sums[r][c] = vload(partial + r * TRIPLE_COLS + c * LANES)));
    }
    const real *next = x + 3 * TRIPLE_ROWS * LANES;
    uintptr_t ahead = p->fetch.at;
    const uintptr_t step = p->fetch.step;
    for (ptrdiff_t left = p->end - p->begin; left > 0;
         left -= LANES, x += (3 * TRIPLE_ROWS - 1) * LANES) {
        if (left <= LANES) next = pixels->channels + 3 * p->begin * TRIPLE_ROWS + p->tile_size;
        for (const real *end = x + least(left, LANES); x < end; x++, w += 3 * width) {
            add_triple(sums, rows, vecs, x, w);
            cfund_prefetch(next), cfund_prefetch(next + LANES);
            next += 3 * TRIPLE_ROWS;
            if (!fetches) continue;
            cfund_prefetch_far((const void *)ahead);
            cfund_prefetch_far((const void *)(ahead + LINE_BYTES));
            ahead += step;
        }
    }
    p->fetch.at = ahead;
    if (p->end < p->triples) {
        EACH_ROW(r, rows,
                 EACH_VEC(c, vecs, vstore(partial + r * TRIPLE_COLS + c * LANES, sums[r][c])));
        return;
    }

    const vec panel_error = vload(extra + ERROR_ROW * width);
    int stands = 1;
    EACH_ROW(r, rows, {
        vec *y = sums[r];
        EACH_VEC(c, vecs, y[c] = vmul(y[c], vload(extra + SCALE_ROW * width + c * LANES)));
        const vec limit = vmul(vset(pixels->errors[2 * r]), panel_error);
        stands = stands && vany(vless(limit, vmul(y[0], y[0])));
    });
    if (!CFUND_IS_LIKELY(stands)) {
        real doubtful[TILE_MAX_ROWS][TRIPLE_COLS];
        EACH_ROW(r, rows, EACH_VEC(c, vecs, vstore(doubtful[r] + c * LANES, sums[r][c])));
        for (int r = 0; r < rows && first + r < p->rows; r++)
            settle_pixel(p, first + r, doubtful[r], pixels->scales[2 * r],
                         pixels->errors[2 * r] * extra[ERROR_ROW * width]);
        return;
    }
    EACH_ROW(r, rows, EACH_VEC(c, vecs, {
                 sums[r][c] =
                     vfma(sums[r][c], vset(pixels->scales[2 * r]), vload(p->bias + c * LANES));
             }));
    real *c[TILE_MAX_ROWS];
    find_rows(c, rows, p->target, p->target_rows, 0, first);
    const ptrdiff_t lanes = p->cols - (vecs - 1) * LANES;
    if (p->to_addend) add_to_tile(sums, rows, vecs, c, p->to_addend - 1, lanes);
    finish_tile(sums, rows, vecs, &p->task->fused.end, p->col, lanes);
    store_tile(sums, rows, vecs, c, lanes);
}

CFUND_INLINE void multiply_triple_tiles(triple_product *p, int vecs, int fetches) {
    const real *staged = p->staged;
    for (ptrdiff_t first = 0; first < p->rows; first += TRIPLE_ROWS, staged += p->tile_size) {
        if (vecs > 1 && p->rows - first <= 4)
            multiply_triple_tile(p, (const triple_pixels *)staged, first, 4, vecs, 0);
        else
            multiply_triple_tile(p, (const triple_pixels *)staged, first, TRIPLE_ROWS, vecs,
                                 fetches);
    }
}

CFUND_NOINLINE void multiply_triples(triple_product *p) {
    if (p->cols <= LANES)
        multiply_triple_tiles(p, 1, 0);
    else if (p->fetch.step)
        multiply_triple_tiles(p, 2, 1);
    else
        multiply_triple_tiles(p, 2, 0);
}

/* The target must be channels-last. */
static void triples_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    const conv_window w = stage_source(t, 1);
    ptrdiff_t *source_rows = CONV_SCRATCH(t, ptrdiff_t, source_list);
    ptrdiff_t *target_rows = CONV_SCRATCH(t, ptrdiff_t, target_list);
    real *staged = CONV_SCRATCH(t, real, planes);
    ptrdiff_t *taps = CONV_SCRATCH(t, ptrdiff_t, tap_list);
    list_offsets(taps, begin_phase(t, target, extent, 0).taps, w.tap);
    list_offsets(source_rows, extent, w.step);
    const ptrdiff_t pixels = list_offsets(target_rows, extent, target.stride);
    fill_last_tile(source_rows, target_rows, pixels);
    const real *addend = addend_for(t, target.data);
    triple_product job = {.task = t,
                          .to_addend = addend ? (uintptr_t)addend - (uintptr_t)target.data + 1 : 0,
                          .taps = taps,
                          .source = w.data,
                          .staged = staged,
                          .partial_sums = CONV_SCRATCH(t, real, sums),
                          .triples = count_triples(p),
                          .tile_size = triple_tile_size(p)};
    const ptrdiff_t at_once =
        round_up(ceil_div(job.triples, ceil_div(job.triples, 6 * LANES)), LANES);
    for (ptrdiff_t first = 0; first < pixels; first += job.rows) {
        job.rows = pixels - first < 2 * p->strip_pixels ? pixels - first : p->strip_pixels;
        job.source_rows = source_rows + first, job.target_rows = target_rows + first;
        stage_strip(&job, source_factors(p, t->packed));
        /* The first strip finds the weights far away, so each panel fetches the next. */
        const ptrdiff_t tiles = most(job.rows / TRIPLE_ROWS, 1);
        job.fetch.step =
            p->streams_weights && (first == 0 || p->matrix.size * sizeof(real) > L2_BYTES / 2)
                ? (uintptr_t)ceil_div(6 * sizeof(vec), tiles)
                : 0;
        for (job.col = 0; job.col < t->targets; job.col += TRIPLE_COLS) {
            const ptrdiff_t col = t->first_target + job.col;
            job.cols = least(t->targets - job.col, TRIPLE_COLS);
            job.weights = triple_panel(p, t->packed, col);
            job.bias = t->packed + p->packed_bias + col;
            job.target = target.data + job.col;
            for (job.begin = 0; job.begin < job.triples; job.begin = job.end) {
                job.end = least(job.begin + at_once, job.triples);
                job.fetch.at = (uintptr_t)job.weights + (uintptr_t)job.end * 6 * sizeof(vec);
                multiply_triples(&job);
            }
        }
    }
}

#endif
