#include "cfund/runtime/context.h"

#include <stdlib.h>
#include <string.h>

#include "cfund/runtime/cpu.h"

extern const cfund_kernels cfund_avx512_f32, cfund_avx512_f64, cfund_avx2_f32, cfund_avx2_f64,
    cfund_neon_f32, cfund_neon_f64, cfund_scalar_f32, cfund_scalar_f64;

#if defined(CFUND_BFLOAT16)
extern const struct bfloat16_kernels cfund_avx512_bfloat16, cfund_neon_bfloat16;
#define IF_COMPILED(table) &table
#else
#define IF_COMPILED(table) NULL
#endif

typedef struct {
    const char *name;
    int (*is_supported)(void); /* NULL: by every CPU of the architecture */
    const cfund_kernels *f32, *f64;
    const struct bfloat16_kernels *bfloat16; /* for CPUs that have those instructions too */
} instruction_set;

static const instruction_set BEST_FIRST[] = {
#if defined(CFUND_X86)
    {"avx512", cfund_cpu_has_avx512, &cfund_avx512_f32, &cfund_avx512_f64,
     IF_COMPILED(cfund_avx512_bfloat16)},
    {"avx2", cfund_cpu_has_avx2, &cfund_avx2_f32, &cfund_avx2_f64, NULL},
#elif defined(CFUND_ARM)
    {"neon", NULL, &cfund_neon_f32, &cfund_neon_f64, IF_COMPILED(cfund_neon_bfloat16)},
#endif
    {"scalar", NULL, &cfund_scalar_f32, &cfund_scalar_f64, NULL},
};

static const instruction_set *supported(int index) {
    for (size_t i = 0; i < sizeof BEST_FIRST / sizeof *BEST_FIRST; i++) {
        const instruction_set *set = &BEST_FIRST[i];
        if ((!set->is_supported || set->is_supported()) && index-- == 0) return set;
    }
    return NULL;
}

const char *cfund_supported_isa(int index) {
    const instruction_set *set = index < 0 ? NULL : supported(index);
    return set ? set->name : NULL;
}

cfund_status cfund_context_create(const char *isa, cfund_context **context) {
    if (!context) return CFUND_BAD_ARGUMENT;
    *context = NULL;
    const instruction_set *set = supported(0);
    for (int i = 1; isa && set && strcmp(isa, set->name) != 0; i++) set = supported(i);
    if (!set) return CFUND_UNSUPPORTED_ISA;

    cfund_cpu_set cpus; /* More threads than these would only take turns. */
    cfund_pool *pool = cfund_pool_create(cfund_allowed_cpus(&cpus));
    if (!pool || !(*context = malloc(sizeof **context))) {
        cfund_pool_destroy(pool);
        return CFUND_NO_MEMORY;
    }
    **context = (cfund_context){.isa = set->name,
                                .kernels = {set->f32, set->f64},
                                .pool = pool,
                                .threads = cfund_default_threads(),
                                .l2_bytes = cfund_detect_l2_bytes(),
                                .has_spare_adders = cfund_cpu_has_spare_adders(),
                                .dot_time = cfund_cpu_dot_time()};
    if ((*context)->dot_time) (*context)->bfloat16 = set->bfloat16;
    return CFUND_OK;
}

cfund_status cfund_context_share(const cfund_context *context, int threads,
                                 cfund_context **shared) {
    if (!shared) return CFUND_BAD_ARGUMENT;
    *shared = NULL;
    if (!context || threads < 1 || threads > CFUND_MAX_THREADS) return CFUND_BAD_ARGUMENT;
    if (!(*shared = malloc(sizeof **shared))) return CFUND_NO_MEMORY;
    **shared = *context;
    (*shared)->threads = threads;
    (*shared)->borrows_pool = 1;
    return CFUND_OK;
}

void cfund_context_destroy(cfund_context *context) {
    if (context && !context->borrows_pool) cfund_pool_destroy(context->pool);
    free(context);
}

const char *cfund_isa(const cfund_context *context) { return context->isa; }

int cfund_has_bfloat16(const cfund_context *context) { return context->bfloat16 != NULL; }

int cfund_get_num_threads(const cfund_context *context) {
    return (int)cfund_atomic_load(&context->threads);
}

cfund_status cfund_set_num_threads(cfund_context *context, int threads) {
    if (!context || threads < 1 || threads > CFUND_MAX_THREADS) return CFUND_BAD_ARGUMENT;
    cfund_atomic_store(&context->threads, threads);
    return CFUND_OK;
}

const char *cfund_status_message(cfund_status status) {
    switch (status) {
    case CFUND_OK: return "no error";
    case CFUND_BAD_ARGUMENT: return "an argument is missing or out of range";
    case CFUND_BAD_SHAPE: return "the shapes do not fit each other";
    case CFUND_TOO_LARGE: return "the sizes are too large for any memory";
    case CFUND_SMALL_WORKSPACE: return "the workspace is too small or not aligned";
    case CFUND_UNSUPPORTED_ISA: return "this CPU lacks the instruction set";
    case CFUND_NO_MEMORY: return "out of memory";
    case CFUND_INTERRUPTED: return "the call was interrupted";
    }
    return "unknown status";
}
