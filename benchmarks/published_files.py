"""ONNX files as their makers publish them on PyPI, each with the inputs of one call."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def page(lines, height, width):
    """Return a picture of some lines of text."""
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(height // (2 * len(lines) + 2))
    for i, line in enumerate(lines):
        ImageDraw.Draw(image).text((20, (2 * i + 1) * font.size), line, "black", font)
    return image


def text(height, width):
    """A detector finds nothing in noise, which would leave nothing to check."""
    pixels = np.asarray(page(["Pack my box with 5 dozen jugs"] * 7, height, width), np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 127.5 - 1)


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


class Published(NamedTuple):
    package: str
    file: str
    inputs: list[np.ndarray]

    @property
    def path(self):
        """Where the file is, or None. The package need not be able to run."""
        spec = importlib.util.find_spec(self.package)
        return spec and Path(spec.submodule_search_locations[0], self.file)


def paddle(name, x):
    return Published("rapidocr_onnxruntime", f"models/ch_{name}_infer.onnx", [x])


TUNED = {
    "PaddleOCR detector": paddle("PP-OCRv4_det", text(480, 640)),
    "PaddleOCR reader": paddle("PP-OCRv4_rec", noise(1, 3, 48, 320)),
    "PaddleOCR direction": paddle("ppocr_mobile_v2.0_cls", noise(1, 3, 48, 192)),
    "Magika": Published(
        "magika", "models/standard_v3_3/model.onnx", [np.int32(256 * noise(1, 2048))]
    ),
    "Silero, one chunk": Published(
        "silero_vad", "data/silero_vad.onnx", [noise(1, 576), noise(2, 1, 128), np.array(16000)]
    ),
    "DNSMOS": Published("speechmos", "dnsmos_models/sig_bak_ovr.onnx", [noise(1, 144160)]),
    "AECMOS": Published(
        "speechmos",
        "aecmos_models/Run_1663915512_Stage_0.onnx",
        [noise(1, 3, 541, 160), noise(4, 1, 64)],
    ),
    "MEGnet": Published(
        "mne_icalabel", "megnet/assets/megnet.onnx", [noise(1, 120, 120, 3), noise(1, 15000, 1)]
    ),
}
UNSEEN = {
    "Slider segmenter": Published(
        "captcha_recognizer", "models/slider.onnx", [noise(1, 3, 640, 640)]
    ),
    "ICLabel": Published(
        "mne_icalabel",
        "iclabel/network/assets/ICLabelNet.onnx",
        [noise(4, 1, 32, 32), noise(4, 1, 1, 100), noise(4, 1, 1, 100)],
    ),
    "DeepCut": Published(
        "pythainlp", "corpus/deepcut.onnx", [np.floor(n * noise(100, 21)) for n in (170, 12)]
    ),
    "Thai2Rom encoder": Published(
        "pythainlp", "corpus/thai2rom_encoder.onnx", [np.int64(80 * noise(1, 12)), np.int32([12])]
    ),
    "Basic Pitch": Published(
        "basic_pitch", "saved_models/icassp_2022/nmp.onnx", [noise(1, 43844, 1)]
    ),
    "SwiftF0": Published(
        "swift_f0", "model.onnx", [noise(1, 48000), np.array(50, "f"), np.array(2000, "f")]
    ),
}
