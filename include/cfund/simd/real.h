/* The element type, which CFUND_BITS picks, and the system headers that kernels use. They come
 * before a vector header switches the compiler's target, so that they keep the baseline one. */
#ifndef CFUND_REAL_H
#define CFUND_REAL_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "cfund/runtime/context.h"

#if CFUND_BITS == 32
typedef float real;
#define BY_DTYPE(f32, f64) f32
#else
typedef double real;
#define BY_DTYPE(f32, f64) f64
#endif

#define REAL_MAX BY_DTYPE(FLT_MAX, DBL_MAX)
#define REAL_MIN BY_DTYPE(FLT_MIN, DBL_MIN)

#endif
