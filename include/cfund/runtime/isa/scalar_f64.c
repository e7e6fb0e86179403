#define CFUND_BITS 64
#define CFUND_TABLE cfund_scalar_f64
#include "cfund/simd/scalar.h"
#include "cfund/kernels/table.h"
