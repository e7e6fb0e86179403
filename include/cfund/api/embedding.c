/* Looking rows up in a table, and the table's gradient. */
#include "cfund/api/layers.h"

typedef struct {
    cfund_plan header;
    cfund_look_up_spec spec;
} look_up_plan;

static cfund_status run_look_up(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const cfund_look_up_spec *s = &((const look_up_plan *)plan)->spec;
    const struct layer_kernels *kernels = layer_kernels(&plan->context, s->dtype);
    const ptrdiff_t part = s->backward ? most(ceil_div(s->rows, plan->info.workers), 1)
                                       : ceil_div(LAYER_CHUNK, most(s->columns, 1));
    look_up_job job = {arrays[0], arrays[1], arrays[2], s->rows, s->columns, s->count, part, 0};
    (void)workspace, (void)bytes;
    if (s->backward)
        run_on_workers(plan, ceil_div(most(s->rows, 1), part), kernels->sum_by_token, &job);
    else
        run_on_workers(plan, ceil_div(s->count, part), kernels->look_up, &job);
    return job.failed ? CFUND_BAD_ARGUMENT : CFUND_OK;
}

cfund_status cfund_plan_look_up(const cfund_context *context, const cfund_look_up_spec *spec,
                                cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || spec->rows < 0) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t count = spec->count, columns = spec->columns;
    const cfund_status status = check_layout(spec->dtype, (cfund_layout){count, columns, 1, 0});
    if (status != CFUND_OK) return status;
    look_up_plan *made = cfund_plan_begin(
        context, sizeof *made, 3, spec->backward ? "look up backward" : "look up", run_look_up);
    if (!made) return CFUND_NO_MEMORY;
    cfund_plan *header = &made->header;
    made->spec = *spec;
    const ptrdiff_t table = capped_product(spec->rows, columns), y = count * columns;
    const int backward = spec->backward;
    add_array(header, backward ? "dy" : "table", reals(spec->dtype), backward ? y : table,
              ARRAY_READ);
    add_array(header, "tokens", CFUND_INTEGERS, count, ARRAY_READ);
    add_array(header, backward ? "dtable" : "y", reals(spec->dtype), backward ? table : y,
              ARRAY_WRITTEN);
    /* Starting a row costs as much as copying about 16 elements. */
    choose_workers(header, STREAM_CYCLES * ((double)count * (double)(columns + 16) +
                                            (backward ? (double)table : 0)));
    return cfund_plan_finish(header, plan);
}
