#include "cfund/runtime/platform.h"

#if defined(CFUND_X86) && defined(CFUND_BFLOAT16)
#define CFUND_BITS 32
#define CFUND_TABLE cfund_avx512_bfloat16
#include "cfund/simd/avx512_bfloat16.h"
#include "cfund/kernels/bfloat16_table.h"
#endif
