#include "cfund/runtime/platform.h"

#if defined(CFUND_ARM)
#define CFUND_BITS 64
#define CFUND_TABLE cfund_neon_f64
#include "cfund/simd/neon.h"
#include "cfund/kernels/table.h"
#endif
