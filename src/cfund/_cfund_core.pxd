# What the other extension modules borrow: the context, memory, and conversions to the C API.
cimport numpy as cnp
from libc.stddef cimport ptrdiff_t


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

    ctypedef struct cfund_tensor:
        void *data
        ptrdiff_t shape[5]
        ptrdiff_t strides[5]

    ctypedef enum cfund_activation_kind:
        CFUND_IDENTITY

    ctypedef struct cfund_activation:
        cfund_activation_kind kind
        double parameter


cdef class Block:
    cdef char *data
    cdef Py_ssize_t size
    cdef object memory
    cdef bint sealed


cdef cfund_context *context() noexcept nogil
cdef int check(cfund_status status) except -1
cdef void begin_watch(cfund_watch *watch) noexcept nogil
cdef cfund_status end_watch(cfund_watch *watch, cfund_status status) noexcept nogil
cdef Block allocate(Py_ssize_t size)
cdef Block borrow_workspace(Py_ssize_t size)
cdef void give_back(Block workspace) noexcept
cdef cnp.ndarray new_array(int ndim, const cnp.npy_intp *shape, int typenum, bint channels_last)
cdef cfund_dtype dtype_of(cnp.ndarray array) except *
cdef int to_tensor(cnp.ndarray array, cfund_dtype dtype, cfund_tensor *tensor) except -1
cdef cfund_activation to_activation(object activation) except *
cpdef bint is_channels_last(cnp.ndarray array) except -1
