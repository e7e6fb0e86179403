/* Pooling, normalisation and elementwise layers. */
#include "cfund/api/layers.h"
#include "cfund/kernels/activation.h"
#include "cfund/kernels/copy.h"
#include "cfund/kernels/lanes.h"

#include "cfund/kernels/layers/pointwise.h"
#include "cfund/kernels/layers/softmax.h"
#include "cfund/kernels/layers/normalize.h"
#include "cfund/kernels/layers/gather.h"

static const struct layer_kernels LAYER_KERNELS = {
    .run = cfund_pool_run,
    .copy = copy_task,
    .activate = activate_task,
    .dropout = dropout_task,
    .softmax = softmax_task,
    .gather = gather_band_task,
    .plane_mean = plane_mean_task,
    .batch_norm = batch_norm_task,
    .layer_norm = layer_norm_task,
};
