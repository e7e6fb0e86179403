/* Bilinear upsampling of planes in C order, with the bits that gather.h would give. Lanes are
 * cells of a target row. Each source row is first spread out to that width, and then serves
 * several target rows. */

#define ENLARGED_COLS 256

/* For each target column, the source cell on its left and the one on its right; or their weights.
 * Where a window has one cell, the other is 0. */
typedef struct {
    real left[ENLARGED_COLS], right[ENLARGED_COLS];
} cell_pairs;

static void spread_row(cell_pairs *to, const real *row, const cell_span *wide, ptrdiff_t cols) {
    for (ptrdiff_t w = 0; w < cols; w++) {
        to->left[w] = row[wide[w].first];
        to->right[w] = wide[w].count > 1 ? row[wide[w].first + 1] : 0;
    }
}

CFUND_INLINE vec blend_row(const cell_pairs *cells, const cell_pairs *weights, real high,
                           ptrdiff_t w, ptrdiff_t n) {
    const vec left = vmul(vset(high), load_lanes(weights->left + w, n));
    const vec right = vmul(vset(high), load_lanes(weights->right + w, n));
    return vfma(load_lanes(cells->right + w, n), right,
                vfma(load_lanes(cells->left + w, n), left, vset(0)));
}

/* A task takes `band` rows of one plane. */
static void enlarge_task(void *argument, ptrdiff_t task, int worker) {
    const gather_job *job = argument;
    const ptrdiff_t plane = task / job->bands, first = task % job->bands * job->band;
    const ptrdiff_t end = least(first + job->band, job->to[1]), width = job->to[2];
    const real *source = (const real *)job->source + plane * job->from[1] * job->from[2];
    const real *highs = job->values[1], *wides = job->values[2];
    CFUND_ALIGNED cell_pairs weights, rows[2]; /* Source row y is in rows[y % 2]. */
    (void)worker;
    for (ptrdiff_t col = 0; col < width; col += ENLARGED_COLS) {
        const ptrdiff_t cols = least(ENLARGED_COLS, width - col);
        const cell_span *wide = job->spans[2] + col;
        for (ptrdiff_t w = 0; w < cols; w++) {
            weights.left[w] = wides[2 * (col + w)];
            weights.right[w] = wide[w].count > 1 ? wides[2 * (col + w) + 1] : 0;
        }
        for (ptrdiff_t h = first, y = 0; h < end; h++) {
            const cell_span high = job->spans[1][h];
            for (y = most(y, high.first); y < high.first + high.count; y++)
                spread_row(&rows[y % 2], source + y * job->from[2], wide, cols);
            const cell_pairs *upper = &rows[high.first % 2], *lower = &rows[1 - high.first % 2];
            real *target = (real *)job->target + (plane * job->to[1] + h) * width + col;
            for (ptrdiff_t w = 0; w < cols; w += LANES) {
                vec sum = blend_row(upper, &weights, highs[2 * h], w, cols - w);
                if (high.count > 1)
                    sum = vadd(sum, blend_row(lower, &weights, highs[2 * h + 1], w, cols - w));
                store_lanes(target + w, sum, cols - w);
            }
        }
    }
}
