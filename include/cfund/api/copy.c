/* Copying between layouts. */
#include "cfund/api/layers.h"

static ptrdiff_t magnitude(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

static void exchange(ptrdiff_t *values, int a, int b) {
    const ptrdiff_t value = values[a];
    values[a] = values[b];
    values[b] = value;
}

static void swap_axes(copy_job *job, int a, int b) {
    exchange(job->shape, a, b);
    exchange(job->from_strides, a, b);
    exchange(job->to_strides, a, b);
}

/* Puts the axes in the order of the target's memory, with those of one cell last. */
static void sort_axes(copy_job *job) {
    for (int end = 4; end > 0; end--)
        for (int i = 0; i < end; i++)
            if (job->shape[i] == 1 ||
                (job->shape[i + 1] > 1 &&
                 magnitude(job->to_strides[i]) > magnitude(job->to_strides[i + 1])))
                swap_axes(job, i, i + 1);
}

/* Joins the axes that continue each other in both tensors. */
static void merge_axes(copy_job *job) {
    for (int kept = 0, i = 1; i < 5; i++) {
        if (job->from_strides[i] == job->from_strides[kept] * job->shape[kept] &&
            job->to_strides[i] == job->to_strides[kept] * job->shape[kept]) {
            job->shape[kept] *= job->shape[i];
            job->shape[i] = 1;
        } else {
            swap_axes(job, ++kept, i);
        }
    }
}

cfund_status cfund_copy(const cfund_context *context, cfund_dtype dtype, const cfund_tensor *from,
                        const cfund_tensor *to) {
    if (!context || !is_dtype(dtype) || !from || !to) return CFUND_BAD_ARGUMENT;
    copy_job job = {.from = from->data, .to = to->data};
    ptrdiff_t size = 1;
    for (int i = 0; i < 5; i++) {
        if (from->shape[i] != to->shape[i] || to->shape[i] < 0) return CFUND_BAD_SHAPE;
        size = capped_product(size, to->shape[i]);
        job.shape[i] = to->shape[i];
        job.from_strides[i] = from->strides[i];
        job.to_strides[i] = to->strides[i];
    }
    if (size == 0) return CFUND_OK;
    if (size == CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    if (!job.from || !job.to) return CFUND_BAD_ARGUMENT;

    sort_axes(&job);
    merge_axes(&job);
    for (int i = 2; i < 5; i++)
        if (job.shape[i] > 1 && job.from_strides[i] == 1) swap_axes(&job, 1, i);

    /* A transpose takes square blocks, so that both sides move whole cache lines. */
    const int turns = job.shape[1] > 1 && job.from_strides[0] != 1 && job.from_strides[1] == 1;
    const ptrdiff_t columns = turns ? round_up(least(job.shape[1], 64), 16) : 1;
    job.block[0] = least(job.shape[0], round_up(LAYER_CHUNK / columns, 16));
    job.block[1] = round_up(ceil_div(LAYER_CHUNK, job.block[0]), turns ? 16 : 1);
    const ptrdiff_t tasks = ceil_div(job.shape[0], job.block[0]) *
                            ceil_div(job.shape[1], job.block[1]) * job.shape[2] * job.shape[3] *
                            job.shape[4];
    return run_layer(context, dtype, workers_for(context, STREAM_CYCLES * (double)size), tasks,
                     layer_kernels(context, dtype)->copy, &job);
}
