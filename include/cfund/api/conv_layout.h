/* What follows from a plan's block and slice sizes: task counts, strides and memory. */
#ifndef CFUND_CONV_LAYOUT_H
#define CFUND_CONV_LAYOUT_H

#include "cfund/api/conv.h"

static ptrdiff_t item_bytes(const conv_plan *p) { return dtype_bytes(p->shape.dtype); }
static ptrdiff_t panel_cols(const conv_plan *p) {
    return p->kernels->lanes * p->kernels->panel_vecs;
}
/* The two algorithms that share one order of sums. */
static int sums_directly(const conv_plan *p) {
    return (p->algorithm == CONV_DIRECT && !p->in_bfloat16) || p->algorithm == CONV_PLANAR;
}
static int is_gradient(const conv_plan *p) { return p->pass == CFUND_CONV_WEIGHT_GRADIENT; }

/* Of one packed weight, or of one sum of a weight gradient. */
static ptrdiff_t weight_bytes(const conv_plan *p) { return item_bytes(p) * packed_rows(p, 2) / 2; }

/* The stride between pixels of this many channels. Less than half a vector is not padded. */
static ptrdiff_t pixel_pitch(const conv_plan *p, ptrdiff_t channels) {
    const ptrdiff_t lanes = p->kernels->lanes;
    if (2 * channels < lanes) return channels;
    return channels * item_bytes(p) < 256 ? round_up(channels, lanes)
                                          : spread(channels, p->shape.dtype);
}

static ptrdiff_t block_points(const conv_plan *p) {
    ptrdiff_t points = 1;
    for (int i = 0; i < CONV_AXES; i++) points = capped_product(points, p->axes[i].block);
    return points;
}

static ptrdiff_t block_tiles(const conv_plan *p) {
    ptrdiff_t tiles = 1;
    for (int i = 0; i < CONV_AXES; i++) tiles *= tiles_along(&p->axes[i], p->axes[i].block);
    return tiles;
}

/* Staged cells of one channel. */
static ptrdiff_t block_cells(const conv_plan *p) {
    ptrdiff_t cells = 1;
    for (const conv_axis *a = p->axes; a < p->axes + CONV_AXES; a++)
        cells = capped_product(capped_product(cells, a->cells), a->run_per_tap ? a->kernel : 1);
    return cells;
}

/* The planar algorithm computes every staged position from the block's first point to its last. */
static ptrdiff_t planar_span(const conv_plan *p) {
    ptrdiff_t span = 1;
    for (const conv_axis *a = p->axes; a < p->axes + CONV_AXES; a++)
        span += capped_product(a->block - 1, a->cell_stride);
    return span;
}

static void count_tasks(conv_plan *p) {
    p->blocks = 1;
    for (int i = 0; i < CONV_AXES; i++) p->blocks *= ceil_div(p->axes[i].grid, p->axes[i].block);
    p->slices = ceil_div(p->groups, p->slice_groups) * ceil_div(p->sources, p->slice_sources) *
                ceil_div(p->targets, p->slice_targets);
}

static void lay_out_block(conv_plan *p) {
    const int planar = is_planar(p);
    const ptrdiff_t channels = p->slice_groups * p->slice_sources;
    ptrdiff_t size = p->planar_source ? 1 : pixel_pitch(p, channels);
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        conv_axis *a = &p->axes[i];
        const ptrdiff_t span =
            capped_product(round_up(a->block, a->unit) - 1, a->step) + a->reach + 1;
        /* Picking single cells out of a channels-first row is about four times as slow. */
        const ptrdiff_t penalty = i == CONV_WIDTH_AXIS && a->step > 1 ? 4 : 1;
        const int is_smaller = capped_product(a->block, a->kernel) * penalty < span;
        a->run_per_tap =
            a->period == 1 && !a->spacing &&
            (is_smaller || (planar && a->step > 1) || (p->dense_rows && i == CONV_WIDTH_AXIS));
        a->cells = a->run_per_tap ? a->block : span;
        if (skips_padding(p)) a->run_per_tap = 0, a->cells = least(span, most(a->source, 1));
        a->cell_stride = size;
        size = capped_product(size, a->cells);
    }
    for (int i = CONV_AXES - 1; i >= 0; i--) {
        p->axes[i].run_stride = size;
        if (p->axes[i].run_per_tap) size = capped_product(size, p->axes[i].kernel);
    }
    p->channel_stride = p->planar_source ? spread(size, p->shape.dtype) : 1;
    p->staged_size = p->planar_source ? capped_product(p->channel_stride, channels) : size;
    const ptrdiff_t width = p->axes[CONV_WIDTH_AXIS].block;
    const ptrdiff_t plane =
        p->algorithm == CONV_SHIFT_ADD
            ? capped_product(block_points(p) / width, round_up(width, p->kernels->lanes))
            : planar_span(p);
    p->target_pitch =
        planar ? spread(plane, p->shape.dtype) : pixel_pitch(p, p->slice_groups * p->slice_targets);
    if (p->algorithm == CONV_TAPWISE && is_gradient(p)) p->target_pitch = panel_cols(p);
    count_tasks(p);
}

/* Elements in the staged target. */
static ptrdiff_t target_size(const conv_plan *p) {
    return capped_product(p->target_pitch, is_planar(p)
                                               ? p->slice_groups * p->slice_targets
                                               : capped_product(block_points(p), p->phases));
}

/* Rows of one point's matrix of transformed weights, in a slice. */
static ptrdiff_t winograd_depth(const conv_plan *p) { return p->winograd.terms * p->slice_sources; }

/* A tile's row of those is written in whole vectors, since some CPUs take long over part of one. */
static ptrdiff_t winograd_row(const conv_plan *p) {
    return winograd_depth(p) + (p->slice_sources % p->kernels->lanes ? p->kernels->lanes - 1 : 0);
}

/* Packed weights between one source channel and one target channel. */
static ptrdiff_t weights_per_pair(const conv_plan *p) {
    if (p->algorithm != CONV_WINOGRAD) return p->taps;
    const int rows = p->winograd.compact_rows;
    return p->winograd.terms * (rows ? 3 * rows : p->phases * p->winograd.points);
}

static void lay_out_weights(conv_plan *p) {
    const int depthwise = p->algorithm == CONV_DEPTHWISE;
    p->matrix.count = depthwise ? 1 : p->groups;
    p->matrix.rows = p->sources;
    p->matrix.cols = depthwise ? p->groups : p->targets;
    if (p->packs_by_slice) p->matrix.cols = p->slice_groups * p->slice_targets;
    p->matrix.pitch =
        round_up(p->matrix.cols, is_planar(p) || p->sums_in_place ? 1 : p->kernels->lanes);
    p->matrix.panel = depthwise ? p->kernels->lanes : panel_cols(p);
    p->matrix.size = packed_rows(p, p->taps * p->matrix.rows) * p->matrix.pitch;
    if (p->algorithm == CONV_TRIPLES)
        p->matrix.size =
            (3 * count_triples(p) + TRIPLE_EXTRA_ROWS) * p->matrix.pitch + triple_pitch(p);
    if (p->winograd.compact_rows)
        p->matrix.size = weights_per_pair(p) * p->matrix.rows * p->matrix.pitch;
    if (p->algorithm == CONV_WINOGRAD && !p->winograd.compact_rows) {
        const ptrdiff_t cols = is_gradient(p) ? p->slice_targets : p->matrix.cols;
        p->winograd.weight_plane =
            spread(winograd_depth(p) * round_up(cols, p->kernels->lanes), p->shape.dtype);
        if (!is_gradient(p))
            p->matrix.size = p->phases * p->winograd.points * p->winograd.weight_plane;
    }
    if (p->algorithm == CONV_WINOGRAD) {
        p->winograd.energy_pitch = round_up(winograd_row(p), p->kernels->lanes);
        p->winograd.weight_energies = p->matrix.size;
        const ptrdiff_t panels = is_gradient(p) ? 0 : ceil_div(p->matrix.cols, p->matrix.panel);
        p->matrix.size += p->phases * panels * p->winograd.energy_pitch;
    }
    p->packed_bias = round_up(capped_product(p->matrix.count, p->matrix.size), p->kernels->lanes);
    const ptrdiff_t biases = p->groups * most(p->targets, is_gradient(p) ? p->sources : 0);
    p->chunk_size = spread(p->packed_bias + biases + p->kernels->lanes, p->shape.dtype);
    p->packed_bytes =
        p->shape.prepacked && !is_gradient(p) ? capped_product(p->chunk_size, item_bytes(p)) : 0;
}

static void lay_out_winograd_scratch(conv_plan *p, ptrdiff_t *bytes) {
    const ptrdiff_t item = item_bytes(p), points = p->winograd.points;
    const ptrdiff_t lanes = p->kernels->lanes, targets = round_up(p->slice_targets, lanes);
    const ptrdiff_t tiles = least(p->winograd.most_tiles, block_tiles(p));
    p->winograd.plane = pixel_pitch(p, most(winograd_row(p), targets));
    p->winograd.pitch = spread((points + 1) * p->winograd.plane, p->shape.dtype);
    ptrdiff_t planes = capped_product(p->winograd.pitch, tiles);
    if (is_gradient(p)) { /* Its products step from tile to tile, so those adjoin. */
        const ptrdiff_t row = round_up(most(winograd_row(p), targets), lanes);
        p->winograd.pitch = row <= panel_cols(p) ? row : p->winograd.plane;
        p->winograd.plane = spread(capped_product(tiles, p->winograd.pitch), p->shape.dtype);
        planes = capped_product(p->winograd.plane, points);
    }
    p->scratch.tiles = reserve(bytes, block_tiles(p), sizeof(winograd_tile));
    p->scratch.terms = reserve(bytes, p->winograd.terms, sizeof(winograd_term));
    p->scratch.runs = reserve(bytes, p->winograd.terms, sizeof(winograd_run));
    p->scratch.planes = reserve(bytes, planes, item);
    if (is_gradient(p) || p->winograd.compact_rows)
        p->scratch.target_planes = reserve(bytes, planes, item);
    p->scratch.energies = reserve(bytes, p->winograd.energy_pitch, block_tiles(p) * item);
    if (is_gradient(p)) {
        p->scratch.target_energies = reserve(bytes, targets, tiles * item);
        p->scratch.sums = reserve(bytes, p->winograd.weight_plane, points * p->slice_groups * item);
    } else {
        p->scratch.zeros = reserve(bytes, p->sources, item);
        p->scratch.fallen =
            reserve(bytes, block_tiles(p) * ceil_div(targets, p->winograd.judged_cols),
                    sizeof(winograd_fallen));
        p->scratch.direct_panel = reserve(bytes, p->taps * p->sources, panel_cols(p) * item);
    }
}

/* A strip stays in L1, unless the weights are large: each strip reads them all. */
static void lay_out_bfloat16_scratch(conv_plan *p, ptrdiff_t *bytes) {
    const ptrdiff_t item = item_bytes(p), lanes = p->kernels->lanes;
    if (p->algorithm == CONV_TAPWISE) {
        p->pair_pitch = spread(p->sources / 2 + lanes, p->shape.dtype);
        p->scratch.planes = reserve(bytes, block_cells(p), p->pair_pitch * item);
        return;
    }
    const ptrdiff_t steps = packed_rows(p, p->taps * p->slice_sources);
    const ptrdiff_t width = round_up(p->slice_targets, lanes);
    p->pair_pitch = spread(steps + lanes - 1, p->shape.dtype);
    p->keeps_weights = capped_product(steps, width) * item <= p->l2_bytes / 2;
    const ptrdiff_t fit =
        (p->keeps_weights ? L1_BYTES / 2 : p->l2_bytes / 2) / item / p->pair_pitch;
    p->strip_pixels = 24 * least(most(fit / 24, p->keeps_weights ? 1 : 2), 8);
    const ptrdiff_t rows = is_gradient(p) ? ceil_div(least(block_points(p), DEPTH_BLOCK), 2)
                                          : least(block_points(p), p->strip_pixels * 3 / 2);
    p->scratch.planes = reserve(bytes, p->pair_pitch, rows * item);
    p->scratch.pair_steps = reserve(bytes, is_gradient(p) ? rows : steps, sizeof(ptrdiff_t));
    if (is_gradient(p))
        p->scratch.target_planes = reserve(bytes, width, rows * item);
    else if (p->taps > 1)
        p->scratch.direct_panel = reserve(bytes, p->taps * p->sources, panel_cols(p) * item);
}

/* The last strip takes in any shorter one, so it can be twice as long. With several taps, the
 * operands of two tiles and the weights of one panel are put in order first. */
static void lay_out_triples_scratch(conv_plan *p, ptrdiff_t *bytes) {
    const ptrdiff_t item = item_bytes(p), lanes = p->kernels->lanes;
    const ptrdiff_t tiles = ceil_div(least(2 * p->strip_pixels, block_points(p)), lanes / 2);
    const ptrdiff_t gathered = p->taps > 1 ? triple_pitch(p) * item : 0;
    p->scratch.planes = reserve(bytes, tiles * triple_tile_size(p), item);
    p->scratch.sums = reserve(bytes, tiles * lanes, lanes * item);
    p->scratch.target_planes = reserve(bytes, lanes, gathered);
    p->scratch.direct_panel = reserve(bytes, 2 * lanes, gathered);
}

static void lay_out_workspace(conv_plan *p) {
    const ptrdiff_t item = item_bytes(p), lanes = p->kernels->lanes, offset = sizeof(ptrdiff_t);
    ptrdiff_t bytes = 0;
    /* Kernels read whole vectors, so staged arrays have one to spare. */
    p->scratch.source = reserve(&bytes, p->staged_size + lanes, item);
    p->scratch.target = reserve(&bytes, target_size(p) + lanes, item);
    if (p->shape.adds) p->scratch.addend = reserve(&bytes, target_size(p) + lanes, item);
    const int tapwise = p->algorithm == CONV_TAPWISE;
    const ptrdiff_t listed = block_points(p) + lanes; /* Whole tiles may be listed. */
    p->scratch.source_list = reserve(&bytes, listed, (tapwise ? p->taps : 1) * offset);
    p->scratch.target_list = reserve(&bytes, listed, (tapwise ? p->taps : 1) * offset);
    p->scratch.tap_list = reserve(&bytes, p->taps * (2 * p->slice_sources + 1), offset);
    p->scratch.weights = reserve(
        &bytes, (tapwise ? p->piece_sources : sources_to_turn(p)) * p->taps, panel_cols(p) * item);
    if (tapwise) {
        p->scratch.terms = reserve(&bytes, p->taps, offset);
        p->scratch.sums = reserve(&bytes, p->slice_targets + lanes, item);
    }
    if (p->packs_by_slice) {
        p->scratch.packed = reserve(&bytes, p->chunk_size, item);
        p->scratch.packed_slice = reserve(&bytes, 1, offset);
    }
    if (p->algorithm == CONV_DEPTHWISE)
        p->scratch.terms = reserve(&bytes, p->taps, sizeof(slide_term));
    if (p->algorithm == CONV_DEPTHWISE && is_gradient(p))
        p->scratch.sums = reserve(&bytes, p->taps + 1, round_up(p->slice_groups, lanes) * item);
    if (p->algorithm == CONV_WINOGRAD) lay_out_winograd_scratch(p, &bytes);
    if (p->in_bfloat16) lay_out_bfloat16_scratch(p, &bytes);
    if (p->algorithm == CONV_TRIPLES) lay_out_triples_scratch(p, &bytes);
    if (p->algorithm == CONV_SHIFT_ADD)
        p->scratch.planes =
            reserve(&bytes, capped_product(p->taps, p->channel_stride) + 2 * lanes, item);
    p->scratch.bytes = bytes;

    p->workspace_bytes = 0;
    reserve(&p->workspace_bytes, p->workers, bytes);
    const ptrdiff_t shared = tapwise          ? 0
                             : is_gradient(p) ? p->chunks
                                              : !p->shape.prepacked && !p->packs_by_slice;
    reserve(&p->workspace_bytes, capped_product(shared, p->chunk_size), item);
    reserve(&p->workspace_bytes, count_parts(p) * p->shape.batch * p->part_strides[0], item);
    if (is_gradient(p) && p->algorithm == CONV_WINOGRAD)
        reserve(&p->workspace_bytes, p->chunks * scales_per_chunk(p), sizeof(double));
}

#endif
