/* What every plan starts with, and the steps of making one.
 *
 * A family's plan is a struct whose first member is a cfund_plan. cfund_plan_<kernel> checks the
 * description, calls cfund_plan_begin, fills in the rest, lists the arrays with add_array, and
 * returns cfund_plan_finish. */
#ifndef CFUND_PLAN_H
#define CFUND_PLAN_H

#include "cfund/runtime/context.h"

/* Trusts its pointers and the size of the workspace, and leaves the floating-point mode alone:
 * those are cfund_run's business. It checks the values that it indexes with, such as lengths. */
typedef cfund_status plan_runner(const cfund_plan *plan, void *const *arrays, char *workspace,
                                 ptrdiff_t workspace_bytes);

struct cfund_plan {
    plan_runner *run;
    void (*release)(cfund_plan *plan); /* frees what the plan owns besides itself; or NULL */
    cfund_status (*plan_packing)(const cfund_plan *reader, cfund_plan **plan); /* or NULL */
    int keeps_denormals;
    cfund_plan_info info;
    cfund_context context; /* a copy, so that the thread count is read once */
};

/* Returns `bytes` for a family's plan, zeroed but for the header, which has one worker and room for
 * `arrays`; or NULL. The rest is allocated in the same block. */
void *cfund_plan_begin(const cfund_context *context, size_t bytes, int arrays, const char *kernel,
                       plan_runner *run);

/* Hands the plan over, or destroys it if one of its sizes has overflowed. */
cfund_status cfund_plan_finish(cfund_plan *made, cfund_plan **plan);

/* Clears *plan, and checks what all cfund_plan_<kernel> take. */
static inline int can_plan(const cfund_context *context, const void *description,
                           cfund_plan **plan) {
    if (plan) *plan = NULL;
    return context && description && plan;
}

enum { ARRAY_READ = 0, ARRAY_WRITTEN = 1, ARRAY_OPTIONAL = 2 };

static inline cfund_elements reals(cfund_dtype dtype) {
    return dtype == CFUND_FLOAT32 ? CFUND_FLOATS : CFUND_DOUBLES;
}

static inline ptrdiff_t element_bytes(cfund_elements elements) {
    switch (elements) {
    case CFUND_FLOATS: return sizeof(float);
    case CFUND_DOUBLES: return sizeof(double);
    case CFUND_INTEGERS: return sizeof(ptrdiff_t);
    case CFUND_KEYS: return sizeof(uint64_t);
    default: return 1;
    }
}

/* Lists the next array: `count` elements without gaps. `use` is a sum of the ARRAY_ flags. */
static inline cfund_array_info *add_array(cfund_plan *plan, const char *name,
                                          cfund_elements elements, ptrdiff_t count, int use) {
    cfund_array_info *array = (cfund_array_info *)plan->info.arrays + plan->info.array_count++;
    const ptrdiff_t item = element_bytes(elements);
    *array = (cfund_array_info){.name = name,
                                .elements = elements,
                                .bytes = capped_product(count, item),
                                .alignment = elements == CFUND_BYTES ? CFUND_ALIGNMENT : item,
                                .is_written = (use & ARRAY_WRITTEN) != 0,
                                .is_optional = (use & ARRAY_OPTIONAL) != 0};
    return array;
}

/* The same for an array at any strides. */
void cfund_add_strided_array(cfund_plan *plan, const char *name, cfund_elements elements, int rank,
                             const ptrdiff_t *shape, const ptrdiff_t *strides, int use);

/* Gives the plan the workers that pay for this many cycles of one core. */
static inline void choose_workers(cfund_plan *plan, double cycles) {
    plan->info.cycles = cycles;
    plan->info.workers = workers_for(&plan->context, cycles);
}

static inline void run_on_workers(const cfund_plan *plan, ptrdiff_t count, cfund_task *task,
                                  void *job) {
    cfund_pool_run(plan->context.pool, plan->info.workers, count, task, job);
}

/* Reverses each worker's stretch of the tasks, so that a job starts where the one before ended. */
static inline ptrdiff_t mirrored_task(const cfund_plan *plan, ptrdiff_t count, ptrdiff_t task) {
    const ptrdiff_t workers = least(plan->info.workers, count);
    const ptrdiff_t worker = ((task + 1) * workers - 1) / count;
    return count * worker / workers + count * (worker + 1) / workers - 1 - task;
}

#endif
