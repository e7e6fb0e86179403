/* Dropout and softmax. */
#include "cfund/api/layers.h"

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
    enum { ONLY_X, WITH_KEY } inputs; /* of the forward pass */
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
    else if (kernel.inputs == WITH_KEY)
        add_array(header, "key", CFUND_KEYS, 1, ARRAY_READ);
    add_array(header, job.backward ? "dx" : "y", reals(dtype), size, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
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
                                     3 * COSTLY_CYCLES, ONLY_X};
    const pointwise_job job = {
        .layout = spec->layout, .backward = spec->backward, .logarithm = spec->logarithm};
    return plan_pointwise(context, spec->dtype, kernel, job, plan);
}
