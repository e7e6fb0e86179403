/* Plans of losses. */
#include "cfund/api/training.h"

typedef struct {
    cfund_plan header;
    const struct training_kernels *kernels;
    ptrdiff_t count;
    cfund_pairwise_kind kind;
    cross_entropy_job rows;
} training_plan;

/* What sets a kernel's plan apart. `flops` is for an element, and `cycles` for a vector. */
typedef struct {
    const char *name;
    plan_runner *run;
    double flops, cycles;
} training_kernel;

static cfund_status begin(const cfund_context *context, cfund_dtype dtype, ptrdiff_t count,
                          training_kernel kernel, training_plan **plan) {
    if (!is_dtype(dtype)) return CFUND_BAD_ARGUMENT;
    if (count < 0) return CFUND_BAD_SHAPE;
    training_plan *made = *plan =
        cfund_plan_begin(context, sizeof *made, 8, kernel.name, kernel.run);
    if (!made) return CFUND_NO_MEMORY;
    made->kernels = context->kernels[dtype]->training;
    made->count = count;
    made->header.info.flops = kernel.flops * (double)count;
    choose_workers(&made->header, kernel.cycles * (double)count / context->kernels[dtype]->lanes);
    return CFUND_OK;
}

static cfund_status run_cross_entropy(const cfund_plan *plan, void *const *arrays, char *workspace,
                                      ptrdiff_t bytes) {
    const training_plan *p = (const training_plan *)plan;
    cross_entropy_job job = p->rows;
    (void)workspace, (void)bytes;
    job.scale = *(const double *)arrays[0];
    job.logits = arrays[1], job.labels = arrays[2], job.weights = arrays[3];
    job.losses = arrays[4], job.gradient = arrays[5];
    run_on_workers(plan, ceil_div(job.rows, job.task_rows), p->kernels->cross_entropy, &job);
    return CFUND_OK;
}

cfund_status cfund_plan_cross_entropy(const cfund_context *context,
                                      const cfund_cross_entropy_spec *spec, cfund_plan **plan) {
    if (!can_plan(context, spec, plan)) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t rows = spec->rows, classes = spec->classes;
    if (rows < 0 || classes < 1) return CFUND_BAD_SHAPE;
    if (classes >= CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    const training_kernel kernel = {"cross entropy", run_cross_entropy, 5, 0};
    training_plan *made;
    const cfund_status status =
        begin(context, spec->dtype, capped_product(rows, classes), kernel, &made);
    if (status != CFUND_OK) return status;
    cfund_plan *header = &made->header;
    const ptrdiff_t vectors = ceil_div(classes, context->kernels[spec->dtype]->lanes);
    const ptrdiff_t row_cycles = 60 + 12 * vectors, task_cycles = 4000;
    made->rows = (cross_entropy_job){rows, classes, .task_rows = ceil_div(task_cycles, row_cycles)};
    choose_workers(header, (double)rows * (double)row_cycles);

    const cfund_elements elements = reals(spec->dtype);
    add_array(header, "scale", CFUND_DOUBLES, 1, ARRAY_READ);
    add_array(header, "logits", elements, made->count, ARRAY_READ);
    add_array(header, "labels", CFUND_INTEGERS, rows, ARRAY_READ);
    add_array(header, "weights", elements, classes, ARRAY_OPTIONAL);
    add_array(header, "losses", elements, rows, ARRAY_WRITTEN);
    add_array(header, "gradient", elements, made->count, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
}

static cfund_status run_pairwise_loss(const cfund_plan *plan, void *const *arrays, char *workspace,
                                      ptrdiff_t bytes) {
    const training_plan *p = (const training_plan *)plan;
    const pairwise_job job = {
        p->kind,  *(const double *)arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], arrays[5],
        arrays[6]};
    (void)workspace, (void)bytes;
    *(double *)arrays[7] = cfund_stream_sum(plan, 1, (const ptrdiff_t[]){0, p->count},
                                            p->kernels->pairwise_loss, &job, 0);
    return CFUND_OK;
}

cfund_status cfund_plan_pairwise_loss(const cfund_context *context,
                                      const cfund_pairwise_loss_spec *spec, cfund_plan **plan) {
    static const training_kernel SQUARED = {"squared error", run_pairwise_loss, 4, 4},
                                 LOGISTIC = {"logistic loss", run_pairwise_loss, 16, 24};
    if (!can_plan(context, spec, plan) ||
        (spec->kind != CFUND_SQUARED_ERROR && spec->kind != CFUND_LOGISTIC))
        return CFUND_BAD_ARGUMENT;
    training_plan *made;
    const ptrdiff_t count = spec->count;
    const cfund_status status = begin(context, spec->dtype, count,
                                      spec->kind == CFUND_LOGISTIC ? LOGISTIC : SQUARED, &made);
    if (status != CFUND_OK) return status;
    cfund_plan *header = &made->header;
    const cfund_elements elements = reals(spec->dtype);
    made->kind = spec->kind;
    add_array(header, "scale", CFUND_DOUBLES, 1, ARRAY_READ);
    add_array(header, "outputs", elements, count, ARRAY_READ);
    add_array(header, "targets", elements, count, ARRAY_READ);
    add_array(header, "weights", elements, count, ARRAY_OPTIONAL);
    add_array(header, "positive_weights", elements, count, ARRAY_OPTIONAL);
    add_array(header, "losses", elements, count, ARRAY_WRITTEN | ARRAY_OPTIONAL);
    add_array(header, "gradient", elements, count, ARRAY_WRITTEN);
    add_array(header, "sum", CFUND_DOUBLES, 1, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
}
