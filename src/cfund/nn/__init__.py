"""Neural networks on NumPy arrays: layers, models, losses and training."""

from typing import TYPE_CHECKING

from cfund._lazy import on_first_use
from cfund.nn._box import concat, stack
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
from cfund.nn._residual import add

# What building and running a model can do without is imported on first use.
if TYPE_CHECKING:
    from cfund.nn._inspect.gradcheck import gradcheck
    from cfund.nn._inspect.gradient_flow import GradientFlow, gradient_flow
    from cfund.nn._inspect.summary import summary
    from cfund.nn._io.checkpoints import load, save
    from cfund.nn._losses import (
        binary_cross_entropy,
        binary_cross_entropy_with_logits,
        cross_entropy,
        mse_loss,
    )
    from cfund.nn._sequence_models import SequenceLogProb, generate, sequence_log_prob
    from cfund.nn._stream import Stream
    from cfund.nn._train.fit import fit
    from cfund.nn._train.gradients import NonFiniteError, clip_grad_norm
    from cfund.nn._train.history import History
    from cfund.nn._train.metrics import accuracy, averaged, binary_accuracy, mean_absolute_error
    from cfund.nn._train.optimizers import SGD, Adam, AdamW, Optimizer
    from cfund.nn._train.predict import evaluate, predict
    from cfund.nn._train.schedules import CosineSchedule, LinearSchedule, StepSchedule
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "_io.checkpoints": ["load", "save"],
            "_train.fit": ["fit"],
            "_inspect.gradcheck": ["gradcheck"],
            "_inspect.gradient_flow": ["GradientFlow", "gradient_flow"],
            "_train.gradients": ["NonFiniteError", "clip_grad_norm"],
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
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalAvgPool3d",
    "GradientFlow",
    "Hardsigmoid",
    "Hardswish",
    "History",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearSchedule",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "NonFiniteError",
    "Optimizer",
    "ReLU",
    "ReLU6",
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
    "evaluate",
    "fit",
    "generate",
    "gradcheck",
    "gradient_flow",
    "load",
    "mean_absolute_error",
    "mse_loss",
    "predict",
    "save",
    "sequence_log_prob",
    "stack",
    "summary",
]
