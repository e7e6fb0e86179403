/* Wide layers in which many taps see only padding: on few pixels, or with a large dilation.
 *
 * Each tap has a product of its own, over the *pairs* of pixels that it really joins. The weights
 * are taken a *piece* at a time: some source channels of one panel. A piece is packed just before
 * its products, or unpacked to dw just after them, and memory is fetched all the while. */
#ifndef CFUND_CONV_TAPWISE_H
#define CFUND_CONV_TAPWISE_H

#include "cfund/kernels/conv/gradient_direct.h"
#include "cfund/kernels/conv/tapwise_product.h"
#include "cfund/kernels/conv/weights.h"

/* ---- Pairs and pieces ---- */

/* Tap t has counts[t] pairs. Their offsets are in the two lists, from t * pitch on. */
typedef struct {
    ptrdiff_t *counts, *sources, *targets, pitch;
} tap_pairs;

static tap_pairs list_pairs(const conv_task *t, const unpadded_source *s, const ptrdiff_t *extent,
                            const ptrdiff_t *target_strides) {
    const conv_plan *p = t->plan;
    const tap_pairs pairs = {CONV_SCRATCH(t, ptrdiff_t, terms),
                             CONV_SCRATCH(t, ptrdiff_t, source_list),
                             CONV_SCRATCH(t, ptrdiff_t, target_list),
                             t->points[0] * t->points[1] * t->points[2] * t->points[3]};
    for (ptrdiff_t tap = 0; tap < p->taps; tap++) {
        ptrdiff_t counts[CONV_AXES], from[CONV_AXES], to[CONV_AXES];
        ptrdiff_t first_source = 0, first_target = 0, rest = tap, unused;
        for (int i = CONV_AXES - 1; i >= 0; i--) {
            /* Grid point j joins source cell j * step + cell to target cell j * period + phase. */
            const conv_axis *a = &p->axes[i];
            const ptrdiff_t shift = take_part(&rest, a->kernel, 1, &unused) * a->dilation - a->pad;
            const ptrdiff_t phase =
                a->period == 1 ? 0 : (shift % a->period + a->period) % a->period;
            const ptrdiff_t cell =
                s->start[i] - a->low + (p->transposed ? (phase - shift) / a->period : shift);
            const ptrdiff_t begin = ceil_div(most(-cell, 0), a->step);
            const ptrdiff_t end = least(ceil_div(most(s->cells[i] - cell, 0), a->step),
                                        ceil_div(most(extent[i] - phase, 0), a->period));
            counts[i] = most(end - begin, 0);
            from[i] = counts[i] > 1 ? a->step * s->view.stride[i] : 0;
            to[i] = counts[i] > 1 ? a->period * target_strides[i] : 0;
            if (counts[i] == 0) continue;
            first_source += (begin * a->step + cell) * s->view.stride[i];
            first_target += (begin * a->period + phase) * target_strides[i];
        }
        ptrdiff_t *sources = pairs.sources + tap * pairs.pitch;
        ptrdiff_t *targets = pairs.targets + tap * pairs.pitch;
        list_offsets(sources, counts, from);
        pairs.counts[tap] = list_offsets(targets, counts, to);
        for (ptrdiff_t k = pairs.counts[tap] - 1; k >= 0; k--)
            sources[k] += first_source, targets[k] += first_target;
    }
    return pairs;
}

/* Its first source and target channels count from the task's. */
typedef struct {
    ptrdiff_t source, sources, col, cols;
} weight_piece;

static ptrdiff_t count_pieces(const conv_task *t) {
    return ceil_div(t->sources, t->plan->piece_sources) * ceil_div(t->targets, PANEL);
}

/* Pieces follow the rows of the caller's weights. */
static weight_piece piece_at(const conv_task *t, ptrdiff_t index) {
    weight_piece piece;
    if (t->plan->transposed) piece.col = take_part(&index, t->targets, PANEL, &piece.cols);
    piece.source = take_part(&index, t->sources, t->plan->piece_sources, &piece.sources);
    if (!t->plan->transposed) piece.col = take_part(&index, t->targets, PANEL, &piece.cols);
    return piece;
}

/* Where a piece is in the caller's weights, or in dw. */
static ptrdiff_t piece_offset(const conv_task *t, weight_piece piece) {
    return (t->first_source + piece.source) * t->plan->source_stride +
           (t->first_target + piece.col) * t->plan->target_stride;
}

static fetch_cursor fetch_piece(const conv_task *t, const real *weights, weight_piece piece) {
    return fetch_weights(t->plan, weights + piece_offset(t, piece), piece.sources, piece.cols);
}

/* Lists a piece's source channels: in a pixel, and in the packed piece. */
static void list_channels(const conv_task *t, weight_piece piece, const ptrdiff_t **in_pixel,
                          const ptrdiff_t **in_piece) {
    ptrdiff_t *list = CONV_SCRATCH(t, ptrdiff_t, tap_list);
    const ptrdiff_t stride = t->plan->taps * round_up(piece.cols, LANES);
    for (ptrdiff_t c = 0; c < piece.sources; c++) list[c] = c, list[piece.sources + c] = c * stride;
    *in_pixel = list, *in_piece = list + piece.sources;
}

/* ---- Forward and transposed ---- */

static const real *packed_piece(const conv_task *t, weight_piece piece) {
    const conv_plan *p = t->plan;
    return t->packed + p->taps * ((t->first_target + piece.col) * p->sources +
                                  (t->first_source + piece.source) * round_up(piece.cols, LANES));
}

static void spread_bias(conv_view target, const ptrdiff_t *extent, const real *bias,
                        ptrdiff_t channels) {
    copy_box(target, (conv_view){(real *)bias, 1, {0}}, extent, channels);
}

/* The target must be channels-last. With one tap, the sums go in the direct algorithm's order. */
static void tapwise_block(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    unpadded_source s = stage_unpadded(t);
    const struct bfloat16_kernels *rounded = rounding_kernels(p);
    if (rounded) s.view = round_source(t, &s);
    const tap_pairs pairs = list_pairs(t, &s, extent, target.stride);
    const real *weights = t->call->weights;
    real *scratch = CONV_SCRATCH(t, real, weights), *bias = CONV_SCRATCH(t, real, sums);
    pack_bias(t->call, bias, t->first_target, t->targets);
    if (p->taps > 1 || pairs.counts[0] < extent[0] * extent[1] * extent[2] * extent[3])
        spread_bias(target, extent, bias, t->targets);

    for (ptrdiff_t i = 0, pieces = count_pieces(t); i < pieces; i++) {
        weight_piece piece = piece_at(t, i);
        const weight_piece next = piece_at(t, least(i + 1, pieces - 1));
        const int begins = p->taps == 1 && piece.source == 0;
        paired_product job = {.cols = piece.cols,
                              .bias = begins ? bias + piece.col : NULL,
                              .c = target.data + piece.col,
                              .accumulate = !begins};
        if (p->shape.prepacked) {
            job.b = packed_piece(t, piece);
            job.fetch = fetch_rows(packed_piece(t, next), 0, 1, next.sources * p->taps * next.cols);
        } else {
            pack_by_source(p, scratch, weights + piece_offset(t, piece), piece.sources, piece.cols);
            job.b = scratch;
            job.fetch = fetch_piece(t, weights, next);
        }
        if (rounded) {
            const ptrdiff_t row = p->taps * round_up(piece.cols, LANES);
            rounded->pair_across(scratch, row, &(float_rows){job.b, NULL, row, piece.sources, row});
            job.b = scratch, piece.source /= 2, piece.sources = (piece.sources + 1) / 2;
        }
        job.a = s.view.data + piece.source, job.depth = piece.sources;
        list_channels(t, piece, &job.a_steps, &job.b_steps);
        for (ptrdiff_t tap = 0; tap < p->taps; tap++, job.b += round_up(piece.cols, LANES)) {
            job.rows = pairs.counts[tap];
            job.a_rows = pairs.sources + tap * pairs.pitch;
            job.c_rows = pairs.targets + tap * pairs.pitch;
            (rounded ? rounded->multiply_paired : multiply_paired)(&job);
        }
    }
}

/* ---- Weight gradient ---- */

/* The task's slice of dw, from the only block. */
static void tapwise_gradient_block(const conv_task *t) {
    const conv_plan *p = t->plan;
    const unpadded_source s = stage_unpadded(t);
    ptrdiff_t extent[CONV_AXES];
    conv_view dy = target_box(t, extent),
              panel = {CONV_SCRATCH(t, real, target), 1, {0, 0, 0, PANEL}};
    for (int i = CONV_AXES - 1; i > 0; i--) panel.stride[i - 1] = panel.stride[i] * extent[i];
    const tap_pairs pairs = list_pairs(t, &s, extent, panel.stride);
    real *sums = CONV_SCRATCH(t, real, weights), *dw = t->call->weight_gradient;

    for (ptrdiff_t i = 0, pieces = count_pieces(t); i < pieces && !cfund_is_interrupted(); i++) {
        const weight_piece piece = piece_at(t, i);
        const ptrdiff_t width = round_up(piece.cols, LANES);
        if (piece.source == 0) {
            copy_box(panel, dy, extent, piece.cols);
            dy.data += piece.cols * dy.channel;
            if (t->call->bias_gradient && t->first_source == 0)
                sum_pixels((real *)t->call->bias_gradient + t->first_target + piece.col, 0,
                           panel.data, NULL, PANEL, pairs.pitch, piece.cols);
        }
        paired_product job = {.rows = piece.sources,
                              .cols = width,
                              .a = s.view.data + piece.source,
                              .b = panel.data,
                              .c = sums,
                              .fetch = fetch_piece(t, dw, piece)};
        list_channels(t, piece, &job.a_rows, &job.c_rows);
        for (ptrdiff_t tap = 0; tap < p->taps; tap++, job.c += width) {
            const ptrdiff_t count = pairs.counts[tap], block = depth_block(count);
            ptrdiff_t k = 0;
            do {
                job.depth = least(block, count - k);
                job.a_steps = pairs.sources + tap * pairs.pitch + k;
                job.b_steps = pairs.targets + tap * pairs.pitch + k;
                job.accumulate = k > 0;
                multiply_paired(&job);
            } while ((k += block) < count);
        }
        copy_matrix(dw + piece_offset(t, piece), 1, p->target_stride, sums, width, 1,
                    piece.sources * p->taps, piece.cols);
    }
}

#endif
