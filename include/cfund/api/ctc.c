/* Connectionist temporal classification: the chance of a text, summed over its alignments.
 *
 * An alignment walks through pairs of places, a blank and then a label, and ends on a last blank.
 * At every step it stays, moves on by one place, or skips a blank between two different labels.
 * A row holds a log-chance for each place, in double whatever the dtype: `pairs` blanks, a label of
 * no chance that comes before the first, and `pairs` labels. Each task takes one record. */
#include <math.h>
#include <string.h>

#include "cfund/api/training.h"

#define STEPS_PER_CHECK 256

typedef struct {
    cfund_plan header;
    cfund_ctc_spec spec;
    const struct training_kernels *kernels;
    ptrdiff_t lanes;
    ptrdiff_t may_skip, rows, history, scratch_bytes; /* A worker's scratch starts with labels. */
} ctc_plan;

typedef struct {
    const ctc_plan *plan;
    const void *log_probs;
    const ptrdiff_t *labels, *steps, *counts;
    void *losses, *gradient;
    char *workspace;
    cfund_atomic failed;
} ctc_job;

typedef struct {
    const ctc_job *job;
    ptrdiff_t index, steps, count, pairs;
    ptrdiff_t *labels;
    double *may_skip, *row, *next, *history;
} ctc_record;

static double get(cfund_dtype dtype, const void *array, ptrdiff_t i) {
    return dtype == CFUND_FLOAT32 ? ((const float *)array)[i] : ((const double *)array)[i];
}

static void subtract(cfund_dtype dtype, void *array, ptrdiff_t i, double value) {
    if (dtype == CFUND_FLOAT32)
        ((float *)array)[i] -= (float)value;
    else
        ((double *)array)[i] -= value;
}

static ptrdiff_t row_size(ptrdiff_t pairs) { return 2 * pairs + 1; }

static ptrdiff_t first_class(const ctc_record *r, ptrdiff_t step) {
    const cfund_ctc_spec *s = &r->job->plan->spec;
    return (step * s->batch + r->index) * s->classes;
}

/* `row` has the chances of arriving at each place, before the class there is counted. */
static void start_walk(ctc_record *r) {
    for (ptrdiff_t i = 0; i < row_size(r->pairs); i++) r->row[i] = r->next[i] = -INFINITY;
    r->row[0] = r->row[r->pairs + 1] = 0;
    for (ptrdiff_t i = 0; i < r->pairs; i++)
        r->may_skip[i] = 0 < i && i < r->count && r->labels[i] != r->labels[i - 1];
}

/* Counts the step's classes and moves on. The row that it counted them in becomes `next`. */
static void take_step(ctc_record *r, ptrdiff_t step) {
    const ctc_plan *p = r->job->plan;
    const ptrdiff_t first = first_class(r, step);
    const double blank = get(p->spec.dtype, r->job->log_probs, first + p->spec.blank);
    double *const row = r->row, *const labels = row + r->pairs + 1;
    for (ptrdiff_t i = 0; i <= r->count; i++) row[i] += blank;
    for (ptrdiff_t i = 0; i < r->count; i++)
        labels[i] += get(p->spec.dtype, r->job->log_probs, first + r->labels[i]);
    p->kernels->ctc_advance(r->pairs, row, r->may_skip, r->next);
    r->row = r->next, r->next = row;
}

static int goes_on(ptrdiff_t steps_done) {
    return (steps_done + 1) % STEPS_PER_CHECK || !cfund_is_interrupted();
}

/* The way from a place to the end is the way to it with time and the labels reversed. Each class's
 * gradient is minus the share of the alignments that are at its places. */
static void walk_back(ctc_record *r, double chance) {
    const ctc_plan *p = r->job->plan;
    const ptrdiff_t count = r->count, pairs = r->pairs;
    for (ptrdiff_t i = 0, j = count - 1; i < j; i++, j--) {
        const ptrdiff_t label = r->labels[i];
        r->labels[i] = r->labels[j], r->labels[j] = label;
    }
    start_walk(r);
    for (ptrdiff_t step = r->steps - 1; step >= 0 && goes_on(r->steps - 1 - step); step--) {
        double *const blanks = r->history + step * row_size(pairs), *labels = blanks + pairs + 1;
        for (ptrdiff_t i = 0; i <= count; i++) blanks[count - i] += r->row[i] - chance;
        for (ptrdiff_t i = 0; i < count; i++)
            labels[count - 1 - i] += r->row[pairs + 1 + i] - chance;
        p->kernels->exponentiate(pairs, blanks);
        p->kernels->exponentiate(pairs, labels);

        const ptrdiff_t first = first_class(r, step);
        double at_blanks = 0;
        for (ptrdiff_t i = 0; i <= count; i++) at_blanks += blanks[i];
        subtract(p->spec.dtype, r->job->gradient, first + p->spec.blank, at_blanks);
        for (ptrdiff_t i = 0; i < count; i++)
            subtract(p->spec.dtype, r->job->gradient, first + r->labels[i], labels[count - 1 - i]);
        take_step(r, step);
    }
}

/* The labels are a copy, which no other thread can change once it is checked. */
static int find_record(const ctc_job *job, ptrdiff_t index, int worker, ctc_record *r) {
    const ctc_plan *p = job->plan;
    char *const scratch = job->workspace + worker * p->scratch_bytes;
    *r = (ctc_record){job, index, .steps = job->steps[index], .count = job->counts[index]};
    if (r->steps < 0 || r->steps > p->spec.steps || r->count < 0 || r->count > p->spec.longest)
        return 0;
    r->pairs = round_up(r->count + 1, p->lanes);
    r->labels = (ptrdiff_t *)scratch;
    r->may_skip = (double *)(scratch + p->may_skip);
    r->row = (double *)(scratch + p->rows), r->next = r->row + row_size(r->pairs);
    r->history = (double *)(scratch + p->history);
    for (ptrdiff_t i = 0; i < r->count; i++) {
        r->labels[i] = job->labels[index * p->spec.longest + i];
        if (r->labels[i] < 0 || r->labels[i] >= p->spec.classes) return 0;
    }
    return 1;
}

static void ctc_task(void *argument, ptrdiff_t index, int worker) {
    ctc_job *job = argument;
    const cfund_ctc_spec *s = &job->plan->spec;
    const ptrdiff_t item = dtype_bytes(s->dtype);
    ctc_record r;
    if (!find_record(job, index, worker, &r)) {
        cfund_atomic_store(&job->failed, 1);
        return;
    }
    const ptrdiff_t size = row_size(r.pairs);
    start_walk(&r);
    for (ptrdiff_t step = 0; step < r.steps && goes_on(step); step++) {
        take_step(&r, step);
        if (s->with_gradient)
            memcpy(r.history + step * size, r.next, (size_t)size * sizeof *r.next);
    }
    /* An alignment is whole if one more step could take it to the last blank. */
    const double chance = r.row[r.count];
    memset((char *)job->losses + index * item, 0, (size_t)item);
    subtract(s->dtype, job->losses, index, chance);
    if (!s->with_gradient) return;
    for (ptrdiff_t step = 0; step < s->steps; step++)
        memset((char *)job->gradient + first_class(&r, step) * item, 0,
               (size_t)(s->classes * item));
    if (chance != -INFINITY && !cfund_is_interrupted()) walk_back(&r, chance);
}

static cfund_status run_ctc(const cfund_plan *plan, void *const *arrays, char *workspace,
                            ptrdiff_t bytes) {
    const ctc_plan *p = (const ctc_plan *)plan;
    void *const gradient = p->spec.with_gradient ? arrays[5] : NULL;
    ctc_job job = {p,         arrays[0], arrays[1], arrays[2], arrays[3],
                   arrays[4], gradient,  workspace, 0};
    (void)bytes;
    run_on_workers(plan, p->spec.batch, ctc_task, &job);
    return job.failed ? CFUND_BAD_ARGUMENT : CFUND_OK;
}

cfund_status cfund_plan_ctc(const cfund_context *context, const cfund_ctc_spec *spec,
                            cfund_plan **plan) {
    if (!can_plan(context, spec, plan) || !is_dtype(spec->dtype)) return CFUND_BAD_ARGUMENT;
    const ptrdiff_t batch = spec->batch, longest = spec->longest;
    if (spec->steps < 0 || batch < 0 || longest < 0) return CFUND_BAD_SHAPE;
    if (spec->blank < 0 || spec->blank >= spec->classes) return CFUND_BAD_ARGUMENT;
    if (longest >= CFUND_SIZE_LIMIT) return CFUND_TOO_LARGE;
    ctc_plan *p = cfund_plan_begin(context, sizeof *p, 6, "ctc", run_ctc);
    if (!p) return CFUND_NO_MEMORY;
    cfund_plan *header = &p->header;
    p->spec = *spec;
    p->kernels = context->kernels[CFUND_FLOAT64]->training;
    p->lanes = context->kernels[CFUND_FLOAT64]->lanes;

    const int with_gradient = spec->with_gradient != 0;
    const ptrdiff_t pairs = round_up(longest + 1, p->lanes), size = row_size(pairs);
    const ptrdiff_t rows = capped_product(spec->steps, batch);
    const double walked = (double)rows * (1 + with_gradient);
    header->info.flops = walked * (double)pairs * 100;
    choose_workers(header, walked * (200 + 80 * (double)(pairs / p->lanes)));
    header->info.workers = (int)most(least(header->info.workers, batch), 1);

    reserve(&p->scratch_bytes, longest, sizeof(ptrdiff_t));
    p->may_skip = reserve(&p->scratch_bytes, pairs, sizeof(double));
    p->rows = reserve(&p->scratch_bytes, 2 * size, sizeof(double));
    p->history = reserve(&p->scratch_bytes, capped_product(with_gradient * spec->steps, size),
                         sizeof(double));
    reserve(&header->info.workspace_bytes, header->info.workers, p->scratch_bytes);

    const cfund_elements elements = reals(spec->dtype);
    const ptrdiff_t cells = capped_product(rows, spec->classes);
    add_array(header, "log_probs", elements, cells, ARRAY_READ);
    add_array(header, "labels", CFUND_INTEGERS, capped_product(batch, longest), ARRAY_READ);
    add_array(header, "steps", CFUND_INTEGERS, batch, ARRAY_READ);
    add_array(header, "counts", CFUND_INTEGERS, batch, ARRAY_READ);
    add_array(header, "losses", elements, batch, ARRAY_WRITTEN);
    if (with_gradient) add_array(header, "gradient", elements, cells, ARRAY_WRITTEN);
    return cfund_plan_finish(header, plan);
}
