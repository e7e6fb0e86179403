"""The record of a training run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cfund._checks import one_of
from cfund._plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VALIDATION = "val_"  # The prefix of scores on the validation data.
_ROWS_SHOWN = 20


class History(dict[str, list[float]]):
    """What `fit` measured: a dict from each name to its value after every epoch.

    The names are ``"loss"`` and those of the metrics, from the outputs of the batches as they
    were trained on, and the same with ``"val_"`` in front for the validation data.

    Attributes
    ----------
    best_epoch : int or None
        With ``patience=``, the index of the epoch whose weights the model was left with.

    Examples
    --------
    >>> History({"loss": [0.9, 0.5], "val_loss": [1.0, 0.7]})
    epoch  loss  val_loss
        1   0.9         1
        2   0.5       0.7
    """

    def __init__(self, columns: Mapping[str, list[float]] | None = None) -> None:
        super().__init__({name: list(values) for name, values in (columns or {}).items()})
        self.best_epoch: int | None = None

    def __missing__(self, name: str) -> list[float]:
        raise KeyError(f"{name!r} is not in the history, which holds {list(self)}")

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.get("loss", ()))

    def append(self, scores: Mapping[str, float]) -> None:
        """Add the scores of one epoch."""
        for name, value in scores.items():
            self.setdefault(name, []).append(value)

    def __repr__(self) -> str:
        ends = _ROWS_SHOWN // 2
        rows = [["epoch", *self, ""]]
        for epoch in range(self.epochs):
            if epoch < ends or epoch >= self.epochs - ends or epoch == self.best_epoch:
                scores = [f"{values[epoch]:.4g}" for values in self.values()]
                rows.append([str(epoch + 1), *scores, "best" * (epoch == self.best_epoch)])
            elif rows[-1][0] != "...":
                rows.append(["..."] + [""] * (len(self) + 1))
        return text_table(rows)

    def plot(self, ax: Axes | None = None, *, metric: str = "loss") -> Axes:
        """Draw the loss, or another metric, against the epoch, for training and validation."""
        curves = {"training": self[one_of(metric, "metric", self)]}
        if VALIDATION + metric in self:
            curves["validation"] = self[VALIDATION + metric]
        ax = axes(ax)
        for label, values in curves.items():
            ax.plot(range(1, len(values) + 1), values, marker=".", label=label)
        if self.best_epoch is not None:
            ax.axvline(self.best_epoch + 1, color="gray", linestyle=":", label="best epoch")
        ax.set(xlabel="epoch", ylabel=literal(metric))
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.legend()
        return ax


def text_table(rows: list[list[str]], left: int = 0) -> str:
    """Line up `rows`: the first `left` columns on the left, and the others on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
