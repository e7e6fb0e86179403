#include "cfund/runtime/platform.h"

#if defined(CFUND_ARM)
#define CFUND_BITS 32
#define CFUND_TABLE cfund_neon_f32
#include "cfund/simd/neon.h"
#include "cfund/kernels/table.h"
#endif
