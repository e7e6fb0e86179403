/* A mean and a variance from sums of c and c c, where c = x unit - pivot.
 *
 * One sweep with a unit of 1 and no pivot serves most data. Where the squares overflow or vanish,
 * another takes a power of two as the unit; and where the mean dwarfs the deviation, another takes
 * it as the pivot. These functions have no branches, so that loops over them use vectors. */

/* The values of x unit have the mean pivot + rest, and this variance. */
typedef struct {
    double unit, pivot, rest, variance;
} norm_moments;

/* Sweeps that refine_moments can ask for: plain, in a new unit, and about the mean. */
#define NORM_ATTEMPTS 3

/* The unit for values of this mean square. */
CFUND_INLINE double norm_unit(double mean_square) {
    const double for_small =
        mean_square > BY_DTYPE(0x1p-60, 0x1p-900) ? 1 : BY_DTYPE(0x1p72, 0x1p540);
    return mean_square < BY_DTYPE(0x1p100, 0x1p900) ? for_small : BY_DTYPE(0x1p-72, 0x1p-540);
}

/* Takes in the means of c and c c. Returns whether another sweep is needed, in the unit and about
 * the pivot that it has then set. */
CFUND_INLINE int refine_moments(norm_moments *m, double eps, double mean, double mean_square) {
    const double difference = mean_square - mean * mean, unit = norm_unit(mean_square + eps);
    const double rounded = (real)mean;
    m->rest = mean;
    m->variance = difference < 0 ? 0 : difference;
    const int rescales = (m->pivot == 0) & (m->unit == 1) & (unit != 1);
    const int shifts = (m->pivot == 0) & !rescales & (mean * mean > 16 * m->variance);
    m->unit = rescales ? unit : m->unit;
    m->pivot = shifts ? rounded : m->pivot;
    return rescales | shifts;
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
