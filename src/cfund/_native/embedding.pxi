# Looking tokens up in a table, and the table's gradient.

cdef extern from "cfund.h" nogil:
    ctypedef struct cfund_look_up_spec:
        cfund_dtype dtype
        ptrdiff_t rows, columns, count

    cfund_status cfund_plan_look_up(
        const cfund_context *, const cfund_look_up_spec *, cfund_plan **)


cdef cnp.ndarray dense_matrix(cnp.ndarray array):
    if array.ndim != 2:
        raise ValueError(f"expected a matrix, got {array.ndim} axes")
    return dense(array, False)


cdef cnp.ndarray dense_tokens(tokens):
    return cnp.PyArray_FROM_OTF(tokens, cnp.NPY_INTP, cnp.NPY_ARRAY_IN_ARRAY)


cpdef Kernel plan_look_up(dtype, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t count, int threads=0):
    """Plan to look `count` tokens up. Arrays: table, tokens (intp), y."""
    cdef cfund_look_up_spec spec = [to_dtype(dtype), rows, columns, count]
    cdef cfund_plan *plan
    check(cfund_plan_look_up(context_for(threads), &spec, &plan))
    cdef Kernel made = own(plan, needs_c_order=True)
    made.outputs = (((count, columns), dtype, False),)
    return made


def look_up(cnp.ndarray table not None, cnp.ndarray tokens not None):
    """Return the table's row for each token, as a matrix."""
    table, tokens = dense_matrix(table), dense_tokens(tokens)
    kernel = plan_look_up(table.descr, table.shape[0], table.shape[1], cnp.PyArray_SIZE(tokens))
    return kernel.call((table, tokens))


cdef void add_row(cython.floating *total, const cython.floating *row, ptrdiff_t size) noexcept:
    cdef ptrdiff_t i
    for i in range(size):
        total[i] += row[i]


def sum_by_token(cnp.ndarray rows not None, cnp.ndarray tokens not None, cnp.npy_intp count):
    """Return a table of `count` rows, each the sum of the `rows` that have its token."""
    rows, tokens = dense_matrix(rows), dense_tokens(tokens)
    cdef bint single = dtype_of(rows) == CFUND_FLOAT32
    cdef cnp.npy_intp i, length = rows.shape[0], size = rows.shape[1]
    if cnp.PyArray_SIZE(tokens) != length:
        raise ValueError(f"expected {length} tokens, got {cnp.PyArray_SIZE(tokens)}")
    cdef cnp.ndarray table = cnp.PyArray_ZEROS(2, [count, size], cnp.PyArray_TYPE(rows), 0)
    cdef const cnp.npy_intp *token = <cnp.npy_intp *>cnp.PyArray_DATA(tokens)
    cdef void *source = cnp.PyArray_DATA(rows)
    cdef void *out = cnp.PyArray_DATA(table)
    for i in range(length):
        if not 0 <= token[i] < count:
            raise ValueError(f"expected tokens below {count}, got {token[i]}")
        if single:
            add_row(<float *>out + token[i] * size, <float *>source + i * size, size)
        else:
            add_row(<double *>out + token[i] * size, <double *>source + i * size, size)
    return table
