/* Conveniences over the plans, which take their arrays as arguments. */
#include <string.h>

#include "cfund/api/conv.h"

/* Runs a plan once, if planning has succeeded, and destroys it. */
static cfund_status run_once(cfund_status planned, cfund_plan **plan, void *const *arrays,
                             void *workspace, ptrdiff_t bytes) {
    if (planned != CFUND_OK) return planned;
    const cfund_status status = cfund_run(*plan, arrays, workspace, bytes);
    cfund_plan_destroy(*plan);
    return status;
}

/* ---- Convolution ---- */

struct cfund_conv_plan {
    headed_conv_plan whole;
};

static void set_dense_strides(ptrdiff_t *strides, ptrdiff_t channels, const ptrdiff_t *size,
                              int channels_last) {
    ptrdiff_t stride = channels_last ? most(channels, 1) : 1;
    for (int i = 2; i >= 0; i--) {
        strides[2 + i] = stride;
        stride = capped_product(stride, most(size[i], 1));
    }
    strides[1] = channels_last ? 1 : stride;
    strides[0] = channels_last ? stride : capped_product(stride, most(channels, 1));
}

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *s,
                                    cfund_conv_pass pass, cfund_conv_plan **plan) {
    if (plan) *plan = NULL;
    if (!s || !plan) return CFUND_BAD_ARGUMENT;
    cfund_conv conv = {s->dtype,
                       pass,
                       s->batch,
                       s->in_channels,
                       s->out_channels,
                       s->groups,
                       .direct = s->direct,
                       .prepacked = s->prepacked};
    for (int i = 0; i < 3; i++) {
        conv.input[i] = s->input[i], conv.output[i] = s->output[i], conv.kernel[i] = s->kernel[i];
        conv.stride[i] = s->stride[i], conv.dilation[i] = s->dilation[i], conv.pad[i] = s->pad[i];
    }
    const int back = pass == CFUND_CONV_TRANSPOSED;
    set_dense_strides(conv.source_strides, back ? s->out_channels : s->in_channels,
                      back ? s->output : s->input, s->source_channels_last);
    set_dense_strides(conv.target_strides, back ? s->in_channels : s->out_channels,
                      back ? s->input : s->output, s->target_channels_last);
    cfund_plan *made;
    const cfund_status status = cfund_plan_conv(context, &conv, &made);
    *plan = (cfund_conv_plan *)made;
    return status;
}

void cfund_conv_plan_destroy(cfund_conv_plan *plan) { cfund_plan_destroy((cfund_plan *)plan); }

const char *cfund_conv_algorithm(const cfund_conv_plan *plan) {
    return plan->whole.header.info.algorithm;
}

ptrdiff_t cfund_conv_workspace_bytes(const cfund_conv_plan *plan) {
    return cfund_workspace_bytes(&plan->whole.header);
}

ptrdiff_t cfund_conv_packed_bytes(const cfund_conv_plan *plan) {
    return plan->whole.conv.packed_bytes;
}

int cfund_conv_packing(const cfund_conv_plan *plan) { return plan->whole.header.info.packing; }

cfund_status cfund_conv_pack(const cfund_conv_plan *reader, const void *w, const void *bias,
                             void *packed, void *workspace, ptrdiff_t bytes) {
    void *const arrays[] = {(void *)w, (void *)bias, packed};
    cfund_plan *plan;
    return run_once(cfund_plan_packing((const cfund_plan *)reader, &plan), &plan, arrays, workspace,
                    bytes);
}

static int has_shape(const cfund_tensor *t, ptrdiff_t batch, ptrdiff_t channels,
                     const ptrdiff_t *size) {
    return t->shape[0] == batch && t->shape[1] == channels &&
           memcmp(t->shape + 2, size, 3 * sizeof *size) == 0;
}

/* Runs a copy of the plan with this call's strides and activation, which any algorithm can take. */
static cfund_status run_conv(const cfund_conv_plan *plan, const cfund_tensor *source,
                             const cfund_tensor *target, cfund_activation activation,
                             void *const *arrays, void *workspace, ptrdiff_t bytes) {
    headed_conv_plan copy = plan->whole;
    cfund_conv *s = &copy.conv.shape;
    const int back = s->pass == CFUND_CONV_TRANSPOSED;
    if (!has_shape(back ? target : source, s->batch, s->in_channels, s->input) ||
        !has_shape(back ? source : target, s->batch, s->out_channels, s->output))
        return CFUND_BAD_SHAPE;
    memcpy(s->source_strides, source->strides, sizeof source->strides);
    memcpy(s->target_strides, target->strides, sizeof target->strides);
    s->activation = activation;
    return cfund_run(&copy.header, arrays, workspace, bytes);
}

cfund_status cfund_conv_run(const cfund_conv_plan *plan, const cfund_tensor *source, const void *w,
                            const void *bias, const void *packed, cfund_activation activation,
                            const cfund_tensor *target, void *workspace, ptrdiff_t bytes) {
    if (!plan || plan->whole.conv.pass == CFUND_CONV_WEIGHT_GRADIENT || !source || !target ||
        (unsigned)activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    void *const arrays[] = {source->data, (void *)w, (void *)bias,
                            plan->whole.conv.shape.prepacked ? (void *)packed : NULL, target->data};
    return run_conv(plan, source, target, activation, arrays, workspace, bytes);
}

cfund_status cfund_conv_weight_gradient(const cfund_conv_plan *plan, const cfund_tensor *x,
                                        const cfund_tensor *dy, void *dw, void *dbias,
                                        void *workspace, ptrdiff_t bytes) {
    if (!plan || plan->whole.conv.pass != CFUND_CONV_WEIGHT_GRADIENT || !x || !dy)
        return CFUND_BAD_ARGUMENT;
    void *const arrays[] = {x->data, dy->data, dw, dbias};
    return run_conv(plan, x, dy, (cfund_activation){CFUND_IDENTITY, 0}, arrays, workspace, bytes);
}
