#include "cfund/runtime/platform.h"

#if defined(CFUND_X86)
#define CFUND_BITS 32
#define CFUND_TABLE cfund_avx512_f32
#include "cfund/simd/avx512.h"
#include "cfund/kernels/table.h"
#endif
