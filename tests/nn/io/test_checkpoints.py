import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from tests.nn.train.support import F64, assert_same_state, classes, fit, mlp, noisy_mlp

X, Y = classes(40)
OPTIONS = {"loss": nn.cross_entropy, "batch_size": 16}
OPTIMIZERS = {
    "SGD": lambda model: nn.SGD(model, lr=0.1, momentum=0.9, dampening=0.1),
    "Adam": lambda model: nn.Adam(model, lr=nn.CosineSchedule(0.1, 12), amsgrad=True),
    "AdamW": nn.AdamW,
}


@pytest.fixture(params=["npz", "safetensors"])
def path(request, tmp_path):
    return tmp_path / f"model.{request.param}"


def test_a_file_of_weights_is_the_state_dict(path):
    model, other = noisy_mlp(), noisy_mlp(rng=5)
    fit(model, X, Y, **OPTIONS)
    nn.save(model, path)
    nn.load(other, str(path))
    assert_same_state(other, model)
    read = np.load if path.suffix == ".npz" else pytest.importorskip("safetensors.numpy").load_file
    arrays = dict(read(path))
    assert_same_state(arrays, model)
    assert arrays["1.num_batches_tracked"].shape == ()
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("bits", [None, np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_loaded_run_has_the_bits_of_an_unbroken_one(path, make, bits):
    def start(seed):
        model = noisy_mlp(seed)
        return model, {"optimizer": make(model), "rng": bits and np.random.Generator(bits(seed))}

    options = OPTIONS | {"shuffle": bits is not None}
    (unbroken, its_state), (first, state), (second, new_state) = start(0), start(0), start(9)
    fit(unbroken, X, Y, epochs=4, **options, **its_state)
    fit(first, X, Y, epochs=2, **options, **state)
    nn.save(first, path, **state)
    nn.load(second, path, **new_state)
    fit(second, X, Y, epochs=2, **options, **new_state)
    assert_same_state(second, unbroken)
    assert_same_state(new_state["optimizer"], its_state["optimizer"])


def test_fit_resumes_with_its_history_and_its_best_weights(path):
    def run(model, crash_after=None, **more):
        optimizer = nn.Adam(model, lr=0.1)

        def callback(history):
            optimizer.lr *= 0.9
            if history.epochs == crash_after:
                raise KeyboardInterrupt

        wrong = {"validation": (X, (Y + 1) % 3), "patience": 4, "callback": callback}
        return fit(model, X, Y, optimizer=optimizer, epochs=9, rng=0, **OPTIONS, **wrong, **more)

    unbroken, resumed, finished, plain = (noisy_mlp(seed) for seed in (0, 7, 8, 9))
    expected = run(unbroken)
    assert expected.best_epoch < 2 < expected.epochs < 9
    with pytest.raises(KeyboardInterrupt):
        run(noisy_mlp(), crash_after=4, checkpoint=path, resume=True)
    with pytest.raises(FileExistsError, match="resume=True"):
        run(resumed, checkpoint=path)
    for model in (resumed, finished):
        history = run(model, checkpoint=path, resume=True)
        assert (history, history.best_epoch) == (expected, expected.best_epoch)
        assert_same_state(model, unbroken)
    with pytest.raises(ValueError, match="this run would record"):
        run(resumed, checkpoint=path, resume=True, metrics=[nn.accuracy])
    assert nn.load(plain, path) == ([], [])
    assert_same_state(plain, unbroken)
    nn.load(plain, path, optimizer=nn.Adam(plain))  # To go on, it gets the last weights.
    assert plain[1].num_batches_tracked == 3 * expected.epochs


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    """Release 0.1.0 wrote the file, in the first 3 epochs of this run."""

    def run(model, **more):
        optimizer = nn.AdamW(model, lr=0.05, amsgrad=True)
        watched = {"validation": (X, (Y + 1) % 3), "patience": 9}
        return fit(model, X, Y, optimizer=optimizer, epochs=5, rng=0, **OPTIONS, **watched, **more)

    path = shutil.copy(Path(__file__).with_name("checkpoint_0.1.0.npz"), tmp_path)
    loaded, resumed, unbroken = noisy_mlp(7), noisy_mlp(8), noisy_mlp()
    nn.load(loaded, path)
    with np.load(path) as stored:
        assert_same_state(loaded, {key: stored[key] for key in loaded.state_dict()})
    history, expected = run(resumed, checkpoint=path, resume=True), run(unbroken)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-6)
    assert_same_state(resumed, unbroken, 1e-6)


def test_a_mismatch_lists_every_fault_and_changes_nothing(path):
    nn.save(nn.Sequential(nn.Linear(5, 7, **F64), nn.Linear(7, 3, **F64)), path)
    model = mlp()
    with pytest.raises(ValueError, match=path.name) as error:
        nn.load(model, path)
    for part in ("0.weight", "(8, 5)", "(7, 5)", "0.bias", "2.weight", "1.weight"):
        assert part in str(error.value)
    assert_same_state(model, mlp())


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    path, trained = tmp_path / "run.npz", noisy_mlp(3)
    optimizer = nn.Adam(trained, lr=nn.StepSchedule(0.1, 5))
    fit(trained, X, Y, optimizer=optimizer, **OPTIONS)
    nn.save(trained, path, optimizer=optimizer, rng=np.random.default_rng(1))
    good = dict(np.load(path))
    header = json.loads(good["__cfund__.header"].tobytes())

    def headed(**changes):
        return {"__cfund__.header": np.frombuffer(json.dumps(header | changes).encode(), np.uint8)}

    average = "__cfund__.optimizer.0.bias.exp_avg"
    for changes, message in [
        (headed(version=2), "format version 2"),
        (headed(optimizer="SGD"), "saved with SGD, not Adam"),
        (headed(random={}), "no state of a PCG64 generator"),
        ({"__cfund__.header": np.zeros(3, np.uint8)}, "header is damaged"),
        ({"__cfund__.header": None}, "weights alone"),
        ({average: np.zeros(2)}, r"0.bias.exp_avg must have shape \(8,\), got \(2,\)"),
        ({average: None}, "missing key: 0.bias.exp_avg"),
        ({"__cfund__.optimizer.eps": np.array(-1.0)}, "eps"),
        ({"4.bias": None}, "missing keys: 4.bias"),
    ]:
        np.savez(path, **{key: a for key, a in (good | changes).items() if a is not None})
        model, rng = noisy_mlp(), np.random.default_rng(0)
        fresh = nn.Adam(model, lr=optimizer.lr)
        with pytest.raises(ValueError, match=message):
            nn.load(model, path, optimizer=fresh, rng=rng)
        assert_same_state(model, noisy_mlp())
        assert_same_state(fresh, nn.Adam(model, lr=optimizer.lr))
        assert rng.random() == np.random.default_rng(0).random()
    np.savez(path, **good)
    with pytest.raises(ValueError, match="saved with a schedule"):
        nn.load(model, path, optimizer=nn.Adam(model))


def test_truncated_and_foreign_files(path):
    model = mlp()
    nn.save(mlp(rng=5), path)
    whole = path.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content in (pointer, *(whole[:size] for size in range(0, len(whole), 37)), whole[:-1]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a"):
            nn.load(model, path)
    assert_same_state(model, mlp())
    with pytest.raises(FileNotFoundError):
        nn.load(model, path.with_stem("absent"))
    with pytest.raises(ValueError, match=r"must end in \.npz or \.safetensors"):
        nn.save(model, path.with_suffix(".pt"))


def test_nothing_is_unpickled(tmp_path):
    path = tmp_path / "model.npz"
    np.savez(path, **mlp().state_dict() | {"0.bias": np.array([None] * 8)})
    with pytest.raises(ValueError, match="pickle"):
        nn.load(mlp(), path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}.")
    with pytest.raises(ValueError, match="no NumPy array"):
        nn.load(mlp(), path)


def test_bfloat16_weights(tmp_path):
    header = b'{"weight":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}'
    path = tmp_path / "half.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x00\xc0")
    layer = nn.Linear(2, 1)
    assert nn.load(layer, path, strict=False).missing_keys == ["bias"]
    assert_array_equal(layer.weight, [[1.5, -2]])


SAVE_UNDER_A_SIZE_LIMIT = """
import resource, signal, sys
from cfund import nn
model = nn.Linear(300, 300)
nn.save(model, sys.argv[1] + sys.argv[1][sys.argv[1].rindex("."):])  # Imports what saving needs.
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
nn.save(model, sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("killed", [True, False])
def test_a_kill_or_a_full_disk_leaves_the_previous_file_whole(path, killed):
    """At the limit the system either kills the process in mid-write, or fails the write."""
    nn.save(mlp(), path)
    before = path.read_bytes()
    action = "SIG_DFL" if killed else "SIG_IGN"
    command = [sys.executable, "-c", SAVE_UNDER_A_SIZE_LIMIT, path, action]
    result = subprocess.run(command, capture_output=True, text=True)
    assert path.read_bytes() == before
    if killed:
        assert result.returncode < 0
    else:
        assert "OSError" in result.stderr
        assert not list(path.parent.glob("*.tmp"))
