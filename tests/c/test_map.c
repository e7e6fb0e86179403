/* Maps at the edges of their arrays, against plain loops. */
#include "check.h"

#define MOST 3000

/* With a transposed b and a bias for each column: y = relu(a b + bias), and its sums both ways. */
static void test_map(cfund_context *context, cfund_dtype dtype, ptrdiff_t rows, ptrdiff_t cols) {
    static double y[MOST], by_row[MOST], by_col[MOST];
    const ptrdiff_t pitch = cols + 3;
    const ptrdiff_t strides[][CFUND_MAP_MAX_RANK] = {{pitch, 1}, {1, rows}, {0, 1},
                                                     {cols, 1},  {1, 0},    {0, 1}};
    const cfund_map_instruction program[] = {
        {.operation = CFUND_MAP_MULTIPLY, .operands = {0, 1}},
        {.operation = CFUND_MAP_ADD, .operands = {3, 2}},
        {.operation = CFUND_MAP_ACTIVATE, .operands = {4}, .activation = CFUND_RELU}};
    int results[] = {5, 5, 5};
    const cfund_map map = {dtype, 2, 3, 3, 3, {rows, cols}, strides, program, results};
    void *arrays[] = {random_array(dtype, rows * pitch - 3),
                      random_array(dtype, rows * cols),
                      random_array(dtype, cols),
                      new_array(dtype, rows * cols),
                      new_array(dtype, rows),
                      new_array(dtype, cols)};
    cfund_plan *plan;
    CHECK(cfund_plan_map(context, &map, &plan) == CFUND_OK);
    const ptrdiff_t bytes = cfund_workspace_bytes(plan);
    CHECK(cfund_run(plan, arrays, new_workspace(bytes), bytes) == CFUND_OK);
    cfund_plan_destroy(plan);

    for (ptrdiff_t i = 0; i < MOST; i++) by_row[i] = by_col[i] = 0;
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = 0; j < cols; j++) {
            const double product =
                get(dtype, arrays[0], i * pitch + j) * get(dtype, arrays[1], j * rows + i);
            const double value = y[i * cols + j] = fmax(product + get(dtype, arrays[2], j), 0);
            by_row[i] += value, by_col[j] += value;
        }
    CHECK(is_close(dtype, arrays[3], y, rows * cols));
    CHECK(is_close(dtype, arrays[4], by_row, rows) && is_close(dtype, arrays[5], by_col, cols));
    results[0] = 6;
    CHECK(cfund_plan_map(context, &map, &plan) == CFUND_BAD_ARGUMENT && !plan);
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    static const ptrdiff_t sizes[] = {1, 2, 15, 16, 33, 90, 1300, MOST};
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8 && sizes[i] * sizes[j] <= MOST; j++)
            test_map(context, dtype, sizes[i], sizes[j]);
}
