/* The convolution, its transpose and its weights' gradient. */
#ifndef CFUND_PUBLIC_CONV_H
#define CFUND_PUBLIC_CONV_H

/* Each pass has a source and a target, and takes these arrays (? marks an optional one). */
typedef enum {
    /* From x to y: source, w, bias?, packed?, scale and shift if it `scales`, the addend if it
     * `adds`, target. A `prepacked` plan needs `packed`, made from the same w and bias, and still
     * reads those where Winograd's method is unsafe. */
    CFUND_CONV_FORWARD,
    /* From dy to dx, with the same arrays: the input's gradient, or a transposed convolution. */
    CFUND_CONV_TRANSPOSED,
    /* With x as the source and dy as the target: x, dy, dw, dbias? */
    CFUND_CONV_WEIGHT_GRADIENT
} cfund_conv_pass;

/* y[n, o, j] = bias[o] + sum over c and t of w[o, c, t] * x[n, c, j * stride + t * dilation - pad],
 * along each spatial axis, where c runs over the channels of o's group and x is zero outside its
 * bounds. The output's size therefore sets the padding after the input. Missing spatial axes come
 * first, with every entry 1 but pad. Weights are contiguous: (out, in / groups, *kernel). */
typedef struct {
    cfund_dtype dtype;
    cfund_conv_pass pass;
    ptrdiff_t batch, in_channels, out_channels, groups;
    ptrdiff_t input[3], output[3], kernel[3], stride[3], dilation[3], pad[3];
    ptrdiff_t source_strides[5], target_strides[5]; /* as in a cfund_tensor */
    cfund_activation activation;                    /* of the target, if that is written */
    /* Never use Winograd's method, under which the last bits of an output depend on inputs just
     * outside its window. A causal layer should set this. */
    int direct;
    /* The weights will serve many calls, and cfund_plan_packing will prepare them once. */
    int prepacked;
    /* They will serve so many that the algorithm is chosen with no regard for the cost of packing.
     * It needs `prepacked`, and unlike that it can change the last bits. */
    int inference;
    /* The target is the activation of the sum plus an addend of its shape. That may be the target
     * itself, with the same strides; otherwise the two must not overlap. */
    int adds;
    ptrdiff_t addend_strides[5];
    /* The activation is followed by a scale and a shift, each with one number a channel. */
    int scales;
    /* The addend comes after all that instead, and may not overlap the target at all. */
    int adds_last;
    /* A float32 plan may round both operands of its products to bfloat16, if that is faster. It
     * sums in float32, and its arrays stay float32. */
    int bfloat16;
} cfund_conv;

/* The algorithm is "direct", "planar", "depthwise", "shift-add", "tapwise", "winograd", "triples",
 * "narrow", "lone pixel" or "bfloat16". */
cfund_status cfund_plan_conv(const cfund_context *context, const cfund_conv *conv,
                             cfund_plan **plan);

#endif
