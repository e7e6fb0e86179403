/* Every kernel, compiled for one instruction set and one dtype. The including file has chosen both,
 * and names the table in CFUND_TABLE. */
#include "cfund/kernels/tile.h"
#include "cfund/kernels/product.h"
#include "cfund/kernels/activation.h"

const cfund_kernels CFUND_TABLE = {
    .lanes = LANES,
    .tile_sums = TILE_SUMS,
    .panel_vecs = PANEL_VECS,
};

#if defined(CFUND_TARGET_PUSHED)
#pragma clang attribute pop
#endif
