"""Train a small CNN on scikit-learn's handwritten digits, and score it on held-out ones.

The 1,797 images of 8×8 pixels are the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import math
import time

import numpy as np
from sklearn.datasets import load_digits

from cfund import nn

EPOCHS, BATCH_SIZE, HELD_OUT = 15, 32, 450

rng = np.random.default_rng(0)
digits = load_digits()
images = digits.images[:, None].astype(np.float32) / 16  # (N, 1, 8, 8), from 0 to 1
test, train = np.split(rng.permutation(len(images)), [HELD_OUT])

model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1, rng=rng),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1, rng=rng),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Linear(64 * 4 * 4, 10, rng=rng),
)
print(nn.summary(model, images[:BATCH_SIZE]))

steps = EPOCHS * math.ceil(len(train) / BATCH_SIZE)
start = time.perf_counter()
nn.fit(
    model,
    images[train],
    digits.target[train],
    loss=nn.cross_entropy,
    optimizer=nn.AdamW(model, lr=nn.CosineSchedule(5e-3, steps, warmup=20)),
    epochs=EPOCHS,
    batch_size=BATCH_SIZE,
    rng=rng,
)
seconds = time.perf_counter() - start

accuracy = nn.accuracy(nn.predict(model, images[test]), digits.target[test])
print(f"Trained in {seconds:.1f} s. Accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
