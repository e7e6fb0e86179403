"""Train one CNN on several MPI ranks: ``mpiexec -n 2 python -m mpi4py examples/train_mpi.py``.

Any number of ranks gives the same weights, to rounding. The data are the UCI optical digits
(E. Alpaydin and C. Kaynak), from scikit-learn.
"""

import numpy as np
from mpi4py import MPI
from sklearn.datasets import load_digits

from cfund import nn

comm = MPI.COMM_WORLD

# Every rank holds all the data, split alike. fit divides each batch among them.
rng = np.random.default_rng(0)
digits = load_digits()
images = digits.images[:, None].astype(np.float32) / 16
test, train = np.split(rng.permutation(len(images)), [450])

model = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1, rng=rng),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1, rng=rng),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(64 * 4 * 4, 10, rng=rng),
)
history = nn.fit(
    model,
    images[train],
    digits.target[train],
    loss=nn.cross_entropy,
    optimizer=nn.Adam(model, lr=5e-3),
    epochs=10,
    batch_size=128,  # over all ranks together
    validation=(images[test], digits.target[test]),
    metrics=[nn.accuracy],
    rng=rng,
    comm=comm,
)
if comm.Get_rank() == 0:
    print(history)
    print(f"Held-out accuracy with {comm.Get_size()} ranks: {history['val_accuracy'][-1]:.1%}")
