#define CFUND_BITS 32
#define CFUND_TABLE cfund_scalar_f32
#include "cfund/simd/scalar.h"
#include "cfund/kernels/table.h"
