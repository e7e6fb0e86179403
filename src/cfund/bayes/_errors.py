"""The reasons why a question has no answer."""


class ImpossibleEvidenceError(ValueError):
    """What was observed has probability zero, so there is no posterior."""


class QueryTooLargeError(MemoryError, ValueError):
    """An exact answer needs more memory than `Network.max_memory` allows."""


class DefinitionError(ValueError):
    """A fault in one variable of a network, or in one `row` of its table."""

    def __init__(self, message: str, variable: str = "", row: int | None = None) -> None:
        super().__init__(message)
        self.variable, self.row = variable, row


class LineError(ValueError):
    """A fault at one line of a network file."""

    def __init__(self, line: int, message: object) -> None:
        super().__init__(f"line {line}: {message}")
