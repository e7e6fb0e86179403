"""Neural networks on NumPy arrays: layers, models, losses and training."""

from typing import TYPE_CHECKING

from cfund._errors import NonFiniteError
from cfund._lazy import on_first_use
from cfund.nn._combining import add, concat, stack
from cfund.nn._layers.activations import (
    ELU,
    GELU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from cfund.nn._layers.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from cfund.nn._layers.dropout import Dropout, Dropout1d, Dropout2d, Dropout3d
from cfund.nn._layers.linear import Embedding, Linear
from cfund.nn._layers.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, LayerNorm
from cfund.nn._layers.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalAvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from cfund.nn._layers.recurrent import GRU, LSTM, RNN
from cfund.nn._layers.resampling import Upsample
from cfund.nn._layers.sequential import Sequential, chain
from cfund.nn._layers.shapes import Flatten, Identity, Transpose, Unflatten
from cfund.nn._module import Module

# What building and running a model can do without is imported on first use.
if TYPE_CHECKING:
    from cfund.nn import functional, utils
    from cfund.nn._differentiate import value_and_grad
    from cfund.nn._inspect.gradcheck import gradcheck
    from cfund.nn._inspect.gradient_flow import GradientFlow, gradient_flow
    from cfund.nn._inspect.summary import summary
    from cfund.nn._io.checkpoints import load, save
    from cfund.nn._layers.cells import GRUCell, LSTMCell, RNNCell
    from cfund.nn._layers.gates import GLU, Mish, PReLU
    from cfund.nn._layers.padding import (
        CircularPad1d,
        CircularPad2d,
        CircularPad3d,
        ConstantPad1d,
        ConstantPad2d,
        ConstantPad3d,
        PixelShuffle,
        PixelUnshuffle,
        ReflectionPad1d,
        ReflectionPad2d,
        ReflectionPad3d,
        ReplicationPad1d,
        ReplicationPad2d,
        ReplicationPad3d,
        ZeroPad1d,
        ZeroPad2d,
        ZeroPad3d,
    )
    from cfund.nn._layers.record_norms import (
        GroupNorm,
        InstanceNorm1d,
        InstanceNorm2d,
        InstanceNorm3d,
        RMSNorm,
    )
    from cfund.nn._losses import (
        binary_cross_entropy,
        binary_cross_entropy_with_logits,
        cross_entropy,
        mse_loss,
    )
    from cfund.nn._paired_losses import ctc_loss, gaussian_nll_loss, huber_loss, l1_loss, nll_loss
    from cfund.nn._sequence_models import SequenceLogProb, generate, sequence_log_prob
    from cfund.nn._stream import Stream
    from cfund.nn._train.fit import fit
    from cfund.nn._train.gradients import clip_grad_norm
    from cfund.nn._train.history import History
    from cfund.nn._train.metrics import accuracy, averaged, binary_accuracy, mean_absolute_error
    from cfund.nn._train.optimizers import SGD, Adam, AdamW, Optimizer
    from cfund.nn._train.predict import evaluate, predict
    from cfund.nn._train.schedules import CosineSchedule, LinearSchedule, StepSchedule
    from cfund.nn.utils import weight_norm
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "_layers.gates": ["GLU", "Mish", "PReLU"],
            "_layers.padding": [
                "CircularPad1d",
                "CircularPad2d",
                "CircularPad3d",
                "ConstantPad1d",
                "ConstantPad2d",
                "ConstantPad3d",
                "PixelShuffle",
                "PixelUnshuffle",
                "ReflectionPad1d",
                "ReflectionPad2d",
                "ReflectionPad3d",
                "ReplicationPad1d",
                "ReplicationPad2d",
                "ReplicationPad3d",
                "ZeroPad1d",
                "ZeroPad2d",
                "ZeroPad3d",
            ],
            "_layers.record_norms": [
                "GroupNorm",
                "InstanceNorm1d",
                "InstanceNorm2d",
                "InstanceNorm3d",
                "RMSNorm",
            ],
            "_layers.cells": ["GRUCell", "LSTMCell", "RNNCell"],
            "_differentiate": ["value_and_grad"],
            "_paired_losses": [
                "ctc_loss",
                "gaussian_nll_loss",
                "huber_loss",
                "l1_loss",
                "nll_loss",
            ],
            "utils": ["utils", "weight_norm"],
            "functional": [],
            "_io.checkpoints": ["load", "save"],
            "_train.fit": ["fit"],
            "_inspect.gradcheck": ["gradcheck"],
            "_inspect.gradient_flow": ["GradientFlow", "gradient_flow"],
            "_train.gradients": ["clip_grad_norm"],
            "_train.history": ["History"],
            "_losses": [
                "binary_cross_entropy",
                "binary_cross_entropy_with_logits",
                "cross_entropy",
                "mse_loss",
            ],
            "_train.metrics": ["accuracy", "averaged", "binary_accuracy", "mean_absolute_error"],
            "_train.optimizers": ["SGD", "Adam", "AdamW", "Optimizer"],
            "_train.predict": ["evaluate", "predict"],
            "_train.schedules": ["CosineSchedule", "LinearSchedule", "StepSchedule"],
            "_sequence_models": ["SequenceLogProb", "generate", "sequence_log_prob"],
            "_stream": ["Stream"],
            "_inspect.summary": ["summary"],
        },
    )

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineSchedule",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalAvgPool3d",
    "GradientFlow",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "History",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearSchedule",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "Module",
    "NonFiniteError",
    "Optimizer",
    "PReLU",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "SequenceLogProb",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "StepSchedule",
    "Stream",
    "Tanh",
    "Transpose",
    "Unflatten",
    "Upsample",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "accuracy",
    "add",
    "averaged",
    "binary_accuracy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "chain",
    "clip_grad_norm",
    "concat",
    "cross_entropy",
    "ctc_loss",
    "evaluate",
    "fit",
    "functional",
    "gaussian_nll_loss",
    "generate",
    "gradcheck",
    "gradient_flow",
    "huber_loss",
    "l1_loss",
    "load",
    "mean_absolute_error",
    "mse_loss",
    "nll_loss",
    "predict",
    "save",
    "sequence_log_prob",
    "stack",
    "summary",
    "utils",
    "value_and_grad",
    "weight_norm",
]
