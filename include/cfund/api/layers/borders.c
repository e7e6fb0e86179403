/* Padding with an array's own cells or with zeros, and its gradient. */
#include "cfund/api/layers.h"

typedef struct {
    cfund_plan header;
    cfund_borders_spec spec;
    ptrdiff_t cells, part; /* of the result, and of each task */
} borders_plan;

static cfund_status run_borders(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const borders_plan *p = (const borders_plan *)plan;
    borders_job job = {&p->spec, arrays[0], arrays[1], p->cells, p->part};
    (void)workspace, (void)bytes;
    run_on_workers(plan, ceil_div(p->cells, p->part),
                   layer_kernels(&plan->context, p->spec.dtype)->borders, &job);
    return CFUND_OK;
}

static ptrdiff_t widest_border(cfund_border_mode mode, ptrdiff_t size) {
    if (size == 0) return 0;
    return mode == CFUND_REFLECT ? size - 1 : mode == CFUND_WRAP ? size : CFUND_SIZE_LIMIT;
}

cfund_status cfund_plan_borders(const cfund_context *context, const cfund_borders_spec *s,
                                cfund_plan **plan) {
    if (!can_plan(context, s, plan) || !is_dtype(s->dtype) || (unsigned)s->mode > CFUND_ZEROS)
        return CFUND_BAD_ARGUMENT;
    if (s->images < 0 || s->channels < 0) return CFUND_BAD_SHAPE;
    ptrdiff_t cells = s->images, padded = s->images;
    for (int i = 0; i < 3; i++) {
        if (s->size[i] >= CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
        if (s->size[i] < 0 || least(s->before[i], s->after[i]) < 0 ||
            most(s->before[i], s->after[i]) > widest_border(s->mode, s->size[i]))
            return CFUND_BAD_SHAPE;
        cells = capped_product(cells, s->size[i]);
        padded = capped_product(padded, padded_size(s, i));
    }
    borders_plan *p = cfund_plan_begin(context, sizeof *p, 2,
                                       s->backward ? "borders backward" : "borders", run_borders);
    if (!p) return CFUND_NO_MEMORY;
    p->spec = *s;
    p->cells = s->channels == 0 ? 0 : s->backward ? cells : padded;
    const ptrdiff_t x = capped_product(cells, s->channels), y = capped_product(padded, s->channels);
    add_array(&p->header, s->backward ? "dy" : "x", reals(s->dtype), s->backward ? y : x,
              ARRAY_READ);
    add_array(&p->header, s->backward ? "dx" : "y", reals(s->dtype), s->backward ? x : y,
              ARRAY_WRITTEN);
    choose_workers(&p->header, 1.5 * STREAM_CYCLES * (double)y);
    p->part = ceil_div(most(p->cells, 1), 4 * p->header.info.workers);
    return cfund_plan_finish(&p->header, plan);
}
