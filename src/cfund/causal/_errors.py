"""The reasons why a causal question may have no answer. Each is a ValueError."""


class NotIdentifiableError(ValueError):
    """No amount of data on the measured variables determines the effect."""


class NoAdjustmentSetError(ValueError):
    """No adjustment removes the confounding, though another formula identifies the effect."""


class PositivityError(ValueError):
    """Part of the target population has no comparable rows under one of the treatments."""


class WeakInstrumentError(ValueError):
    """An instrument moves the treatment too little to tell its effect."""
