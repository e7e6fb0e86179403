# What a compiled model needs besides its kernels: one that runs a list of them, views of the blocks
# that it fills, and a quick look at whether the model is as it was.

cdef extern from "cfund.h" nogil:
    enum:
        CFUND_NOWHERE
        CFUND_SCRATCH

    ctypedef struct cfund_place:
        ptrdiff_t array, offset

    ctypedef struct cfund_step:
        const cfund_plan *plan
        const cfund_place *places

    ctypedef struct cfund_sequence:
        int array_count
        const cfund_array_info *arrays
        ptrdiff_t scratch_bytes, step_count
        const cfund_step *steps
        int side_by_side

    cfund_status cfund_plan_sequence(const cfund_context *, const cfund_sequence *, cfund_plan **)


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, const cnp.npy_intp *, const cnp.npy_intp *, void *, int, void *)


NOWHERE = CFUND_NOWHERE
SCRATCH = CFUND_SCRATCH


cdef tuple span_of(shape, ptrdiff_t itemsize, strides):
    """Return the first byte of an array and the one after its last, in Python's integers."""
    first, end = 0, <object>itemsize
    for size, stride in zip(shape, strides, strict=True):
        if size <= 0:
            return 0, 0
        if stride < 0:
            first += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return first, end


cdef int to_array_info(cfund_array_info *info, shape, cnp.dtype dtype, strides, bint is_written) except -1:
    memset(info, 0, sizeof(cfund_array_info))
    if dtype is None:
        raise TypeError("expected a dtype, got None")
    info.name, info.is_written, info.alignment = "an array", is_written, dtype.itemsize
    if dtype.type_num in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        info.elements = CFUND_FLOATS if dtype.type_num == cnp.NPY_FLOAT32 else CFUND_DOUBLES
    elif dtype.type_num == cnp.NPY_UINT8:
        info.elements, info.alignment = CFUND_BYTES, CFUND_ALIGNMENT
    elif dtype.kind == b"u":
        info.elements, info.alignment = CFUND_KEYS, sizeof(uint64_t)
    else:
        info.elements, info.alignment = CFUND_INTEGERS, sizeof(ptrdiff_t)
    first, end = span_of(shape, dtype.itemsize, strides)
    info.first_byte, info.bytes = first, end - first
    return 0


def plan_sequence(
    arrays, steps, ptrdiff_t scratch_bytes=0, bint side_by_side=False, int threads=0
):
    """Plan a list of kernels, for `arrays` that are each (shape, dtype, strides, is_written).

    A step is a kernel and, for each of its arrays, (an index, NOWHERE or SCRATCH; a byte offset).
    """
    cdef tuple forms = tuple(arrays), listed = tuple([(kernel, tuple(its)) for kernel, its in steps])
    cdef Py_ssize_t i, count = sum([len(its) for _, its in listed])
    cdef Block memory = allocate(
        len(forms) * sizeof(cfund_array_info)
        + len(listed) * sizeof(cfund_step)
        + count * sizeof(cfund_place)
    )
    cdef cfund_array_info *infos = <cfund_array_info *>memory.data
    cdef cfund_step *step = <cfund_step *>(infos + len(forms))
    cdef cfund_place *place = <cfund_place *>(step + len(listed))
    cdef cfund_sequence s = cfund_sequence(
        len(forms), infos, scratch_bytes, len(listed), step, side_by_side)
    for i in range(len(forms)):
        shape, dtype, strides, is_written = forms[i]
        to_array_info(&infos[i], shape, dtype, strides, is_written)
    for kernel, its in listed:
        if not isinstance(kernel, Kernel) or len(its) != (<Kernel>kernel).described().array_count:
            raise TypeError(f"a step must be a kernel with a place for each array, got {kernel}")
        step.plan, step.places = (<Kernel>kernel).plan, place
        step += 1
        for array, offset in its:
            place.array, place.offset = array, offset
            place += 1
    cdef cfund_plan *plan
    check(cfund_plan_sequence(context_for(threads), &s, &plan))
    cdef Kernel made = own(plan)
    made.parts = tuple([kernel for kernel, _ in listed])
    return made


@cython.final
@cython.auto_pickle(False)
cdef class Views:
    """Makes arrays that lie within another. Each is given as (offset, shape, dtype, strides)."""

    cdef list dtypes
    cdef Block numbers  # For each: its offset, its number of axes, its shape and its strides.
    cdef ptrdiff_t first, end

    def __cinit__(self, parts):
        cdef list numbers = []
        self.dtypes = []
        for offset, shape, dtype, strides in parts:
            number_type(dtype := np.dtype(dtype))
            first, end = span_of(shape, dtype.itemsize, strides)
            if end > first:
                self.first, self.end = min(self.first, offset + first), max(self.end, offset + end)
            numbers += [offset if end > first else 0, len(shape), *shape, *strides]
            self.dtypes.append(dtype)
        self.numbers = allocate(len(numbers) * sizeof(cnp.npy_intp))
        for i, number in enumerate(numbers):
            (<cnp.npy_intp *>self.numbers.data)[i] = number

    def __call__(self, cnp.ndarray whole not None):
        """Return the list of the views of `whole`. They are writable if it is."""
        number_type(whole.descr)
        cdef ptrdiff_t reach, first = 0, end = cnp.PyArray_NBYTES(whole) and whole.itemsize
        for axis in range(whole.ndim if end else 0):
            reach = (whole.shape[axis] - 1) * whole.strides[axis]
            first, end = first + min(reach, 0), end + max(reach, 0)
        if self.first < first or self.end > end:
            raise ValueError("the views reach outside the array")
        cdef const cnp.npy_intp *at = <cnp.npy_intp *>self.numbers.data
        cdef int flags = cnp.NPY_ARRAY_WRITEABLE if cnp.PyArray_ISWRITEABLE(whole) else 0
        cdef list made = []
        for dtype in self.dtypes:
            Py_INCREF(dtype)  # The call takes this reference, as the next does that to `whole`.
            array = PyArray_NewFromDescr(
                cnp.ndarray, <cnp.dtype>dtype, at[1], at + 2, at + 2 + at[1],
                cnp.PyArray_BYTES(whole) + at[0], flags, NULL,
            )
            Py_INCREF(whole)
            cnp.PyArray_SetBaseObject(array, whole)
            made.append(array)
            at += 2 + 2 * at[1]
        return made


def are_unchanged(list items not None, list sizes not None=[]):
    """Tell whether each (container, key, item) and each (container, length) is still true."""
    try:
        for container, key, item in items:
            if container[key] is not item:
                return False
    except LookupError:
        return False
    for container, size in sizes:
        if len(container) != <Py_ssize_t>size:
            return False
    return True
