/* A block's Winograd tiles: where they are, and their terms.
 *
 * The *energy* of some values is the sum of their squares. */
#ifndef CFUND_WINOGRAD_TILES_H
#define CFUND_WINOGRAD_TILES_H

#include "cfund/kernels/lanes.h"
#include "cfund/kernels/conv/phases.h"
#include "cfund/kernels/conv/winograd_transforms.h"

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

#endif
