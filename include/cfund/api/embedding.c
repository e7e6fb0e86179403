/* Looking rows up in a table. */
#include "cfund/api/layers.h"

typedef struct {
    cfund_plan header;
    cfund_look_up_spec spec;
} look_up_plan;

static cfund_status run_look_up(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const cfund_look_up_spec *s = &((const look_up_plan *)plan)->spec;
    const ptrdiff_t part = ceil_div(LAYER_CHUNK, most(s->columns, 1));
    look_up_job job = {arrays[0], arrays[1], arrays[2], s->rows, s->columns, s->count, part, 0};
    (void)workspace, (void)bytes;
    run_on_workers(plan, ceil_div(s->count, part), layer_kernels(&plan->context, s->dtype)->look_up,
                   &job);
    return job.failed ? CFUND_BAD_ARGUMENT : CFUND_OK;
}

cfund_status cfund_plan_look_up(const cfund_context *context, const cfund_look_up_spec *spec,
                                cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || spec->rows < 0) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t count = spec->count, columns = spec->columns;
    const cfund_status status = check_layout(spec->dtype, (cfund_layout){count, columns, 1, 0});
    if (status != CFUND_OK) return status;
    look_up_plan *made = cfund_plan_begin(context, sizeof *made, 3, "look up", run_look_up);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    made->spec = *spec;
    add_array(header, "table", reals(spec->dtype), capped_product(spec->rows, columns), ARRAY_READ);
    add_array(header, "tokens", CFUND_INTEGERS, count, ARRAY_READ);
    add_array(header, "y", reals(spec->dtype), count * columns, ARRAY_WRITTEN);
    /* Starting a row costs as much as copying about 16 elements. */
    choose_workers(header, STREAM_CYCLES * (double)count * (double)(columns + 16));
    return cfund_plan_finish(header, plan);
}
