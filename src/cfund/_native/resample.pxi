# Pooling and upsampling.

cdef extern from "cfund.h" nogil:
    ctypedef enum cfund_windows:
        CFUND_SLIDING
        CFUND_ADAPTIVE
        CFUND_NEAREST
        CFUND_NEAREST_EXACT
        CFUND_LINEAR
        CFUND_LINEAR_CORNERS

    ctypedef struct cfund_resampling:
        ptrdiff_t samples, channels
        ptrdiff_t[3] input, output, kernel, stride, padding, dilation
        cfund_windows windows
        double scale[3]
        int channels_last, maximum, relu, count_padding
        double divisor

    ctypedef struct cfund_resample_spec:
        cfund_dtype dtype
        cfund_resampling layer
        int backward
        ptrdiff_t x_pitch, y_pitch

    cfund_status cfund_plan_resample(
        const cfund_context *, const cfund_resample_spec *, cfund_plan **)


WINDOWS = {
    "sliding": CFUND_SLIDING,
    "adaptive": CFUND_ADAPTIVE,
    "nearest": CFUND_NEAREST,
    "nearest-exact": CFUND_NEAREST_EXACT,
    "linear": CFUND_LINEAR,
    "linear-corners": CFUND_LINEAR_CORNERS,
}

cdef object resampling_serials = itertools.count()


@cython.final
cdef class Resampling:
    """Pooling or upsampling between two spatial shapes. public/layers.h has the options."""

    cdef cfund_resampling layer
    cdef tuple input, output
    cdef double serial  # It stands for `layer` among the recent kernels.

    def __cinit__(
        self, str windows not None, tuple input not None, tuple output not None, *,
        tuple kernel not None=(), tuple stride not None=(), tuple padding not None=(),
        tuple dilation not None=(), tuple scale not None=(), bint maximum=False,
        bint count_padding=False, double divisor=0,
    ):
        self.input, self.output, self.serial = input, output, next(resampling_serials)
        if len(output) != len(input) or len(scale) > len(input):
            raise ValueError(f"shapes {input} and {output} and scale {scale} differ in rank")
        to_three_axes(self.layer.input, input, 1)
        to_three_axes(self.layer.output, output, 1)
        to_three_axes(self.layer.kernel, kernel, 1)
        to_three_axes(self.layer.stride, stride, 1)
        to_three_axes(self.layer.padding, padding, 0)
        to_three_axes(self.layer.dilation, dilation, 1)
        for axis in range(len(scale)):
            self.layer.scale[3 - len(scale) + axis] = scale[axis]
        self.layer.windows = <cfund_windows>choice(WINDOWS, windows)
        self.layer.maximum, self.layer.count_padding = maximum, count_padding
        self.layer.divisor = divisor

    cpdef Kernel plan(
        self, dtype, ptrdiff_t samples, ptrdiff_t channels, bint channels_last, bint relu=False,
        bint backward=False, int threads=0, ptrdiff_t x_pitch=0, ptrdiff_t y_pitch=0,
    ):
        """Plan one pass. Arrays: x, winners?, y. Backward: dy, winners (of a maximum), dx."""
        cdef cfund_resample_spec spec = [to_dtype(dtype), self.layer, backward, x_pitch, y_pitch]
        spec.layer.samples, spec.layer.channels = samples, channels
        spec.layer.channels_last, spec.layer.relu = channels_last, relu
        shape = (samples, channels) + (self.input if backward else self.output)
        # Planning walks along the result, so one that cannot fit in memory is refused first.
        np.empty(shape, dtype)
        cdef cfund_plan *plan
        check(cfund_plan_resample(context_for(threads), &spec, &plan))
        cdef Kernel made = own(plan)
        made.outputs = ((shape, dtype, channels_last),)
        return made

    cdef Kernel plan_like(self, cnp.ndarray source, bint channels_last, bint relu, bint backward):
        entry = recent(RESAMPLE, source, channels_last, [self.serial, relu, backward, 0, 0, 0])
        if entry.kernel is None:
            if source.ndim < 2 or shape_of(source)[2:] != (self.output if backward else self.input):
                raise ValueError(f"{describe(source)} does not have the planned spatial shape")
            entry.kernel = self.plan(
                source.descr, source.shape[0], source.shape[1], channels_last, relu, backward
            )
        return entry.kernel

    def forward(self, cnp.ndarray x not None, bint record=False, bint relu=False):
        """Return y and, with `record`, the winners of a maximum: an array for `backward`."""
        cdef bint last = is_channels_last(x)
        kernel = self.plan_like(x, last, relu, False)
        x = dense(x, last)
        checked_data(x, kernel.info.arrays)
        winners = empty(*kernel.outputs[0]) if record and self.layer.maximum else None
        try:
            return kernel.call((x, winners)), winners
        except ValueError:  # All else has been checked.
            if winners is None:
                raise
        raise ValueError("a maximum in float32 has gradients for windows of up to 2**24 cells")

    def backward(self, cnp.ndarray dy not None, cnp.ndarray winners, bint channels_last):
        """Return dx. `channels_last` is the layout that x had."""
        kernel = self.plan_like(dy, channels_last, False, True)
        return kernel.call((dense(dy, channels_last), winners))
