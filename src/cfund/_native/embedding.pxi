# Looking tokens up in a table, and the table's gradient.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_look_up_spec:
        cfund_dtype dtype
        ptrdiff_t rows, columns, count
        int backward

    cfund_status cfund_plan_look_up(
        const cfund_context *, const cfund_look_up_spec *, cfund_plan **)


cdef cnp.ndarray dense_matrix(cnp.ndarray array):
    if array.ndim != 2:
        raise ValueError(f"expected a matrix, got {array.ndim} axes")
    return dense(array, False)


cdef cnp.ndarray dense_tokens(tokens):
    return cnp.PyArray_FROM_OTF(tokens, cnp.NPY_INTP, cnp.NPY_ARRAY_IN_ARRAY)


cpdef Kernel plan_look_up(
    dtype, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t count, int threads=0, bint backward=False
):
    """Plan to look tokens up. Arrays: table, tokens (intp), y. Backward: dy, tokens, dtable."""
    cdef cfund_look_up_spec spec = [to_dtype(dtype), rows, columns, count, backward]
    cdef cfund_plan *plan
    check(cfund_plan_look_up(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan, needs_c_order=True)
    made.outputs = (((rows if backward else count, columns), dtype, False),)
    return made


def look_up(cnp.ndarray table not None, cnp.ndarray tokens not None):
    """Return the table's row for each token, as a matrix."""
    table, tokens = dense_matrix(table), dense_tokens(tokens)
    kernel = plan_look_up(table.descr, table.shape[0], table.shape[1], cnp.PyArray_SIZE(tokens))
    return kernel.call((table, tokens))


def sum_by_token(cnp.ndarray rows not None, cnp.ndarray tokens not None, cnp.npy_intp count):
    """Return a table of `count` rows, each the sum of the `rows` that have its token."""
    rows, tokens = dense_matrix(rows), dense_tokens(tokens)
    kernel = plan_look_up(rows.descr, count, rows.shape[1], rows.shape[0], 0, True)
    return kernel.call((rows, tokens))
