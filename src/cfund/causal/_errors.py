"""The reasons why a causal question may have no answer. Each is a ValueError."""


class NotIdentifiableError(ValueError):
    """No amount of data on the measured variables determines the effect."""


class NoAdjustmentSetError(ValueError):
    """No adjustment removes the confounding, though another formula identifies the effect."""


class PositivityError(ValueError):
    """Part of the target population has no comparable rows under one of the treatments."""
