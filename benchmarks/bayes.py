"""Bayesian networks beside pyAgrum, and confusion matrices beside scikit-learn.

The networks are those of the bnlearn repository, as ``networks/NAME.bif.gz`` under ``--data``.
"""

import gzip
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyagrum
from sklearn.metrics import confusion_matrix

from benchmarks.harness import Table, check, race
from cfund import bayes

NETWORKS = ["alarm", "insurance", "hepar2", "win95pts", "andes", "pigs"]
UNSEEN_NETWORKS = ["hailfinder", "water", "pathfinder"]
ROWS = 10_000
PEER_ROWS = 100  # pyAgrum takes one row at a time, so its time is measured on these and scaled.
QUERIES = 20
LABELS = 10_000_000
LABEL_KINDS = {
    "booleans": ([False, True], np.asarray),
    "2 integers": ([0, 1], np.asarray),
    "10 integers": (range(10), np.asarray),
    "text": (["ill", "well"], np.asarray),
    "text, pandas": (["ill", "well"], pd.Series),
    "text, Polars": (["ill", "well"], pl.Series),
    "text, lists": (["ill", "well"], np.ndarray.tolist),
    "2 integers, lists": ([0, 1], np.ndarray.tolist),
}


def posteriors(engine, cases):
    """Answer (target, evidence) cases on one engine, which computes only its target."""
    answers, current = [], None
    for target, evidence in cases:
        if target != current:
            engine.setTargets({current := target})
        engine.setEvidence(evidence)
        answers.append(engine.posterior(target).toarray())
    return np.concatenate(answers)


def compare(ours, peer_network, cases, scale):
    """Check and time `ours` against the fastest of pyAgrum's exact engines and thread counts."""
    engines = {}
    for kind in (pyagrum.LazyPropagation, pyagrum.VariableElimination):
        for threads in {1, pyagrum.getNumberOfThreads()}:
            engines[f"pyAgrum {kind.__name__}, threads={threads}"] = engine = kind(peer_network)
            engine.setNumberOfThreads(threads)
    # A short trial picks the peer's best setting, since the others can be many times slower.
    trial = race({name: partial(posteriors, e, cases[:5]) for name, e in engines.items()}, 0)
    best = min(trial, key=trial.get)
    peer = partial(posteriors, engines[best], cases)
    expected = peer()
    check(best, np.ravel(ours())[: len(expected)], expected, 1e-5)
    times = race({"cfund": ours, best: peer}, seconds=0.02)
    return times["cfund"], {best: times[best] * scale}


def distinct_rows(network, columns, rng):
    """Draw possible rows, with every allowed state equally likely so that enough of them differ."""
    variables = []
    for name in network.variables:
        allowed = network.table(name) > 0
        table = allowed / allowed.sum(-1, keepdims=True)
        variables.append(bayes.Variable(name, network.states(name), table, network.parents(name)))
    sample = bayes.Network(variables).sample(ROWS * (20 if len(columns) < 30 else 2), rng=rng)
    frame = pd.DataFrame({name: sample[name] for name in columns})
    return frame.drop_duplicates().sample(ROWS, random_state=rng)


def predict(network, peer_network, rng, missing):
    """Half the variables observed, in a pandas frame of text."""
    target, *others = rng.permutation(network.variables).tolist()
    frame = distinct_rows(network, others[: len(network.variables) // 2], rng)
    frame = frame.mask(rng.random(frame.shape) < missing)
    rows = frame.head(PEER_ROWS).to_dict("records")
    cases = [(target, {k: v for k, v in row.items() if isinstance(v, str)}) for row in rows]
    ours = partial(network.predict_proba, frame, target)
    return compare(ours, peer_network, cases, ROWS / PEER_ROWS)


def query(network, peer_network, rng):
    """Each query has another target and another five observed variables."""
    sample, cases = network.sample(QUERIES, rng=rng), []
    for row in range(QUERIES):
        target, *observed = rng.permutation(network.variables)[:6].tolist()
        cases.append((target, {name: str(sample[name][row]) for name in observed}))

    def ours():
        return [p for case in cases for p in network.query(*case).values()]

    seconds, peers = compare(ours, peer_network, cases, 1 / QUERIES)
    return seconds / QUERIES, peers


def read(path):
    times = race(
        {"cfund": partial(bayes.Network.read, path), "pyAgrum": partial(pyagrum.loadBN, str(path))},
        seconds=0.02,
    )
    return times.pop("cfund"), times


def count_labels(classes, column, rng):
    """Where scikit-learn is slowest, it is timed on a share of the labels, which favours it."""
    classes = np.array(classes)
    share = 1 if column is np.asarray and classes.dtype.kind != "U" else 50
    true = rng.integers(len(classes), size=LABELS)
    predicted = np.where(rng.random(LABELS) < 0.9, true, rng.integers(len(classes), size=LABELS))
    labels = column(classes[true]), column(classes[predicted])
    peer_labels = [x[: LABELS // share] for x in labels]
    positive = classes[1].item() if len(classes) == 2 else None
    ours = partial(bayes.ConfusionMatrix.from_labels, positive=positive)
    peer = partial(confusion_matrix, *peer_labels)
    matrix = ours(*peer_labels)
    counts = [[matrix.tn, matrix.fp], [matrix.fn, matrix.tp]] if positive else matrix.counts
    check("from_labels", counts, peer(), 0)
    times = race({"cfund": partial(ours, *labels), "scikit-learn": peer})
    return times["cfund"], {"scikit-learn": times["scikit-learn"] * share}


def measure(title, workloads, pattern):
    """Return the table of those `workloads` whose "title name" matches `pattern`."""
    chosen = {k: v for k, v in workloads.items() if re.search(pattern, f"{title} {k}")}
    if not chosen:
        return []
    table = Table(title)
    for name, workload in chosen.items():
        table.add(name, *workload())
    return [table.close()]


def network_tables(options, folder):
    pyagrum.setNumberOfThreads(options.threads)
    paths = {}
    for name in UNSEEN_NETWORKS if options.unseen else NETWORKS:
        paths[name] = folder / f"{name}.bif"
        zipped = options.data / "networks" / f"{name}.bif.gz"
        paths[name].write_bytes(gzip.decompress(zipped.read_bytes()))

    def on(path, workload):
        rng = np.random.default_rng(int(options.unseen))
        return workload(bayes.Network.read(path), pyagrum.loadBN(str(path)), rng)

    tables = []
    for title, workload in {
        "predict_proba, complete rows": partial(on, workload=partial(predict, missing=0)),
        "predict_proba, a tenth missing": partial(on, workload=partial(predict, missing=0.1)),
        "One new query": partial(on, workload=query),
        "Reading BIF": read,
    }.items():
        workloads = {name: partial(workload, path) for name, path in paths.items()}
        tables += measure(title, workloads, options.rows)
    return tables


def run(options):
    tables = []
    if options.data:
        with tempfile.TemporaryDirectory() as folder:
            tables += network_tables(options, Path(folder))
    else:
        print("The networks are skipped: pass --data, a folder with networks/alarm.bif.gz etc.")
    rng = np.random.default_rng(0)
    workloads = {name: partial(count_labels, *kind, rng) for name, kind in LABEL_KINDS.items()}
    return tables + measure("from_labels, 10 million", workloads, options.rows)
