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

/* The products in bfloat16 put a dot here. */
#if !defined(TILE_MULTIPLY_ADD)
#define TILE_MULTIPLY_ADD vfma
#endif

typedef vec tile[TILE_MAX_ROWS][TILE_MAX_VECS];

/* EACH_ROW(r, rows, statement) and EACH_VEC(v, vecs, statement) are loops over a tile that are sure
 * to be unrolled. MSVC has no pragma for that, so there the preprocessor writes out every turn.
 * CFUND_WRITE_OUT_LOOPS does so under any compiler. */
#if (defined(_MSC_VER) && !defined(__clang__)) || defined(CFUND_WRITE_OUT_LOOPS)
#define TURN(i, value, count, ...)                                                                 \
    if ((value) < (count)) {                                                                       \
        const int i = (value);                                                                     \
        (void)i;                                                                                   \
        __VA_ARGS__;                                                                               \
    }
#define FOUR_TURNS(i, first, count, ...)                                                           \
    TURN(i, first, count, __VA_ARGS__)                                                             \
    TURN(i, first + 1, count, __VA_ARGS__)                                                         \
    TURN(i, first + 2, count, __VA_ARGS__)                                                         \
    TURN(i, first + 3, count, __VA_ARGS__)
#define EACH_VEC(v, vecs, ...) FOUR_TURNS(v, 0, vecs, __VA_ARGS__)
#define EACH_ROW(r, rows, ...)                                                                     \
    FOUR_TURNS(r, 0, rows, __VA_ARGS__) FOUR_TURNS(r, 4, rows, __VA_ARGS__)
#else
#define EACH_VEC(v, vecs, ...)                                                                     \
    CFUND_UNROLL                                                                                   \
    for (int v = 0; v < (vecs); v++) {                                                             \
        __VA_ARGS__;                                                                               \
    }
#define EACH_ROW EACH_VEC
#endif

/* sums[r][v] += a[r][at] * (vector v of b). The shorter side stays in registers. */
CFUND_INLINE void tile_step(tile sums, int rows, int vecs, const real *const *a, ptrdiff_t at,
                            const real *b) {
    if (vecs <= rows) {
        vec columns[TILE_MAX_VECS];
        EACH_VEC(v, vecs, columns[v] = vload(b + v * LANES));
        EACH_ROW(r, rows, {
            const vec factor = vset(a[r][at]);
            EACH_VEC(v, vecs, sums[r][v] = TILE_MULTIPLY_ADD(factor, columns[v], sums[r][v]));
        });
    } else {
        EACH_VEC(v, vecs, {
            vec column = vload(b + v * LANES);
            if (rows > 1) CFUND_OPAQUE_VECTOR(column);
            EACH_ROW(r, rows, sums[r][v] = TILE_MULTIPLY_ADD(vset(a[r][at]), column, sums[r][v]));
        });
    }
}

#endif
