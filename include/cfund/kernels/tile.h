/* The register tile: a few rows by a few vectors of sums, updated by one outer product a step.
 * `rows` and `vecs` must be constants once inlined, or the sums live in memory. */
#ifndef CFUND_TILE_H
#define CFUND_TILE_H

/* A quarter of the registers hold operands. Each row also takes a general register. */
#define TILE_SUMS (VECTOR_REGISTERS * 3 / 4)
#define TILE_MAX_ROWS 8
#define TILE_MAX_VECS 4
#define TILE_ROWS(vecs) (TILE_SUMS / (vecs) < TILE_MAX_ROWS ? TILE_SUMS / (vecs) : TILE_MAX_ROWS)

/* The tile's best width, and so the width of a panel of packed weights. */
#define PANEL_VECS (VECTOR_REGISTERS / 8)
#define PANEL (PANEL_VECS * LANES)

typedef vec tile[TILE_MAX_ROWS][TILE_MAX_VECS];

/* sums[r][v] += a[r][at] * (vector v of b). The shorter side stays in registers. */
CFUND_INLINE void tile_step(tile sums, int rows, int vecs, const real *const *a, ptrdiff_t at,
                            const real *b) {
    if (vecs <= rows) {
        vec columns[TILE_MAX_VECS];
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) columns[v] = vload(b + v * LANES);
        CFUND_UNROLL
        for (int r = 0; r < rows; r++) {
            const vec factor = vset(a[r][at]);
            CFUND_UNROLL
            for (int v = 0; v < vecs; v++) sums[r][v] = vfma(factor, columns[v], sums[r][v]);
        }
    } else {
        CFUND_UNROLL
        for (int v = 0; v < vecs; v++) {
            const vec column = vload(b + v * LANES);
            CFUND_UNROLL
            for (int r = 0; r < rows; r++) sums[r][v] = vfma(vset(a[r][at]), column, sums[r][v]);
        }
    }
}

#endif
