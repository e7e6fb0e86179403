# Copying between layouts.

cdef extern from "cfund.h" nogil:
    cfund_status cfund_copy(
        const cfund_context *, cfund_dtype, const cfund_tensor *, const cfund_tensor *)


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
        and 2 <= array.ndim <= 5
    ):
        cnp.PyArray_CopyInto(place, array)
        return
    cdef cfund_dtype dtype = dtype_of(array)
    cdef cfund_tensor source, target
    to_tensor(array, dtype, &source)
    to_tensor(place, dtype, &target)
    with nogil:
        status = cfund_copy(the_context, dtype, &source, &target)
    check(status)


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
