#include "cfund/runtime/platform.h"

#if defined(CFUND_ARM) && defined(CFUND_BFLOAT16)
#define CFUND_BITS 32
#define CFUND_TABLE cfund_neon_bfloat16
#include "cfund/simd/neon_bfloat16.h"
#include "cfund/kernels/bfloat16_table.h"
#endif
