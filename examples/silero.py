"""Find the speech in a WAV file with the Silero voice detector, without PyTorch.

The weights are those in its authors' package: ``pip install --no-deps silero-vad safetensors``.
"""

import argparse
import importlib.util
import struct
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from scipy.io import wavfile
from scipy.signal import resample_poly

from cfund import nn

RATE, CHUNK, CONTEXT = 16_000, 512, 64  # Each chunk comes with the samples just before it.
BINS = 129
CHUNKS_A_CALL = 256
SHORTEST_PAUSE = 0.1  # In seconds. A shorter one falls inside a word.


class Silero(nn.Module):
    """A spectrum, four convolutions and an LSTM, with one step for each chunk."""

    def __init__(self) -> None:
        self.stft_conv = nn.Conv1d(1, 2 * BINS, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(BINS, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
        self.lstm = nn.LSTM(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)
        self.relu, self.sigmoid = nn.ReLU(), nn.Sigmoid()

    def forward(self, windows: np.ndarray, state: object = None) -> tuple[np.ndarray, object]:
        """The chance of speech in consecutive windows of (chunks, CONTEXT + CHUNK), and a state."""
        mirrored = np.concatenate([windows, windows[:, -2 : -2 - CONTEXT : -1]], axis=1)
        squares = np.square(self.stft_conv(mirrored[:, None]))
        x, relu = np.sqrt(squares[:, :BINS] + squares[:, BINS:]), self.relu
        x = nn.chain(x, self.conv1, relu, self.conv2, relu, self.conv3, relu, self.conv4, relu)
        h, state = self.lstm(x[..., 0], state)
        return nn.chain(h[..., None], relu, self.final_conv, self.sigmoid).ravel(), state


def package_file(name: str) -> Path:
    """A data file of silero-vad, found without importing it, which would import PyTorch."""
    package = importlib.util.find_spec("silero_vad")
    if package is None:
        raise SystemExit("This needs the weights: pip install --no-deps silero-vad")
    return Path(package.origin).parent / "data" / name


def pretrained() -> Silero:
    model, weights = Silero(), load_file(package_file("silero_vad_16k.safetensors"))
    for name in [name for name in weights if name.startswith("lstm_cell.")]:
        weights[name.replace("lstm_cell", "lstm") + "_l0"] = weights.pop(name)
    model.load_state_dict(weights)
    return model


def read_audio(path: Path) -> np.ndarray:
    """One channel at 16 kHz, from -1 to 1."""
    rate, samples = wavfile.read(path)
    if samples.dtype.kind != "f":
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    samples = samples if samples.ndim == 1 else samples.mean(axis=1)
    return resample_poly(samples, RATE, rate).astype(np.float32)


def speech_chances(model: Silero, audio: np.ndarray) -> np.ndarray:
    padded = np.pad(audio, (CONTEXT, -len(audio) % CHUNK if len(audio) else CHUNK))
    windows, chances, state = sliding_window_view(padded, CONTEXT + CHUNK)[::CHUNK], [], None
    for start in range(0, len(windows), CHUNKS_A_CALL):  # Live audio would pass one at a time.
        chance, state = model(windows[start : start + CHUNKS_A_CALL], state)
        chances.append(chance)
    return np.concatenate(chances)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav", type=Path)
    parser.add_argument("--threshold", type=float, default=0.5)
    options = parser.parse_args()
    try:
        audio = read_audio(options.wav)
    except (OSError, ValueError, struct.error) as error:
        parser.error(f"cannot read {options.wav}: {error}")

    speech = speech_chances(pretrained(), audio) > options.threshold
    edges = np.flatnonzero(np.diff(speech, prepend=False, append=False)) * CHUNK / RATE
    bridged = 1 + 2 * np.flatnonzero(np.diff(edges)[1::2] < SHORTEST_PAUSE)
    spans = np.delete(edges, [*bridged, *bridged + 1]).reshape(-1, 2).clip(0, len(audio) / RATE)
    for start, end in spans:
        print(f"speech from {start:.2f} s to {end:.2f} s")
    print(f"{np.diff(spans).sum():.1f} s of {len(audio) / RATE:.1f} s is speech")


if __name__ == "__main__":
    main()
