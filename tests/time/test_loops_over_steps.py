"""Python loops and indices along time, in a padded batch, a stream or a window of training."""

import subprocess
import sys

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import F64, Custom, assert_gradients, assert_same, normal

X, LENGTHS = normal(3, 6, 2), np.array([6, 2, 4])


def states(self, x):
    h, found = np.zeros((len(x), self.cell.hidden_size)), []
    for t in range(x.shape[1]):
        found.append(h := self.cell(x[:, t], h))
    return found


def assert_as_alone(model):
    alone = [model(record[None, :length]) for record, length in zip(X, LENGTHS, strict=True)]
    assert_same(model(X, lengths=LENGTHS), np.concatenate(alone))
    assert_gradients(model, X, lengths=LENGTHS)


def test_the_last_state_of_a_loop_is_refused_with_advice_that_works():
    cell = nn.GRUCell(2, 3, **F64)
    with pytest.raises(ValueError, match=r"np\.stack its results and take \[:, -1\]"):
        Custom(lambda self, x: states(self, x)[-1], cell=cell)(X, lengths=LENGTHS)
    assert_as_alone(Custom(lambda self, x: np.stack(states(self, x), 1)[:, -1], cell=cell))


@pytest.mark.parametrize(
    "last",
    [
        lambda y: y[:, y.shape[1] - 1],
        lambda y: y[:, np.size(y, 1) - 2],
        lambda y: y[:, y.shape[1] // 2],
        lambda y: y[:, y.shape[1] - 1 :].sum(axis=1),
    ],
)
def test_an_index_from_the_number_of_steps_is_each_records_own(last):
    gru = nn.GRU(2, 3, batch_first=True, **F64)
    assert_as_alone(Custom(lambda self, x: last(self.gru(x)[0]), gru=gru))


# It runs in a new process, whose peak counts the memory of the kernels too.
PEAKS = r"""
import re
import numpy as np
from cfund import nn

class Loop(nn.Module):
    def __init__(self):
        self.cell = nn.RNNCell(64, 64)

    def forward(self, x):
        h = None
        return np.stack([h := self.cell(x[:, t], h) for t in range(x.shape[1])], 1)

x = np.ones((32, 500, 64), np.float32)
for options in {}, {"lengths": np.linspace(1, 500, 32).astype(int)}:
    Loop().vjp(x, **options)[1](x)
    print(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_loop_takes_about_as_much_memory_with_lengths_as_without():
    plain, padded = map(int, subprocess.check_output([sys.executable, "-c", PEAKS]).split())
    assert padded - plain < 50_000  # In kB. A copy of x for each step would be 2 GB.


def test_positions_do_not_start_anew_with_each_token():
    model = Custom(
        lambda self, x: self.gru(self.tokens(x) + self.places(np.arange(x.shape[1])))[0],
        tokens=nn.Embedding(4, 3),
        places=nn.Embedding(20, 3),
        gru=nn.GRU(3, 4, batch_first=True),
    )
    with pytest.raises(ValueError, match="varies over time"):
        nn.generate(model, [1], 5)


def test_windows_do_not_lose_the_state_inside_a_hand_written_vjp():
    class Doubled(nn.Module):
        def __init__(self):
            self.rnn = nn.RNN(2, 2, batch_first=True, **F64)

        def forward(self, x):
            return 2 * self.rnn(x)[0]

        def vjp(self, x):
            (y, _), inner = self.rnn.vjp(x)

            def backward(dy):
                dx, grads = inner(2 * dy)
                return dx, {f"rnn.{name}": grad for name, grad in grads.items()}

            return 2 * y, backward

    with pytest.raises(ValueError, match="cannot carry its state"):
        nn.fit(Doubled(), X, X, loss=nn.mse_loss, truncate=2, progress=False)
