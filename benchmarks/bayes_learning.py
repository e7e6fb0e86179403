"""Structure search and EM beside pyAgrum, and hidden Markov models beside hmmlearn.

The networks are those of the bnlearn repository, as ``networks/NAME.bif.gz`` under ``--data``.
"""

import time
from functools import partial

import numpy as np
import pandas as pd
import pyagrum
from hmmlearn.hmm import CategoricalHMM

from benchmarks.bayes import measure
from benchmarks.harness import check, race
from cfund import bayes

NETWORKS = ["alarm", "child", "win95pts", "insurance", "hepar2"]
UNSEEN_NETWORKS = ["asia", "hailfinder", "water", "cancer"]
EM_NETWORKS = ["asia", "child", "alarm"]
ROWS, EM_ROWS, STEPS = 20_000, 2_000, 100_000


def read(options, name):
    """Return a network with plain labels, which pyAgrum takes as they are."""
    net = bayes.Network.read(options.data / "networks" / f"{name}.bif.gz")
    return bayes.Network(
        bayes.Variable(
            v, [f"s{i}" for i in range(len(net.states(v)))], net.table(v), net.parents(v)
        )
        for v in net.variables
    )


def states_of(net):
    return {name: net.states(name) for name in net.variables}


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def learn(options, name):
    """PyAgrum's time leaves out reading the frame and fitting the tables; ours has both."""
    net = read(options, name)
    rows, held_out = pd.DataFrame(net.sample(ROWS, rng=5)), net.sample(ROWS, rng=6)
    ours = partial(bayes.Network.learn, rows, states_of(net))
    learned, peers = {"cfund": ours()}, {}
    for score in ("BDeu", "BIC"):
        learner = pyagrum.BNLearner(rows)
        learner.useGreedyHillClimbing()
        getattr(learner, f"useScore{score}")()
        dag, peers[f"pyAgrum, {score}"] = timed(learner.learnDAG)
        parents = {v: [*map(learner.nameFromId, dag.parents(learner.idFromName(v)))] for v in rows}
        learned[score] = bayes.Network.fit(rows, parents, states=states_of(net))
    best = net.log_likelihood(held_out).mean()
    gaps = [f"{k} {best - n.log_likelihood(held_out).mean():.3f}" for k, n in learned.items()]
    print(f"<!-- {name}, held-out log likelihood below the true network's: {', '.join(gaps)} -->")
    return race({"cfund": ours}, 0, 2)["cfund"], peers


def expectation_maximisation(options, name):
    net, rng = read(options, name), np.random.default_rng(0)
    rows = pd.DataFrame(net.sample(EM_ROWS, rng=rng))
    rows = rows.mask(rng.random(rows.shape) < 0.1)
    ours = partial(bayes.Network.fit, rows, net, states=states_of(net), missing="em", pseudocount=1)
    template = pyagrum.BayesNet()
    for v, states in states_of(net).items():
        template.add(pyagrum.LabelizedVariable(v, v, list(states)))
    template.addArcs(net.edges)
    learner = pyagrum.BNLearner(rows.fillna("?"), template, ["?"])
    learner.setNumberOfThreads(1)  # Faster than two.
    learner.useEM(1e-4)
    learner.useSmoothingPrior(1)
    peer, seconds = timed(partial(learner.learnParameters, template.dag()))
    fitted, worst = ours(), 0
    for v in net.variables:
        table = peer.cpt(v).reorganize([v, *net.parents(v)[::-1]]).toarray()
        worst = max(worst, np.abs(fitted.table(v) - table).max())
    print(f"<!-- {name}, largest difference in a table: {worst:.1e} -->")
    return race({"cfund": ours}, 0, 2)["cfund"], {"pyAgrum": seconds}


def markov(task, states, steps=STEPS, one_way=False):
    rng = np.random.default_rng(states)
    initial, emission = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(12), states)
    transition = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.ones(states), states)
    if one_way:
        transition = np.triu(transition) / np.triu(transition).sum(1, keepdims=True)
    chain = bayes.HiddenMarkov(initial, transition, emission)
    seen = chain.sample(steps, rng=rng)["observation"]

    def peer(implementation):
        model = CategoricalHMM(
            states, init_params="", n_iter=3, tol=0, implementation=implementation
        )
        model.startprob_, model.transmat_, model.emissionprob_ = initial, transition, emission
        if task == "fit":
            return model.fit(seen[:, None]).transmat_
        method = {"smooth": model.predict_proba, "most_probable": model.predict}
        return method.get(task, model.score)(seen[:, None])

    def ours():
        if task == "fit":
            return chain.fit(seen, prior_rows=0, iterations=3).transition
        return getattr(chain, task)(seen)

    def comparable(result):  # Paths may tie, so it is their probabilities that must agree.
        if task != "most_probable":
            return result
        moves = np.log(transition[result[:-1], result[1:]]).sum()
        return np.log(initial[result[0]]) + moves + np.log(emission[result, seen]).sum()

    check(task, comparable(ours()), comparable(peer("scaling")), 1e-9)
    times = race({"cfund": ours, "hmmlearn": partial(peer, "scaling")}, 0.02)  # Its faster mode.
    return times.pop("cfund"), times


def run(options):
    pyagrum.setNumberOfThreads(options.threads)
    tables = []
    if options.data:
        for title, workload, names in (
            ("Network.learn", learn, UNSEEN_NETWORKS if options.unseen else NETWORKS),
            ("EM", expectation_maximisation, EM_NETWORKS),
        ):
            workloads = {name: partial(workload, options, name) for name in names}
            tables += measure(title, workloads, options.rows)
    workloads = {
        f"{task}, {states} states": partial(markov, task, states)
        for task in ("log_likelihood", "smooth", "most_probable", "fit")
        for states in (2, 8, 32)
    }
    workloads["smooth, 8 states, 100 steps"] = partial(markov, "smooth", 8, steps=100)
    workloads["smooth, 8 states, 10,000 steps, one way"] = partial(
        markov, "smooth", 8, 10_000, True
    )
    return tables + measure("HiddenMarkov", workloads, options.rows)
