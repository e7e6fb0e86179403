/* The transform of a tile's source, and whether it is safe.
 *
 * The transform mixes all the cells of a tile. A NaN, or a value that dwarfs its neighbours, would
 * reach outputs whose window misses it. So a tile is *safe* only if its cells are finite and every
 * window in it is of about the tile's own magnitude. Other tiles take the direct sum. */
#ifndef CFUND_WINOGRAD_SOURCE_H
#define CFUND_WINOGRAD_SOURCE_H

#include <string.h>

#include "cfund/kernels/conv/winograd_tiles.h"

/* The most that a tile's mean square may exceed a window's. The error, relative to the window,
 * grows with the square root of this. */
#define SAFE_ENERGY_RATIO 1024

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
                column[i] =
                    rows > 1 && i == 5 - 5 * half ? vset(0) : vload(cell_of(from, 6 * i + j));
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

/* A large source that is read in place comes from memory, in more runs than the CPU foresees. So
 * this fetches those cells of a later tile that its neighbours above and to the left do not share.
 */
#define FETCHED_TILE 3
CFUND_INLINE void fetch_tile(const winograd_block *b, const winograd_tile *at, const real *source,
                             int rows) {
    const int height = rows > 1 ? 4 : 1, first = 6 * (rows - height) + 2;
    const tile_source tile = {(uintptr_t)source, b->cells + first};
    for (ptrdiff_t c = 0; c < b->task->sources; c += LINE_BYTES / sizeof(real)) {
        const tile_source line = moved_by(tile, at->unstaged + c);
        EACH_ROW(i, height, EACH_ROW(j, 4, cfund_prefetch_far(cell_of(line, 6 * i + j))));
    }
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
    if (b->zeros && p->streams_source && index + FETCHED_TILE < b->kept)
        fetch_tile(b, at + FETCHED_TILE, source, rows);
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
