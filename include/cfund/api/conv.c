/* The convolution's entry points: they check their arguments and call the kernels. */
#include "cfund/api/conv.h"

#include <stdlib.h>

static cfund_status check_shape(const cfund_conv_shape *s) {
    if (s->batch < 0 || s->groups < 1 || s->in_channels < 1 || s->out_channels < 1 ||
        s->in_channels % s->groups || s->out_channels % s->groups)
        return CFUND_BAD_SHAPE;
    ptrdiff_t x = capped_product(most(s->batch, 1), s->in_channels);
    ptrdiff_t y = capped_product(most(s->batch, 1), s->out_channels);
    ptrdiff_t w = capped_product(s->in_channels / s->groups, s->out_channels), farthest = 0;
    for (int i = 0; i < 3; i++) {
        if (s->input[i] < 0 || s->output[i] < 0 || s->kernel[i] < 1 || s->stride[i] < 1 ||
            s->dilation[i] < 1 || s->pad[i] < 0)
            return CFUND_BAD_SHAPE;
        x = capped_product(x, most(s->input[i], 1));
        y = capped_product(y, most(s->output[i], 1));
        w = capped_product(w, s->kernel[i]);
        farthest = most(farthest, capped_product(most(s->output[i], 1), s->stride[i]));
        farthest = most(farthest, most(capped_product(s->kernel[i], s->dilation[i]), s->pad[i]));
    }
    return most(most(x, y), most(w, farthest)) < CFUND_SIZE_LIMIT ? CFUND_OK : CFUND_TOO_LARGE;
}

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *shape,
                                    cfund_conv_pass pass, cfund_conv_plan **plan) {
    if (!plan) return CFUND_BAD_ARGUMENT;
    *plan = NULL;
    if (!context || !shape || !is_dtype(shape->dtype) ||
        (unsigned)pass > CFUND_CONV_WEIGHT_GRADIENT)
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_shape(shape);
    if (status != CFUND_OK) return status;

    conv_plan chosen = {.context = context,
                        .kernels = context->kernels[shape->dtype],
                        .shape = *shape,
                        .pass = pass};
    cfund_conv_choose(&chosen);
    if (most(chosen.workspace_bytes, chosen.packed_bytes) >= CFUND_SIZE_LIMIT)
        return CFUND_TOO_LARGE;
    if (!(*plan = malloc(sizeof chosen))) return CFUND_NO_MEMORY;
    **plan = chosen;
    return CFUND_OK;
}

void cfund_conv_plan_destroy(cfund_conv_plan *plan) { free(plan); }

const char *cfund_conv_algorithm(const cfund_conv_plan *plan) {
    static const char *const names[] = {[CONV_DIRECT] = "direct",
                                        [CONV_PLANAR] = "planar",
                                        [CONV_DEPTHWISE] = "depthwise",
                                        [CONV_SHIFT_ADD] = "shift-add",
                                        [CONV_WINOGRAD] = "winograd"};
    return names[plan->algorithm];
}

ptrdiff_t cfund_conv_workspace_bytes(const cfund_conv_plan *plan) { return plan->workspace_bytes; }

ptrdiff_t cfund_conv_packed_bytes(const cfund_conv_plan *plan) { return plan->packed_bytes; }

int cfund_conv_packing(const cfund_conv_plan *plan) {
    const int axes = (plan->winograd.compact * CONV_AXES + plan->winograd.axis[0]) * CONV_AXES +
                     plan->winograd.axis[1];
    return (axes * WINOGRAD_POINTS + plan->winograd.taps) * CONV_ALGORITHMS + plan->algorithm;
}

static int has_shape(const cfund_tensor *t, ptrdiff_t batch, ptrdiff_t channels,
                     const ptrdiff_t *size) {
    return t->shape[0] == batch && t->shape[1] == channels && t->shape[2] == size[0] &&
           t->shape[3] == size[1] && t->shape[4] == size[2];
}

static cfund_status check_tensors(const cfund_conv_shape *s, const cfund_tensor *x,
                                  const cfund_tensor *y) {
    if (!x || !y || !x->data || !y->data) return CFUND_BAD_ARGUMENT;
    return has_shape(x, s->batch, s->in_channels, s->input) &&
                   has_shape(y, s->batch, s->out_channels, s->output)
               ? CFUND_OK
               : CFUND_BAD_SHAPE;
}

static cfund_status launch(void (*kernel)(conv_call *), conv_call *call, void *workspace,
                           ptrdiff_t bytes) {
    if (!workspace || !is_aligned(workspace) || bytes < call->plan->workspace_bytes)
        return CFUND_SMALL_WORKSPACE;
    /* Given room, each part starts where it did for other plans, and so in its own core's cache. */
    const ptrdiff_t workers = call->plan->workers, scratch = call->plan->scratch.bytes;
    const ptrdiff_t roomiest = scratch + (bytes - call->plan->workspace_bytes) / workers;
    const ptrdiff_t even = least(bytes / (workers + 1), roomiest);
    call->worker_stride = most(scratch, even - even % CFUND_ALIGNMENT);
    call->workspace = workspace;
    call->shared = call->workspace + workers * call->worker_stride;
    const uint64_t saved = cfund_flush_denormals();
    kernel(call);
    cfund_fp_set(saved);
    return CFUND_OK;
}

static int takes_weights(const conv_plan *plan, const void *w, const void *packed) {
    return plan && plan->pass != CFUND_CONV_WEIGHT_GRADIENT && w &&
           (!plan->shape.prepacked || (packed && is_aligned(packed)));
}

cfund_status cfund_conv_pack(const cfund_conv_plan *plan, const void *w, const void *bias,
                             void *packed, void *workspace, ptrdiff_t workspace_bytes) {
    if (!takes_weights(plan, w, packed) || !plan->shape.prepacked) return CFUND_BAD_ARGUMENT;
    conv_call call = {.plan = plan, .weights = w, .bias = bias, .packed = packed};
    return launch(plan->kernels->conv->pack, &call, workspace, workspace_bytes);
}

cfund_status cfund_conv_run(const cfund_conv_plan *plan, const cfund_tensor *source, const void *w,
                            const void *bias, const void *packed, cfund_activation activation,
                            const cfund_tensor *target, void *workspace,
                            ptrdiff_t workspace_bytes) {
    if (!takes_weights(plan, w, packed) || (unsigned)activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = plan->transposed ? check_tensors(&plan->shape, target, source)
                                                 : check_tensors(&plan->shape, source, target);
    if (status != CFUND_OK) return status;
    conv_call call = {.plan = plan,
                      .source = source,
                      .target = target,
                      .weights = w,
                      .bias = bias,
                      .packed = (void *)packed,
                      .activation = activation};
    return launch(plan->kernels->conv->run, &call, workspace, workspace_bytes);
}

cfund_status cfund_conv_weight_gradient(const cfund_conv_plan *plan, const cfund_tensor *x,
                                        const cfund_tensor *dy, void *dw, void *dbias,
                                        void *workspace, ptrdiff_t workspace_bytes) {
    if (!plan || plan->pass != CFUND_CONV_WEIGHT_GRADIENT || !dw) return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_tensors(&plan->shape, x, dy);
    if (status != CFUND_OK) return status;
    conv_call call = {.plan = plan,
                      .source = plan->transposed ? dy : x,
                      .target = plan->transposed ? x : dy,
                      .weight_gradient = dw,
                      .bias_gradient = dbias};
    return launch(plan->kernels->conv->weight_gradient, &call, workspace, workspace_bytes);
}
