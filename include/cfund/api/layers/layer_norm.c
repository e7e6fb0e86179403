/* Plans a layer normalisation. */
#include "cfund/api/layers.h"

/* Tasks that each have a set of sums: of so many rows that adding the sets costs little. */
static ptrdiff_t summing_tasks(ptrdiff_t rows, ptrdiff_t columns) {
    return most(least(rows / most(16, ceil_div(2 * LAYER_CHUNK, columns)), 64), 1);
}

typedef struct {
    cfund_plan header;
    cfund_dtype dtype;
    layer_norm_job job;
    ptrdiff_t parts;
} layer_norm_plan;

static cfund_status run_layer_norm(const cfund_plan *plan, void *const *arrays, char *workspace,
                                   ptrdiff_t bytes) {
    const layer_norm_plan *p = (const layer_norm_plan *)plan;
    layer_norm_job job = p->job;
    (void)workspace, (void)bytes;
    job.x = arrays[0], job.weight = arrays[1], job.bias = arrays[2], job.out = arrays[3];
    run_on_workers(plan, p->parts, layer_kernels(&plan->context, p->dtype)->layer_norm, &job);
    return CFUND_OK;
}

static cfund_status run_layer_norm_backward(const cfund_plan *plan, void *const *arrays,
                                            char *workspace, ptrdiff_t bytes) {
    const layer_norm_plan *p = (const layer_norm_plan *)plan;
    layer_norm_job job = p->job;
    void *dweight = arrays[4], *dbias = arrays[5];
    (void)bytes;
    if (!dweight != !dbias) return CFUND_BAD_ARGUMENT;
    job.x = arrays[0], job.weight = arrays[1], job.dy = arrays[2], job.out = arrays[3];
    job.sums = dweight ? (double *)workspace : NULL;
    run_on_workers(plan, p->parts, layer_kernels(&plan->context, p->dtype)->layer_norm, &job);
    if (!dweight) return CFUND_OK;
    add_parts(job.sums, p->parts, 2 * job.columns);
    for (ptrdiff_t i = 0; i < job.columns; i++) {
        put_real(p->dtype, dbias, i, job.sums[i]);
        put_real(p->dtype, dweight, i, job.sums[job.columns + i]);
    }
    return CFUND_OK;
}

cfund_status cfund_plan_layer_norm(const cfund_context *context, const cfund_layer_norm_spec *spec,
                                   cfund_plan **plan) {
    if (!can_plan(context, spec, plan)) return CFUND_BAD_ARGUMENT;
    const cfund_dtype dtype = spec->dtype;
    const ptrdiff_t rows = spec->rows, columns = spec->columns;
    if (columns < 1) return CFUND_BAD_SHAPE;
    const cfund_status status = check_layout(dtype, (cfund_layout){rows, columns, 1, 0});
    if (status != CFUND_OK) return status;
    layer_norm_plan *made = cfund_plan_begin(
        context, sizeof *made, 6, spec->backward ? "layer norm backward" : "layer norm",
        spec->backward ? run_layer_norm_backward : run_layer_norm);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    made->dtype = dtype;
    made->parts = spec->backward ? summing_tasks(rows, columns)
                                 : ceil_div(rows, ceil_div(LAYER_CHUNK, columns));
    made->job = (layer_norm_job){rows, columns, ceil_div(rows, most(made->parts, 1)), spec->eps,
                                 .keeps_mean = spec->keeps_mean};
    header->info.flops = (spec->backward ? 12 : 7) * (double)(rows * columns);
    choose_workers(header, (2 * STREAM_CYCLES * (double)columns + 20) * (double)rows);

    add_array(header, "x", reals(dtype), rows * columns, ARRAY_READ);
    add_array(header, "weight", reals(dtype), columns, ARRAY_OPTIONAL);
    if (spec->backward) {
        add_array(header, "dy", reals(dtype), rows * columns, ARRAY_READ);
        add_array(header, "dx", reals(dtype), rows * columns, ARRAY_WRITTEN);
        add_array(header, "dweight", reals(dtype), columns, ARRAY_WRITTEN | ARRAY_OPTIONAL);
        add_array(header, "dbias", reals(dtype), columns, ARRAY_WRITTEN | ARRAY_OPTIONAL);
        reserve(&header->info.workspace_bytes, made->parts * 2 * columns, sizeof(double));
    } else {
        add_array(header, "bias", reals(dtype), columns, ARRAY_OPTIONAL);
        add_array(header, "y", reals(dtype), rows * columns, ARRAY_WRITTEN);
    }
    return cfund_plan_finish(header, plan);
}
