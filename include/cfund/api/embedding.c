/* Looking rows up in a table. */
#include "cfund/api/layers.h"

cfund_status cfund_look_up(const cfund_context *context, cfund_dtype dtype, ptrdiff_t rows,
                           ptrdiff_t columns, const void *table, ptrdiff_t count,
                           const ptrdiff_t *tokens, void *y) {
    const cfund_status status = check_layout(dtype, (cfund_layout){count, columns, 1, 0});
    if (status != CFUND_OK) return status;
    if (!context || !table || !tokens || !y || rows < 0) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t part = ceil_div(LAYER_CHUNK, most(columns, 1));
    look_up_job job = {table, tokens, y, rows, columns, count, part, 0};
    /* Starting a row costs as much as copying about 16 elements. */
    const int workers =
        workers_for(context, STREAM_CYCLES * (double)count * (double)(columns + 16));
    run_layer(context, dtype, workers, ceil_div(count, part),
              layer_kernels(context, dtype)->look_up, &job);
    return job.failed ? CFUND_BAD_ARGUMENT : CFUND_OK;
}
