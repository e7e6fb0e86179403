"""Layer shapes of models that people run on a CPU."""

from typing import NamedTuple


class Layer(NamedTuple):
    x: tuple[int, ...]
    w: tuple[int, ...]
    padding: int | tuple[int, ...] = 0
    stride: int | tuple[int, ...] = 1
    dilation: int = 1
    groups: int = 1
    dtype: str = "float32"
    train: bool = True

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}


TUNED = {
    "lenet": Layer((64, 6, 14, 14), (16, 6, 5, 5)),
    "mnist_first": Layer((64, 1, 28, 28), (32, 1, 3, 3)),
    "cifar_32": Layer((32, 32, 32, 32), (64, 32, 3, 3), 1),
    "resnet_stem": Layer((4, 3, 224, 224), (64, 3, 7, 7), 3, stride=2),
    "resnet_56": Layer((8, 64, 56, 56), (64, 64, 3, 3), 1),
    "resnet_14": Layer((16, 256, 14, 14), (256, 256, 3, 3), 1),
    "resnet_down": Layer((8, 64, 56, 56), (128, 64, 3, 3), 1, stride=2),
    "pointwise": Layer((8, 144, 28, 28), (32, 144, 1, 1)),
    "depthwise_3": Layer((8, 144, 28, 28), (144, 1, 3, 3), 1, groups=144),
    "depthwise_7": Layer((8, 96, 28, 28), (96, 1, 7, 7), 3, groups=96),
    "one_image": Layer((1, 16, 32, 32), (16, 16, 3, 3), 1),
    "ecg_1d": Layer((16, 32, 1024), (32, 32, 16), 8),
    "tcn_1d": Layer((16, 64, 512), (64, 64, 3), 8, dilation=8),
    "audio_block": Layer((1, 16, 128), (16, 16, 3), dilation=32, train=False),
    "unet_3d": Layer((1, 32, 32, 32, 32), (32, 32, 3, 3, 3), 1),
    "cifar_double": Layer((16, 32, 32, 32), (32, 32, 3, 3), 1, dtype="float64"),
}
