/* Plans of optimizer steps, and of the sum of squares that vets their gradients. */
#include <limits.h>
#include <math.h>

#include "cfund/api/training.h"

enum { SQUARES, SETTINGS, FIRST_OF_STEP };
#define MOST_LISTS 6

typedef struct {
    cfund_plan header;
    const struct training_kernels *kernels;
    int count, lists, bypasses_cache;
    ptrdiff_t starts[];
} arrays_plan;

/* What sets a kernel's plan apart. `flops` is for an element, and `cycles` for a vector. */
typedef struct {
    const char *name;
    plan_runner *run;
    double flops, cycles;
    size_t settings_bytes; /* 0 if it is no step */
} arrays_kernel;

static cfund_status plan_arrays(const cfund_context *context, const cfund_arrays_spec *spec,
                                arrays_kernel kernel, cfund_plan **made) {
    static const char *const names[] = {"weights", "gradient", "updated",
                                        "average", "average",  "average"};
    const int count = spec->count, lists = kernel.settings_bytes ? 3 + spec->averages : 1;
    if (!is_dtype(spec->dtype) || count < 0 || (count && !spec->sizes)) return CFUND_BAD_ARGUMENT;
    if (count > INT_MAX / (MOST_LISTS + 1)) return CFUND_TOO_LARGE;
    ptrdiff_t total = 0;
    for (int i = 0; i < count; i++) {
        if (spec->sizes[i] < 0) return CFUND_BAD_SHAPE;
        if (spec->sizes[i] >= CFUND_SIZE_LIMIT - total) return CFUND_TOO_LARGE;
        total += spec->sizes[i];
    }
    arrays_plan *plan =
        cfund_plan_begin(context, sizeof *plan + ((size_t)count + 1) * sizeof(ptrdiff_t),
                         FIRST_OF_STEP + lists * count, kernel.name, kernel.run);
    if (!plan) return CFUND_NO_MEMORY;
    cfund_plan *header = &plan->header;
    plan->kernels = context->kernels[spec->dtype]->training;
    plan->count = count, plan->lists = lists;
    for (int i = 0; i < count; i++) plan->starts[i + 1] = plan->starts[i] + spec->sizes[i];
    plan->bypasses_cache = total * dtype_bytes(spec->dtype) > 4 * L3_BYTES / lists;
    header->info.flops = kernel.flops * (double)total;
    choose_workers(header, kernel.cycles * (double)total / context->kernels[spec->dtype]->lanes);

    add_array(header, "squares", CFUND_DOUBLES, 1, ARRAY_WRITTEN);
    if (kernel.settings_bytes)
        add_array(header, "settings", CFUND_DOUBLES,
                  (ptrdiff_t)(kernel.settings_bytes / sizeof(double)), ARRAY_READ);
    for (int list = 0; list < lists; list++)
        for (int i = 0; i < count; i++)
            add_array(header, lists > 1 ? names[list] : "x", reals(spec->dtype), spec->sizes[i],
                      list < 2 ? ARRAY_READ : ARRAY_WRITTEN);
    return cfund_plan_finish(header, made);
}

/* It runs backward, so that a step finds the first gradients still in cache. */
static cfund_status run_squares(const cfund_plan *header, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const arrays_plan *plan = (const arrays_plan *)header;
    (void)workspace, (void)bytes;
    *(double *)arrays[SQUARES] =
        cfund_stream_sum(header, plan->count, plan->starts, plan->kernels->squares, arrays + 1, 1);
    return CFUND_OK;
}

static cfund_status run_step(const cfund_plan *header, void *const *arrays, update_job job) {
    const arrays_plan *plan = (const arrays_plan *)header;
    void *const **lists[MOST_LISTS] = {&job.weights, &job.gradient, &job.updated,
                                       &job.m,       &job.v,        &job.largest_v};
    for (int i = 0; i < plan->lists; i++) *lists[i] = arrays + FIRST_OF_STEP + i * plan->count;
    job.bypasses_cache = plan->bypasses_cache;
    if (job.m_keep != 0 && !job.m) return CFUND_BAD_ARGUMENT;
    *(double *)arrays[SQUARES] =
        cfund_stream_sum(header, plan->count, plan->starts, plan->kernels->update, &job, 0);
    return CFUND_OK;
}

static cfund_status run_sgd(const cfund_plan *plan, void *const *arrays, char *workspace,
                            ptrdiff_t bytes) {
    const cfund_sgd_settings *s = arrays[SETTINGS];
    const update_job job = {
        .weight_decay = s->weight_decay,
        .m_keep = s->momentum,
        .m_take = 1 - s->dampening,
        .w_keep = 1,
        .rate = s->lr,
        .nesterov = s->nesterov != 0,
    };
    (void)workspace, (void)bytes;
    return run_step(plan, arrays, job);
}

static int is_decay_rate(double beta) { return beta >= 0 && beta < 1; }

static cfund_status run_adam(const cfund_plan *plan, void *const *arrays, char *workspace,
                             ptrdiff_t bytes) {
    const cfund_adam_settings *s = arrays[SETTINGS];
    (void)workspace, (void)bytes;
    if (!(s->step >= 1) || !is_decay_rate(s->beta1) || !is_decay_rate(s->beta2))
        return CFUND_BAD_ARGUMENT;
    const update_job job = {
        .weight_decay = s->weight_decay,
        .m_keep = s->beta1,
        .m_take = 1 - s->beta1,
        .v_keep = s->beta2,
        .v_take = 1 - s->beta2,
        .w_keep = 1 - s->lr * s->decoupled_decay,
        .rate = s->lr / (1 - pow(s->beta1, s->step)),
        .root_scale = 1 / sqrt(1 - pow(s->beta2, s->step)),
        .eps = s->eps,
    };
    return run_step(plan, arrays, job);
}

cfund_status cfund_plan_sum_of_squares(const cfund_context *context, const cfund_arrays_spec *spec,
                                       cfund_plan **plan) {
    const arrays_kernel kernel = {"sum of squares", run_squares, 2, 2, 0};
    return can_plan(context, spec, plan) ? plan_arrays(context, spec, kernel, plan)
                                         : CFUND_BAD_ARGUMENT;
}

cfund_status cfund_plan_sgd(const cfund_context *context, const cfund_arrays_spec *spec,
                            cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || spec->averages < 0 || spec->averages > 1)
        return CFUND_BAD_ARGUMENT;
    return plan_arrays(context, spec,
                       (arrays_kernel){"sgd", run_sgd, 4, 4, sizeof(cfund_sgd_settings)}, plan);
}

cfund_status cfund_plan_adam(const cfund_context *context, const cfund_arrays_spec *spec,
                             cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || spec->averages < 2 || spec->averages > 3)
        return CFUND_BAD_ARGUMENT;
    return plan_arrays(context, spec,
                       (arrays_kernel){"adam", run_adam, 14, 10, sizeof(cfund_adam_settings)},
                       plan);
}
