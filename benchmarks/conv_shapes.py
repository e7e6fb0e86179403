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

# Drawn after the kernels and the cost model were settled.
UNSEEN = {
    "vgg_28": Layer((4, 256, 28, 28), (512, 256, 3, 3), 1),
    "unet_odd": Layer((2, 64, 101, 101), (64, 64, 3, 3)),
    "hrnet_18": Layer((8, 18, 64, 48), (18, 18, 3, 3), 1),
    "densenet": Layer((16, 128, 14, 14), (32, 128, 3, 3), 1),
    "loftr_196": Layer((1, 196, 60, 80), (196, 196, 3, 3), 1),
    "deeplab_dilated": Layer((2, 256, 33, 33), (256, 256, 3, 3), 4, dilation=4),
    "alexnet_5": Layer((8, 64, 27, 27), (192, 64, 5, 5), 2),
    "inception_1x7": Layer((8, 160, 17, 17), (160, 160, 1, 7), (0, 3)),
    "yolo_down": Layer((2, 32, 160, 160), (64, 32, 3, 3), 1, stride=2),
    "inception_first": Layer((4, 3, 299, 299), (32, 3, 3, 3), stride=2),
    "srcnn_last": Layer((4, 32, 85, 85), (1, 32, 5, 5), 2),
    "bottleneck_1x1": Layer((8, 128, 28, 28), (512, 128, 1, 1)),
    "regnet_grouped": Layer((8, 216, 28, 28), (216, 24, 3, 3), 1, groups=9),
    "efficientnet_depthwise": Layer((8, 240, 33, 33), (240, 1, 5, 5), 2, groups=240),
    "mobilenet_depthwise_down": Layer((8, 72, 56, 56), (72, 1, 3, 3), 1, stride=2, groups=72),
    "eeg_25": Layer((32, 25, 1, 372), (50, 25, 1, 10)),
    "spectrogram_129": Layer((16, 129, 200), (128, 129, 3), 1),
    "hifigan_dilated": Layer((1, 128, 2048), (128, 128, 7), 9, dilation=3),
    "vnet_5": Layer((1, 16, 24, 40, 40), (16, 16, 5, 5, 5), 2),
    "fcn_double": Layer((16, 128, 96), (256, 128, 5), 2, dtype="float64"),
}
