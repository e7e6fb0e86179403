/* A block's Winograd tiles: where they are, their transformed source, and whether it is safe.
 *
 * The transform mixes all the cells of a tile. A NaN, or a value that dwarfs its neighbours, would
 * reach outputs whose window misses it. So a tile is *safe* only if its cells are finite and every
 * window in it is of about the tile's own magnitude. Other tiles take the direct sum. */
#ifndef CFUND_WINOGRAD_TILES_H
#define CFUND_WINOGRAD_TILES_H

#include "cfund/kernels/lanes.h"
#include "cfund/kernels/conv/blocks.h"
#include "cfund/kernels/conv/winograd_transforms.h"

/* The most that a tile's mean square may exceed a window's. The error, relative to the window,
 * grows with the square root of this. */
#define SAFE_ENERGY_RATIO 1024

typedef struct {
    const conv_task *task;
    conv_window window;
    winograd_tile *tiles;
    const winograd_term *terms;
    ptrdiff_t tile_count;
    /* Strides within a tile, along its two axes: of source cells, target cells and weights. */
    ptrdiff_t cell[2], target[2], weight[2];
    ptrdiff_t pitch; /* between tiles, in the transformed source */
} winograd_block;

/* Lists the terms. `tap` holds the source's stride for a tap, along each axis, or is NULL. */
static void list_terms(const conv_plan *p, const ptrdiff_t *tap, winograd_term *terms,
                       ptrdiff_t *weight_strides) {
    const conv_axis *a = p->axes;
    const int r = p->winograd.taps;
    const ptrdiff_t sign = p->transposed ? -1 : 1, first = p->transposed ? p->taps - 1 : 0;
    const ptrdiff_t weight[CONV_AXES] = {0, sign * a[2].kernel * a[3].kernel, sign * a[3].kernel,
                                         sign};
    for (int k = 0; k < 2; k++)
        weight_strides[k] = weight[p->winograd.axis[k]] * a[p->winograd.axis[k]].tap_spacing;

    ptrdiff_t t[CONV_AXES] = {0};
    for (t[1] = 0; t[1] < a[1].kernel; t[1] = next_term(&a[1], r, t[1]))
        for (t[2] = 0; t[2] < a[2].kernel; t[2] = next_term(&a[2], r, t[2]))
            for (t[3] = 0; t[3] < a[3].kernel; t[3] = next_term(&a[3], r, t[3]), terms++) {
                terms->source = tap ? t[1] * tap[1] + t[2] * tap[2] + t[3] * tap[3] : 0;
                terms->weight = first + t[1] * weight[1] + t[2] * weight[2] + t[3] * weight[3];
                for (int k = 0; k < 2; k++) {
                    const int i = p->winograd.axis[k];
                    terms->taps[k] =
                        i ? (int)least(r, ceil_div(a[i].kernel - t[i], a[i].tap_spacing)) : 1;
                }
            }
}

static winograd_block begin_winograd(const conv_task *t, conv_window w, conv_view target) {
    const conv_plan *p = t->plan;
    winograd_term *terms = CONV_SCRATCH(t, winograd_term, terms);
    winograd_block b = {.task = t,
                        .window = w,
                        .tiles = CONV_SCRATCH(t, winograd_tile, tiles),
                        .terms = terms,
                        .tile_count = 1,
                        .pitch = p->winograd.pitch};
    list_terms(p, w.tap, terms, b.weight);
    for (int k = 0; k < 2; k++) {
        const int i = p->winograd.axis[k];
        b.cell[k] = w.step[i] * p->axes[i].spacing;
        b.target[k] = target.stride[i] * p->axes[i].spacing;
    }

    /* Each axis repeats the tiles of the axes after it. */
    b.tiles[0] = (winograd_tile){0, 0, {1, 1}, 0};
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        const conv_axis *a = &p->axes[i];
        const ptrdiff_t along = tiles_along(a, t->points[i]);
        for (ptrdiff_t n = along - 1; n >= 0; n--) {
            const ptrdiff_t point = a->spacing ? n / a->spacing * a->unit + n % a->spacing : n;
            const ptrdiff_t left = a->spacing ? ceil_div(t->points[i] - point, a->spacing) : 0;
            for (ptrdiff_t j = 0; j < b.tile_count; j++) {
                winograd_tile *to = &b.tiles[n * b.tile_count + j];
                *to = b.tiles[j];
                to->source += point * w.step[i];
                to->target += point * target.stride[i];
                if (left)
                    to->outputs[i == p->winograd.axis[1]] = (int)least(left, p->winograd.outputs);
            }
        }
        b.tile_count *= along;
    }
    return b;
}

static inline int is_within_ratio(double tile_energy, double part_energy, double cell_ratio) {
    return tile_energy <= REAL_MAX && tile_energy <= part_energy * cell_ratio * SAFE_ENERGY_RATIO;
}

/* The definition of safe: compares each window's energy with the tile's. */
CFUND_NOINLINE int has_safe_windows(const winograd_block *b, const winograd_tile *at,
                                    const real *source) {
    const conv_plan *p = b->task->plan;
    const int rows = p->winograd.points / 6;
    double total = 0, windows[4][4] = {{0}};
    for (const winograd_term *term = b->terms; term < b->terms + p->winograd.terms; term++) {
        for (int i = 0; i < rows; i++) {
            double energy[6];
            for (int j = 0; j < 6; j++) {
                const real *cell = source + term->source + i * b->cell[0] + j * b->cell[1];
                vec squares = vset(0);
                for (ptrdiff_t c = 0; c < b->task->sources; c += LANES) {
                    const vec x = load_lanes(cell + c, b->task->sources - c);
                    squares = vfma(x, x, squares);
                }
                total += energy[j] = vsum(squares);
            }
            for (int x = 0; x < at->outputs[1]; x++) {
                double across = 0;
                for (int j = 0; j < term->taps[1]; j++) across += energy[x + j];
                for (int y = (int)most(i - term->taps[0] + 1, 0); y <= i && y < 4; y++)
                    windows[y][x] += across;
            }
        }
    }
    const double cell_ratio = (double)(p->winograd.points * p->winograd.terms) / (double)p->taps;
    for (int y = 0; y < at->outputs[0]; y++)
        for (int x = 0; x < at->outputs[1]; x++)
            if (!is_within_ratio(total, windows[y][x], cell_ratio)) return 0;
    return 1;
}

/* Transforms one vector of channels. Returns `energy` plus the squares at points 0, P and infinity,
 * which between them depend on every cell. */
CFUND_INLINE vec transform_vector(const real *from, const ptrdiff_t *cell, real *to,
                                  ptrdiff_t plane, vec energy, int rows, ptrdiff_t lanes) {
    const ptrdiff_t down = cell[0], across = cell[1];
    patch x;
    CFUND_UNROLL
    for (int j = 0; j < 6; j++, from += across) {
        CFUND_UNROLL
        for (int i = 0; i < rows; i++) x[6 * i + j] = load_lanes(from + i * down, lanes);
        if (rows > 1) transform_cells(x + j, 6);
    }
    CFUND_UNROLL
    for (int i = 0; i < rows; i++) {
        vec *row = x + 6 * i;
        transform_cells(row, 1);
        CFUND_UNROLL
        for (int j = 0; j < 6; j++, to += plane) store_lanes(to, row[j], lanes);
        if (i < 2 || i == 5)
            energy = vadd(energy, vfma(row[0], row[0], vfma(row[1], row[1], vmul(row[5], row[5]))));
    }
    return energy;
}

/* A quick test clears most tiles. Along an axis, each window of three or more taps holds cell 2 or
 * the cell where the last window starts. If those *witnesses* are large enough, all windows are. */
CFUND_INLINE void transform_tile(const winograd_block *b, winograd_tile *at, const real *source,
                                 real *to, int rows) {
    const conv_plan *p = b->task->plan;
    const ptrdiff_t channels = b->task->sources, plane = p->winograd.plane;
    const ptrdiff_t cell[2] = {b->cell[0], b->cell[1]};
    const int witnesses = rows > 1 ? 4 : 2;
    ptrdiff_t witness_at[4];
    vec energy = vset(0), witness[4];
    CFUND_UNROLL
    for (int k = 0; k < witnesses; k++) {
        witness_at[k] = least(at->outputs[0] - 1, 2 + k / 2) * cell[0] +
                        least(at->outputs[1] - 1, 2 + k % 2) * cell[1];
        witness[k] = vset(0);
    }

    for (const winograd_term *term = b->terms, *end = term + p->winograd.terms; term < end;
         term++, to += channels) {
        const real *from = source + term->source;
        const int testifies = term->taps[1] >= 3 && (rows == 1 || term->taps[0] >= 3);
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            const ptrdiff_t lanes = channels - c;
            if (lanes >= LANES)
                energy = transform_vector(from + c, cell, to + c, plane, energy, rows, LANES);
            else
                energy = transform_vector(from + c, cell, to + c, plane, energy, rows, lanes);
            if (!testifies) continue;
            CFUND_UNROLL
            for (int k = 0; k < witnesses; k++) {
                const vec x = load_lanes(from + c + witness_at[k], lanes);
                witness[k] = vfma(x, x, witness[k]);
            }
        }
    }

    real weakest = vsum(witness[0]);
    CFUND_UNROLL
    for (int k = 1; k < witnesses; k++) {
        const real other = vsum(witness[k]);
        weakest = other < weakest ? other : weakest;
    }
    /* Along an axis those three points hold 26 times a cell's energy, for noise. A quarter of that
     * leaves room for the cells that they weigh least. */
    const double gain = rows > 1 ? 26 * 26 / 16 : 26 / 4;
    at->is_safe = is_within_ratio(vsum(energy), weakest, gain) || has_safe_windows(b, at, source);
}

/* Fills planes[point][tile][term, channel] for `count` tiles of one group, and tests each. */
CFUND_NOINLINE void transform_source(const winograd_block *b, winograd_tile *tiles, ptrdiff_t count,
                                     const real *source, real *planes) {
    const int two_axes = b->task->plan->winograd.points > WINOGRAD_POINTS;
    for (winograd_tile *at = tiles; at < tiles + count; at++, planes += b->pitch) {
        if (two_axes)
            transform_tile(b, at, source + at->source, planes, 6);
        else
            transform_tile(b, at, source + at->source, planes, 1);
    }
}

/* How many of the `left` tiles go in the next round. The last takes in a small remainder. */
static inline ptrdiff_t tiles_in_round(const conv_plan *p, ptrdiff_t left) {
    return left <= p->winograd.most_tiles ? left : p->winograd.tiles_at_once;
}

#endif
