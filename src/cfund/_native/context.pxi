# The one context of the C library, and Ctrl-C.


cdef extern from "Python.h":
    int PyErr_CheckSignals()  # Declared without `except`, so that its exception stays pending.
    unsigned long PyThread_get_thread_ident() nogil


MAX_THREADS = CFUND_MAX_THREADS
SATURATED_SLOPE = CFUND_SATURATED_SLOPE

ACTIVATIONS = {
    "identity": CFUND_IDENTITY,
    "relu": CFUND_RELU,
    "relu6": CFUND_RELU6,
    "leaky_relu": CFUND_LEAKY_RELU,
    "elu": CFUND_ELU,
    "sigmoid": CFUND_SIGMOID,
    "tanh": CFUND_TANH,
    "silu": CFUND_SILU,
    "gelu": CFUND_GELU,
    "hardswish": CFUND_HARDSWISH,
    "hardsigmoid": CFUND_HARDSIGMOID,
    "softplus": CFUND_SOFTPLUS,
    "mish": CFUND_MISH,
}


# ---- The context ----

cdef cfund_context *the_context = NULL
cdef cfund_context *shared_contexts[CFUND_MAX_THREADS]


cdef const cfund_context *context_for(int threads) except NULL:
    """Return the context to plan for so many threads with; 0 is for the number now set."""
    if threads == 0:
        return the_context
    if not 1 <= threads <= CFUND_MAX_THREADS:
        raise ValueError(f"threads must be from 0 to {MAX_THREADS}, got {threads}")
    if shared_contexts[threads - 1] == NULL:
        check(cfund_context_share(the_context, threads, &shared_contexts[threads - 1]))
    return shared_contexts[threads - 1]


cdef int check(cfund_status status) except -1:
    if status == CFUND_OK:
        return 0
    if status == CFUND_INTERRUPTED:
        return -1  # The signal handler's exception is pending.
    message = cfund_status_message(status).decode()
    if status in (CFUND_TOO_LARGE, CFUND_NO_MEMORY):
        raise MemoryError(message)
    raise ValueError(message)


def supported_isas():
    """List the instruction sets that this CPU runs, best first."""
    names = []
    while cfund_supported_isa(len(names)):
        names.append(cfund_supported_isa(len(names)).decode())
    return names


def isa():
    """Name the instruction set in use."""
    return cfund_isa(the_context).decode()


def has_bfloat16():
    """Tell whether plans can multiply in bfloat16."""
    return bool(cfund_has_bfloat16(the_context))


def get_num_threads():
    """Return the most threads that a call may use."""
    return cfund_get_num_threads(the_context)


def set_num_threads(int threads):
    """Set the most threads that a call may use."""
    check(cfund_set_num_threads(the_context, threads))


cdef create_context():
    name = os.environ.get("CFUND_ISA") or supported_isas()[0]
    if name not in supported_isas():
        raise ValueError(f"CFUND_ISA is {name!r}, but this CPU runs {', '.join(supported_isas())}")
    check(cfund_context_create(name.encode(), &the_context))
    if threads := os.environ.get("CFUND_NUM_THREADS", "").strip():
        if not (threads.isdecimal() and 1 <= int(threads) <= MAX_THREADS):
            raise ValueError(f"CFUND_NUM_THREADS must be from 1 to {MAX_THREADS}, got {threads!r}")
        set_num_threads(int(threads))


create_context()


# ---- Ctrl-C ----
#
# A `Kernel` that can take long runs between begin_watch and end_watch, and checks the status.
# Python's signal handlers then run during it, and an exception from one ends it.

cdef unsigned long main_thread = threading.main_thread().ident


cdef int handler_raises(void *unused) noexcept with gil:
    return PyErr_CheckSignals()


cdef void begin_watch(cfund_watch *watch) noexcept nogil:
    if PyThread_get_thread_ident() == main_thread:
        cfund_watch_begin(watch, handler_raises, NULL)
    else:  # It runs no handlers, so it need not wait for the GIL.
        cfund_watch_begin(watch, NULL, NULL)


cdef cfund_status end_watch(cfund_watch *watch, cfund_status status) noexcept nogil:
    return CFUND_INTERRUPTED if cfund_watch_end(watch) != CFUND_OK else status
