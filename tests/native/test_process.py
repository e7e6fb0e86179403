"""What cfund leaves to the rest of the process: its memory, and Ctrl-C."""

import gc
import signal
import sys
import time
import tracemalloc

import numpy as np
import pytest

import cfund
from cfund import nn
from tests.support import threads


def endless(*shape):
    return np.broadcast_to(np.float32(1), shape)


def convolution():
    return cfund.conv(endless(1, 1, 4_000_000), endless(1, 1, 1_000_000), method="direct")


def weight_gradient():
    x, w = endless(1, 1, 4_000_000), endless(1, 1, 1_000_000)
    return cfund.conv_backward(endless(1, 1, 3_000_001), x, w, method="direct")


LONG_CALLS = {
    "convolution": convolution,
    "gradient": weight_gradient,
    "filter": lambda: cfund.convolve(*[np.ones(4_000_000, "f")] * 2, method="direct"),
    "pooling": lambda: nn.MaxPool1d(1_000_000, 1)(np.ones((1, 1, 4_000_000), "f")),
    "one sequence": lambda: nn.LSTM(1, 1024)(endless(200_000, 1, 1)),
    "a batch": lambda: nn.GRU(1, 512, bidirectional=True)(endless(20_000, 16, 1)),
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer that sends a signal")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
def test_a_signal_handler_runs_during_a_long_call_and_can_end_it(call, count):
    """Signals that arrive during one call would otherwise be handled once, after it."""
    x, w, seen = np.ones((4, 16, 30, 30), "f"), np.ones((16, 16, 3, 3), "f"), []

    def handler(_, frame):
        seen.append((frame.f_code, frame.f_lasti))
        if seen[-2:] == [seen[-1]] * 2:
            signal.setitimer(signal.ITIMER_REAL, 0)
            np.testing.assert_allclose(cfund.conv(x, w), 144, rtol=2e-5)
            assert np.float32(1e-42) * np.float32(2) > 0
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.08, 0.08)
    try:
        with threads(count), pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    np.testing.assert_allclose(cfund.conv(x, w), 144, rtol=2e-5)


@pytest.mark.parametrize(("release", "attempts"), [(gc.collect, 1), (lambda: time.sleep(0.1), 300)])
def test_memory_goes_back_after_a_collection_or_a_pause(release, attempts):
    gc.collect()
    tracemalloc.start()
    try:
        cfund.conv(endless(8, 1, 512, 512), endless(12, 1, 1, 1))
        assert tracemalloc.get_traced_memory()[0] > 90e6
        for _ in range(attempts):
            release()
            if tracemalloc.get_traced_memory()[0] < 40e6:
                return
        pytest.fail("the memory is still held")
    finally:
        tracemalloc.stop()
