/* How plans are cut for many workers. Nothing here runs, so it needs no cores. */
#include "cfund/api/conv.h"
#include "check.h"

typedef struct {
    ptrdiff_t batch, in, out, size, kernel;
} layer;

static const layer LAYERS[] = {
    {1, 128, 128, 28, 3}, {64, 32, 64, 14, 3}, {128, 784, 256, 1, 1}, {8, 144, 32, 28, 1}};

static conv_plan plan_for(cfund_context *context, cfund_dtype dtype, layer l, cfund_conv_pass pass,
                          int threads) {
    const cfund_conv shape = {.dtype = dtype,
                              .pass = pass,
                              .batch = l.batch,
                              .in_channels = l.in,
                              .out_channels = l.out,
                              .groups = 1,
                              .input = {1, l.size, l.size},
                              .output = {1, l.size, l.size},
                              .kernel = {1, l.kernel, l.kernel},
                              .stride = {1, 1, 1},
                              .dilation = {1, 1, 1},
                              .pad = {0, l.kernel / 2, l.kernel / 2},
                              .prepacked = 1};
    conv_plan plan = {.context = context,
                      .kernels = context->kernels[dtype],
                      .shape = shape,
                      .source_channels_last = 1,
                      .target_channels_last = 1,
                      .pass = pass};
    CHECK(cfund_set_num_threads(context, threads) == CFUND_OK);
    cfund_conv_choose(&plan);
    return plan;
}

/* Products of one pixel, one source channel and one target channel, if every task were full. */
static double padded_products(const conv_plan *p) {
    double products = (double)(p->blocks * p->slices * p->slice_sources * p->slice_targets);
    for (int i = 0; i < CONV_AXES; i++) products *= (double)p->axes[i].block;
    return products;
}

static void check_cuts(cfund_context *context, cfund_dtype dtype, layer l, cfund_conv_pass pass) {
    const int is_gradient = pass == CFUND_CONV_WEIGHT_GRADIENT;
    const conv_plan alone = plan_for(context, dtype, l, pass, 1);
    for (int threads = 2; threads <= 64; threads += 1 + threads / 4) {
        const conv_plan p = plan_for(context, dtype, l, pass, threads);
        const ptrdiff_t tasks = (is_gradient ? p.chunks : p.blocks) * p.slices;
        CHECK(2 * p.workers > least(threads, 8) && p.workers <= least(threads, tasks));
        CHECK(padded_products(&p) <= 1.5 * padded_products(&alone));
        CHECK(p.workspace_bytes <= p.workers * alone.scratch.bytes + alone.workspace_bytes);

        /* What fixes the order of the sums. */
        CHECK(p.algorithm == alone.algorithm && (!is_gradient || p.chunks == alone.chunks));
        for (int i = 0; i < CONV_AXES && is_gradient; i++)
            CHECK(p.axes[i].block == alone.axes[i].block);
    }
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    const int threads = cfund_get_num_threads(context);
    for (size_t i = 0; i < sizeof LAYERS / sizeof *LAYERS; i++) {
        check_cuts(context, dtype, LAYERS[i], CFUND_CONV_FORWARD);
        check_cuts(context, dtype, LAYERS[i], CFUND_CONV_TRANSPOSED);
        check_cuts(context, dtype, LAYERS[i], CFUND_CONV_WEIGHT_GRADIENT);
    }
    CHECK(cfund_set_num_threads(context, threads) == CFUND_OK);
}
