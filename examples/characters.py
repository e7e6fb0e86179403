"""Train a character model on any text file, score the last tenth, and write more text."""

import argparse
import functools
from pathlib import Path

import numpy as np

from cfund import nn

STREAMS, WINDOW = 32, 64  # The text is read in this many places at once, so many steps an update.


def bigram_perplexity(train: np.ndarray, test: np.ndarray, vocabulary: int) -> float:
    """That of predicting each character from the one before, with add-one smoothing."""
    pairs, counts = np.unique(train[:-1] * vocabulary + train[1:], return_counts=True)
    seen = dict(zip(pairs.tolist(), counts.tolist(), strict=True))
    together = np.array(
        [seen.get(pair, 0) for pair in (test[:-1] * vocabulary + test[1:]).tolist()]
    )
    first = np.bincount(train[:-1], minlength=vocabulary)[test[:-1]]
    return float(np.exp(-np.log((together + 1) / (first + vocabulary)).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    try:
        text = options.text.read_text(options.encoding)
    except UnicodeError as error:
        parser.error(f"{options.text} is not {options.encoding} ({error}); name its --encoding")
    except (OSError, LookupError) as error:
        parser.error(str(error))
    if len(text) < 10 * STREAMS:
        parser.error(f"the text needs at least {10 * STREAMS} characters, and has {len(text)}")

    codes, tokens = np.unique([ord(character) for character in text], return_inverse=True)
    train, test = np.split(tokens, [len(tokens) * 9 // 10])
    usable = (len(train) - 1) // STREAMS * STREAMS
    x, y = train[:usable].reshape(STREAMS, -1), train[1 : usable + 1].reshape(STREAMS, -1)

    rng = np.random.default_rng(0)
    model = nn.Sequential(
        nn.Embedding(len(codes), 32, rng=rng),
        nn.LSTM(32, options.hidden, batch_first=True, rng=rng),
        nn.Linear(options.hidden, len(codes), rng=rng),
    )
    nn.fit(
        model,
        x,
        y,
        loss=functools.partial(nn.cross_entropy, axis=-1),
        optimizer=nn.Adam(model, lr=5e-3),
        epochs=options.epochs,
        batch_size=STREAMS,
        truncate=WINDOW,
        clip_norm=1.0,
        rng=rng,
    )

    ours, baseline = nn.sequence_log_prob(model, test), bigram_perplexity(train, test, len(codes))
    print(f"Held-out perplexity: LSTM {ours.perplexity:.2f}, character pairs {baseline:.2f}\n")
    prefix = test[:20]
    sample = nn.generate(model, prefix, 400, options.temperature, rng=rng)
    print("".join(map(chr, codes[np.concatenate([prefix, sample])])))


if __name__ == "__main__":
    main()
