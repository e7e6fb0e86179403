"""Early stopping, judged from the history alone, so that a resumed run judges alike."""

from __future__ import annotations

import math
from collections.abc import Collection

from cfund._checks import integer, one_of
from cfund.nn._train.history import VALIDATION, History

_MODES = {"loss": "min", "mean_absolute_error": "min", "accuracy": "max", "binary_accuracy": "max"}


class EarlyStopping:
    """Stops once `monitor` has not improved for `patience` epochs."""

    def __init__(
        self, patience: int, monitor: str, mode: str | None, names: Collection[str]
    ) -> None:
        self.patience = integer(patience, "patience")
        unmeasured = {VALIDATION + name for name in names} - set(names)
        if isinstance(monitor, str) and monitor in unmeasured:
            raise ValueError(f"patience watches {monitor!r}, which needs validation data")
        self.monitor = one_of(monitor, "monitor", names)
        one_of(mode, "mode", ("min", "max", None))
        mode = mode or _MODES.get(monitor.removeprefix(VALIDATION))
        if mode is None:
            raise ValueError(f'mode must be "min" or "max", whichever is good for {monitor!r}')
        self.sign = -1 if mode == "max" else 1

    def best_epoch(self, history: History) -> int | None:
        """Return the index of the first epoch with the best score; NaN is never that."""
        scores = enumerate(history.get(self.monitor, ()))
        ranked = [(self.sign * score, epoch) for epoch, score in scores if not math.isnan(score)]
        return min(ranked)[1] if ranked else None

    def is_over(self, history: History) -> bool:
        """Tell whether patience has run out."""
        best = self.best_epoch(history)
        return history.epochs - (0 if best is None else best + 1) >= self.patience
