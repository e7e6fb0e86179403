/* Float64 on a CPU with no vectors is too rare to earn unrolled loops, and 3% of the wheel. */
#undef CFUND_QUICK_BUILD
#define CFUND_QUICK_BUILD
#define CFUND_BITS 64
#define CFUND_TABLE cfund_scalar_f64
#include "cfund/simd/scalar.h"
#include "cfund/kernels/table.h"
