"""Whole training runs beside PyTorch, the small parts of a step, and the speed-up from MPI.

The model is Conv(1→32), ReLU, pool, Conv(32→64), ReLU, pool, Linear, trained by Adam at 2e-3 in
batches of 64. With ``--data`` it learns 4,000 MNIST digits from images/mnist_5k.csv.gz and is
scored on the other 1,000. Otherwise scikit-learn's digits, enlarged to 28×28, stand in.

Each run is a process of its own (``python -m benchmarks.training``), which gives its peak memory.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Table, check, race

EPOCHS, BATCH_SIZE, LR = 5, 64, 2e-3
TORCH_SETTINGS = ["contiguous", "channels-last"]  # torch.compile slows this model down.
# glibc would hand PyTorch's large blocks back to the system at each step, which costs it a third.
KEEP_MEMORY = dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"], str(2**30))
MPI_BATCH_SIZES = [64, 256]
ROUNDS = 2  # Contenders take turns, so that a slow spell of the machine does not fall on one.


def digits(folder):
    """Return images of shape (N, 1, 28, 28) and their labels, shuffled."""
    if folder:
        rows = np.loadtxt(folder / "images" / "mnist_5k.csv.gz", np.uint8, delimiter=",")
        images, labels = rows[:, :-1].reshape(-1, 28, 28) / 255, rows[:, -1]
    else:
        from sklearn.datasets import load_digits

        small = load_digits()
        images = np.pad(np.kron(small.images / 16, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
        labels = small.target
    order = np.random.default_rng(0).permutation(len(images))
    return images[order, None].astype(np.float32), labels[order].astype(np.int64)


def network(nn, **rng):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1, **rng),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1, **rng),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 10, **rng),
    )


# ---- One run, in its own process ----


def cfund_trainer(x, y, batch_size=BATCH_SIZE, comm=None):
    """Return functions that train for an epoch, and predict."""
    from cfund import nn

    rng = np.random.default_rng(0)
    model = network(nn, rng=rng)
    options = {"optimizer": nn.Adam(model, LR), "batch_size": batch_size, "rng": rng, "comm": comm}
    return lambda: nn.fit(model, x, y, loss=nn.cross_entropy, progress=False, **options), model


def torch_trainer(x, y, setting):
    import torch

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = network(torch.nn)
    model[1].inplace = model[4].inplace = True
    if setting == "channels-last":
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)
    x, y = torch.from_numpy(x), torch.from_numpy(y)

    def epoch():
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()

    return epoch, lambda images: model(torch.from_numpy(images)).detach().numpy()


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_megabytes():
    status = Path("/proc/self/status")  # On Linux, getrusage also counts the parent's peak.
    if status.exists():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def train(x, y, contender):
    count = len(x) * 4 // 5
    data = x[:count], y[:count]
    epoch, predict = (
        cfund_trainer(*data) if contender == "cfund" else torch_trainer(*data, contender)
    )
    before = peak_megabytes()
    times = [seconds(epoch) for _ in range(EPOCHS)]
    peak = peak_megabytes()
    accuracy = np.mean(predict(x[count:]).argmax(1) == y[count:])
    return {"times": times, "accuracy": accuracy, "peak": peak, "growth": peak - before}


def train_on_ranks(x, y):
    """Return the seconds of one step at each batch size, and of summing the ranks' gradients."""
    from mpi4py import MPI

    comm, count, result = MPI.COMM_WORLD, len(x) * 4 // 5 // 256 * 256, {}
    for size in MPI_BATCH_SIZES:
        epoch, model = cfund_trainer(x[:count], y[:count], size, comm)
        result[size] = min(seconds(epoch) for _ in range(3)) / (count // size)
    buffer = np.zeros(sum(array.size for array in model.parameters().values()), np.float32)
    times = [seconds(lambda: comm.Allreduce(MPI.IN_PLACE, buffer)) for _ in range(200)]
    return result | {"sum": statistics.median(times)} if comm.Get_rank() == 0 else None


def in_process(folder, contender, launcher=(), **variables):
    command = [*launcher, sys.executable, "-m", "benchmarks.training", folder, contender]
    output = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


# ---- Tables ----


def whole_runs(folder, title):
    contenders = {"cfund": partial(in_process, folder, "cfund")}
    for each in TORCH_SETTINGS:
        contenders[f"PyTorch, {each}"] = partial(in_process, folder, each, **KEEP_MEMORY)
    rounds = [{name: start() for name, start in contenders.items()} for _ in range(ROUNDS)]
    runs = {
        name: min((each[name] for each in rounds), key=lambda run: min(run["times"]))
        for name in contenders
    }
    print(f"\n### {title}: {EPOCHS} epochs\n")
    print("| | Held-out accuracy | All epochs, s | Peak memory, MB | Of which training, MB |")
    print("|---|--:|--:|--:|--:|")
    for name, run in runs.items():
        figures = f"{run['accuracy']:.1%} | {sum(run['times']):.2f} | {run['peak']:.0f}"
        print(f"| {name} | {figures} | {run['growth']:.0f} |")
    best = {name: min(run["times"]) for name, run in runs.items()}
    table = Table(f"{title}: the best epoch")
    table.add("epoch", best.pop("cfund"), best)
    return table


def parts_of_a_step():
    import torch

    from cfund import nn

    table, rng = Table("Optimizers and losses"), np.random.default_rng(0)

    def add(name, ours, theirs):
        times = race({"cfund": ours, "PyTorch": theirs}, seconds=0.04)
        table.add(name, times.pop("cfund"), times)

    for label, make in [("50k", network), ("4M", lambda nn: nn.Linear(2048, 2048))]:
        for kind, options in [("Adam", {}), ("SGD", {"momentum": 0.9})]:
            model, twin = make(nn), make(torch.nn)
            model.load_state_dict(twin.state_dict())
            grads = {
                k: rng.standard_normal(a.shape, a.dtype) for k, a in model.parameters().items()
            }
            for key, parameter in twin.named_parameters():
                parameter.grad = torch.from_numpy(grads[key])
            ours = getattr(nn, kind)(model, **options)
            theirs = getattr(torch.optim, kind)(twin.parameters(), fused=True, **options)
            ours.step(grads), theirs.step()
            for key, tensor in twin.state_dict().items():
                check(key, model.state_dict()[key], tensor, 2e-5)
            add(f"{kind}, {label} weights", partial(ours.step, grads), theirs.step)

    for name, shape in [
        ("cross_entropy", (64, 10)),
        ("cross_entropy", (3200, 65)),
        ("cross_entropy", (256, 10_000)),
        ("mse_loss", (64, 1)),
        ("mse_loss", (16, 65_536)),
        ("binary_cross_entropy_with_logits", (64, 1)),
        ("binary_cross_entropy_with_logits", (16, 65_536)),
    ]:
        output = rng.standard_normal(shape, np.float32)
        labels = rng.integers(shape[1], size=shape[0])
        target = labels if name == "cross_entropy" else rng.random(shape, np.float32)
        ours = partial(getattr(nn, name), output, target)
        theirs = partial(torch_loss, name, torch.tensor(output, requires_grad=True), target)
        check(name, ours()[1], theirs(), 2e-5)
        add(f"{name}, {shape[0]}×{shape[1]}", ours, theirs)
    return table.close()


def torch_loss(name, output, target):
    import torch

    value = getattr(torch.nn.functional, name)(output, torch.from_numpy(target))
    return torch.autograd.grad(value, output)[0]


def scaling(folder):
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    start = partial(in_process, folder, "mpi", CFUND_NUM_THREADS="1")
    rounds = [[start([mpiexec, "-n", ranks]) for ranks in "12"] for _ in range(ROUNDS)]
    one, two = (
        {key: min(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*rounds, strict=True)
    )
    table = Table("A step on two MPI ranks, at one thread each")
    for size in map(str, MPI_BATCH_SIZES):
        table.add(f"batch {size}", two[size], {"one rank": one[size]})
    print(f"\nSumming the gradients of two ranks takes {two['sum'] * 1e3:.3f} ms.")
    return table


def run(options):
    """Run the parts whose names (epochs, parts, mpi) match ``--rows``."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "digits.npz"), *digits(options.data))
        parts = {
            "epochs": partial(whole_runs, folder, "MNIST" if options.data else "Enlarged digits"),
            "parts": parts_of_a_step,
            "mpi": partial(scaling, folder),
        }
        return [part() for name, part in parts.items() if re.search(options.rows, name)]


if __name__ == "__main__":
    folder, contender = sys.argv[1:]
    x, y = np.load(Path(folder, "digits.npz")).values()
    if result := train_on_ranks(x, y) if contender == "mpi" else train(x, y, contender):
        print(json.dumps(result))
