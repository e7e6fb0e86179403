/* Statuses, the context, interruption and the types that all kernels share. */
#ifndef CFUND_PUBLIC_BASE_H
#define CFUND_PUBLIC_BASE_H

typedef enum {
    CFUND_OK,
    CFUND_BAD_ARGUMENT,    /* a null pointer, or an option out of range */
    CFUND_BAD_SHAPE,       /* sizes that do not fit each other */
    CFUND_TOO_LARGE,       /* a size that would overflow */
    CFUND_SMALL_WORKSPACE, /* less workspace than was asked for, or not aligned */
    CFUND_UNSUPPORTED_ISA, /* an instruction set that this CPU lacks */
    CFUND_NO_MEMORY,
    CFUND_INTERRUPTED /* from cfund_watch_end alone */
} cfund_status;

typedef enum { CFUND_FLOAT32, CFUND_FLOAT64 } cfund_dtype;

/* Workspace and packed weights start at a multiple of this many bytes. */
#define CFUND_ALIGNMENT 64
#define CFUND_MAX_THREADS 256

const char *cfund_status_message(cfund_status status);

/* ---- Context: the kernels of one instruction set, and a thread pool ---- */

typedef struct cfund_context cfund_context;

/* isa is "avx512", "avx2", "neon", "scalar", or NULL for the best that the CPU has. The thread
 * count starts as the least of the CPU affinity, the cgroup quota and OMP_NUM_THREADS. */
cfund_status cfund_context_create(const char *isa, cfund_context **context);

/* A context with a thread count of its own, and the kernels and the pool of `context`, which it
 * must not outlive. Plans for one thread never touch the pool, so they can run inside its tasks. */
cfund_status cfund_context_share(const cfund_context *context, int threads, cfund_context **shared);
void cfund_context_destroy(cfund_context *context);

const char *cfund_isa(const cfund_context *context);
/* Whether plans that are allowed bfloat16 can use it. */
int cfund_has_bfloat16(const cfund_context *context);
int cfund_get_num_threads(const cfund_context *context);
cfund_status cfund_set_num_threads(cfund_context *context, int threads);

/* The index-th best instruction set that this CPU runs, or NULL past the last. */
const char *cfund_supported_isa(int index);

/* ---- Interrupting long calls ---- */

/* The caller supplies the memory, and leaves the fields alone. */
typedef struct cfund_watch {
    int (*should_stop)(void *argument);
    void *argument;
    struct cfund_watch *outer;
    const void *thread;
    uint64_t fp_control;
    double due;
    volatile int64_t stopped;
} cfund_watch;

/* Between these two, any number of calls on this thread can be interrupted. While they compute,
 * should_stop runs on this thread about ten times a second; it may use the library itself. Once it
 * returns nonzero, the calls skip their work, whatever they write is meaningless, and
 * cfund_watch_end returns CFUND_INTERRUPTED. Watches nest, and only the innermost counts. */
void cfund_watch_begin(cfund_watch *watch, int (*should_stop)(void *argument), void *argument);
cfund_status cfund_watch_end(cfund_watch *watch);

/* ---- Tensors and activations ---- */

/* A view of (batch, channels, depth, height, width). Missing spatial axes come first, with size
 * 1. Any strides serve, but channels-first and channels-last memory are the fast ones. */
typedef struct {
    void *data;
    ptrdiff_t shape[5];
    ptrdiff_t strides[5];
} cfund_tensor;

typedef enum {
    CFUND_IDENTITY,
    CFUND_RELU,
    CFUND_RELU6,
    CFUND_LEAKY_RELU, /* parameter: the slope below zero */
    CFUND_ELU,        /* parameter: alpha */
    CFUND_SIGMOID,
    CFUND_TANH,
    CFUND_SILU,
    CFUND_GELU, /* parameter: 0 for the exact function, 1 for its tanh approximation */
    CFUND_HARDSWISH,
    CFUND_HARDSIGMOID,
    CFUND_SOFTPLUS, /* parameter: beta, where 0 stands for 1 */
    CFUND_MISH,
    CFUND_ACTIVATION_COUNT
} cfund_activation_kind;

typedef struct {
    cfund_activation_kind kind;
    double parameter;
} cfund_activation;

#endif
