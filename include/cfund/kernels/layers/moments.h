/* A mean and a variance from sums of c and c c, where c = x unit - pivot.
 *
 * One sweep with a unit of 1 and no pivot serves most data. Where the squares overflow or vanish,
 * another takes a power of two as the unit; and where the mean dwarfs the deviation, another takes
 * it as the pivot. The inline functions have no branches, so that loops over them use vectors. */

/* The values of x unit have the mean pivot + rest, and this variance. */
typedef struct {
    double unit, pivot, rest, variance;
} norm_moments;

/* The mean squares that need no unit. */
#define LEAST_SQUARE BY_DTYPE(0x1p-60, 0x1p-900)
#define GREATEST_SQUARE BY_DTYPE(0x1p100, 0x1p900)

CFUND_INLINE double norm_unit(double mean_square) {
    const double for_small = mean_square > LEAST_SQUARE ? 1 : BY_DTYPE(0x1p72, 0x1p540);
    return mean_square < GREATEST_SQUARE ? for_small : BY_DTYPE(0x1p-72, 0x1p-540);
}

/* Whether the mean is over four deviations, so that the variance would lose digits. */
CFUND_INLINE int cancels(double mean, double mean_square) {
    return 17 * (mean * mean) > 16 * mean_square;
}

/* Takes `count` pairs of sums, with the factors that make means of them. Returns whether any needs
 * another sweep, and changes the unit or the pivot of those. That happens at most once to each. */
static int refine_terms(real *unit, real *pivot, const double *sum, const double *squares,
                        ptrdiff_t count, double sum_share, double share, double eps) {
    int is_doubtful = 0, again = 0;
    CFUND_AS_VECTORS
    for (ptrdiff_t i = 0; i < count; i++) {
        const double mean_square = squares[i] * share, padded = mean_square + eps;
        is_doubtful |= !(padded > LEAST_SQUARE) | !(padded < GREATEST_SQUARE) |
                       cancels(sum[i] * sum_share, mean_square);
    }
    for (ptrdiff_t i = 0; is_doubtful && i < count; i++) {
        const double mean = sum[i] * sum_share, mean_square = squares[i] * share;
        if (pivot[i] != 0) continue;
        if (unit[i] == 1 && (unit[i] = (real)norm_unit(mean_square + eps)) != 1)
            again = 1;
        else if (cancels(mean, mean_square))
            again |= (pivot[i] = (real)mean) != 0;
    }
    return again;
}

/* From the means of c and c c. */
CFUND_INLINE norm_moments measured_moments(double unit, double pivot, double mean,
                                           double mean_square) {
    const double difference = mean_square - mean * mean;
    return (norm_moments){unit, pivot, mean, (difference + fabs(difference)) / 2};
}

/* The moments to compute with. The pivot is the mean, rounded. */
CFUND_INLINE norm_moments moments_of(double mean, double variance, double eps) {
    const double unit = norm_unit(mean * mean + variance + eps), pivot = (real)(mean * unit);
    return (norm_moments){unit, pivot, mean * unit - pivot, variance * unit * unit};
}

/* The reciprocal of the deviation of x unit. A small unit must not make eps vanish. */
CFUND_INLINE double inverse_deviation(norm_moments m, double eps) {
    const double square = m.variance + eps * m.unit * m.unit, smallest = eps > 0 ? DBL_MIN : 0;
    return 1 / sqrt(square == 0 ? smallest : square);
}
