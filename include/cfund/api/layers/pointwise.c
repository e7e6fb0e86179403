/* Activations, sums, dropout and softmax. */
#include "cfund/api/layers.h"

#define EXPONENTIAL_CYCLES 0.7

/* Each task takes the work that starts within its chunk of the elements. */
typedef struct {
    cfund_plan header;
    pointwise_job job;
    cfund_task *task;
    ptrdiff_t chunks;
} pointwise_plan;

static cfund_status run_pointwise(const cfund_plan *plan, void *const *arrays, char *workspace,
                                  ptrdiff_t bytes) {
    const pointwise_plan *p = (const pointwise_plan *)plan;
    pointwise_job job = p->job;
    (void)workspace, (void)bytes;
    job.x = arrays[0];
    job.other = plan->info.array_count == 3 ? arrays[1] : NULL;
    job.out = arrays[plan->info.array_count - 1];
    run_on_workers(plan, p->chunks, p->task, &job);
    return CFUND_OK;
}

/* What a kernel adds to its job. `cycles` is for one element. */
typedef struct {
    const char *name;
    cfund_task *task;
    double cycles;
    enum { ONLY_X, WITH_ADDEND, WITH_KEY } inputs; /* of the forward pass */
} pointwise_kernel;

static cfund_status plan_pointwise(const cfund_context *context, cfund_dtype dtype,
                                   pointwise_kernel kernel, pointwise_job job, cfund_plan **plan) {
    const cfund_status status = check_layout(dtype, job.layout);
    if (status != CFUND_OK) return status;
    pointwise_plan *made = cfund_plan_begin(context, sizeof *made, 3, kernel.name, run_pointwise);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    const ptrdiff_t size = layout_size(job.layout);
    made->job = job;
    made->task = kernel.task;
    made->chunks = ceil_div(size, LAYER_CHUNK);
    header->info.flops = (double)size;
    choose_workers(header, kernel.cycles * (double)size);

    add_array(header, job.backward ? "saved" : "x", reals(dtype), size, ARRAY_READ);
    if (job.backward)
        add_array(header, "dy", reals(dtype), size, ARRAY_READ);
    else if (kernel.inputs == WITH_ADDEND)
        add_array(header, "addend", reals(dtype), size, ARRAY_OPTIONAL);
    else if (kernel.inputs == WITH_KEY)
        add_array(header, "key", CFUND_KEYS, 1, ARRAY_READ);
    add_array(header, job.backward ? "dx" : "y", reals(dtype), size, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
}

static double activation_cycles(cfund_activation_kind kind) {
    const int is_linear = kind == CFUND_IDENTITY || kind == CFUND_RELU || kind == CFUND_RELU6 ||
                          kind == CFUND_LEAKY_RELU;
    return is_linear ? STREAM_CYCLES : EXPONENTIAL_CYCLES;
}

cfund_status cfund_plan_activate(const cfund_context *context, const cfund_activate_spec *spec,
                                 cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype) ||
        (unsigned)spec->activation.kind >= CFUND_ACTIVATION_COUNT)
        return CFUND_BAD_ARGUMENT;
    const pointwise_kernel kernel = {spec->backward ? "activate backward" : "activate",
                                     layer_kernels(context, spec->dtype)->activate,
                                     activation_cycles(spec->activation.kind), WITH_ADDEND};
    const pointwise_job job = {.layout = {1, 1, spec->count, 0},
                               .backward = spec->backward,
                               .activation = spec->activation};
    return plan_pointwise(context, spec->dtype, kernel, job, plan);
}

cfund_status cfund_plan_dropout(const cfund_context *context, const cfund_dropout_spec *spec,
                                cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype) ||
        !(spec->rate >= 0 && spec->rate <= 1))
        return CFUND_BAD_ARGUMENT;
    const pointwise_kernel kernel = {"dropout", layer_kernels(context, spec->dtype)->dropout,
                                     2 * STREAM_CYCLES, WITH_KEY};
    const pointwise_job job = {.layout = spec->layout, .rate = spec->rate};
    return plan_pointwise(context, spec->dtype, kernel, job, plan);
}

cfund_status cfund_plan_softmax(const cfund_context *context, const cfund_softmax_spec *spec,
                                cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype)) return CFUND_BAD_ARGUMENT;
    const pointwise_kernel kernel = {spec->backward ? "softmax backward" : "softmax",
                                     layer_kernels(context, spec->dtype)->softmax,
                                     2 * EXPONENTIAL_CYCLES, ONLY_X};
    const pointwise_job job = {
        .layout = spec->layout, .backward = spec->backward, .logarithm = spec->logarithm};
    return plan_pointwise(context, spec->dtype, kernel, job, plan);
}
