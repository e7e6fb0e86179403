"""The recurrent examples do what they say."""

import importlib.util
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.io import wavfile

from examples import characters, long_lag, silero
from tests.nn.model_support import widened


def output_of(example, arguments, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", *map(str, arguments)])
    example.main()
    return capsys.readouterr().out


def test_only_the_gru_learns_the_long_lag(tmp_path, monkeypatch, capsys):
    text = output_of(long_lag, ["--plot", tmp_path / "flow.png"], monkeypatch, capsys)
    plt.close("all")
    mean, elman, gru = map(float, re.findall(r"squared error ([\d.]+)", text))
    assert elman > 0.8 * mean
    assert gru < 0.1 * mean
    assert (tmp_path / "flow.png").stat().st_size > 0


def test_the_character_model_beats_character_pairs(tmp_path, monkeypatch, capsys):
    words = np.random.default_rng(0).choice(["banana", "bandana", "cabaña", "canal"], 6000)
    (tmp_path / "text").write_text(" ".join(words), "utf-8")
    arguments = [tmp_path / "text", "--hidden", 32, "--epochs", 6]
    text = output_of(characters, arguments, monkeypatch, capsys)
    ours, pairs = map(float, re.findall(r"\d+\.\d+", text))
    assert ours < 0.7 * pairs
    assert "cabaña" in text


def vowels(rate):
    """A second of silence, and then harmonics of a gliding pitch under two formants."""
    t = np.arange(2 * rate) / rate
    pitch = 120 + 25 * np.sin(5 * t)
    phase, harmonics = 2 * np.pi * np.cumsum(pitch) / rate, np.arange(1, 25)[:, None]
    formants = 500 + 200 * np.sin(9 * t), 1500 + 500 * np.cos(7 * t)
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in formants)
    sound = (gains * np.sin(harmonics * phase)).sum(axis=0) * (0.6 + 0.4 * np.sin(25 * t)) / 8
    return np.concatenate([np.zeros(rate), sound]).astype(np.float32)


def test_silero_matches_the_same_weights_in_pytorch():
    torch = pytest.importorskip("torch")
    has_weights = importlib.util.find_spec("silero_vad")
    model, audio = silero.pretrained() if has_weights else silero.Silero(), vowels(silero.RATE)
    weights = {name: torch.tensor(array).double() for name, array in model.state_dict().items()}
    functions, expected = torch.nn.functional, []
    cell = torch.nn.LSTMCell(128, 128).double().requires_grad_(False)
    cell.load_state_dict({name: weights[f"lstm.{name}_l0"] for name in cell.state_dict()})

    def conv(name, x, **options):
        return functions.conv1d(
            x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), **options
        )

    padded, state = functions.pad(torch.tensor(audio).double(), (64, -len(audio) % 512)), None
    for window in padded.unfold(0, 576, 512):
        x = conv("stft_conv", functions.pad(window[None], (0, 64), "reflect"), stride=128)
        x = torch.hypot(x[:129], x[129:])
        for i, stride in enumerate([1, 2, 2, 1], 1):
            x = conv(f"conv{i}", x, stride=stride, padding=1).relu()
        state = cell(x[:, 0], state)
        expected.append(conv("final_conv", state[0].relu()[:, None]).sigmoid().item())
    # In float32 the mere order of a sum moves these chances by up to 1e-4.
    chances = silero.speech_chances(widened(model), audio.astype(float))
    np.testing.assert_allclose(chances, expected, 0, 1e-11)


@pytest.mark.skipif(not importlib.util.find_spec("silero_vad"), reason="no silero-vad")
def test_silero_finds_the_voice_in_a_stereo_file(tmp_path, monkeypatch, capsys):
    samples = np.round(vowels(44_100) * 32767).astype(np.int16)
    wavfile.write(tmp_path / "voice.wav", 44_100, np.stack([samples, samples], axis=1))
    text = output_of(silero, [tmp_path / "voice.wav"], monkeypatch, capsys)
    assert 1 <= float(re.match(r"speech from ([\d.]+)", text)[1]) + 0.032 < 1.5


def test_silero_bridges_short_pauses(tmp_path, monkeypatch, capsys):
    chances = np.repeat([0, 1, 0, 1, 0, 1], [10, 10, 2, 8, 10, 10])
    monkeypatch.setattr(silero, "pretrained", lambda: None)
    monkeypatch.setattr(silero, "speech_chances", lambda *_: chances)
    wavfile.write(tmp_path / "voice.wav", silero.RATE, np.zeros(25_440, np.int16))
    text = output_of(silero, [tmp_path / "voice.wav"], monkeypatch, capsys)
    assert re.findall(r"from (\S+) s to (\S+)", text) == [("0.32", "0.96"), ("1.28", "1.59")]


def test_silero_names_a_file_whose_header_is_cut_short(tmp_path, monkeypatch, capsys):
    wavfile.write(path := tmp_path / "cut.wav", silero.RATE, np.zeros(9, np.int16))
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(SystemExit):
        output_of(silero, [path], monkeypatch, capsys)
    assert "cannot read" in capsys.readouterr().err
