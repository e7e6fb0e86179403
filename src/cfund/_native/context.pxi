# The one context of the C library, and Ctrl-C.


cdef extern from "Python.h":
    int PyErr_CheckSignals()  # Declared without `except`, so that its exception stays pending.
    unsigned long PyThread_get_thread_ident() nogil


MAX_THREADS = CFUND_MAX_THREADS
SATURATED_SLOPE = CFUND_SATURATED_SLOPE

# In the order of cfund_activation_kind.
ACTIVATIONS = (
    "identity", "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "gelu",
    "hardswish", "hardsigmoid", "softplus",
)


# ---- The context ----

cdef cfund_context *the_context = NULL


cdef cfund_context *context() noexcept nogil:
    return the_context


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
# A call that can take long goes between begin_watch and end_watch, and its status to `check`.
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
