# The convolution's three passes.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_conv_pass:
        CFUND_CONV_FORWARD
        CFUND_CONV_TRANSPOSED
        CFUND_CONV_WEIGHT_GRADIENT

    ctypedef struct cfund_conv:
        cfund_dtype dtype
        cfund_conv_pass which "pass"
        ptrdiff_t batch, in_channels, out_channels, groups
        ptrdiff_t[3] input, output, kernel, stride, dilation, pad
        ptrdiff_t[5] source_strides, target_strides, addend_strides
        cfund_activation activation
        int direct, prepacked, inference, adds, scales, adds_last, bfloat16

    cfund_status cfund_plan_conv(const cfund_context *, const cfund_conv *, cfund_plan **)


FORWARD = CFUND_CONV_FORWARD
TRANSPOSED = CFUND_CONV_TRANSPOSED
WEIGHT_GRADIENT = CFUND_CONV_WEIGHT_GRADIENT


def plan_conv(
    int which, dtype, tuple x_shape not None, tuple y_shape not None, source, target, *,
    tuple kernel not None=(), tuple stride not None=(), tuple dilation not None=(),
    tuple pad not None=(), ptrdiff_t groups=1, activation=None, bint direct=False,
    bint prepacked=False, bint inference=False, addend=None, bint scales=False,
    bint adds_last=False, bint bfloat16=False, int threads=0,
):
    """Plan one pass of the convolution from x to y. `source`, `target` and `addend` are layouts.

    Arrays: source, weight, bias?, packed?, scale and shift if it `scales`, the addend if it has a
    layout, target; or x, dy, dw, dbias? for the weight gradient.
    """
    cdef cfund_conv s
    memset(&s, 0, sizeof(s))
    s.dtype, s.which = to_dtype(dtype), <cfund_conv_pass>which
    s.batch, s.in_channels, s.out_channels = x_shape[0], x_shape[1], y_shape[1]
    s.groups, s.direct, s.prepacked, s.inference = groups, direct, prepacked, inference
    s.activation, s.scales, s.adds_last = to_activation(activation), scales, adds_last
    s.bfloat16 = bfloat16
    to_three_axes(s.input, x_shape[2:], 1)
    to_three_axes(s.output, y_shape[2:], 1)
    to_three_axes(s.kernel, kernel, 1)
    to_three_axes(s.stride, stride, 1)
    to_three_axes(s.dilation, dilation, 1)
    to_three_axes(s.pad, pad, 0)
    source_shape, target_shape = (y_shape, x_shape) if which == TRANSPOSED else (x_shape, y_shape)
    to_strides(s.source_strides, source_shape, source, s.dtype)
    to_strides(s.target_strides, target_shape, target, s.dtype)
    if addend is not None:
        s.adds = True
        to_strides(s.addend_strides, target_shape, addend, s.dtype)

    cdef cfund_plan *plan
    check(cfund_plan_conv(context_for(threads), &s, &plan))
    cdef Kernel made = own(plan)
    if which == WEIGHT_GRADIENT:
        w_shape = (s.out_channels, s.in_channels // groups, *kernel)
        made.outputs = ((w_shape, dtype, False), (w_shape[:1], dtype, False))
    elif not isinstance(target, tuple):
        made.outputs = ((target_shape, dtype, target),)
    return made
