/* Activations, sums, dropout and softmax. */
#include "cfund/api/layers.h"

#define EXPONENTIAL_CYCLES 0.7

static cfund_status check_job(const cfund_context *context, cfund_dtype dtype,
                              const pointwise_job *job) {
    if (!context || !job->x || !job->out || (job->backward && !job->other))
        return CFUND_BAD_ARGUMENT;
    return check_layout(dtype, job->layout);
}

/* Each task takes the work that starts within its chunk of the elements. */
static cfund_status run_chunks(const cfund_context *context, cfund_dtype dtype, double cycles,
                               cfund_task *task, pointwise_job *job) {
    const ptrdiff_t size = layout_size(job->layout);
    return run_layer(context, dtype, workers_for(context, cycles * (double)size),
                     ceil_div(size, LAYER_CHUNK), task, job);
}

static cfund_status run_activation(const cfund_context *context, cfund_dtype dtype,
                                   pointwise_job job) {
    const cfund_activation_kind kind = job.activation.kind;
    const cfund_status status = check_job(context, dtype, &job);
    if (status != CFUND_OK) return status;
    if ((unsigned)kind >= CFUND_ACTIVATION_COUNT) return CFUND_BAD_ARGUMENT;
    return run_chunks(context, dtype, kind <= CFUND_LEAKY_RELU ? STREAM_CYCLES : EXPONENTIAL_CYCLES,
                      layer_kernels(context, dtype)->activate, &job);
}

cfund_status cfund_activate(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                            cfund_activation activation, const void *x, const void *addend,
                            void *y) {
    const pointwise_job job = {{1, 1, count, 0}, x, addend, y, .activation = activation};
    return run_activation(context, dtype, job);
}

cfund_status cfund_activate_backward(const cfund_context *context, cfund_dtype dtype,
                                     ptrdiff_t count, cfund_activation activation, const void *dy,
                                     const void *saved, void *dx) {
    const pointwise_job job = {{1, 1, count, 0}, saved, dy, dx, 1, .activation = activation};
    return run_activation(context, dtype, job);
}

cfund_status cfund_dropout(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           double rate, uint64_t key, const void *x, void *y) {
    pointwise_job job = {layout, x, NULL, y, .rate = rate, .key = key};
    const cfund_status status = check_job(context, dtype, &job);
    if (status != CFUND_OK) return status;
    if (!(rate >= 0 && rate <= 1)) return CFUND_BAD_ARGUMENT;
    return run_chunks(context, dtype, 2 * STREAM_CYCLES, layer_kernels(context, dtype)->dropout,
                      &job);
}

static cfund_status run_softmax(const cfund_context *context, cfund_dtype dtype,
                                pointwise_job job) {
    const cfund_status status = check_job(context, dtype, &job);
    if (status != CFUND_OK) return status;
    return run_chunks(context, dtype, 2 * EXPONENTIAL_CYCLES,
                      layer_kernels(context, dtype)->softmax, &job);
}

cfund_status cfund_softmax(const cfund_context *context, cfund_dtype dtype, cfund_layout layout,
                           int logarithm, const void *x, void *y) {
    const pointwise_job job = {layout, x, NULL, y, .logarithm = logarithm};
    return run_softmax(context, dtype, job);
}

cfund_status cfund_softmax_backward(const cfund_context *context, cfund_dtype dtype,
                                    cfund_layout layout, int logarithm, const void *dy,
                                    const void *y, void *dx) {
    const pointwise_job job = {layout, y, dy, dx, 1, .logarithm = logarithm};
    return run_softmax(context, dtype, job);
}
