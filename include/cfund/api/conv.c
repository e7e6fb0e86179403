/* The convolution's plans: their checks, their arrays and their calls to the kernels. */
#include "cfund/api/conv.h"

#include <string.h>

static cfund_status check_shape(const cfund_conv *s) {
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

/* ---- Running ---- */

static const conv_plan *conv_of(const cfund_plan *plan) {
    return &((const headed_conv_plan *)plan)->conv;
}

static cfund_status launch(void (*kernel)(conv_call *), conv_call *call, char *workspace,
                           ptrdiff_t bytes) {
    /* Given room, each part starts where it did for other plans, and so in its own core's cache. */
    const ptrdiff_t workers = call->plan->workers, scratch = call->plan->scratch.bytes;
    const ptrdiff_t roomiest = scratch + (bytes - call->plan->workspace_bytes) / workers;
    const ptrdiff_t even = least(bytes / (workers + 1), roomiest);
    call->worker_stride = most(scratch, even - even % CFUND_ALIGNMENT);
    call->workspace = workspace;
    call->shared = call->workspace + workers * call->worker_stride;
    kernel(call);
    return CFUND_OK;
}

static cfund_status run_packing(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const conv_plan *p = conv_of(plan);
    conv_call call = {.plan = p, .weights = arrays[0], .bias = arrays[1], .packed = arrays[2]};
    return launch(p->kernels->conv->pack, &call, workspace, bytes);
}

static cfund_status run_pass(const cfund_plan *plan, void *const *arrays, char *workspace,
                             ptrdiff_t bytes) {
    const conv_plan *p = conv_of(plan);
    void *const *last = arrays + (p->shape.scales ? 6 : 4);
    conv_call call = {.plan = p,
                      .source = {arrays[0], p->shape.source_strides},
                      .scale = p->shape.scales ? arrays[4] : NULL,
                      .shift = p->shape.scales ? arrays[5] : NULL,
                      .addend = {last[0], p->shape.addend_strides},
                      .target = {last[p->shape.adds ? 1 : 0], p->shape.target_strides},
                      .weights = arrays[1],
                      .bias = arrays[2],
                      .packed = arrays[3],
                      .activation = p->shape.activation};
    return launch(p->kernels->conv->run, &call, workspace, bytes);
}

static cfund_status run_weight_gradient(const cfund_plan *plan, void *const *arrays,
                                        char *workspace, ptrdiff_t bytes) {
    const conv_plan *p = conv_of(plan);
    const conv_array x = {arrays[0], p->shape.source_strides};
    const conv_array dy = {arrays[1], p->shape.target_strides};
    conv_call call = {.plan = p,
                      .source = p->transposed ? dy : x,
                      .target = p->transposed ? x : dy,
                      .weight_gradient = arrays[2],
                      .bias_gradient = arrays[3]};
    return launch(p->kernels->conv->weight_gradient, &call, workspace, bytes);
}

/* ---- Planning ---- */

static const char *const ALGORITHM_NAMES[] = {
    [CONV_DIRECT] = "direct",       [CONV_PLANAR] = "planar",     [CONV_DEPTHWISE] = "depthwise",
    [CONV_SHIFT_ADD] = "shift-add", [CONV_WINOGRAD] = "winograd", [CONV_TAPWISE] = "tapwise",
    [CONV_TRIPLES] = "triples",     [CONV_NARROW] = "narrow"};

static ptrdiff_t weight_count(const cfund_conv *s) {
    return s->out_channels * (s->in_channels / s->groups) * s->kernel[0] * s->kernel[1] *
           s->kernel[2];
}

/* Whether channels vary faster than positions. One channel is a tie, unless its stride says so. */
static int has_channels_last(const cfund_tensor *t) {
    int axis = 4;
    while (axis > 1 && t->shape[axis] <= 1) axis--;
    const double channel = (double)t->strides[1], position = (double)t->strides[axis];
    if (axis == 1 || channel == 0) return 0;
    return t->shape[1] == 1 ? channel == position : channel * channel < position * position;
}

/* Lists x or y, clears those of its `strides` that mean nothing, and returns its layout. */
static int add_tensor(headed_conv_plan *made, const char *name, int is_y, ptrdiff_t *strides,
                      int use) {
    const cfund_conv *s = &made->conv.shape;
    const ptrdiff_t *size = is_y ? s->output : s->input;
    cfund_tensor t = {
        NULL, {s->batch, is_y ? s->out_channels : s->in_channels, size[0], size[1], size[2]}, {0}};
    memcpy(t.strides, strides, sizeof t.strides);
    cfund_add_strided_array(&made->header, name, reals(s->dtype), 5, t.shape, t.strides, use);
    for (int i = 0; i < 5; i++)
        if (t.shape[i] <= 1) strides[i] = 0;
    return has_channels_last(&t);
}

static void add_weights(cfund_plan *plan, const cfund_conv *s, int use) {
    const ptrdiff_t biases = s->pass == CFUND_CONV_TRANSPOSED ? s->in_channels : s->out_channels;
    add_array(plan, "weight", reals(s->dtype), weight_count(s), use);
    add_array(plan, "bias", reals(s->dtype), biases, use | ARRAY_OPTIONAL);
}

static int packing_of(const conv_plan *p) {
    const int form = (p->pass == CFUND_CONV_TRANSPOSED) * 3 + p->winograd.compact_rows / 3;
    const int axes = (form * CONV_AXES + p->winograd.axis[0]) * CONV_AXES + p->winograd.axis[1];
    const int algorithms = sizeof ALGORITHM_NAMES / sizeof *ALGORITHM_NAMES;
    const int method = (axes * WINOGRAD_POINTS + p->winograd.taps) * algorithms + (int)p->algorithm;
    return 1 + 3 * method + (p->winograd.is_narrow ? 2 : p->in_bfloat16);
}

static cfund_status plan_packing(const cfund_plan *reader, cfund_plan **plan) {
    headed_conv_plan *made =
        cfund_plan_begin(&reader->context, sizeof *made, 3, "conv packing", run_packing);
    if (!made) return CFUND_NO_MEMORY;
    made->conv = *conv_of(reader);
    made->conv.context = &made->header.context;
    made->header.info.algorithm = reader->info.algorithm;
    made->header.info.workers = reader->info.workers;
    made->header.info.workspace_bytes = reader->info.workspace_bytes;
    add_weights(&made->header, &made->conv.shape, ARRAY_READ);
    add_array(&made->header, "packed", CFUND_BYTES, made->conv.packed_bytes, ARRAY_WRITTEN);
    return cfund_plan_finish(&made->header, plan);
}

static const char *pass_name(cfund_conv_pass pass) {
    switch (pass) {
    case CFUND_CONV_FORWARD: return "conv";
    case CFUND_CONV_TRANSPOSED: return "conv transposed";
    case CFUND_CONV_WEIGHT_GRADIENT: return "conv weight gradient";
    }
    return NULL;
}

cfund_status cfund_plan_conv(const cfund_context *context, const cfund_conv *s, cfund_plan **plan) {
    if (!can_plan(context, s, plan) || !is_dtype(s->dtype) || !pass_name(s->pass) ||
        (unsigned)s->activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    const cfund_status status = check_shape(s);
    if (status != CFUND_OK) return status;
    const int is_gradient = s->pass == CFUND_CONV_WEIGHT_GRADIENT;
    if ((is_gradient && (s->adds || s->scales || s->inference)) ||
        (s->inference && !s->prepacked) || (s->adds_last && !s->adds))
        return CFUND_BAD_ARGUMENT;
    headed_conv_plan *made = cfund_plan_begin(context, sizeof *made, 8, pass_name(s->pass),
                                              is_gradient ? run_weight_gradient : run_pass);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    conv_plan *p = &made->conv;
    p->context = &header->context;
    p->kernels = context->kernels[s->dtype];
    p->shape = *s;
    p->pass = s->pass;

    const int back = s->pass == CFUND_CONV_TRANSPOSED;
    cfund_array_info *packed = NULL;
    p->source_channels_last = add_tensor(made, "source", back, p->shape.source_strides, ARRAY_READ);
    if (is_gradient) {
        p->target_channels_last =
            add_tensor(made, "target", !back, p->shape.target_strides, ARRAY_READ);
        add_weights(header, s, ARRAY_WRITTEN);
    } else {
        add_weights(header, s, ARRAY_READ);
        packed =
            add_array(header, "packed", CFUND_BYTES, 0, s->prepacked ? ARRAY_READ : ARRAY_OPTIONAL);
        const ptrdiff_t channels = back ? s->in_channels : s->out_channels;
        if (s->scales) add_array(header, "scale", reals(s->dtype), channels, ARRAY_READ);
        if (s->scales) add_array(header, "shift", reals(s->dtype), channels, ARRAY_READ);
        if (s->adds) add_tensor(made, "addend", !back, p->shape.addend_strides, ARRAY_READ);
        p->target_channels_last =
            add_tensor(made, "target", !back, p->shape.target_strides, ARRAY_WRITTEN);
    }

    cfund_conv_choose(p);
    if (packed && s->prepacked) {
        packed->bytes = p->packed_bytes;
        header->plan_packing = plan_packing;
        header->info.packing = packing_of(p);
    }
    header->info.algorithm = p->in_bfloat16     ? "bfloat16"
                             : p->is_lone_pixel ? "lone pixel"
                                                : ALGORITHM_NAMES[p->algorithm];
    header->info.flops = 2 * (double)weight_count(s) *
                         (double)(s->batch * s->output[0] * s->output[1] * s->output[2]);
    header->info.cycles = p->cycles;
    header->info.workers = p->workers;
    header->info.workspace_bytes = p->workspace_bytes;
    return cfund_plan_finish(header, plan);
}
