/* The input's gradient of a linear layer with far more outputs than inputs. Its sums are too few
 * to share out, so each slice of the sources makes its own, and those are then added in order. */
#ifndef CFUND_CONV_DEEP_H
#define CFUND_CONV_DEEP_H

#include "cfund/kernels/conv/blocks.h"

/* The same call, but for the sums of the sources from `first_source` on. */
static inline conv_call call_for_part(const conv_call *call, ptrdiff_t first_source) {
    const conv_plan *p = call->plan;
    conv_call part = *call;
    part.target.data = (real *)call->shared +
                       first_source / p->slice_sources * p->part_strides[0] * p->shape.batch;
    part.target.strides = p->part_strides;
    part.activation.kind = CFUND_IDENTITY;
    if (first_source > 0) part.bias = NULL;
    return part;
}

static void add_parts_task(void *job, ptrdiff_t row, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const ptrdiff_t *strides = call->target.strides, pitch = p->part_strides[0];
    real *sums = (real *)call->shared + row * pitch;
    (void)worker;
    for (ptrdiff_t part = 1; part < count_parts(p); part++)
        add_run(sums, sums + part * pitch * p->shape.batch, p->targets);
    if (call->activation.kind != CFUND_IDENTITY) activate(sums, sums, p->targets, call->activation);
    copy_matrix((real *)call->target.data + row * strides[0], 0, strides[1], sums, 0, 1, 1,
                p->targets);
}

static void add_deep_parts(conv_call *call) {
    const conv_plan *p = call->plan;
    const double cycles = 0.5 * (double)(count_parts(p) * p->shape.batch * p->targets);
    cfund_pool_run(p->context->pool, workers_for(p->context, cycles), p->shape.batch,
                   add_parts_task, call);
}

#endif
