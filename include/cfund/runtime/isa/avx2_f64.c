#include "cfund/runtime/platform.h"

#if defined(CFUND_X86)
#define CFUND_BITS 64
#define CFUND_TABLE cfund_avx2_f64
#include "cfund/simd/avx2.h"
#include "cfund/kernels/table.h"
#endif
