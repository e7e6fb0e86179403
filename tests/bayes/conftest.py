import numpy as np
import pytest

from cfund.bayes import Network, Variable


@pytest.fixture(scope="session")
def asia():
    """The chest clinic of Lauritzen and Spiegelhalter (1988)."""

    def node(name, p_yes, *parents):
        return Variable(name, ["yes", "no"], np.stack([p_yes, np.subtract(1, p_yes)], -1), parents)

    return Network(
        [
            node("asia", 0.01),
            node("tub", [0.05, 0.01], "asia"),
            node("smoke", 0.5),
            node("lung", [0.1, 0.01], "smoke"),
            node("bronc", [0.6, 0.3], "smoke"),
            node("either", [[1, 1], [1, 0]], "lung", "tub"),
            node("xray", [0.98, 0.05], "either"),
            node("dysp", [[0.9, 0.8], [0.7, 0.1]], "bronc", "either"),
        ]
    )


@pytest.fixture(scope="session")
def random_network():
    """Make networks with zeros in their tables, one-state variables and shuffled declarations."""

    def make(rng, count=7, sharpness=1):
        sizes = rng.choice([1, 2, 3, 4], count, p=[0.1, 0.5, 0.3, 0.1])
        variables = []
        for v in range(count):
            parents = rng.permutation(v)[: rng.integers(4)]
            table = rng.random([*sizes[parents], sizes[v]]) + 0.01
            table /= table.max(-1, keepdims=True)
            table = (table * (table > rng.choice([0, 0.4]))) ** sharpness
            table /= table.sum(-1, keepdims=True)
            states = [f"s{state}" for state in range(sizes[v])]
            variables.append(Variable(f"v{v}", states, table, [f"v{u}" for u in parents]))
        return Network([variables[v] for v in rng.permutation(count)])

    return make


@pytest.fixture(scope="session")
def log_enumeration():
    """Compute log P(every variable, evidence) under an intervention, as one full table."""

    def enumerate_(net, evidence=None, do=None):
        names = net.variables
        grid = dict(zip(names, np.indices([len(net.states(n)) for n in names]), strict=True))
        logs = np.zeros(grid[names[0]].shape)
        with np.errstate(divide="ignore"):
            for name in set(names) - set(do or ()):
                logs += np.log(net.table(name))[tuple(grid[n] for n in (*net.parents(name), name))]
        for name, label in [*(evidence or {}).items(), *(do or {}).items()]:
            logs[grid[name] != net.states(name).index(label)] = -np.inf
        return logs

    return enumerate_
