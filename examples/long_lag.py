"""An Elman network fails a task with a long lag, a GRU learns it, and their gradients show why.

This is the adding problem of Hochreiter and Schmidhuber (1997). Each step holds a number and a
mark. Two steps are marked, one in each half, and the answer is the sum of their numbers.
"""

import argparse

import numpy as np

from cfund import nn


def adding_problem(count: int, steps: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    numbers, marks = rng.random((count, steps), np.float32), np.zeros((count, steps), np.float32)
    for start, stop in [(0, steps // 2), (steps // 2, steps)]:
        marks[np.arange(count), rng.integers(start, stop, count)] = 1
    return np.stack([numbers, marks], axis=-1), (numbers * marks).sum(axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="length of each sequence")
    parser.add_argument("--plot", default="gradient_flow.png", help="where to save the plot")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    x, y = adding_problem(8000, options.steps, rng)
    x_test, y_test = adding_problem(500, options.steps, rng)
    print(f"Always guessing the mean: squared error {y_test.var():.4f}")

    ax = None
    for name, kind in [("Elman", nn.RNN), ("GRU", nn.GRU)]:
        layer = kind(2, 32, batch_first=True, output="last", rng=rng)
        model = nn.Sequential(layer, nn.Linear(32, 1, rng=rng))
        settings = {"epochs": 4, "batch_size": 32, "clip_norm": 1.0, "progress": False}
        nn.fit(
            model, x, y, loss=nn.mse_loss, optimizer=nn.Adam(model, lr=5e-3), rng=rng, **settings
        )
        error, _ = nn.mse_loss(model(x_test), y_test)
        flow = nn.gradient_flow(layer, x_test)
        print(f"{name}: squared error {error:.4f}; gradient at the first step {flow[-1]:.1e}")
        ax = flow.plot(ax, label=f"{name}, squared error {error:.4f}")
    ax.set_title("The adding problem, after training")
    ax.figure.savefig(options.plot)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
