from tests.compile.conftest import (  # noqa: F401
    _refined_at_the_second_call,
    _small_values_are_recomputed_too,
)
