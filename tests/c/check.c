#define _DEFAULT_SOURCE /* MAP_ANONYMOUS */
#define _DARWIN_C_SOURCE

#include "check.h"

#include <string.h>

#include "cfund/runtime/context.h"

#if defined(_WIN32)
#include <windows.h>

static char *map(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
}
static int forbid(char *at, size_t bytes) { return VirtualFree(at, bytes, MEM_DECOMMIT); }
static int unmap(char *at, size_t bytes) { return (void)bytes, VirtualFree(at, 0, MEM_RELEASE); }
#else
#include <sys/mman.h>

static char *map(size_t bytes) {
    void *at = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return at == MAP_FAILED ? NULL : at;
}
static int forbid(char *at, size_t bytes) { return mprotect(at, bytes, PROT_NONE) == 0; }
static int unmap(char *at, size_t bytes) { return munmap(at, bytes) == 0; }
#endif

enum { PAGE = 1 << 16 /* a multiple of every system's */, MOST_MAPPINGS = 1 << 14 };

static struct {
    char *start;
    size_t bytes;
} mappings[MOST_MAPPINGS];
static int mapped;
static const char *current_isa;
static cfund_dtype current_dtype;

void fail(const char *file, int line, const char *condition) {
    printf("%s:%d: %s failed on %s, float%d\n", file, line, condition, current_isa,
           current_dtype == CFUND_FLOAT32 ? 32 : 64);
    exit(1);
}

static void *guarded(size_t bytes) {
    const size_t usable = (bytes + PAGE - 1) / PAGE * PAGE;
    char *start = map(usable + PAGE);
    CHECK(start && forbid(start + usable, PAGE) && mapped < MOST_MAPPINGS);
    mappings[mapped].start = start;
    mappings[mapped++].bytes = usable + PAGE;
    return memset(start + usable - bytes, 0xff, bytes);
}

void *new_array(cfund_dtype dtype, ptrdiff_t count) {
    return guarded((size_t)count * (dtype == CFUND_FLOAT32 ? 4 : 8));
}

void *new_workspace(ptrdiff_t bytes) {
    return guarded((size_t)(bytes + CFUND_ALIGNMENT - 1) / CFUND_ALIGNMENT * CFUND_ALIGNMENT);
}

void *random_array(cfund_dtype dtype, ptrdiff_t count) {
    static unsigned long long state = 1;
    void *array = new_array(dtype, count);
    for (ptrdiff_t i = 0; i < count; i++) {
        state = state * 6364136223846793005ull + 1442695040888963407ull;
        put(dtype, array, i, (double)(state >> 11) * 0x1p-52 - 1);
    }
    return array;
}

double *zeros(ptrdiff_t count) {
    return memset(new_array(CFUND_FLOAT64, count), 0, (size_t)count * sizeof(double));
}

double get(cfund_dtype dtype, const void *array, ptrdiff_t index) {
    return dtype == CFUND_FLOAT32 ? ((const float *)array)[index] : ((const double *)array)[index];
}

void put(cfund_dtype dtype, void *array, ptrdiff_t index, double value) {
    if (dtype == CFUND_FLOAT32)
        ((float *)array)[index] = (float)value;
    else
        ((double *)array)[index] = value;
}

int is_close(cfund_dtype dtype, const void *array, const double *expected, ptrdiff_t count) {
    double largest = 0;
    for (ptrdiff_t i = 0; i < count; i++) largest = fmax(largest, fabs(expected[i]));
    const double bound = largest * (dtype == CFUND_FLOAT32 ? 2e-5 : 1e-12);
    for (ptrdiff_t i = 0; i < count; i++)
        if (!(fabs(get(dtype, array, i) - expected[i]) <= bound)) return 0;
    return 1;
}

int main(void) {
    for (int i = 0; (current_isa = cfund_supported_isa(i)); i++) {
        for (int wide = 0; wide < 2; wide++) {
            cfund_context *context;
            current_dtype = wide ? CFUND_FLOAT64 : CFUND_FLOAT32;
            CHECK(cfund_context_create(current_isa, &context) == CFUND_OK);
            /* Every worker gets a thread, even on a machine with few CPUs. */
            cfund_pool_destroy(context->pool);
            CHECK((context->pool = cfund_pool_create(CFUND_MAX_THREADS)) != NULL);
            run_tests(context, current_dtype);
            cfund_context_destroy(context);
            for (; mapped > 0; mapped--)
                CHECK(unmap(mappings[mapped - 1].start, mappings[mapped - 1].bytes));
        }
        printf("%s passed\n", current_isa);
    }
    return 0;
}
