"""Read strings of handwritten digits with a CRNN, trained by CTC: no digit's place is labelled.

The strings are made of scikit-learn's 8×8 digits (UCI optical digits; E. Alpaydin and C. Kaynak).
"""

import argparse
import itertools
import math

import numpy as np
from sklearn.datasets import load_digits

from cfund import nn
from cfund.nn import functional as F

SIDE, WIDEST_GAP, MOST_DIGITS = 8, 4, 6
BLANK = 10  # The class that CTC adds to the digits, for "nothing new here".
BATCH_SIZE = 16


class CRNN(nn.Module):
    """Convolutions make a step of every two columns, and an LSTM reads those both ways."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1, rng=rng),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 32, 3, padding=1, bias=False, rng=rng),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Dropout(0.2),
        )
        self.lstm = nn.LSTM(32 * SIDE // 2, 32, batch_first=True, bidirectional=True, rng=rng)
        self.out = nn.Linear(2 * 32, BLANK + 1, rng=rng)

    def forward(self, strips: np.ndarray) -> np.ndarray:
        """From (N, 1, SIDE, width) to the log-probabilities (N, width // 2, classes)."""
        features = self.cnn(strips)
        batch, channels, height, steps = features.shape
        h, _ = self.lstm(features.reshape(batch, channels * height, steps).swapaxes(1, 2))
        return F.log_softmax(self.out(h), dim=-1)


def ctc(log_probs: np.ndarray, target: tuple, lengths: np.ndarray) -> np.ndarray:
    """Since it names `lengths`, `fit` tells it how many steps each strip has come to."""
    labels, counts = target
    return F.ctc_loss(log_probs.swapaxes(0, 1), labels, lengths, counts, blank=BLANK)


def decode(log_probs: np.ndarray) -> str:
    """Take the likeliest class of each step, merge repeats, and drop the blanks."""
    return "".join(str(c) for c, _ in itertools.groupby(log_probs.argmax(axis=-1)) if c != BLANK)


def make_strips(images: np.ndarray, digits: np.ndarray, count: int, rng: np.random.Generator):
    """Join random images, with random gaps. Return strips, widths, labels and their counts."""
    strips = np.zeros((count, 1, SIDE, MOST_DIGITS * (SIDE + WIDEST_GAP)), np.float32)
    picks = rng.integers(len(images), size=(count, MOST_DIGITS))
    ends = np.cumsum(SIDE + rng.integers(WIDEST_GAP + 1, size=picks.shape), axis=1)
    counts = rng.integers(2, MOST_DIGITS + 1, size=count)
    for i, strip in enumerate(strips):
        for pick, end in zip(picks[i, : counts[i]], ends[i], strict=False):
            strip[..., end - SIDE : end] = images[pick]
    return strips, ends[np.arange(count), counts - 1], digits[picks], counts


def edit_distance(a: str, b: str) -> int:
    """The fewest insertions, deletions and substitutions that turn `a` into `b`."""
    row = list(range(len(b) + 1))
    for i, first in enumerate(a, 1):
        above, row = row, [i]
        for j, second in enumerate(b):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (first != second)))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strings", type=int, default=4000, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    rng, data = np.random.default_rng(0), load_digits()
    images, digits = data.images / 16, data.target
    test, train = np.split(rng.permutation(len(images)), [450])

    strips, widths, labels, counts = make_strips(images[train], digits[train], options.strings, rng)
    model, steps = CRNN(rng), options.epochs * math.ceil(options.strings / BATCH_SIZE)
    schedule = nn.CosineSchedule(2e-2, steps, warmup=steps // 10)
    # At first CTC learns to say only blanks. Clipping and short averages soon take it past that.
    nn.fit(
        model,
        strips,
        (labels, counts),
        lengths=widths,
        loss=ctc,
        optimizer=nn.AdamW(model, lr=schedule, betas=(0.8, 0.9)),
        clip_norm=1,
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        rng=rng,
    )

    strips, widths, labels, counts = make_strips(images[test], digits[test], 500, rng)
    outputs = nn.predict(model, strips, lengths=widths)
    readings = [decode(y[: width // 2]) for y, width in zip(outputs, widths, strict=True)]
    truths = ["".join(map(str, row[:count])) for row, count in zip(labels, counts, strict=True)]
    for truth, reading in zip(truths[:8], readings, strict=False):
        print(f"{truth:>{MOST_DIGITS}} read as {reading}")
    errors = np.array(list(map(edit_distance, truths, readings)))
    print(
        f"Of {len(truths)} strings of held-out digits, {1 - errors.sum() / counts.sum():.1%} of "
        f"the characters and {np.mean(errors == 0):.1%} of the strings are read right."
    )


if __name__ == "__main__":
    main()
