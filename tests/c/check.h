/* What the C tests share. Each test_*.c defines run_tests, which runs on every instruction set that
 * the CPU has, in both dtypes. */
#ifndef CHECK_H
#define CHECK_H

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cfund.h"

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
void fail(const char *file, int line, const char *condition);

void run_tests(cfund_context *context, cfund_dtype dtype);

/* These last until run_tests returns. Each ends at a page that faults when touched, and starts
 * filled with NaN. Workspace is aligned; an array is only as aligned as its size makes it. */
void *new_array(cfund_dtype dtype, ptrdiff_t count);
void *new_workspace(ptrdiff_t bytes);
double *zeros(ptrdiff_t count);
/* Seeded values from -1 to 1. */
void *random_array(cfund_dtype dtype, ptrdiff_t count);

double get(cfund_dtype dtype, const void *array, ptrdiff_t index);
void put(cfund_dtype dtype, void *array, ptrdiff_t index, double value);

/* Within 2e-5 (float32) or 1e-12 (float64) of the largest expected value. */
int is_close(cfund_dtype dtype, const void *array, const double *expected, ptrdiff_t count);

#endif
