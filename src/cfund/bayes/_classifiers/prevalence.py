"""Carrying a classifier's probabilities to a population with other shares of the classes.

If each class looks the same in both populations, P(class | row) / P(class) is the row's likelihood
in both, up to a constant. So Bayes' rule applies it to any new prior, and the new population is a
mixture whose weights can be estimated without labels (Saerens, Latinne and Decaestecker, 2002).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series

from cfund._checks import Array, as_array, listing, real
from cfund._labels import the_yes
from cfund._tables import Column, Table
from cfund.bayes._arguments import as_mapping, distinct, in_order, is_keyed
from cfund.bayes._belief import SUM_TOLERANCE
from cfund.bayes._errors import ImpossibleEvidenceError

_BARRIERS = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12, 1e-14)
_MOST_NEWTON_STEPS = 50


@dataclass(frozen=True, eq=False)
class Shifted:
    """A classifier's probabilities in another population, from `shift_prevalence`.

    Attributes
    ----------
    probabilities : ndarray
        Of the shape that was given.
    prevalence : float or ndarray
        The target's, given or estimated. It is the positive class's if `source` was one number and
        the positive class is clear, or else a share for each class.
    labels : tuple
        The classes, in the order of the columns.
    """

    probabilities: Array = field(repr=False)
    prevalence: Any
    labels: tuple[Any, ...]
    _likelihoods: Array | None = field(repr=False)  # (classes, rows), if it was estimated.

    def interval(self, level: float = 0.95) -> tuple[float, float] | dict[Any, tuple[float, float]]:
        """Return the profile-likelihood interval of an estimated prevalence, or of each class's.

        It allows for the number of rows, and not for any error in the classifier's calibration.
        """
        if self._likelihoods is None:
            raise ValueError("the prevalence was given, not estimated, so it has no interval")
        level = real(level, "level", 0, 1)
        if np.ndim(self.prevalence) == 0:
            return _profile_interval(self._likelihoods, 1, self.prevalence, level)
        return {
            label: _profile_interval(self._likelihoods, c, self.prevalence[c], level)
            for c, label in enumerate(self.labels)
        }

    def to_dict(self) -> dict[str, Array]:
        """Return a column of probabilities for each class, or the one column ``probability``."""
        if self.probabilities.ndim == 1:
            return {"probability": self.probabilities.copy()}
        return dict(zip(map(str, self.labels), self.probabilities.T.copy(), strict=True))


def shift_prevalence(
    probabilities: Any,
    source: Any = 0.5,
    target: Any = None,
    *,
    labels: Sequence[Any] | None = None,
) -> Shifted:
    """Return a classifier's probabilities for a population with another prevalence.

    It holds if the classifier is calibrated where it was trained, and each class looks the same in
    both populations.

    Parameters
    ----------
    probabilities : array_like or frame
        P(positive) for each row, or a column for each of two or more classes.
    source : float, sequence or mapping
        The prevalence that the classifier was trained at, after any balancing or class weights:
        that of the positive (second) class, or of each class. Where names such as "ill" and "well"
        do not show that the second is the positive one, give each class's.
    target : float, sequence or mapping, optional
        The prevalence to move to. By default, it is estimated from these rows, which must then be
        a fair sample of the new population.
    labels : sequence, optional
        The class of each column, such as scikit-learn's ``classes_``, for matching a mapping. By
        default a frame's column names, or the keys of `source` if they are in sorted order.

    Examples
    --------
    >>> shift_prevalence([0.5, 0.9, 0.99], source=0.5, target=0.01).probabilities.round(3)
    array([0.01 , 0.083, 0.5  ])
    """
    given, names, flat = _read(probabilities)
    names = _labels(labels, names, [source, target], len(given))
    # One column, or one share, is the second class's. Sorted by name, that is "well", not "ill".
    clear = len(names) != 2 or not isinstance(names[1], str) or the_yes(names) == names[1]
    if not clear and flat and labels is None:
        raise ValueError(
            f"probabilities has one column, which could be for either of {listing(names)}; pass "
            "labels=[negative, positive], or the positive class's shares as numbers"
        )
    if not (clear or flat) and any(isinstance(p, Real) and p != 0.5 for p in (source, target)):
        raise ValueError(
            f"one number could be the share of either of {listing(names)}; give source and target "
            "as {class: share}"
        )
    before = _shares(source, names, "source")
    if not (before > 1e-100).all():
        raise ValueError(f"source must be above 0 for every class, got {listing(before.tolist())}")
    if target is None and flat and np.isin(given, (0, 1)).all():
        raise ValueError(
            "probabilities holds only 0 and 1, and the share of predicted labels is a biased "
            "estimate of the prevalence; pass the classifier's predict_proba"
        )
    likelihoods = given / before[:, None]
    after = _estimate(likelihoods) if target is None else _shares(target, names, "target")
    joint = likelihoods * after[:, None]
    if len(ruled_out := np.flatnonzero(~joint.any(0))):
        raise ImpossibleEvidenceError(
            f"rows {listing(ruled_out.tolist())} (from 0) are certain to be of a class whose "
            "prevalence in target is 0"
        )
    joint /= joint.sum(0)
    single = (clear or flat) and not is_keyed(source) and np.ndim(source) == 0
    return Shifted(
        joint[1] if flat else np.ascontiguousarray(joint.T),
        float(after[1]) if single else after,
        names,
        likelihoods if target is None else None,
    )


def _read(probabilities: Any) -> tuple[Array, tuple[Any, ...] | None, bool]:
    """Return them as (classes, rows), the columns' names, and whether there was one column."""
    names = None
    if isinstance(probabilities, Mapping) or is_into_dataframe(probabilities):
        table = Table(probabilities, "probabilities")
        names, probabilities = table.names, np.transpose([table[n].numbers() for n in table.names])
    elif is_into_series(probabilities):
        probabilities = Column(probabilities, "probabilities").numbers()
    values = as_array(probabilities, "probabilities").astype(np.float64)
    if not (values.ndim == 1 or (values.ndim == 2 and values.shape[1] > 1)):
        raise ValueError(
            f"probabilities must have shape (rows,), or (rows, classes) with two classes or more; "
            f"got {values.shape}"
        )
    given = np.array([1 - values, values] if values.ndim == 1 else values.T, order="C")
    valid: Any = ((given >= 0) & (given <= 1 + SUM_TOLERANCE)).all(0)
    valid[valid] = np.abs(given[:, valid].sum(0) - 1) <= SUM_TOLERANCE
    if not valid.all():
        raise ValueError(
            f"probabilities must be from 0 to 1{', and sum to 1 in each row' * (values.ndim - 1)}; "
            f"got {values[valid.argmin()].tolist()} in row {valid.argmin()}"
        )
    return given, names, values.ndim == 1


def _labels(labels: Any, names: Any, prevalences: Sequence[Any], count: int) -> tuple[Any, ...]:
    keyed = [as_mapping(p, "a prevalence", "classes to shares") for p in prevalences if is_keyed(p)]
    if labels is None and names is None and keyed:
        # Columns are sorted by class in scikit-learn, but `value_counts` sorts by frequency.
        names = list(keyed[0])
        if all(isinstance(name, (Real, np.bool_)) for name in names):
            names.sort()
        elif list(map(str, names)) != sorted(map(str, names)):
            raise ValueError(f"pass labels= to say which column is each of {listing(names)}")
    found = distinct(next(x for x in (labels, names, range(count)) if x is not None), "labels")
    if len(found) != count:
        raise ValueError(f"probabilities has {count} classes, but the labels are {listing(found)}")
    return found


def _shares(given: Any, labels: Sequence[Any], name: str) -> Array:
    if is_keyed(given):
        given = in_order(as_mapping(given, name, "classes to shares"), labels, name)
    shares = as_array(given, name, "iuf").astype(np.float64)
    if not shares.ndim and len(labels) == 2:
        shares = np.array([1 - (share := real(float(shares), name, 0, 1)), share])
    in_range = shares.shape == (len(labels),) and ((shares >= 0) & (shares <= 2)).all()
    if not (in_range and abs(shares.sum() - 1) <= SUM_TOLERANCE):
        raise ValueError(
            f"{name} must be a share for each of the {len(labels)} classes, summing to 1; "
            f"got {shares.tolist()}"
        )
    return np.asarray(shares / shares.sum())


def _estimate(likelihoods: Array) -> Array:
    """Return the maximum-likelihood prevalence, if the rows can tell the classes apart."""
    classes, rows = likelihoods.shape
    scaled = likelihoods / likelihoods.sum(0)
    if rows < classes or np.linalg.matrix_rank(scaled, rtol=1e-7) < classes:
        raise ValueError(
            "the prevalence cannot be estimated: the probabilities do not vary enough from row to "
            "row to tell the classes apart. Pass target="
        )
    return _mixture_weights(likelihoods)


def _mixture_weights(likelihoods: Array) -> Array:
    """Return the weights w that maximise mean log(w @ likelihoods), by Newton's method.

    Subtracting Σ w makes them sum to 1 at the optimum, and a shrinking barrier, ε Σ log w, keeps
    them above 0. EM would need thousands of steps for a weak classifier or an absent class.
    """
    classes, rows = likelihoods.shape
    weights = np.full(classes, 1 / classes)
    for barrier in _BARRIERS if classes > 1 else ():
        for _ in range(_MOST_NEWTON_STEPS):
            # In terms of relative changes, w (1 + step), the derivatives are posterior moments.
            posterior = likelihoods * weights[:, None] / (weights @ likelihoods)
            slope = posterior.mean(1) - weights + barrier
            curvature = posterior @ posterior.T / rows + np.diag(barrier + np.maximum(-slope, 0))
            step = np.linalg.solve(curvature, slope)
            weights = weights * (1 + step / max(1, step.max() / 4, -step.min() / 0.99))
            if np.abs(step).max() < 1e-3:
                break
    return np.asarray(weights / weights.sum())


def _profile_interval(
    likelihoods: Array, c: int, share: float, level: float
) -> tuple[float, float]:
    """Return the shares of class `c` that a likelihood-ratio test would not reject."""
    from scipy.optimize import brentq
    from scipy.special import chdtri

    own, others = likelihoods[c], np.delete(likelihoods, c, 0)

    def best_at(share: float) -> float:
        mixed = share * own + (1 - share) * others  # Mixing these leaves `share` as it is.
        return float(np.log(_mixture_weights(mixed) @ mixed).sum())

    edge = 1e-12
    share = min(max(share, edge), 1 - edge)
    floor = best_at(share) - chdtri(1, 1 - level) / 2
    low, high = (
        float(round(end))
        if best_at(end) >= floor
        else brentq(lambda x: best_at(x) - floor, end, share, xtol=1e-9)
        for end in (edge, 1 - edge)
    )
    return low, high
