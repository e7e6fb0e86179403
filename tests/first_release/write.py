"""Write this folder's files. It was run once, with release 0.1.0 on the path."""

from pathlib import Path

import numpy as np

import cfund
from cfund import bayes, causal, nn

FOLDER = Path(__file__).parent
X = np.sin(np.arange(6 * 2 * 9, dtype=np.float32)).reshape(6, 2, 9)
Y = np.arange(6) % 3


def model(seed):
    rng = np.random.default_rng(seed)
    return nn.Sequential(
        nn.Conv1d(2, 3, 3, bias=False, rng=rng),
        nn.BatchNorm1d(3),
        nn.Dropout(0.2, rng=rng),
        nn.Transpose(1, 2),
        nn.LSTM(3, 3, batch_first=True, output="last", rng=rng),
        nn.Linear(3, 3, rng=rng),
    )


def tied(seed):
    pair = nn.Sequential(nn.Embedding(3, 2, rng=seed), nn.Linear(2, 3, rng=seed))
    pair[1].weight = pair[0].weight
    return pair


def train(net, optimizer, rng):
    for _ in range(3):
        y, backward = net.vjp(X[order := rng.permutation(len(X))])
        optimizer.step(backward(nn.cross_entropy(y, Y[order])[1])[1])


def network():
    well = [[[0.99, 0.01], [0.7, 0.3]], [[1 / 3, 2 / 3], [0, 1]]]
    return bayes.Network(
        [
            bayes.Variable("age group", ["<5", "5 or more"], [0.25, 0.75]),
            bayes.Variable("dose", [0, 10], [[0.8, 0.2], [0.1, 0.9]], ["age group"]),
            bayes.Variable("well", [True, False], well, ["age group", "dose"]),
        ]
    )


def main():
    assert not hasattr(nn, "compile"), f"{cfund.__file__} is not the first release"
    net, rng = model(0), np.random.default_rng(0)
    optimizer = nn.Adam(net, 0.05)
    train(net, optimizer, rng)
    for suffix in (".npz", ".safetensors"):
        nn.save(net, FOLDER / f"weights{suffix}")
        nn.save(net, FOLDER / f"checkpoint{suffix}", optimizer=optimizer, rng=rng)
    nn.save(tied(0), FOLDER / "tied.safetensors")
    saved = net(X)
    train(net, optimizer, rng)
    np.savez(FOLDER / "outputs.npz", saved=saved, trained_on=net(X), tied=tied(0)(Y))

    network().write(FOLDER / "network.bif")
    text = r'X [exposure]; "blood pressure" [outcome]; U [latent]; Z [adjusted]'
    graph = causal.Graph(text + r'; {U Z} -> X -> "blood pressure" <-> "a\\b"')
    (FOLDER / "graph.dagitty").write_text(f"{graph}\n")


if __name__ == "__main__":
    main()
