/* Copying between layouts. */
#include "cfund/api/layers.h"

typedef struct {
    cfund_plan header;
    copy_job job;
    cfund_task *task;
    ptrdiff_t tasks;
} copy_plan;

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

/* Cuts a copy that is not empty into tasks, and returns their number. */
static ptrdiff_t cut_into_blocks(copy_job *job) {
    sort_axes(job);
    merge_axes(job);
    for (int i = 2; i < 5; i++)
        if (job->shape[i] > 1 && job->from_strides[i] == 1) swap_axes(job, 1, i);

    /* A transpose takes square blocks, so that both sides move whole cache lines. */
    const int turns = job->shape[1] > 1 && job->from_strides[0] != 1 && job->from_strides[1] == 1;
    const ptrdiff_t columns = turns ? round_up(least(job->shape[1], 64), 16) : 1;
    job->block[0] = least(job->shape[0], round_up(LAYER_CHUNK / columns, 16));
    job->block[1] = round_up(ceil_div(LAYER_CHUNK, job->block[0]), turns ? 16 : 1);
    return ceil_div(job->shape[0], job->block[0]) * ceil_div(job->shape[1], job->block[1]) *
           job->shape[2] * job->shape[3] * job->shape[4];
}

static cfund_status run_copy(const cfund_plan *plan, void *const *arrays, char *workspace,
                             ptrdiff_t bytes) {
    const copy_plan *p = (const copy_plan *)plan;
    copy_job job = p->job;
    (void)workspace, (void)bytes;
    job.from = arrays[0];
    job.to = arrays[1];
    run_on_workers(plan, p->tasks, p->task, &job);
    return CFUND_OK;
}

cfund_status cfund_plan_copy(const cfund_context *context, const cfund_copy_spec *spec,
                             cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype)) return CFUND_BAD_ARGUMENT;
    copy_job job = {0};
    ptrdiff_t size = 1;
    for (int i = 0; i < 5; i++) {
        if (spec->shape[i] < 0) return CFUND_BAD_SHAPE;
        size = capped_product(size, spec->shape[i]);
        job.shape[i] = spec->shape[i];
        job.from_strides[i] = spec->from_strides[i];
        job.to_strides[i] = spec->to_strides[i];
    }
    if (size == CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    copy_plan *made = cfund_plan_begin(context, sizeof *made, 2, "copy", run_copy);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    const cfund_elements elements = reals(spec->dtype);
    const int use = size ? ARRAY_READ : ARRAY_OPTIONAL;
    cfund_add_strided_array(header, "from", elements, 5, job.shape, job.from_strides, use);
    cfund_add_strided_array(header, "to", elements, 5, job.shape, job.to_strides,
                            use | ARRAY_WRITTEN);
    choose_workers(header, STREAM_CYCLES * (double)size);
    made->tasks = size ? cut_into_blocks(&job) : 0;
    made->job = job;
    made->task = layer_kernels(context, spec->dtype)->copy;
    return cfund_plan_finish(header, plan);
}
