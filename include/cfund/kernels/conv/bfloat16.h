/* The direct sum in bfloat16. Each function takes the float32 product that a pass has laid out,
 * and gathers a strip of its operands as pairs. That rounds a cell once for each tap, which is
 * little beside its products, and it serves any strides, taps and channel counts alike. */
#ifndef CFUND_CONV_BFLOAT16_H
#define CFUND_CONV_BFLOAT16_H

#include "cfund/kernels/bfloat16.h"
#include "cfund/kernels/conv/blocks.h"

CFUND_INLINE int is_rounded(const conv_plan *p) { return HAS_BFLOAT16 && p->in_bfloat16; }

CFUND_INLINE const struct bfloat16_kernels *rounding_kernels(const conv_plan *p) {
    return is_rounded(p) ? p->context->bfloat16 : NULL;
}

/* A list of taps and channels is made of equal runs of adjacent cells. Returns their length. */
static inline ptrdiff_t run_length(const ptrdiff_t *list, ptrdiff_t count, ptrdiff_t channels) {
    ptrdiff_t length = channels;
    while (length < count && list[length] == length) length += channels;
    return length;
}

static inline const ptrdiff_t *list_pair_steps(const conv_task *t, ptrdiff_t count,
                                               ptrdiff_t step) {
    ptrdiff_t *list = CONV_SCRATCH(t, ptrdiff_t, pair_steps);
    for (ptrdiff_t k = 0; k < count; k++) list[k] = k * step;
    return list;
}

/* Forward and transposed: the rows are pixels, and the packed weights hold pairs already. */
static inline void multiply_rounded_pixels(const conv_task *t, const product *whole) {
    const conv_plan *p = t->plan;
    const struct bfloat16_kernels *kernels = p->context->bfloat16;
    const ptrdiff_t run = run_length(whole->steps, whole->depth, t->sources);
    real *strip = CONV_SCRATCH(t, real, planes);
    product job = *whole;
    job.depth = ceil_div(whole->depth, 2);
    job.steps = list_pair_steps(t, job.depth, 1);
    job.a = strip, job.a_rows = NULL, job.a_row = p->pair_pitch;
    for (ptrdiff_t first = 0; first < whole->rows; first += job.rows, job.c_rows += job.rows) {
        const ptrdiff_t left = whole->rows - first;
        job.rows = left <= p->strip_pixels * 3 / 2 ? left : p->strip_pixels;
        float_rows cells = {.list = whole->a_rows + first, .rows = job.rows, .cols = run};
        for (ptrdiff_t k = 0; k < whole->depth; k += run) {
            cells.data = whole->a + whole->steps[k];
            kernels->pair_along(strip, job.a_row, k, &cells);
        }
        kernels->multiply(&job);
        if (p->keeps_weights) job.next_b = NULL;
    }
}

/* Tapwise: the whole source as pairs of channels. */
static inline conv_view round_source(const conv_task *t, const unpadded_source *s) {
    const conv_plan *p = t->plan;
    conv_view v = {CONV_SCRATCH(t, real, planes), 1, {0, 0, 0, p->pair_pitch}};
    for (int i = CONV_AXES - 1; i > 0; i--) v.stride[i - 1] = v.stride[i] * s->cells[i];
    float_rows row = {NULL, NULL, s->view.stride[3], s->cells[3], t->sources};
    for (ptrdiff_t n = 0; n < s->cells[0]; n++)
        for (ptrdiff_t z = 0; z < s->cells[1]; z++)
            for (ptrdiff_t y = 0; y < s->cells[2]; y++) {
                row.data = row_of(s->view, n, z, y);
                p->context->bfloat16->pair_along(row_of(v, n, z, y), p->pair_pitch, 0, &row);
            }
    return v;
}

/* The weight gradient: the rows are taps and channels, and the steps are pixels. */
static inline void multiply_rounded_steps(const conv_task *t, const product *whole) {
    const conv_plan *p = t->plan;
    const struct bfloat16_kernels *kernels = p->context->bfloat16;
    const ptrdiff_t run = run_length(whole->a_rows, whole->rows, t->sources);
    real *a = CONV_SCRATCH(t, real, planes), *b = CONV_SCRATCH(t, real, target_planes);
    product job = *whole;
    job.depth = ceil_div(whole->depth, 2);
    job.steps = list_pair_steps(t, job.depth, p->pair_pitch);
    job.a = a, job.a_rows = NULL, job.a_row = 1;
    job.b = b, job.b_step = 0;
    float_rows cells = {.list = whole->steps, .rows = whole->depth, .cols = run};
    for (ptrdiff_t i = 0; i < whole->rows; i += run) {
        cells.data = whole->a + whole->a_rows[i];
        kernels->pair_across(a + i, p->pair_pitch, &cells);
    }
    for (ptrdiff_t j = 0; j < whole->cols; j += PANEL) {
        const float_rows panel = {whole->b + j, NULL, whole->b_step, whole->depth,
                                  least(PANEL, whole->cols - j)};
        kernels->pair_across(b + j * job.depth, panel_width(whole->cols, j), &panel);
    }
    kernels->multiply(&job);
}

#endif
