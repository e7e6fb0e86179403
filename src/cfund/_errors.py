"""An error that operations and optimizers both raise."""


class NonFiniteError(FloatingPointError, ValueError):
    """A loss, a gradient, a statistic or a new weight is not finite. The model is as it was."""
