"""The standard networks, against an independent reader and engine."""

import gzip
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund.bayes import Network

pyagrum = pytest.importorskip("pyagrum")

NETWORKS = (
    "alarm andes asia cancer child hailfinder hepar2 insurance link munin1 pathfinder pigs sachs "
    "water win95pts"
)


def load_peer(path, folder):
    text = gzip.decompress(path.read_bytes()).decode()
    if path.name.startswith("child"):  # pyAgrum cannot read states such as <5 and Asy/Patch.
        odd = r"[<>]=?[\d.]+|\d+-\d+\w*|12\+|Asy/Patch|Transp\."
        text = re.sub(odd, lambda match: "s" + match[0].encode().hex(), text)
    (folder / "peer.bif").write_text(text)
    return pyagrum.loadBN(str(folder / "peer.bif"))


@pytest.mark.parametrize("name", NETWORKS.split())
def test_posteriors(shared, tmp_path, name):
    path = shared / "networks" / f"{name}.bif.gz"
    net, peer = Network.read(path), load_peer(path, tmp_path)
    rng = np.random.default_rng(0)
    sample = net.sample(3, rng=rng)
    for row in range(3):
        target, *observed = rng.permutation(net.variables)[:5].tolist()
        evidence = {v: str(sample[v][row]) for v in observed}
        engine = pyagrum.LazyPropagation(peer)
        engine.setTargets({target})
        engine.setEvidence({v: net.states(v).index(state) for v, state in evidence.items()})
        expected = engine.posterior(target).toarray()
        assert_allclose(list(net.query(target, evidence).values()), expected, atol=1e-6)
        table = {v: sample[v] for v in observed}
        assert_allclose(net.predict_proba(table, target)[row], expected, atol=1e-6)


# On the two largest, pyAgrum's whole junction tree takes gigabytes.
@pytest.mark.parametrize("name", sorted(set(NETWORKS.split()) - {"link", "munin1"}))
def test_all_marginals_and_the_evidence(shared, tmp_path, name):
    path = shared / "networks" / f"{name}.bif.gz"
    net, peer = Network.read(path), load_peer(path, tmp_path)
    sample = net.sample(1, rng=1)
    evidence = {v: str(sample[v][0]) for v in net.variables[::-3]}
    engine = pyagrum.LazyPropagation(peer)
    engine.setEvidence({v: net.states(v).index(state) for v, state in evidence.items()})
    for v, belief in net.marginals(evidence).items():
        assert_allclose(list(belief.values()), engine.posterior(v).toarray(), atol=1e-6)
    assert_allclose(net.probability(evidence), engine.evidenceProbability(), rtol=1e-5)


def test_pyagrum_reads_what_is_written(tmp_path, asia):
    asia.write(tmp_path / "asia.bif")
    engine = pyagrum.LazyPropagation(pyagrum.loadBN(str(tmp_path / "asia.bif")))
    engine.setEvidence(evidence := {"dysp": "yes"})
    for name, belief in asia.marginals(evidence).items():
        assert_allclose(list(belief.values()), engine.posterior(name).toarray(), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_network(tmp_path, seed):
    """The peer makes the network, so this runs where the standard ones are not at hand."""
    pyagrum.initRandom(seed + 1)  # 0 would seed it from the clock.
    pyagrum.randomBN(n=25, ratio_arc=1.5, domain_size=3).saveBIF(path := str(tmp_path / "n.bif"))
    net, engine = Network.read(path), pyagrum.LazyPropagation(pyagrum.loadBN(path))
    sample = net.sample(1, rng=seed)
    evidence = {v: str(sample[v][0]) for v in net.variables[::-4]}
    engine.setEvidence({v: net.states(v).index(state) for v, state in evidence.items()})
    for v, belief in net.marginals(evidence).items():
        assert_allclose(list(belief.values()), engine.posterior(v).toarray(), atol=1e-5)
    assert_allclose(net.probability(evidence), engine.evidenceProbability(), rtol=1e-4)
