/* Conveniences over the plans, which take their arrays as arguments. */
#ifndef CFUND_PUBLIC_CALLS_H
#define CFUND_PUBLIC_CALLS_H

/* ---- Convolution ---- */

/* A cfund_conv whose strides and activation are left to each call. */
typedef struct {
    cfund_dtype dtype;
    ptrdiff_t batch, in_channels, out_channels, groups;
    ptrdiff_t input[3], output[3], kernel[3], stride[3], dilation[3], pad[3];
    int direct;
    /* The layouts that the source and the target will have. They affect only the speed. */
    int source_channels_last, target_channels_last;
    int prepacked;
} cfund_conv_shape;

/* The algorithm and block sizes for one pass over one shape. Threads may share a plan. It must not
 * outlive its context, and it uses at most the threads that the context had when it was made. */
typedef struct cfund_conv_plan cfund_conv_plan;

cfund_status cfund_conv_plan_create(cfund_context *context, const cfund_conv_shape *shape,
                                    cfund_conv_pass pass, cfund_conv_plan **plan);
void cfund_conv_plan_destroy(cfund_conv_plan *plan);

/* "direct", "planar", "depthwise", "shift-add" or "winograd". */
const char *cfund_conv_algorithm(const cfund_conv_plan *plan);

/* The least that serves. Reusing one workspace of twice the largest such size is faster. */
ptrdiff_t cfund_conv_workspace_bytes(const cfund_conv_plan *plan);
ptrdiff_t cfund_conv_packed_bytes(const cfund_conv_plan *plan);

/* Plans for the same pass, weights and options can share packed weights if this is equal. */
int cfund_conv_packing(const cfund_conv_plan *plan);

/* Prepares weights for a `prepacked` plan. bias is NULL, or has one value a target channel. */
cfund_status cfund_conv_pack(const cfund_conv_plan *plan, const void *w, const void *bias,
                             void *packed, void *workspace, ptrdiff_t workspace_bytes);

/* Runs a forward or a transposed pass, and applies the activation. A `prepacked` plan needs
 * `packed`, made from the same w and bias; others ignore it. */
cfund_status cfund_conv_run(const cfund_conv_plan *plan, const cfund_tensor *source, const void *w,
                            const void *bias, const void *packed, cfund_activation activation,
                            const cfund_tensor *target, void *workspace, ptrdiff_t workspace_bytes);

/* Overwrites dw, and dbias unless it is NULL. */
cfund_status cfund_conv_weight_gradient(const cfund_conv_plan *plan, const cfund_tensor *x,
                                        const cfund_tensor *dy, void *dw, void *dbias,
                                        void *workspace, ptrdiff_t workspace_bytes);

#endif
