# What all wrappers use of cfund.h. Each declares its own kernels.
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t


cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_status:
        CFUND_OK
        CFUND_BAD_SHAPE
        CFUND_TOO_LARGE
        CFUND_NO_MEMORY
        CFUND_INTERRUPTED

    ctypedef enum cfund_dtype:
        CFUND_FLOAT32
        CFUND_FLOAT64

    ctypedef struct cfund_context:
        pass

    ctypedef struct cfund_watch:
        pass

    ctypedef enum cfund_activation_kind:
        CFUND_IDENTITY
        CFUND_RELU
        CFUND_RELU6
        CFUND_LEAKY_RELU
        CFUND_ELU
        CFUND_SIGMOID
        CFUND_TANH
        CFUND_SILU
        CFUND_GELU
        CFUND_HARDSWISH
        CFUND_HARDSIGMOID
        CFUND_SOFTPLUS
        CFUND_MISH

    ctypedef struct cfund_activation:
        cfund_activation_kind kind
        double parameter

    const double CFUND_SATURATED_SLOPE
    const char *cfund_status_message(cfund_status status)
    cfund_status cfund_context_create(const char *isa, cfund_context **context)
    cfund_status cfund_context_share(
        const cfund_context *context, int threads, cfund_context **shared)
    const char *cfund_isa(const cfund_context *context)
    const char *cfund_supported_isa(int index)
    int cfund_has_bfloat16(const cfund_context *)
    int cfund_get_num_threads(const cfund_context *context)
    cfund_status cfund_set_num_threads(cfund_context *context, int threads)
    void cfund_watch_begin(
        cfund_watch *watch, int (*should_stop)(void *) noexcept nogil, void *argument)
    cfund_status cfund_watch_end(cfund_watch *watch)

    ctypedef struct cfund_plan:
        pass

    ctypedef enum cfund_elements:
        CFUND_FLOATS
        CFUND_DOUBLES
        CFUND_INTEGERS
        CFUND_KEYS
        CFUND_BYTES

    ctypedef struct cfund_array_info:
        const char *name
        cfund_elements elements
        ptrdiff_t first_byte, bytes, alignment
        int is_written, is_optional

    ctypedef struct cfund_plan_info:
        const char *kernel
        const char *algorithm
        double flops, cycles
        int workers, packing, array_count
        ptrdiff_t workspace_bytes
        const cfund_array_info *arrays

    const cfund_plan_info *cfund_plan_describe(const cfund_plan *plan)
    cfund_status cfund_run(const cfund_plan *plan, void **arrays, void *workspace, ptrdiff_t size)
    cfund_status cfund_plan_packing(const cfund_plan *reader, cfund_plan **plan)
    void cfund_plan_destroy(cfund_plan *plan)

    ctypedef struct cfund_flat_spec:
        cfund_dtype dtype
        ptrdiff_t count

    ctypedef struct cfund_layout:
        ptrdiff_t samples, channels, positions
        int channels_last

    enum:
        CFUND_ALIGNMENT
        CFUND_MAX_THREADS
