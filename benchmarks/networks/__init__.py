"""Whole models, each written once in the words that PyTorch and cfund share.

A builder takes a `Library`, and returns a model that takes one array and gives one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.networks import detectors, images, pixels, sequences, unseen


class Network(NamedTuple):
    build: Callable[[Any], Any]
    inference: tuple[int, ...]  # The input's shape.
    training: tuple[int, ...] | None


PHOTO, THUMBNAILS = (1, 3, 224, 224), (8, 3, 96, 96)

TUNED = {
    "ResNet-18": Network(images.resnet18, PHOTO, THUMBNAILS),
    "ResNet-50": Network(images.resnet50, PHOTO, None),
    "ResNet-20": Network(images.resnet20, (1, 3, 32, 32), (32, 3, 32, 32)),
    "MobileNetV2": Network(images.mobilenet_v2, PHOTO, THUMBNAILS),
    "EfficientNet-B0": Network(images.efficientnet_b0, PHOTO, THUMBNAILS),
    "ShuffleNetV2": Network(images.shufflenet_v2, PHOTO, THUMBNAILS),
    "ConvNeXt-Atto": Network(images.convnext_atto, PHOTO, THUMBNAILS),
    "DenseNet-40": Network(images.densenet40, (1, 3, 32, 32), (16, 3, 32, 32)),
    "CSP detector": Network(detectors.csp_detector, (1, 3, 320, 320), (4, 3, 128, 128)),
    "U-Net": Network(pixels.unet, (1, 1, 256, 256), (4, 1, 96, 96)),
    "Style transfer": Network(pixels.style_transfer, (1, 3, 192, 192), (2, 3, 96, 96)),
    "Digits CNN": Network(images.digits, (1, 1, 28, 28), (64, 1, 28, 28)),
    "Keyword spotter": Network(sequences.keyword_spotter, (1, 1, 49, 10), (64, 1, 49, 10)),
    "Text reader": Network(sequences.text_reader, (1, 1, 32, 160), (16, 1, 32, 100)),
    "WaveNet": Network(sequences.wavenet, (1, 1, 4096), (8, 1, 4096)),
    "QuartzNet": Network(sequences.quartznet, (1, 64, 400), (8, 64, 200)),
    "Activity TCN": Network(sequences.activity_tcn, (1, 9, 128), (64, 9, 128)),
    "LSTM forecaster": Network(sequences.forecaster, (1, 168, 6), (64, 168, 6)),
    "GRU denoiser": Network(sequences.denoiser, (1, 100, 161), (16, 100, 161)),
    "Layer-norm LSTM": Network(sequences.layer_norm_lstm, (1, 50, 32), (32, 50, 32)),
    "MLP": Network(sequences.mlp, (1, 16), (32, 16)),
    "Tiny YOLO": Network(detectors.tiny_yolo, (1, 3, 320, 320), (4, 3, 160, 160)),
    "Face detector": Network(detectors.face_detector, (1, 3, 128, 128), (16, 3, 128, 128)),
    "GhostNet": Network(images.ghostnet, PHOTO, THUMBNAILS),
    "Deblurrer": Network(pixels.deblurrer, (1, 3, 128, 128), (4, 3, 64, 64)),
    "Speaker embedder": Network(sequences.speaker_embedder, (1, 80, 300), (8, 80, 200)),
    "InceptionTime": Network(sequences.inception_time, (1, 6, 256), (16, 6, 256)),
    "Waveform denoiser": Network(sequences.waveform_denoiser, (1, 1, 16384), (4, 1, 16384)),
    "Recurrent highway": Network(sequences.recurrent_highway, (1, 40, 24), (32, 40, 24)),
    "CenterNet": Network(detectors.centernet, (1, 3, 256, 256), (4, 3, 128, 128)),
    "SqueezeNet": Network(images.squeezenet, PHOTO, THUMBNAILS),
    "Road segmenter": Network(pixels.road_segmenter, (1, 3, 192, 384), (4, 3, 96, 192)),
    "Super-resolver": Network(pixels.super_resolver, (1, 3, 90, 160), (8, 3, 48, 48)),
    "PoolFormer": Network(images.poolformer, PHOTO, THUMBNAILS),
    "Raw audio classifier": Network(sequences.raw_audio, (1, 1, 32000), (16, 1, 16000)),
    "ECG classifier": Network(sequences.ecg_classifier, (1, 12, 2500), (16, 12, 1000)),
    "ConvGRU nowcaster": Network(sequences.nowcaster, (1, 10, 1, 64, 64), (4, 6, 1, 48, 48)),
}

UNSEEN = {
    "SSDLite": Network(unseen.ssd_lite, (1, 3, 320, 320), (4, 3, 160, 160)),
    "VoVNet": Network(unseen.vovnet, PHOTO, THUMBNAILS),
    "Pose estimator": Network(unseen.pose_estimator, (1, 3, 256, 192), (4, 3, 128, 96)),
    "ConvMixer": Network(unseen.convmixer, (1, 3, 32, 32), (16, 3, 32, 32)),
    "Sound tagger": Network(unseen.sound_tagger, (1, 1, 500, 64), (4, 1, 200, 64)),
    "Vocoder": Network(unseen.vocoder, (1, 80, 120), (4, 80, 40)),
    "Sleep stager": Network(unseen.sleep_stager, (1, 2, 3000), (32, 2, 3000)),
    "Minimal gated unit": Network(unseen.minimal_gated_unit, (1, 60, 20), (32, 60, 20)),
}
