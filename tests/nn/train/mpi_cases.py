"""What test_parallel.py runs on each rank: ``python -m tests.nn.train.mpi_cases case folder``."""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import cfund
from cfund import nn
from tests.nn.train.support import (
    F64,
    assert_same_state,
    both_losses,
    classes,
    fit,
    last_step_error,
    mlp,
    module,
    noisy_mlp,
    tagger,
    two_heads,
)

COMM = MPI.COMM_WORLD
RANK = COMM.Get_rank()
X, Y = classes(33)
PLAIN = {"x": X, "y": Y, "loss": nn.cross_entropy, "batch_size": 8}


def assert_same_on_all_ranks(model):
    assert_same_state(model, COMM.bcast(model.state_dict()))


def root_mean_square(output, target):
    value, gradient = nn.mse_loss(output, target)
    return value**0.5, gradient / (2 * value**0.5)


def cnn(rng=0):
    return nn.Sequential(nn.Conv1d(7, 4, 3, rng=rng, **F64), nn.Tanh(), nn.Flatten())


def ranks_match_one_process():
    x, y = classes(11, 7)
    sequences = {"x": x, "y": y, "loss": partial(nn.cross_entropy, axis=-1), "batch_size": 5}
    lengths = np.array([7, 0, 3, 1, 7, 2, 2, 5, 6, 4, 3])
    watched = {"validation": (X[:11], Y[:11]), "metrics": [nn.accuracy], "patience": 1}
    heads = sequences | {"y": (y, y[:, 0]), "loss": both_losses}
    top = {"metrics": {"top": lambda output, target: output[0].max()}}
    ends = sequences | {"y": x[:, 0, :3], "loss": last_step_error, "lengths": lengths}
    for make, options in [
        (two_heads, heads | top),
        (two_heads, heads | top | {"lengths": lengths}),
        (tagger, ends),
        (mlp, PLAIN | watched),  # The last batch has one row, so some ranks have none.
        (mlp, PLAIN | {"batch_size": 10, "clip_norm": 0.1}),
        (mlp, PLAIN | {"loss": partial(nn.cross_entropy, weight=[0.1, 1, 5], ignore_index=1)}),
        (mlp, PLAIN | {"y": X[:, :3], "loss": root_mean_square}),
        (mlp, PLAIN | {"x": [(X[:9], Y[:9]), (X[9:], Y[9:])], "y": None}),
        (cnn, sequences | {"y": y[:, 0]}),
        (tagger, sequences | {"lengths": lengths}),
        (tagger, sequences | {"lengths": lengths, "truncate": 3}),
        (partial(tagger, output="last"), sequences | {"y": y[:, 0], "truncate": 3}),
    ]:
        alone, model = make(), make(rng=RANK)  # Only rank 0's weights and seed count.
        train = partial(fit, epochs=2, **options)
        expected = train(alone, optimizer=nn.SGD(alone, 0.1, 0.9), rng=0)
        history = train(model, optimizer=nn.SGD(model, 0.1, 0.9), rng=RANK, comm=COMM)
        assert_same_state(model, alone, atol=1e-13)
        assert_same_on_all_ranks(model)
        for name in expected:
            np.testing.assert_allclose(history[name], expected[name], rtol=1e-12)


def any_model_ends_alike_and_resumes(folder):
    unbroken, first, second = (noisy_mlp(RANK) for _ in range(3))
    train = partial(fit, **PLAIN | {"batch_size": 10}, comm=COMM)
    train(unbroken, epochs=4, rng=0)
    assert_same_on_all_ranks(unbroken)
    train(first, epochs=2, rng=0, checkpoint=folder / "run.npz")
    train(second, epochs=4, checkpoint=folder / "run.npz", resume=True)
    assert_same_state(second, unbroken)
    assert train(second, epochs=9, callback=lambda history: RANK == 1).epochs == 1
    assert_same_on_all_ranks(second)


def ranks_share_the_cores():
    before, during = cfund.get_num_threads(), []
    fit(mlp(), **PLAIN, comm=COMM, callback=lambda _: during.append(cfund.get_num_threads()))
    assert during == [max(1, before // COMM.Get_size())]
    assert cfund.get_num_threads() == before


def common_errors_reach_every_rank():
    def nan_on_one_rank(output, target):
        value, gradient = nn.cross_entropy(output, target)
        return np.nan if RANK == 1 else value, gradient

    model = noisy_mlp(RANK)
    with pytest.raises(nn.NonFiniteError, match="step 1 "):
        fit(model, **PLAIN | {"loss": nan_on_one_rank}, comm=COMM)
    assert_same_state(model, noisy_mlp(0))
    with pytest.raises(ValueError, match="whole of the same data"):
        fit(model, **PLAIN | {"x": X + RANK}, comm=COMM)
    with pytest.raises(ValueError, match="for epochs rank 1 has 2"):
        fit(model, **PLAIN, epochs=1 + RANK, comm=COMM)
    with pytest.raises(ValueError, match="val_loss"):
        fit(model, **PLAIN, validation=None if RANK else (X, Y), comm=COMM)
    penalized = module(lambda self, x: (self.net(x), self.net(x)[0, 0]), net=mlp())
    with pytest.raises(ValueError, match="take means and sums in the loss"):
        fit(penalized, X, Y, loss=lambda output, target: output[1], comm=COMM)
    with pytest.raises(ValueError, match="same batches"):
        fit(model, [(X, Y)] * (1 + RANK), loss=nn.cross_entropy, comm=COMM)


def successes(folder):
    ranks_match_one_process()
    any_model_ends_alike_and_resumes(folder)
    ranks_share_the_cores()
    common_errors_reach_every_rank()
    (folder / f"finished{RANK}").touch()


def fail_on_rank_1(*_):
    if RANK == 1:
        raise RuntimeError("the disk is on fire")


def raises_in_fit(folder):
    try:
        fit(mlp(), **PLAIN, epochs=3, comm=COMM, callback=fail_on_rank_1)
    except RuntimeError:  # Swallowing the error must not leave the others waiting.
        COMM.Barrier()


def raises_before_fit(folder):
    fail_on_rank_1()
    fit(mlp(), **PLAIN, comm=COMM)


def dies(folder):
    fit(mlp(), **PLAIN, epochs=3, comm=COMM, callback=lambda _: RANK == 1 and os._exit(3))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
