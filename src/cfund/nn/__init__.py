"""Neural networks on NumPy arrays: layers, models, losses and training."""

from cfund.nn._box import concat, stack
from cfund.nn._checkpoints import load, save
from cfund.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from cfund.nn._fit import fit
from cfund.nn._gradcheck import gradcheck
from cfund.nn._gradients import NonFiniteError, clip_grad_norm
from cfund.nn._history import History
from cfund.nn._linear import Embedding, Linear
from cfund.nn._losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    mse_loss,
)
from cfund.nn._metrics import accuracy, binary_accuracy, mean_absolute_error
from cfund.nn._module import Module
from cfund.nn._optimizers import SGD, Adam, AdamW, Optimizer
from cfund.nn._predict import evaluate, predict
from cfund.nn._schedules import CosineSchedule, LinearSchedule, StepSchedule
from cfund.nn._sequential import Sequential, chain
from cfund.nn._shapes import Flatten, Identity, Transpose, Unflatten
from cfund.nn._stream import Stream

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineSchedule",
    "Embedding",
    "Flatten",
    "History",
    "Identity",
    "Linear",
    "LinearSchedule",
    "Module",
    "NonFiniteError",
    "Optimizer",
    "Sequential",
    "StepSchedule",
    "Stream",
    "Transpose",
    "Unflatten",
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "chain",
    "clip_grad_norm",
    "concat",
    "cross_entropy",
    "evaluate",
    "fit",
    "gradcheck",
    "load",
    "mean_absolute_error",
    "mse_loss",
    "predict",
    "save",
    "stack",
]
