# Padding with an array's own cells, or with zeros.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_border_mode:
        CFUND_REFLECT
        CFUND_REPLICATE
        CFUND_WRAP
        CFUND_ZEROS

    ctypedef struct cfund_borders_spec:
        cfund_dtype dtype
        cfund_border_mode mode
        ptrdiff_t images, channels
        ptrdiff_t[3] size, before, after
        int backward

    cfund_status cfund_plan_borders(
        const cfund_context *, const cfund_borders_spec *, cfund_plan **)


cdef dict BORDER_MODES = {
    "reflect": CFUND_REFLECT, "replicate": CFUND_REPLICATE, "circular": CFUND_WRAP,
    "zeros": CFUND_ZEROS,
}


def plan_borders(
    dtype, tuple shape not None, bint channels_last, pads, mode, bint backward, int threads=0
):
    """Plan to pad the spatial axes of a batch of this shape. Arrays: x, y. Backward: dy, dx."""
    cdef cfund_borders_spec s
    s.dtype, s.backward = to_dtype(dtype), backward
    s.mode = <cfund_border_mode>choice(BORDER_MODES, mode)
    s.images, s.channels = shape[:2] if channels_last else (shape[0] * shape[1], 1)
    before, after = zip(*pads)
    to_three_axes(s.size, shape[2:], 1)
    to_three_axes(s.before, before, 0)
    to_three_axes(s.after, after, 0)
    cdef cfund_plan *plan
    check(cfund_plan_borders(context_for(threads), &s, &plan))
    cdef Kernel made = own(plan)
    padded = shape[:2] + tuple(map(sum, zip(shape[2:], before, after)))
    made.outputs = ((shape if backward else padded, dtype, channels_last),)
    return made
