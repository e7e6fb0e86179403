"""Files of weights: shared with PyTorch, damaged, oversized, and written over other files."""

import io
import json
import os
import stat
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from cfund.nn._io.formats import read_arrays, write_arrays

both_formats = pytest.mark.parametrize("suffix", [".npz", ".safetensors"])


def two_layers(nn, tied):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("tied_here", [True, False])
def test_tied_weights_go_to_and_from_pytorch(tmp_path, tied_here):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    path, theirs, back = tmp_path / "w.safetensors", *(two_layers(torch.nn, True) for _ in "ab")
    files.save_model(theirs, path)
    ours = two_layers(nn, tied_here)
    nn.load(ours, path)
    assert_array_equal([ours[0].weight, ours[1].weight], [theirs[0].weight.detach()] * 2)
    if tied_here:
        nn.save(ours, path)
        files.load_model(back, path)
        assert torch.equal(back[1].weight, theirs[1].weight)


def test_every_dtype_and_shape_agrees_with_the_safetensors_package(tmp_path):
    files, path = pytest.importorskip("safetensors.numpy"), tmp_path / "w.safetensors"
    arrays = {f"é{code}": np.arange(6).reshape(2, 3).astype(code) for code in "?bBhHiIqQefd"}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    files.save_file(arrays, path)
    ours = read_arrays(path)
    write_arrays(path, {k: a.astype(a.dtype.newbyteorder(), order="F") for k, a in arrays.items()})
    for read in (ours, files.load_file(path)):
        assert read.keys() == arrays.keys()
        for key, array in arrays.items():
            assert_array_equal(read[key], array, strict=True)


@both_formats
def test_no_flipped_bit_changes_a_weight(tmp_path, suffix):
    path, saved, model = tmp_path / f"w{suffix}", nn.Linear(2, 2, rng=0), nn.Linear(2, 2, rng=1)
    nn.save(saved, path)
    whole, refused = path.read_bytes(), 0
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            nn.load(model, path)
        except ValueError:
            refused += 1
        else:
            assert_array_equal([*model.weight, model.bias], [*saved.weight, saved.bias])
    assert refused > len(whole) / 2


@pytest.mark.parametrize(
    ("key", "descr", "shape"),
    [
        ("weight", "<f4", (2**23,)),
        ("weight", f"|S{2**23}", (2, 2)),
        ("other", "<f4", (2**23,)),
        ("__cfund__.optimizer.weight.exp_avg", "<f4", (2**23,)),
    ],
)
def test_what_does_not_fit_is_not_unpacked(tmp_path, key, descr, shape):
    header, path, model = io.BytesIO(), tmp_path / "w.npz", nn.Linear(2, 2)
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(f"{key}.npy", header.getvalue() + bytes(2**25))
    load = nn.load
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"w\.npz"):
            load(model, path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_notes_beside_the_weights_can_be_passed_over(tmp_path):
    path, saved, model = tmp_path / "w.npz", nn.Linear(2, 2, rng=0), nn.Linear(2, 2, rng=1)
    np.savez(path, **saved.state_dict(), note="first try", classes=["cat", "dog"])
    with pytest.raises(ValueError, match=r"unknown keys: note"):
        nn.load(model, path)
    assert sorted(nn.load(model, path, strict=False).unexpected_keys) == ["classes", "note"]
    assert_array_equal(model.weight, saved.weight)


UNDER_A_MEMORY_CAP = """
import resource, sys
from cfund import nn
model, save, load = nn.Linear(3000, 3000), nn.save, nn.load
import gc; gc.collect()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**20 * int(sys.argv[2]),) * 2)
save(model, sys.argv[1])
try:
    load(model, sys.argv[1])
except MemoryError:
    print("out of memory")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "megabytes"), [("w.safetensors", "8"), ("w.npz", "34")])
def test_saving_needs_no_copy_and_a_lack_of_memory_is_not_damage(tmp_path, name, megabytes):
    command = [sys.executable, "-c", UNDER_A_MEMORY_CAP, tmp_path / name, megabytes]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "out of memory\n", result.stderr


@pytest.mark.parametrize(
    "change",
    [
        "[" * 100_000,
        "[]",
        "null",
        {"version": "1"},
        {"optimizer": [1]},
        {"random": []},
        {"history": [1]},
        {"history": {"loss": 1}},
        {"history": {"loss": ["a"]}},
        {"history": {"loss": [1], "accuracy": []}},
    ],
    ids=lambda change: str(change)[:30],
)
def test_an_odd_header_is_called_damaged(tmp_path, change):
    path, x = tmp_path / "run.npz", np.ones((4, 2), np.float32)
    options = {"loss": nn.mse_loss, "checkpoint": path, "resume": True, "progress": False}
    nn.fit(nn.Linear(2, 2), x, x, **options)
    arrays = dict(np.load(path))
    header = json.loads(arrays["__cfund__.header"].tobytes())
    text = change if isinstance(change, str) else json.dumps(header | change)
    np.savez(path, **arrays | {"__cfund__.header": np.frombuffer(text.encode(), np.uint8)})
    with pytest.raises(ValueError, match=r"run\.npz.*header is damaged"):
        nn.load(nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match=r"run\.npz.*header is damaged"):
        nn.fit(nn.Linear(2, 2), x, x, **options)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX files")
def test_saving_keeps_access_takes_the_longest_name_and_syncs_the_folder(tmp_path, monkeypatch):
    path, synced = tmp_path / ("w" * 251 + ".npz"), []
    path.touch(0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    os.utime(path, (0, 0))
    before = path.stat()
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_mode))
    nn.save(nn.Linear(2, 2), path)
    after = path.stat()
    for field in ("st_mode", "st_uid", "st_gid"):
        assert getattr(after, field) == getattr(before, field)
    assert after.st_mtime > 0
    assert list(map(stat.S_ISDIR, synced)) == [False, True]
