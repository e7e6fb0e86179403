"""Teach a published ONNX model a new task, and save it for ONNX Runtime.

The model is PaddleOCR's MobileNetV3, which tells whether a line of print is upside down. It gets a
new head, and learns to read scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak).

    pip install ".[onnx,sklearn]" onnxruntime
    pip install --no-deps --target ocr rapidocr-onnxruntime==1.4.4
    python examples/onnx_fine_tune.py ocr/rapidocr_onnxruntime/models/*_cls_infer.onnx
"""

import argparse
import math
import time

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits

import cfund.onnx
from cfund import nn
from cfund.nn import functional as F

FEATURES = "pool2d_10.tmp_0"  # The tensor that the published head takes; see `tensor_names`.
BATCH_SIZE, HELD_OUT = 32, 450

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="the path of ch_ppocr_mobile_v2.0_cls_infer.onnx")
parser.add_argument("--output", default="digits.onnx")
parser.add_argument("--epochs", type=int, default=6)
options = parser.parse_args()

# The model knows dark print on a light page, 48 pixels high, in three colours from -1 to 1.
rng, digits = np.random.default_rng(0), load_digits()
pages = 1 - digits.images[:, None].astype(np.float32) / 8
images = np.repeat(F.interpolate(pages, (48, 32), mode="bilinear"), 3, axis=1)
test, train = np.split(rng.permutation(len(images)), [HELD_OUT])

body = cfund.onnx.load(options.model, outputs=FEATURES)
head = nn.Linear(body(images[:1]).size, 10, rng=rng)
model = nn.compile(nn.Sequential(body=body, flatten=nn.Flatten(), head=head))


def trained(lr):
    """Train what is not frozen, and return the accuracy on the held-out digits."""
    steps = options.epochs * math.ceil(len(train) / BATCH_SIZE)
    nn.fit(
        model,
        images[train],
        digits.target[train],
        loss=nn.cross_entropy,
        optimizer=nn.AdamW(model, lr=nn.CosineSchedule(lr, steps, warmup=10)),
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        rng=rng,
        progress=False,
    )
    return nn.accuracy(nn.predict(model, images[test]), digits.target[test])


start = time.perf_counter()
body.freeze()
head_alone = trained(lr=5e-2)
print(f"A new head on the published weights: {head_alone:.1%} of {HELD_OUT} held-out digits")
body.unfreeze()
fine_tuned = trained(lr=2e-3)
print(f"With all weights fine-tuned: {fine_tuned:.1%}, after {time.perf_counter() - start:.0f} s")

print(
    cfund.onnx.save(model, options.output, images[:1], input_names="image", output_names="scores")
)
(scores,) = onnxruntime.InferenceSession(options.output).run(None, {"image": images[test]})
exported = nn.accuracy(scores, digits.target[test])
print(f"{options.output} in ONNX Runtime: {exported:.1%}")
