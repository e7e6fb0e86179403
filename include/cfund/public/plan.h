/* Plans: every kernel is made ready, sized and run in these words. */
#ifndef CFUND_PUBLIC_PLAN_H
#define CFUND_PUBLIC_PLAN_H

/* One kernel at one dtype, shape and set of options. cfund_plan_<kernel> makes it from a
 * description, which holds no data; whatever changes from call to call is one of its arrays.
 * Threads may share a plan. It must not outlive its context, and keeps the thread count that the
 * context had. */
typedef struct cfund_plan cfund_plan;

typedef enum {
    CFUND_FLOATS,
    CFUND_DOUBLES,
    CFUND_INTEGERS, /* ptrdiff_t */
    CFUND_KEYS,     /* uint64_t */
    CFUND_BYTES     /* that only kernels understand, aligned to CFUND_ALIGNMENT */
} cfund_elements;

typedef struct {
    const char *name;
    cfund_elements elements;
    ptrdiff_t first_byte; /* of its span, from its pointer: 0 unless a stride is negative */
    ptrdiff_t bytes, alignment;
    int is_written, is_optional; /* An optional array may be NULL. */
} cfund_array_info;

typedef struct {
    const char *kernel, *algorithm; /* The algorithm is "" if the kernel has only one. */
    double flops;                   /* of the plain formula, whatever the algorithm */
    double cycles; /* about how long one core would take; 0 if there is no estimate */
    int workers;
    ptrdiff_t workspace_bytes;
    /* 0 unless the plan reads packed weights. Plans of one kernel with the same weights and options
     * can share those if this is equal, whatever the sizes of their inputs. */
    int packing;
    int array_count;
    const cfund_array_info *arrays;
} cfund_plan_info;

const cfund_plan_info *cfund_plan_describe(const cfund_plan *plan);

/* The least that serves. Reusing one workspace of twice the largest such size is faster. */
ptrdiff_t cfund_workspace_bytes(const cfund_plan *plan);

/* Each kernel lists its arrays: outputs come last, and ? marks an optional one. Workspace of 0
 * bytes may be NULL. */
cfund_status cfund_run(const cfund_plan *plan, void *const *arrays, void *workspace,
                       ptrdiff_t workspace_bytes);

/* Plans the packing of the weights that `reader` takes. Arrays: its weights, then `packed`. */
cfund_status cfund_plan_packing(const cfund_plan *reader, cfund_plan **plan);

void cfund_plan_destroy(cfund_plan *plan);

/* The description of a kernel that sums up one array. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t count;
} cfund_flat_spec;

#endif
