/* How a map walks its axes: their order, the tile, and the strips. */
#ifndef CFUND_MAP_LAYOUT_H
#define CFUND_MAP_LAYOUT_H

#include "cfund/api/map.h"

/* A strip's tiles: enough to pay for what comes before them, and few enough to add up in turn. */
#define SHORTEST_STRIP 4
#define LONGEST_STRIP 64

static ptrdiff_t magnitude(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

static void exchange(ptrdiff_t *values, int a, int b) {
    const ptrdiff_t value = values[a];
    values[a] = values[b];
    values[b] = value;
}

static void swap_axes(map_pass *pass, int a, int b) {
    exchange(pass->shape, a, b);
    for (int i = 0; i < pass->operand_count; i++) exchange(pass->operands[i].strides, a, b);
}

/* Whether most operands move faster along axis a than along b. The last to care breaks a tie. */
static int is_faster(const map_pass *pass, int a, int b) {
    if (pass->shape[a] == 1 || pass->shape[b] == 1) return pass->shape[a] > 1;
    int votes = 0, vote = 0;
    for (int i = 0; i < pass->operand_count; i++) {
        const ptrdiff_t *strides = pass->operands[i].strides;
        if (strides[a] && strides[b])
            votes += vote = magnitude(strides[a]) < magnitude(strides[b]) ? 1 : -1;
    }
    return (votes ? votes : vote) > 0;
}

static int continues(const map_pass *pass, int outer, int inner) {
    for (int i = 0; i < pass->operand_count; i++) {
        const ptrdiff_t *strides = pass->operands[i].strides;
        if (strides[outer] != strides[inner] * pass->shape[inner]) return 0;
    }
    return 1;
}

/* Sorts the axes, joins those that continue each other, and leaves those of one cell last. */
static void order_axes(map_pass *pass) {
    for (int axis = 1; axis < CFUND_MAP_MAX_RANK; axis++)
        for (int i = axis; i > 0 && is_faster(pass, i, i - 1); i--) swap_axes(pass, i, i - 1);
    for (int kept = 0, axis = 1; axis < CFUND_MAP_MAX_RANK && pass->shape[axis] > 1; axis++) {
        if (continues(pass, axis, kept)) {
            pass->shape[kept] *= pass->shape[axis];
            pass->shape[axis] = 1;
            for (int i = 0; i < pass->operand_count; i++) pass->operands[i].strides[axis] = 0;
        } else if (++kept < axis) {
            swap_axes(pass, kept, axis);
        }
    }
}

/* If an operand is contiguous along another axis than the first, makes that the second. */
static int bring_forward_transposed(map_pass *pass) {
    for (int i = 0; i < pass->operand_count; i++) {
        const ptrdiff_t *strides = pass->operands[i].strides;
        for (int axis = 1; axis < CFUND_MAP_MAX_RANK && magnitude(strides[0]) > 1; axis++) {
            if (strides[axis] != 1) continue;
            for (; axis > 1; axis--) swap_axes(pass, axis, axis - 1);
            return 1;
        }
    }
    return 0;
}

/* The length of even pieces of at most `limit`: a multiple of `unit`, if that fits. */
static ptrdiff_t even_piece(ptrdiff_t length, ptrdiff_t limit, ptrdiff_t unit) {
    if (length <= limit) return length;
    if (limit < unit) unit = 1;
    return round_up(ceil_div(length, ceil_div(length, limit / unit * unit)), unit);
}

/* A transposed operand needs a tile that is wide both ways, so that it moves whole cache lines. */
static void choose_tile(map_pass *pass, ptrdiff_t elements, int transposes) {
    ptrdiff_t size = 1;
    int is_cut = 0;
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++) {
        ptrdiff_t limit = axis < TILE_AXES && !is_cut ? elements / size : 1, unit = WHOLE_VECTORS;
        if (transposes && axis == 0)
            limit = most(limit / least(pass->shape[1], most(elements / 64, WHOLE_VECTORS)), 2);
        while (!(transposes && axis == 1) && unit > 1 && unit / 2 * size % WHOLE_VECTORS == 0)
            unit /= 2;
        size *= pass->tile[axis] = even_piece(pass->shape[axis], limit, unit);
        is_cut |= pass->tile[axis] < pass->shape[axis] && !(transposes && axis == 0);
    }
    pass->temporary_size = round_up(size, WHOLE_VECTORS);
}

static ptrdiff_t tiles_along(const map_pass *pass, int axis) {
    return ceil_div(pass->shape[axis], pass->tile[axis]);
}

/* Strips should be long, and run where operands stand still: above all, the outputs that sum. */
static int choose_direction(const map_pass *pass, int inputs) {
    int first = TILE_AXES - 1, best_score = 0;
    while (first > 0 && pass->tile[first] == 1) first--;
    int best = first;
    for (int axis = first; axis < CFUND_MAP_MAX_RANK; axis++) {
        const int tiles = (int)least(tiles_along(pass, axis), 8);
        int bonus = 0;
        for (int i = 0; i < pass->operand_count; i++)
            if (pass->operands[i].strides[axis] == 0) bonus = i < inputs ? tiles / 2 : 12;
        if (tiles > 1 && tiles + bonus > best_score) best = axis, best_score = tiles + bonus;
    }
    return best;
}

/* Cuts the shape into about four strips for each of `workers`, and as many for each. */
static void choose_strips(map_pass *pass, int workers) {
    const ptrdiff_t along = tiles_along(pass, pass->along);
    ptrdiff_t lines = 1;
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++)
        if (axis != pass->along) lines *= tiles_along(pass, axis);
    const ptrdiff_t share =
        workers > 1 ? most(lines * along / (4 * workers), SHORTEST_STRIP) : along;
    const ptrdiff_t pieces = ceil_div(along, least(share, LONGEST_STRIP));
    const ptrdiff_t even = lines < workers ? round_up(pieces, ceil_div(workers, lines)) : pieces;
    const ptrdiff_t length = most(ceil_div(along, even), 2);
    pass->tasks = 1;
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++) {
        const ptrdiff_t extent = pass->tile[axis] * (axis == pass->along ? length : 1);
        pass->strip[axis] = least(extent, pass->shape[axis]);
        pass->tasks *= pass->strips[axis] = ceil_div(pass->shape[axis], pass->strip[axis]);
        for (int i = 0; i < pass->operand_count; i++)
            pass->operands[i].strip_strides[axis] =
                pass->operands[i].strides[axis] * pass->strip[axis];
    }
}

/* Whether every tile of the operand is one run, in the order of a temporary. */
static int is_flat(const map_pass *pass, const map_operand *operand) {
    ptrdiff_t size = 1;
    for (int axis = 0, is_cut = 0; axis < TILE_AXES; size *= pass->tile[axis++]) {
        if (pass->tile[axis] > 1 && (is_cut || operand->strides[axis] != size)) return 0;
        is_cut |= pass->tile[axis] < pass->shape[axis];
    }
    return 1;
}

/* Whether a step can take the operand where it lies: flat, or in rows that fill their vectors. */
static int is_in_rows(const map_pass *pass, const map_operand *operand) {
    const ptrdiff_t cols = pass->tile[0];
    const int fills = cols % WHOLE_VECTORS == 0 || cols >= 4 * WHOLE_VECTORS;
    return is_flat(pass, operand) ||
           (fills && pass->tile[2] == 1 && operand->strides[0] == 1 && operand->strides[1] != 0);
}

static int is_summed(const map_pass *pass, const map_operand *output) {
    for (int axis = 0; axis < CFUND_MAP_MAX_RANK; axis++)
        if (pass->shape[axis] > 1 && output->strides[axis] == 0) return 1;
    return 0;
}

#endif
