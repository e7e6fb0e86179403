/* Plans for the parts of FFT filtering that are not transforms. */
#include "cfund/api/signal.h"

typedef struct {
    cfund_plan header;
    const struct signal_kernels *kernels;
    cfund_spectra spectra;
    ptrdiff_t count;
} sweep_plan;

/* `cycles` is for a vector of the `count` values. */
static sweep_plan *begin(const cfund_context *context, cfund_dtype dtype, const char *name,
                         plan_runner *run, ptrdiff_t count, double cycles) {
    sweep_plan *made = cfund_plan_begin(context, sizeof *made, 3, name, run);
    if (!made) return NULL;
    made->kernels = context->kernels[dtype]->signal;
    made->count = count;
    made->header.keeps_denormals = 1;
    made->header.info.flops = cycles * (double)count;
    choose_workers(&made->header, made->header.info.flops / context->kernels[dtype]->lanes);
    return made;
}

static cfund_status run_spectra(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const sweep_plan *p = (const sweep_plan *)plan;
    (void)workspace, (void)bytes;
    p->kernels->spectra(plan, &p->spectra, arrays[1], arrays[0]);
    return CFUND_OK;
}

static cfund_status run_range(const cfund_plan *plan, void *const *arrays, char *workspace,
                              ptrdiff_t bytes) {
    const sweep_plan *p = (const sweep_plan *)plan;
    (void)workspace, (void)bytes;
    p->kernels->range(plan, arrays[0], p->count, arrays[1]);
    return CFUND_OK;
}

static cfund_status run_census(const cfund_plan *plan, void *const *arrays, char *workspace,
                               ptrdiff_t bytes) {
    const sweep_plan *p = (const sweep_plan *)plan;
    (void)workspace, (void)bytes;
    p->kernels->census(plan, arrays[0], p->count, arrays[1], arrays[2]);
    return CFUND_OK;
}

cfund_status cfund_plan_spectra(const cfund_context *context, const cfund_spectra *s,
                                cfund_plan **plan) {
    if (!can_plan(context, s, plan) || !is_dtype(s->dtype)) return CFUND_BAD_ARGUMENT;
    if (!is_within(s->batch, 0) || !is_within(s->rows, 0) || !is_within(s->taps, 1) ||
        !is_within(s->bins, 0) || (s->kernels != 1 && s->kernels != s->batch))
        return CFUND_BAD_SHAPE;
    const ptrdiff_t rows = capped_product(most(s->batch, 1), s->rows + s->taps), row = 2 * s->bins;
    if (capped_product(rows, 8 * row) == CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    sweep_plan *made = begin(context, s->dtype, "spectra", run_spectra, row * s->batch * s->rows,
                             (double)(s->taps + 4));
    if (!made) return CFUND_NO_MEMORY;
    made->spectra = *s;
    add_array(&made->header, "kernel", reals(s->dtype), row * s->kernels * s->taps, ARRAY_READ);
    add_array(&made->header, "x", reals(s->dtype), row * s->batch * (s->rows + s->taps - 1),
              ARRAY_WRITTEN);
    return cfund_plan_finish(&made->header, plan);
}

cfund_status cfund_plan_range(const cfund_context *context, const cfund_flat_spec *spec,
                              cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype)) return CFUND_BAD_ARGUMENT;
    if (!is_within(spec->count, 1)) return CFUND_BAD_SHAPE;
    sweep_plan *made = begin(context, spec->dtype, "range", run_range, spec->count, 1);
    if (!made) return CFUND_NO_MEMORY;
    add_array(&made->header, "x", reals(spec->dtype), spec->count, ARRAY_READ);
    add_array(&made->header, "range", CFUND_DOUBLES, 2, ARRAY_WRITTEN);
    return cfund_plan_finish(&made->header, plan);
}

cfund_status cfund_plan_census(const cfund_context *context, const cfund_flat_spec *spec,
                               cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype)) return CFUND_BAD_ARGUMENT;
    if (!is_within(spec->count, 0)) return CFUND_BAD_SHAPE;
    sweep_plan *made = begin(context, spec->dtype, "census", run_census, spec->count, 4);
    if (!made) return CFUND_NO_MEMORY;
    add_array(&made->header, "x", reals(spec->dtype), spec->count, ARRAY_READ);
    add_array(&made->header, "limits", CFUND_DOUBLES, CFUND_CENSUS_LIMITS, ARRAY_READ);
    add_array(&made->header, "below", CFUND_INTEGERS, CFUND_CENSUS_LIMITS, ARRAY_WRITTEN);
    return cfund_plan_finish(&made->header, plan);
}

cfund_status cfund_filter_tasks(const cfund_context *context, int workers, ptrdiff_t count,
                                cfund_task *run, void *job) {
    if (!context || !run || workers < 1 || !is_within(count, 0)) return CFUND_BAD_ARGUMENT;
    cfund_pool_run(context->pool, workers, count, run, job);
    return CFUND_OK;
}
