"""The shapes of the recurrent suite."""

from typing import NamedTuple

import numpy as np

GATES = {"RNN": 1, "LSTM": 4, "GRU": 3}


class Workload(NamedTuple):
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    dtype: str = "float32"

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def operations(self) -> int:
        """Those of the forward pass's products."""
        depth = self.inputs + self.hidden + (self.layers - 1) * (self.directions + 1) * self.hidden
        return (
            2 * self.steps * self.batch * self.directions * GATES[self.cell] * self.hidden * depth
        )


WORKLOADS = {
    "elman_small": Workload("RNN", 100, 32, 32, 64),
    "elman_256": Workload("RNN", 100, 32, 64, 256),
    "lstm_series": Workload("LSTM", 168, 32, 8, 40, layers=2),
    "lstm_char": Workload("LSTM", 100, 32, 64, 256),
    "lstm_single": Workload("LSTM", 500, 1, 40, 128),
    "lstm_bi": Workload("LSTM", 50, 16, 128, 128, bidirectional=True),
    "lstm_double": Workload("LSTM", 100, 16, 16, 64, dtype="float64"),
    "gru_series": Workload("GRU", 168, 32, 8, 64),
    "gru_256": Workload("GRU", 100, 32, 64, 256),
    "gru_single": Workload("GRU", 500, 1, 42, 96),
    "lstm_step": Workload("LSTM", 1, 1, 128, 128),
    "gru_step": Workload("GRU", 1, 1, 24, 48),
}


def unseen_workloads(seed: int = 2) -> dict[str, Workload]:
    """Twenty shapes drawn at random, each with at most 2 GFLOP in its forward pass."""
    rng = np.random.default_rng(seed)
    workloads: dict[str, Workload] = {}
    while len(workloads) < 20:
        work = Workload(
            cell=["LSTM", "GRU", "RNN"][len(workloads) % 3],
            steps=int(rng.choice([12, 30, 75, 200, 1000, 10_000])),
            batch=int(rng.choice([1, 1, 3, 3, 8, 20, 100])),
            inputs=int(rng.choice([1, 5, 13, 39, 80, 200])),
            hidden=int(rng.choice([18, 50, 72, 100, 150, 200, 384])),
            layers=int(rng.choice([1, 1, 1, 2])),
            bidirectional=bool(rng.random() < 0.25),
        )
        if work.operations <= 2e9 and work.steps * work.batch <= 30_000:
            name = "{} T{} N{} {}→{}".format(*work) + f" ×{work.layers}" * (work.layers > 1)
            workloads[name + " bi" * work.bidirectional] = work
    return workloads
