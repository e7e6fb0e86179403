/* cfund: convolutions and recurrent networks on the CPU, in C99.
 *
 * Compile every .c file under cfund/ with this folder on the include path, and link with the
 * maths and thread libraries. The instruction set is chosen at run time, and needs no flags, except
 * /arch for the avx2_* and avx512_* files under MSVC.
 *
 * - The caller supplies outputs and workspace. Unless stated, outputs overlap neither inputs nor
 *   each other.
 * - Sizes and strides count elements, unless their name says bytes.
 * - Results have the same bits at any thread count, if compiled with -ffp-contract=off.
 * - Any number of threads may share a context.
 */
#ifndef CFUND_H
#define CFUND_H

#include <stddef.h>
#include <stdint.h>

#define CFUND_VERSION_MAJOR 0
#define CFUND_VERSION_MINOR 1
#define CFUND_VERSION_PATCH 0

#ifdef __cplusplus
extern "C" {
#endif

/* Each of these builds on those before it. */
#include "cfund/public/base.h"

#include "cfund/public/plan.h"

#include "cfund/public/conv.h"
#include "cfund/public/layers.h"
#include "cfund/public/map.h"
#include "cfund/public/recurrent.h"
#include "cfund/public/sequence.h"
#include "cfund/public/signal.h"
#include "cfund/public/training.h"

#include "cfund/public/calls.h"

#ifdef __cplusplus
}
#endif

#endif
