/* A block's Winograd tiles: where they are, their transformed source, and whether it is safe.
 *
 * The transform mixes all the cells of a tile. A NaN, or a value that dwarfs its neighbours, would
 * reach outputs whose window misses it. So a tile is *safe* only if its cells are finite and every
 * window in it is of about the tile's own magnitude. Other tiles take the direct sum.
 *
 * The *energy* of some values is the sum of their squares. */
#ifndef CFUND_WINOGRAD_TILES_H
#define CFUND_WINOGRAD_TILES_H

#include <string.h>

#include "cfund/kernels/lanes.h"
#include "cfund/kernels/conv/phases.h"
#include "cfund/kernels/conv/winograd_transforms.h"

/* The most that a tile's mean square may exceed a window's. The error, relative to the window,
 * grows with the square root of this. */
#define SAFE_ENERGY_RATIO 1024

typedef struct {
    winograd_term *terms;
    ptrdiff_t count;
    ptrdiff_t weight[2]; /* between a term's taps along the two axes, in the caller's weights */
} term_list;

/* One phase of a block. */
typedef struct {
    const conv_task *task;
    term_list list;
    const winograd_run *runs;
    winograd_tile *tiles;
    ptrdiff_t run_count, tile_count;
    ptrdiff_t cell[2], target[2]; /* strides within a tile, along its two axes */
    double cell_ratio;            /* cells of a tile, over those of a window */
    ptrdiff_t kept;               /* tiles that have not been found unsafe; they come first */
    ptrdiff_t fallen;             /* entries in the scratch list of that name */
    ptrdiff_t depths[WINOGRAD_POINTS * WINOGRAD_POINTS]; /* of each point's product */

    /* Tiles are read from the caller's source if this is set, and else from the staged copy. */
    const real *zeros;
    ptrdiff_t cells[WINOGRAD_POINTS * WINOGRAD_POINTS]; /* bytes from a tile's first cell */
    lookahead *outputs; /* or NULL; its step is for one point of a register tile */
} winograd_block;

/* Cell k of a tile is at corner + cells[k]. These are plain numbers since, at the border, some
 * lead to zeros elsewhere. */
typedef struct {
    uintptr_t corner;
    const ptrdiff_t *cells;
} tile_source;

CFUND_INLINE const real *cell_of(tile_source tile, ptrdiff_t k) {
    return (const real *)(tile.corner + (uintptr_t)tile.cells[k]);
}

CFUND_INLINE tile_source moved_by(tile_source tile, ptrdiff_t elements) {
    tile.corner += (uintptr_t)elements * sizeof(real);
    CFUND_OPAQUE(tile.corner);
    return tile;
}

/* `tap` holds the source's stride for a tap along each axis, or is NULL. */
static term_list list_terms(const conv_task *task, const block_phase *phase, const ptrdiff_t *tap) {
    const conv_plan *p = task->plan;
    const conv_axis *a = p->axes;
    const int r = p->winograd.taps;
    const ptrdiff_t *taps = phase->taps,
                    kernel[CONV_AXES] = {0, a[2].kernel * a[3].kernel, a[3].kernel, 1};
    term_list list = {CONV_SCRATCH(task, winograd_term, terms), 0, {0}};
    ptrdiff_t t[CONV_AXES] = {0};
    for (t[1] = 0; t[1] < taps[1]; t[1] = next_term(&a[1], r, t[1]))
        for (t[2] = 0; t[2] < taps[2]; t[2] = next_term(&a[2], r, t[2]))
            for (t[3] = 0; t[3] < taps[3]; t[3] = next_term(&a[3], r, t[3])) {
                winograd_term term = {0, 0, {1, 1}};
                for (int i = 1; i < CONV_AXES; i++) {
                    term.source += tap ? t[i] * tap[i] : 0;
                    term.weight += (phase->first_weight[i] + t[i] * a[i].weight_step) * kernel[i];
                    if (!a[i].spacing) continue;
                    const int k = i == p->winograd.axis[1];
                    term.taps[k] = (int)least(r, ceil_div(taps[i] - t[i], a[i].tap_spacing));
                    list.weight[k] = a[i].tap_spacing * a[i].weight_step * kernel[i];
                }
                list.terms[list.count++] = term;
            }
    return list;
}

/* The phases' packed weights lie in the order of the taps' remainders, which does not depend on the
 * padding. */
static ptrdiff_t phase_place(const conv_plan *p, const block_phase *phase) {
    ptrdiff_t index = 0;
    for (int i = 1; i < CONV_AXES; i++)
        index = index * p->axes[i].period + phase->first_weight[i] % p->axes[i].period;
    return index;
}

/* Where a phase's transformed weights start in their matrix. */
static ptrdiff_t first_plane(const conv_plan *p, const block_phase *phase) {
    return phase_place(p, phase) * p->winograd.points * p->winograd.weight_plane;
}

/* Where the matrix has, for each term and source channel, the greatest energy of its taps among
 * the panel that starts at column `col`. */
static ptrdiff_t panel_energies(const conv_plan *p, const block_phase *phase, ptrdiff_t col) {
    return p->winograd.weight_energies +
           (col / PANEL * p->phases + phase_place(p, phase)) * p->winograd.energy_pitch;
}

/* A tile's energy in each term and source channel. */
static inline real *tile_energies(const winograd_block *b, ptrdiff_t index) {
    return CONV_SCRATCH(b->task, real, energies) + index * b->task->plan->winograd.energy_pitch;
}

/* Squares of tiny values are flushed to zero. With this added, an energy is still an upper bound.
 */
#define LOST_ENERGY (WINOGRAD_POINTS * WINOGRAD_POINTS * REAL_MIN)

/* Joins terms whose channels adjoin in memory, so that few channels still fill a vector. */
static void list_runs(winograd_block *b, winograd_run *runs) {
    const conv_plan *p = b->task->plan;
    const ptrdiff_t channels = b->task->sources;
    const int enough = (int)least(p->winograd.taps, 3); /* taps, to hold the witnesses */
    ptrdiff_t count = 0, taps = 0;
    for (const winograd_term *term = b->list.terms; term < b->list.terms + b->list.count; term++) {
        if (count == 0 || runs[count - 1].source + runs[count - 1].length != term->source)
            runs[count++] = (winograd_run){term->source, 0, 0};
        winograd_run *run = &runs[count - 1];
        if (run->witnesses == run->length && term->taps[1] >= enough &&
            (term->taps[0] >= enough || !p->winograd.axis[0]))
            run->witnesses += channels;
        run->length += channels;
        taps += term->taps[0] * term->taps[1];
    }
    b->runs = runs;
    b->run_count = count;
    b->cell_ratio = (double)(p->winograd.points * b->list.count) / (double)taps;
}

/* Which of a tile's six cells along an axis lie in the padding, given the first one's index. */
static unsigned char padding_bits(const conv_axis *a, ptrdiff_t first) {
    const ptrdiff_t step = a->step * a->spacing;
    unsigned bits = 0;
    for (int i = 0; i < WINOGRAD_POINTS && (first < 0 || first + 5 * step >= a->source); i++)
        bits |= (unsigned)(first + i * step < 0 || first + i * step >= a->source) << i;
    return (unsigned char)bits;
}

/* Each axis repeats the tiles of the axes after it. */
static void list_tiles(winograd_block *b, const conv_window *w, const block_phase *phase) {
    const conv_task *t = b->task;
    const conv_plan *p = t->plan;
    const conv_view from = task_source(t);
    winograd_tile *tiles = b->tiles;
    ptrdiff_t count = 1;
    tiles[0] = (winograd_tile){.outputs = {1, 1}};
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        const conv_axis *a = &p->axes[i];
        const ptrdiff_t along = tiles_along(a, phase->points[i]);
        const int k = i == p->winograd.axis[1];
        for (ptrdiff_t n = along - 1; n >= 0; n--) {
            const ptrdiff_t point =
                a->spacing > 1 ? n / a->spacing * a->unit + n % a->spacing : n * a->unit;
            const ptrdiff_t cell = (t->first[i] + point) * a->step + a->low;
            const ptrdiff_t source = point * w->step[i], target = point * phase->target.stride[i];
            const ptrdiff_t unstaged = b->zeros ? cell * from.stride[i] : 0;
            const ptrdiff_t left = least(phase->points[i] - point, a->unit);
            const unsigned char padding = b->zeros && a->spacing ? padding_bits(a, cell) : 0;
            const int outputs = (int)(a->spacing > 1 ? ceil_div(left, a->spacing) : left);
            if (n == 0 && unstaged == 0 && !a->spacing) break;
            winograd_tile *to = tiles + n * count;
            for (ptrdiff_t j = 0; j < count; j++) {
                to[j].source = tiles[j].source + source;
                to[j].target = tiles[j].target + target;
                to[j].unstaged = tiles[j].unstaged + unstaged;
                to[j].outputs[!k] = tiles[j].outputs[!k], to[j].padding[!k] = tiles[j].padding[!k];
                to[j].outputs[k] = a->spacing ? (unsigned char)outputs : tiles[j].outputs[k];
                to[j].padding[k] = a->spacing ? padding : tiles[j].padding[k];
            }
        }
        count *= along;
    }
    b->tile_count = count;
}

/* How many terms count at a point. At infinity a term's weight is its last tap, and the last terms
 * may be short of that. */
static inline ptrdiff_t terms_at(const winograd_block *b, int point) {
    const int r = b->task->plan->winograd.taps;
    ptrdiff_t count = b->list.count;
    for (; count > 0; count--) {
        const int *taps = b->list.terms[count - 1].taps;
        if ((point / 6 < 5 || taps[0] == r) && (point % 6 < 5 || taps[1] == r)) break;
    }
    return count;
}

/* `w` is the staged source. With `zeros`, a pixel of those, it need not have been filled. */
static winograd_block begin_winograd(const conv_task *t, const conv_window *w,
                                     const block_phase *phase, const real *zeros) {
    const conv_plan *p = t->plan;
    winograd_block b = {.task = t,
                        .list = list_terms(t, phase, w->tap),
                        .tiles = CONV_SCRATCH(t, winograd_tile, tiles),
                        .zeros = zeros};
    list_runs(&b, CONV_SCRATCH(t, winograd_run, runs));
    ptrdiff_t cell_bytes[2];
    for (int k = 0; k < 2; k++) {
        const int i = p->winograd.axis[k];
        const conv_axis *a = &p->axes[i];
        b.cell[k] = w->step[i] * a->spacing;
        b.target[k] = phase->target.stride[i] * a->spacing;
        cell_bytes[k] = (zeros ? task_source(t).stride[i] * a->step * a->spacing : b.cell[k]) *
                        (ptrdiff_t)sizeof(real);
    }
    for (int i = 0; i < WINOGRAD_POINTS; i++)
        for (int j = 0; j < WINOGRAD_POINTS; j++)
            b.cells[6 * i + j] = i * cell_bytes[0] + j * cell_bytes[1];
    for (int point = 0; point < p->winograd.points; point++)
        b.depths[point] = terms_at(&b, point) * t->sources;
    list_tiles(&b, w, phase);
    return b;
}

/* `border` has room for the cells of a tile that meets the padding. */
CFUND_INLINE tile_source find_cells(const winograd_block *b, const winograd_tile *at,
                                    const real *source, ptrdiff_t *border, int rows) {
    const tile_source tile =
        moved_by((tile_source){(uintptr_t)source, b->cells}, b->zeros ? at->unstaged : at->source);
    const unsigned down = at->padding[0], across = at->padding[1];
    if (!(down | across)) return tile;
    const ptrdiff_t zeros = (ptrdiff_t)((uintptr_t)b->zeros - tile.corner);
    memcpy(border, b->cells, (size_t)rows * 6 * sizeof *border);
    for (int n = 0; n < 6; n++) {
        if (down >> n & 1) {
            EACH_ROW(j, 6, border[6 * n + j] = zeros);
        }
        if (across >> n & 1) {
            EACH_ROW(i, rows, border[6 * i + n] = zeros);
        }
    }
    return (tile_source){tile.corner, border};
}

static inline int is_within_ratio(const winograd_block *b, double tile_energy, double part_energy) {
    return tile_energy <= part_energy * b->cell_ratio * SAFE_ENERGY_RATIO;
}

/* Adds one term's cells to the energies of the tile's m by m windows. */
CFUND_INLINE void add_window_energies(const winograd_block *b, const winograd_term *term,
                                      tile_source tile, vec *windows, int rows, int m) {
    const ptrdiff_t channels = b->task->sources;
    const int r = WINOGRAD_POINTS + 1 - m;
    CFUND_UNROLL
    for (int i = 0; i < rows; i++) {
        vec cells[6] = {vset(0), vset(0), vset(0), vset(0), vset(0), vset(0)};
        for (ptrdiff_t c = 0; c < channels; c += LANES) {
            CFUND_UNROLL
            for (int j = 0; j < 6; j++) {
                const vec x = load_lanes(cell_of(tile, 6 * i + j) + term->source + c, channels - c);
                cells[j] = vfma(x, x, cells[j]);
            }
        }
        CFUND_UNROLL
        for (int x = 0; x < m; x++) {
            vec across = cells[x];
            CFUND_UNROLL
            for (int j = 1; j < r; j++)
                if (j < term->taps[1]) across = vadd(across, cells[x + j]);
            CFUND_UNROLL
            for (int y = 0; y < m; y++)
                if (y <= i && i - y < r && i - y < term->taps[0])
                    windows[y * m + x] = vadd(windows[y * m + x], across);
        }
    }
}

CFUND_INLINE void compare_windows(const winograd_block *b, const winograd_tile *at,
                                  tile_source tile, double energy, int *is_safe, int rows, int m) {
    vec windows[5 * 5];
    CFUND_UNROLL
    for (int k = 0; k < patch_size(rows, m); k++) windows[k] = vset(0);
    for (const winograd_term *term = b->list.terms; term < b->list.terms + b->list.count; term++)
        add_window_energies(b, term, tile, windows, rows, m);
    for (int y = 0; y < at->outputs[0] && *is_safe; y++)
        for (int x = 0; x < at->outputs[1]; x++)
            *is_safe &= is_within_ratio(b, energy, vsum(windows[y * m + x]));
}

/* The definition of safe: compares each window's energy with the tile's. */
CFUND_NOINLINE int has_safe_windows(const winograd_block *b, const winograd_tile *at,
                                    tile_source tile, double energy) {
    const conv_plan *p = b->task->plan;
    int is_safe = 1;
    WITH_CONSTANT_SIZES(p, p->winograd.outputs, compare_windows, b, at, tile, energy, &is_safe);
    return is_safe;
}

CFUND_INLINE void transform_row(real *to, ptrdiff_t plane, const vec *x) {
    vec points[6];
    transform_half(points, 1, x, 0);
    transform_half(points + 3, 1, x, 1);
    CFUND_OPAQUE(to);
    EACH_ROW(j, 6, vstore(to + j * plane, points[j]));
}

/* Transforms one vector of channels. Stores the energy of each, and returns it. With two axes, it
 * makes three rows of points at a time, since all six would not fit the registers.
 * It reads and writes whole vectors, though only `lanes` count. */
CFUND_INLINE vec transform_vector(tile_source from, real *to, ptrdiff_t plane, real *energies,
                                  int rows, ptrdiff_t lanes) {
    vec squares[2] = {vset(0), vset(0)}, x[3 * 6];
    const int halves = rows > 1 ? 2 : 1, height = rows / halves;
    EACH_ROW(half, halves, {
        CFUND_OPAQUE(from.cells);
        EACH_ROW(j, 6, {
            vec column[6];
            EACH_ROW(i, rows, {
                column[i] = rows > 1 && i == 5 - 5 * half
                                ? vset(0)
                                : vload(cell_of(from, 6 * i + j));
                if (i / 3 == half) squares[j % 2] = vfma(column[i], column[i], squares[j % 2]);
            });
            if (rows > 1)
                transform_half(x + j, 6, column, half);
            else
                x[j] = column[0];
        });
        EACH_ROW(i, height, transform_row(to + 6 * (3 * half + i) * plane, plane, x + 6 * i));
    });
    const vec energy = keep_lanes(vadd(squares[0], squares[1]), lanes, 0);
    vstore(energies, vadd(energy, vset(LOST_ENERGY)));
    return energy;
}

/* A quick test clears most tiles. Along an axis, every window holds one of a few *witness* cells:
 * the last of window 0, of the first window that misses that, and so on. If each witness is large
 * enough in one lane, then so is each window. */
CFUND_INLINE int has_witnesses(const winograd_block *b, const winograd_tile *at, tile_source tile,
                               real energy, int rows, int r) {
    const int across = r == 2 ? 3 : r == 3 ? 2 : 1, count = rows > 1 ? across * across : across;
    const real *witnesses[9];
    vec squares[9];
    CFUND_UNROLL
    for (int k = 0; k < count; k++) {
        witnesses[k] = cell_of(tile, 6 * least(at->outputs[0] - 1, (k / across + 1) * r - 1) +
                                         least(at->outputs[1] - 1, (k % across + 1) * r - 1));
        squares[k] = vset(0);
    }
    for (const winograd_run *run = b->runs; run < b->runs + b->run_count; run++) {
        for (ptrdiff_t c = 0; c < run->witnesses; c += LANES) {
            CFUND_UNROLL
            for (int k = 0; k < count; k++) {
                const vec x = load_lanes(witnesses[k] + run->source + c, run->witnesses - c);
                squares[k] = vfma(x, x, squares[k]);
            }
        }
    }
    const vec ratio = vset((real)(b->cell_ratio * SAFE_ENERGY_RATIO));
    int are_large = 1;
    CFUND_UNROLL
    for (int k = 0; k < count; k++) are_large &= vany(vless(vset(energy), vmul(ratio, squares[k])));
    return are_large;
}

/* Transforms one tile, and returns whether it is safe. */
CFUND_INLINE int transform_tile(const winograd_block *b, ptrdiff_t index, const real *source,
                                real *to, int rows) {
    const conv_plan *p = b->task->plan;
    winograd_tile *at = &b->tiles[index];
    const ptrdiff_t plane = p->winograd.plane;
    ptrdiff_t border[WINOGRAD_POINTS * WINOGRAD_POINTS];
    const tile_source tile = find_cells(b, at, source, border, rows);
    real *energies = tile_energies(b, index);
    vec squares = vset(0);
    for (const winograd_run *run = b->runs, *end = run + b->run_count; run < end; run++) {
        const ptrdiff_t length = run->length;
        for (ptrdiff_t c = 0; c < length; c += LANES)
            squares = vadd(squares, transform_vector(moved_by(tile, run->source + c), to + c, plane,
                                                     energies + c, rows, length - c));
        to += length, energies += length;
    }
    const real energy = vsum(squares);
    at->energy = energy + LOST_ENERGY * (double)b->task->sources;
    if (!(energy <= REAL_MAX)) return 0;
    const int is_clear = p->winograd.taps == 2   ? has_witnesses(b, at, tile, energy, rows, 2)
                         : p->winograd.taps == 3 ? has_witnesses(b, at, tile, energy, rows, 3)
                                                 : has_witnesses(b, at, tile, energy, rows, 4);
    return is_clear || energy == 0 || has_safe_windows(b, at, tile, energy);
}

/* How many of the `left` tiles go in the next round. The last takes in a small remainder. */
static inline ptrdiff_t tiles_in_round(const conv_plan *p, ptrdiff_t left) {
    return left <= p->winograd.most_tiles ? left : p->winograd.tiles_at_once;
}

/* Fills planes[tile][point][term, channel] for a round of safe tiles of one group, from tile
 * `first` on, and returns how many it has. Each unsafe one that it meets goes behind the kept ones.
 */
CFUND_NOINLINE ptrdiff_t transform_source(winograd_block *b, ptrdiff_t first, const real *source,
                                          real *planes) {
    const conv_plan *p = b->task->plan;
    const ptrdiff_t end = first + tiles_in_round(p, b->kept - first);
    ptrdiff_t i = first;
    while (i < least(end, b->kept)) {
        if (p->winograd.points > WINOGRAD_POINTS ? transform_tile(b, i, source, planes, 6)
                                                 : transform_tile(b, i, source, planes, 1)) {
            i++, planes += p->winograd.pitch;
        } else {
            const winograd_tile unsafe = b->tiles[i];
            b->tiles[i] = b->tiles[--b->kept];
            b->tiles[b->kept] = unsafe;
        }
    }
    return i - first;
}

#endif
