# A kernel that runs a list of others.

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


cdef int to_array_info(
    cfund_array_info *info, shape, cnp.dtype dtype, strides, bint is_written
) except -1:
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
    cdef tuple forms = tuple(arrays)
    cdef tuple listed = tuple([(kernel, tuple(its)) for kernel, its in steps])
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
