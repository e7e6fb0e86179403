"""Timing and tables, shared by every suite."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SETTLE_SECONDS = 0.03  # Thread pools spin after a call; the next contender waits for them to sleep.
# Of a round's times. Beside a busy process it is the mean, since a median would hide the stalls.
summary: Callable[[list[float]], float] = statistics.median


def race(
    calls: Mapping[str, Callable[[], object]], seconds: float = 0.08, rounds: int = 3
) -> dict[str, float]:
    """Time each call: the best of some alternating `rounds`, each the median over `seconds`.

    A contender ten times slower than the fastest peer sits out the later rounds,
    unless it is cfund's.
    """
    best: dict[str, float] = {}
    for _ in range(rounds):
        for name, call in calls.items():
            rivals = [t for other, t in best.items() if not other.startswith("cfund")]
            if name in best and not name.startswith("cfund") and best[name] > 10 * min(rivals):
                continue
            time.sleep(SETTLE_SECONDS)
            call()
            times: list[float] = []
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or not times:
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best.get(name, np.inf), summary(times))
    return best


def check(name: str, result: object, expected: object, tolerance: float) -> None:
    """Stop the run unless `result` is within `tolerance` of the largest expected value."""
    result, expected = np.asarray(result), np.asarray(expected)
    if result.shape != expected.shape:
        raise SystemExit(f"{name}: shape {result.shape}, expected {expected.shape}")
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise SystemExit(f"{name}: relative error {error:.1e} is above {tolerance:.0e}")


def first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def laid_out(array: np.ndarray, channels_last: bool) -> np.ndarray:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if channels_last else array


class Row(NamedTuple):
    """A workload's time in cfund, and in the fastest peer."""

    seconds: float
    peer: str
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass
class Table:
    """Prints a Markdown row for each workload as it is measured, and then the geometric mean."""

    title: str
    rows: dict[str, Row] = field(default_factory=dict)

    def __post_init__(self) -> None:
        print(f"\n### {self.title}\n")
        print("| Workload | cfund, ms | Best peer | Its ms | Ratio | Share of peak |")
        print("|---|--:|---|--:|--:|--:|")

    def add(
        self, name: str, ours: float, peers: Mapping[str, float], ideal: float | None = None
    ) -> None:
        """Add a row of times in seconds; `ideal` is the direct method's time at the FMA peak."""
        peer = min(peers, key=peers.__getitem__)
        self.rows[name] = row = Row(ours, peer, peers[peer])
        share = "" if ideal is None else f"{ideal / ours:.0%}"
        print(
            f"| {name} | {ours * 1e3:.4g} | {peer} | {peers[peer] * 1e3:.4g} "
            f"| {row.ratio:.2f}× | {share} |",
            flush=True,
        )

    def close(self) -> "Table":
        if self.rows:
            name, worst = slowest_first(self.rows)[0]
            mean = mean_ratio(self.rows)
            print(f"\nGeometric mean **{mean:.2f}×**; worst {worst.ratio:.2f}× ({name}).")
        return self


def mean_ratio(rows: Mapping[str, Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows.values())


def slowest_first(rows: Mapping[str, Row]) -> list[tuple[str, Row]]:
    return sorted(rows.items(), key=lambda item: item[1].ratio)
