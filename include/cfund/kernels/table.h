/* Every kernel, compiled for one instruction set and one dtype. The including file has chosen both,
 * and names the table in CFUND_TABLE. */
#include "cfund/kernels/conv/passes.h"
#include "cfund/kernels/recurrent/backward.h"
#include "cfund/kernels/training/entries.h"
#include "cfund/kernels/layers/table.h"
#include "cfund/kernels/signal/table.h"

const cfund_kernels CFUND_TABLE = {
    .lanes = LANES,
    .tile_sums = TILE_SUMS,
    .panel_vecs = PANEL_VECS,
    .conv = &CONV_KERNELS,
    .recurrent = &RECURRENT_KERNELS,
    .training = &training_entries,
    .layers = &LAYER_KERNELS,
    .signal = &signal_table,
};

#if defined(CFUND_TARGET_PUSHED)
#pragma clang attribute pop
#endif
