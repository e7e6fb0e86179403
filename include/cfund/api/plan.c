#include "cfund/api/plan.h"

#include <stdlib.h>
#include <string.h>

void *cfund_plan_begin(const cfund_context *context, size_t bytes, int arrays, const char *kernel,
                       plan_runner *run) {
    cfund_plan *plan = malloc(bytes + (size_t)arrays * sizeof(cfund_array_info));
    if (!plan) return NULL;
    memset(plan, 0, bytes);
    plan->run = run;
    plan->context = *context;
    plan->info.kernel = kernel;
    plan->info.algorithm = "";
    plan->info.workers = 1;
    plan->info.arrays = (cfund_array_info *)((char *)plan + bytes);
    return plan;
}

void cfund_add_strided_array(cfund_plan *plan, const char *name, cfund_elements elements, int rank,
                             const ptrdiff_t *shape, const ptrdiff_t *strides, int use) {
    ptrdiff_t before = 0, after = 0;
    int is_empty = 0;
    for (int i = 0; i < rank; i++) {
        is_empty |= shape[i] == 0;
        if (shape[i] < 2) continue;
        if (strides[i] < 0)
            before += capped_product(shape[i] - 1, -most(strides[i], -CFUND_SIZE_LIMIT));
        else
            after += capped_product(shape[i] - 1, strides[i]);
    }
    cfund_array_info *array =
        add_array(plan, name, elements, is_empty ? 0 : before + after + 1, use);
    if (!is_empty) array->first_byte = -capped_product(before, element_bytes(elements));
}

cfund_status cfund_plan_finish(cfund_plan *made, cfund_plan **plan) {
    ptrdiff_t largest = made->info.workspace_bytes;
    for (int i = 0; i < made->info.array_count; i++)
        largest = most(largest, made->info.arrays[i].bytes);
    if (largest >= CFUND_SIZE_LIMIT) {
        cfund_plan_destroy(made);
        return CFUND_TOO_LARGE;
    }
    made->context.threads = made->info.workers; /* No step of the run can then ask for more. */
    *plan = made;
    return CFUND_OK;
}

const cfund_plan_info *cfund_plan_describe(const cfund_plan *plan) { return &plan->info; }

ptrdiff_t cfund_workspace_bytes(const cfund_plan *plan) { return plan->info.workspace_bytes; }

cfund_status cfund_run(const cfund_plan *plan, void *const *arrays, void *workspace,
                       ptrdiff_t workspace_bytes) {
    if (!plan || !arrays) return CFUND_BAD_ARGUMENT;
    for (int i = 0; i < plan->info.array_count; i++) {
        const cfund_array_info *array = &plan->info.arrays[i];
        if (arrays[i] ? (uintptr_t)arrays[i] & (uintptr_t)(array->alignment - 1)
                      : !array->is_optional)
            return CFUND_BAD_ARGUMENT;
    }
    const ptrdiff_t needed = plan->info.workspace_bytes;
    if (needed > 0 && (!workspace || !is_aligned(workspace) || workspace_bytes < needed))
        return CFUND_SMALL_WORKSPACE;

    const uint64_t saved = cfund_fp_get();
    const uint64_t wanted =
        plan->keeps_denormals ? saved & ~(uint64_t)CFUND_FP_FLUSH : saved | CFUND_FP_FLUSH;
    if (wanted != saved) cfund_fp_set(wanted);
    const cfund_status status = plan->run(plan, arrays, workspace, workspace_bytes);
    if (wanted != saved) cfund_fp_set(saved);
    return status;
}

cfund_status cfund_plan_packing(const cfund_plan *reader, cfund_plan **plan) {
    if (plan) *plan = NULL;
    if (!reader || !reader->plan_packing || !plan) return CFUND_BAD_ARGUMENT;
    return reader->plan_packing(reader, plan);
}

void cfund_plan_destroy(cfund_plan *plan) {
    if (plan && plan->release) plan->release(plan);
    free(plan);
}
