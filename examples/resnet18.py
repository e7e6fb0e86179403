"""Classify a photo with ResNet-18, from its published weights and without PyTorch.

    pip install huggingface_hub pillow scikit-learn
    python examples/resnet18.py [photo.jpg]

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou; Apache 2.0), 47 MB, fetched
from Hugging Face on the first run. Attribute names follow the checkpoint's keys, so it loads as
it is.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from cfund import nn

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIZE, CROP_SHARE = 224, 0.95  # As in the checkpoint's config.json.


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.downsample = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)) + self.downsample(x))


def resnet18(classes=1000):
    def stage(inputs, outputs, stride):
        return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs))

    return nn.Sequential(
        conv1=nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
        layer1=stage(64, 64, 1),
        layer2=stage(64, 128, 2),
        layer3=stage(128, 256, 2),
        layer4=stage(256, 512, 2),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, classes),
    )


def read_photo(path):
    """Return the middle of a photo as a batch of one, (1, 3, 224, 224), scaled as in training."""
    from PIL import Image, ImageOps

    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(
        upright, (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP_SHARE) / 2
    )
    pixels = (np.asarray(square, np.float32) / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[None]


def sample_photo():
    import sklearn.datasets

    return Path(sklearn.datasets.__file__).parent / "images" / "china.jpg"


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, help="by default, one of scikit-learn's")
    photo = parser.parse_args().photo or sample_photo()
    x = read_photo(photo)

    model = nn.compile(resnet18())
    nn.load(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    # That repository does not name the ImageNet classes; this one does, in the same order.
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(config.read_text(encoding="utf-8"))["id2label"]

    for _ in range(2):  # The first calls pack the weights, and make the plan.
        model(x)
    start = time.perf_counter()
    probabilities = nn.Softmax(1)(model(x))[0]
    print(f"{photo.name}, in {(time.perf_counter() - start) * 1e3:.1f} ms:")
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:7.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
