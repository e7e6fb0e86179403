# Copying between layouts.


cpdef cnp.ndarray copy(cnp.ndarray array, bint channels_last):
    """Return an aligned copy, in C order or channels-last. Floats are copied by all threads."""
    if array is None:
        raise TypeError("expected an array, got None")
    cdef int typenum = number_type(array.descr)
    result = new_array(array.ndim, array.shape, typenum, channels_last)
    copy_into(result, array)
    return result


cpdef copy_into(cnp.ndarray place, cnp.ndarray array):
    """Do ``place[...] = array`` for arrays that do not overlap, as `copy` does."""
    if place is None or array is None:
        raise TypeError("expected two arrays, got None")
    if not (
        cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
        and cnp.PyArray_TYPE(place) == cnp.PyArray_TYPE(array)
        and cnp.PyArray_ISBEHAVED_RO(array)
        and cnp.PyArray_ISBEHAVED(place)
        and cnp.PyArray_SAMESHAPE(place, array)
        and 2 <= array.ndim <= RECENT_AXES
    ):
        cnp.PyArray_CopyInto(place, array)
        return
    cdef double strides[RECENT_OPTIONS]
    cdef int axis
    for axis in range(array.ndim):
        strides[2 * axis], strides[2 * axis + 1] = array.strides[axis], place.strides[axis]
    entry = recent(COPY, array, False, strides, 2 * array.ndim)
    if entry.kernel is None:
        entry.kernel = plan_copy(place, array)
    entry.kernel.launch([array.data, place.data])


cdef Kernel plan_copy(cnp.ndarray place, cnp.ndarray array):
    cdef ptrdiff_t[2][CFUND_MAP_MAX_RANK] strides
    cdef int axis, result = 0
    cdef cfund_map m
    memset(&m, 0, sizeof(m))
    m.dtype, m.rank, m.input_count, m.output_count = dtype_of(array), array.ndim, 1, 1
    m.strides, m.results = <void *>strides, &result
    for axis in range(array.ndim):
        m.shape[axis] = array.shape[axis]
        strides[0][axis] = stride_of(array, axis, m.dtype)
        strides[1][axis] = stride_of(place, axis, m.dtype)
    cdef cfund_plan *plan
    check(cfund_plan_map(the_context, &m, &plan))
    return own(plan)


cpdef cnp.ndarray dense(cnp.ndarray array, bint channels_last):
    """Return the array if it has this layout and no gaps, or else such a copy."""
    if array is None:
        raise TypeError("expected an array, got None")
    return array if has_no_gaps(array, channels_last) else copy(array, channels_last)


cdef cnp.ndarray matching(cnp.ndarray array, cnp.ndarray model, bint channels_last):
    if not cnp.PyArray_SAMESHAPE(array, model):
        raise ValueError(f"expected {describe(model)}, got {describe(array)}")
    return dense(array, channels_last)


cdef str describe(array):
    return f"{array.dtype} of shape {array.shape}"


cdef inline tuple shape_of(array):
    return array.shape
