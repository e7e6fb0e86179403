/* Pooling, normalisation and elementwise layers. */
#include "cfund/api/batch_norm.h"
#include "cfund/api/map.h"
#include "cfund/api/windows.h"
#include "cfund/kernels/activation.h"
#include "cfund/kernels/copy.h"
#include "cfund/kernels/lanes.h"

#include "cfund/kernels/layers/map.h"
#include "cfund/kernels/layers/pointwise.h"
#include "cfund/kernels/layers/borders.h"
#include "cfund/kernels/layers/softmax.h"
#include "cfund/kernels/layers/moments.h"
#include "cfund/kernels/layers/batch_norm_sweeps.h"
#include "cfund/kernels/layers/batch_norm_pooled.h"
#include "cfund/kernels/layers/batch_norm.h"
#include "cfund/kernels/layers/layer_norm.h"
#include "cfund/kernels/layers/gather.h"
#include "cfund/kernels/layers/pool_rows.h"
#include "cfund/kernels/layers/enlarge.h"

static const struct layer_kernels LAYER_KERNELS = {
    .look_up = look_up_task,
    .sum_by_token = sum_by_token_task,
    .borders = borders_task,
    .dropout = dropout_task,
    .softmax = softmax_task,
    .map = map_task,
    .gather = gather_band_task,
    .pool_rows = pool_rows_task,
    .enlarge = enlarge_task,
    .plane_mean = plane_mean_task,
    .batch_norm = batch_norm,
    .layer_norm = layer_norm_task,
};
