/* Running a list of plans. All that can be checked is checked once, when the list is planned. */
#include <stdlib.h>
#include <string.h>

#include "cfund/api/plan.h"

/* Longer work gains from sharing, however far apart the cores are. */
#define MOST_CYCLES_ON_TRIAL 2e6

typedef struct {
    cfund_plan base;
    ptrdiff_t step_count;
    cfund_step *steps; /* Their places follow them, in the same block. */
    /* The workspace holds the scratch; then, for each lane, a step's pointers and its workspace.
     * Steps side by side have a lane for each worker. */
    ptrdiff_t scratch_bytes, pointer_bytes;
    cfund_trial trial; /* All that a run changes, and no result depends on it. */
} sequence_plan;

typedef struct {
    const sequence_plan *plan;
    void *const *arrays;
    char *scratch, *lanes;
    ptrdiff_t lane_bytes;
    cfund_atomic status;
} sequence_call;

static cfund_status run_step(const sequence_call *call, const cfund_step *step, char *lane) {
    void **pointers = (void **)lane;
    for (int i = 0; i < step->plan->info.array_count; i++) {
        const cfund_place place = step->places[i];
        char *start = place.array >= 0 ? call->arrays[place.array] : call->scratch;
        pointers[i] = place.array == CFUND_NOWHERE ? NULL : start + place.offset;
    }
    const ptrdiff_t used = call->plan->pointer_bytes;
    return step->plan->run(step->plan, pointers, lane + used, call->lane_bytes - used);
}

static sequence_call begin_call(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes, int lanes) {
    const sequence_plan *p = (const sequence_plan *)plan;
    const ptrdiff_t lane = (bytes - p->scratch_bytes) / lanes;
    return (sequence_call){.plan = p,
                           .arrays = arrays,
                           .scratch = workspace,
                           .lanes = workspace + p->scratch_bytes,
                           .lane_bytes = lane - lane % CFUND_ALIGNMENT};
}

static cfund_status run_in_turn(const cfund_plan *plan, void *const *arrays, char *workspace,
                                ptrdiff_t bytes) {
    const sequence_call call = begin_call(plan, arrays, workspace, bytes, 1);
    for (ptrdiff_t i = 0; i < call.plan->step_count && !cfund_is_interrupted(); i++) {
        const cfund_status status = run_step(&call, &call.plan->steps[i], call.lanes);
        if (status != CFUND_OK) return status;
    }
    return CFUND_OK;
}

static cfund_status run_on_trial(const cfund_plan *plan, void *const *arrays, char *workspace,
                                 ptrdiff_t bytes) {
    cfund_trial *trial = &((sequence_plan *)plan)->trial;
    const cfund_attempt attempt = cfund_begin_attempt(trial);
    const cfund_status status = run_in_turn(plan, arrays, workspace, bytes);
    cfund_end_attempt(trial, attempt);
    return status;
}

static void step_task(void *job, ptrdiff_t task, int worker) {
    sequence_call *call = job;
    const cfund_status status =
        run_step(call, &call->plan->steps[task], call->lanes + worker * call->lane_bytes);
    if (status != CFUND_OK) cfund_atomic_store(&call->status, status);
}

static cfund_status run_side_by_side(const cfund_plan *plan, void *const *arrays, char *workspace,
                                     ptrdiff_t bytes) {
    sequence_call call = begin_call(plan, arrays, workspace, bytes, plan->info.workers);
    run_on_workers(plan, call.plan->step_count, step_task, &call);
    return (cfund_status)cfund_atomic_load(&call.status);
}

static void release_steps(cfund_plan *plan) { free(((sequence_plan *)plan)->steps); }

static cfund_status check_place(const cfund_sequence *s, cfund_place place,
                                const cfund_array_info *wanted) {
    if (place.array == CFUND_NOWHERE) return wanted->is_optional ? CFUND_OK : CFUND_BAD_ARGUMENT;
    if (place.array < CFUND_SCRATCH || place.array >= s->array_count) return CFUND_BAD_ARGUMENT;
    const cfund_array_info scratch = {.elements = CFUND_BYTES,
                                      .bytes = s->scratch_bytes,
                                      .alignment = CFUND_ALIGNMENT,
                                      .is_written = 1};
    const cfund_array_info *whole = place.array >= 0 ? &s->arrays[place.array] : &scratch;
    if ((whole->elements != wanted->elements && whole->elements != CFUND_BYTES) ||
        whole->is_optional || wanted->is_written > whole->is_written ||
        whole->alignment % wanted->alignment || place.offset % wanted->alignment)
        return CFUND_BAD_ARGUMENT;
    if (most(place.offset, 0) >= CFUND_SIZE_LIMIT || place.offset <= -CFUND_SIZE_LIMIT)
        return CFUND_TOO_LARGE;
    const ptrdiff_t start = place.offset + wanted->first_byte - whole->first_byte;
    return start >= 0 && start + wanted->bytes <= whole->bytes ? CFUND_OK : CFUND_BAD_SHAPE;
}

/* Also counts the places. */
static cfund_status check_steps(const cfund_sequence *s, ptrdiff_t *places) {
    if (s->array_count < 0 || s->step_count < 0 || s->scratch_bytes < 0 ||
        (s->array_count && !s->arrays) || (s->step_count && !s->steps) ||
        (s->side_by_side && s->scratch_bytes))
        return CFUND_BAD_ARGUMENT;
    if (s->scratch_bytes >= CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    for (const cfund_step *step = s->steps; step != s->steps + s->step_count; step++) {
        if (!step->plan || !step->places || step->plan->keeps_denormals) return CFUND_BAD_ARGUMENT;
        for (int i = 0; i < step->plan->info.array_count; i++, ++*places) {
            const cfund_status status =
                check_place(s, step->places[i], &step->plan->info.arrays[i]);
            if (status != CFUND_OK) return status;
        }
    }
    return CFUND_OK;
}

cfund_status cfund_plan_sequence(const cfund_context *context, const cfund_sequence *s,
                                 cfund_plan **plan) {
    if (!can_plan(context, s, plan)) return CFUND_BAD_ARGUMENT;
    ptrdiff_t place_count = 0;
    const cfund_status status = check_steps(s, &place_count);
    if (status != CFUND_OK) return status;

    sequence_plan *p =
        cfund_plan_begin(context, sizeof *p, s->array_count, s->side_by_side ? "bands" : "sequence",
                         s->side_by_side ? run_side_by_side : run_in_turn);
    if (!p) return CFUND_NO_MEMORY;
    p->base.release = release_steps;
    p->steps = malloc((size_t)(s->step_count + 1) * sizeof(cfund_step) +
                      (size_t)place_count * sizeof(cfund_place));
    if (!p->steps) {
        cfund_plan_destroy(&p->base);
        return CFUND_NO_MEMORY;
    }
    cfund_plan_info *info = &p->base.info;
    for (int i = 0; i < s->array_count; i++)
        ((cfund_array_info *)info->arrays)[info->array_count++] = s->arrays[i];

    cfund_place *places = (cfund_place *)(p->steps + s->step_count);
    ptrdiff_t pointers = 1, workspace = 0;
    int is_estimated = 1;
    for (; p->step_count < s->step_count; p->step_count++) {
        const cfund_step *step = &s->steps[p->step_count];
        const cfund_plan_info *its = &step->plan->info;
        memcpy(places, step->places, (size_t)its->array_count * sizeof *places);
        p->steps[p->step_count] = (cfund_step){step->plan, places};
        places += its->array_count;
        pointers = most(pointers, its->array_count);
        workspace = most(workspace, its->workspace_bytes);
        info->flops += its->flops;
        info->cycles += its->cycles;
        is_estimated &= its->cycles > 0;
        info->workers = (int)most(info->workers, its->workers);
    }
    if (!s->side_by_side && info->workers > 1 && info->cycles < MOST_CYCLES_ON_TRIAL)
        p->base.run = run_on_trial;
    if (!is_estimated) info->cycles = 0;
    if (s->side_by_side)
        info->workers = (int)least(most(s->step_count, 1), cfund_get_num_threads(context));
    p->scratch_bytes = round_up(s->scratch_bytes, CFUND_ALIGNMENT);
    p->pointer_bytes = round_up(pointers * (ptrdiff_t)sizeof(void *), CFUND_ALIGNMENT);
    const ptrdiff_t lane = p->pointer_bytes + round_up(workspace, CFUND_ALIGNMENT);
    info->workspace_bytes =
        p->scratch_bytes + capped_product(lane, s->side_by_side ? info->workers : 1);
    return cfund_plan_finish(&p->base, plan);
}
