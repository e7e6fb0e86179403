/* The forward and transposed passes: what each task does, whatever the algorithm. */
#ifndef CFUND_CONV_PASSES_H
#define CFUND_CONV_PASSES_H

#include "cfund/kernels/conv/deep.h"
#include "cfund/kernels/conv/depthwise.h"
#include "cfund/kernels/conv/direct.h"
#include "cfund/kernels/conv/gradient.h"
#include "cfund/kernels/conv/shift_add.h"
#include "cfund/kernels/conv/tapwise.h"
#include "cfund/kernels/conv/triples.h"
#include "cfund/kernels/conv/weights.h"
#include "cfund/kernels/conv/winograd.h"

/* Finishes a channels-last box of sums, in rows as long as its memory allows. */
static void finish_box(stored_sums s, conv_view v, conv_view addend, const ptrdiff_t *extent,
                       ptrdiff_t cols, cfund_activation activation) {
    if (!addend.data && !s.scale && activation.kind == CFUND_IDENTITY) return;
    ptrdiff_t size[CONV_AXES] = {extent[0], extent[1], extent[2], extent[3]};
    if (!addend.data) addend = v, addend.data = NULL;
    join_to_rows(&v, &addend, size);
    s.stride = v.stride[3], s.addend_stride = addend.stride[3], s.rows = size[3], s.cols = cols;
    for (ptrdiff_t n = 0; n < size[0]; n++)
        for (ptrdiff_t z = 0; z < size[1]; z++)
            for (ptrdiff_t y = 0; y < size[2]; y++) {
                s.at = row_of(v, n, z, y);
                if (addend.data) s.addend = row_of(addend, n, z, y);
                finish_rows(s, activation);
            }
}

/* Whether the kernel can read the addend where it is, while it writes to the caller's target. */
static int adds_in_place(const conv_task *t, conv_view target, const ptrdiff_t *extent) {
    const conv_plan *p = t->plan;
    /* A deep product leaves partial sums in the target. */
    const int is_direct = p->algorithm == CONV_DIRECT ||
                          (p->algorithm == CONV_TRIPLES && !takes_triples(p, t->packed));
    const int is_deep = is_direct && direct_depth(p) > DEPTH_BLOCK;
    int suits = !skips_padding(p) && !(is_deep && t->addend.data == target.data) &&
                t->addend.channel == target.channel;
    for (int i = 0; i < CONV_AXES; i++)
        suits &= extent[i] == 1 || t->addend.stride[i] == target.stride[i];
    return suits;
}

static void run_block(conv_task *t, ptrdiff_t block) {
    const conv_plan *p = t->plan;
    ptrdiff_t extent[CONV_AXES];
    move_to_block(t, block);
    const conv_view target = target_box(t, extent);
    if (p->shape.adds) t->addend = block_box(t, t->call->addend, extent);
    if (is_planar(p)) {
        (p->algorithm == CONV_PLANAR ? planar_block : shift_add_block)(t, target, extent);
        return;
    }

    /* Sums that are visited for every tap should share no cache set or page with other slices. */
    const int is_revisited = p->algorithm == CONV_TAPWISE && p->taps > 1;
    const int adds_first = p->shape.adds && !p->shape.adds_last;
    const int in_place = !is_revisited && (target.channel == 1 || p->groups * p->targets == 1) &&
                         (!adds_first || adds_in_place(t, target, extent));
    const conv_view out = in_place ? target : staged_target(t, extent);
    conv_view addend = t->addend;
    if (adds_first ? !in_place : addend.data && addend.channel != 1)
        addend = stage_addend(t, addend, staged_target(t, extent), extent);
    const int kernel_adds = adds_first && !skips_padding(p);
    const int kernel_finishes = kernel_adds == adds_first && p->algorithm != CONV_TAPWISE;
    cfund_activation activation = t->call->activation;
    stored_sums rest = epilogue_operands(t);
    t->fused.out = out.data;
    t->fused.end = kernel_finishes ? take_activation(&activation) : (epilogue){0};
    if (HAS_LONG_EPILOGUE && kernel_finishes && activation.kind == CFUND_IDENTITY)
        t->fused.end.scale = rest.scale, t->fused.end.shift = rest.shift, rest.scale = NULL;
    t->fused.addend = kernel_adds ? addend.data : NULL;
    if (kernel_adds) addend.data = NULL;

    if (p->algorithm == CONV_WINOGRAD)
        winograd_forward_block(t, out, extent);
    else if (p->algorithm == CONV_DEPTHWISE)
        depthwise_block(t, out, extent);
    else if (p->algorithm == CONV_TAPWISE)
        tapwise_block(t, out, extent);
    else if (takes_triples(p, t->packed))
        triples_block(t, out, extent);
    else
        direct_block(t, out, extent);

    /* Scratch has no gaps to keep, so it can be finished as one long row. */
    const ptrdiff_t channels = t->groups * t->targets;
    const int is_flat = !in_place && !p->shape.scales && !p->shape.adds_last;
    finish_box(rest, out, addend, extent, is_flat ? p->target_pitch : channels, activation);
    if (!in_place) copy_box(target, out, extent, channels);
}

static void chunk_task(void *job, ptrdiff_t index, int worker) {
    const conv_call *call = job;
    const conv_plan *p = call->plan;
    const ptrdiff_t slice = index / p->chunks, chunk = index % p->chunks;
    conv_task t = begin_task(call, slice, worker);
    conv_call part;
    if (count_parts(p)) part = call_for_part(call, t.first_source), t.call = &part;
    if (p->packs_by_slice) use_own_weights(&t, slice);
    for (ptrdiff_t block = first_block(p, chunk), end = first_block(p, chunk + 1);
         block < end && !cfund_is_interrupted(); block++)
        run_block(&t, block);
}

static void conv_run(conv_call *call) {
    const conv_plan *p = call->plan;
    if (p->packs_by_slice) {
        forget_own_weights(call);
    } else if (!p->shape.prepacked && p->algorithm != CONV_TAPWISE) {
        call->packed = call->shared;
        conv_pack(call);
    }
    cfund_pool_run(p->context->pool, p->workers, p->chunks * p->slices, chunk_task, call);
    if (count_parts(p)) add_deep_parts(call);
}

static const struct conv_kernels CONV_KERNELS = {conv_pack, conv_run, conv_weight_gradient};

#endif
