/* Lists of plans: in turn with scratch between them, side by side, and the places that they refuse.
 */
#include "check.h"

enum { COUNT = 5000, HALF = COUNT / 2 };

static cfund_plan *plan_square(cfund_context *context, cfund_dtype dtype) {
    const ptrdiff_t strides[2][CFUND_MAP_MAX_RANK] = {{1}, {1}};
    const cfund_map_instruction square = {.operation = CFUND_MAP_SQUARE};
    const int result = 1;
    const cfund_map map = {.dtype = dtype,
                           .rank = 1,
                           .shape = {HALF},
                           .input_count = 1,
                           .output_count = 1,
                           .instruction_count = 1,
                           .strides = strides,
                           .instructions = &square,
                           .results = &result};
    cfund_plan *plan;
    CHECK(cfund_plan_map(context, &map, &plan) == CFUND_OK);
    return plan;
}

void run_tests(cfund_context *context, cfund_dtype dtype) {
    const ptrdiff_t item = dtype == CFUND_FLOAT32 ? 4 : 8;
    cfund_plan *square = plan_square(context, dtype), *fourth, *both, *refused;

    /* y = (x^2)^2 on half of the arrays, through the scratch. */
    const cfund_place into[] = {{0, 0}, {CFUND_SCRATCH, 0}},
                      out_of[] = {{CFUND_SCRATCH, 0}, {1, 0}};
    const cfund_step twice[] = {{square, into}, {square, out_of}};
    cfund_sequence list = {2, cfund_plan_describe(square)->arrays, HALF * item, 2, twice, 0};
    CHECK(cfund_plan_sequence(context, &list, &fourth) == CFUND_OK);
    list.scratch_bytes -= item;
    CHECK(cfund_plan_sequence(context, &list, &refused) == CFUND_BAD_SHAPE && !refused);

    cfund_array_info wholes[] = {list.arrays[0], list.arrays[1]};
    wholes[0].bytes = wholes[1].bytes = COUNT * item;
    cfund_place first[] = {{0, 0}, {1, 0}}, second[] = {{0, HALF * item}, {1, HALF * item}};
    const cfund_step halves[] = {{fourth, first}, {fourth, second}};
    const cfund_sequence apart = {2, wholes, 0, 2, halves, 1};
    CHECK(cfund_plan_sequence(context, &apart, &both) == CFUND_OK);

    static double expected[COUNT];
    void *arrays[] = {random_array(dtype, COUNT), new_array(dtype, COUNT)};
    for (int i = 0; i < COUNT; i++) expected[i] = pow(get(dtype, arrays[0], i), 4);
    const ptrdiff_t bytes = cfund_workspace_bytes(both);
    CHECK(cfund_run(both, arrays, new_workspace(bytes), bytes) == CFUND_OK);
    CHECK(is_close(dtype, arrays[1], expected, COUNT));

    const cfund_place bad[] = {{1, (HALF + 1) * item}, {1, -item}, {1, 1}, {0, 0}, {2, 0},
                               {CFUND_NOWHERE, 0}};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        second[1] = bad[i];
        CHECK(cfund_plan_sequence(context, &apart, &refused) != CFUND_OK);
    }
    cfund_plan_destroy(both);
    cfund_plan_destroy(fourth);
    cfund_plan_destroy(square);
}
