"""Tables and columns of any library, as NumPy numbers or as category codes with their labels.

None, NaN, NaT and each library's null all count as missing. Text is left as it is, for
`cfund._labels` to interpret.
"""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from cfund._categories import (
    Categories,
    code_integers,
    code_objects,
    code_series,
    code_sortable,
    is_missing,
)
from cfund._checks import Array, as_array, listing

_SEQUENCES = (list, tuple, range)
# Types that NumPy lacks, or whose cells may be anything.
_OBJECT_TYPES = (nw.Object, nw.Decimal, nw.Int128, nw.UInt128, nw.List, nw.Array, nw.Struct)


class Column:
    """A list, a one-dimensional array, or a pandas, Polars or PyArrow column.

    `name` is what errors call it, such as ``"column 'age'"`` or ``"weights"``.
    """

    def __init__(self, values: Any, name: str) -> None:
        self.name = name
        if isinstance(values, Mapping):
            raise TypeError(f'{name} must be a list, got a mapping; pandas has to_dict("list")')
        pandas = nw.dependencies.get_pandas()
        self.index: Any = values.index if pandas and isinstance(values, pandas.Series) else None
        if not isinstance(values, (np.ndarray, *_SEQUENCES)):
            if pandas and isinstance(values, pandas.Categorical):
                values = pandas.Series(values)  # As an array, it would lose its categories.
            values = nw.from_native(values, series_only=True, pass_through=True)
        self.is_pandas = isinstance(values, nw.Series) and values.implementation.is_pandas_like()
        if isinstance(values, nw.Series):
            values = values.to_list() if values.dtype in _OBJECT_TYPES else values
        elif not isinstance(values, _SEQUENCES):  # NumPy would turn ["a", nan] into text.
            values = as_array(values, name, kinds="biufmMOSUT")
            if values.ndim != 1:
                raise ValueError(f"{name} must be one-dimensional, got shape {values.shape}")
            values = values.tolist() if values.dtype.kind in "OT" else values
        self._values: Array | nw.Series[Any] | Sequence[Any] = values
        self._categories: Categories | None = None

    def __len__(self) -> int:
        return len(self._values)

    @property
    def is_numeric(self) -> bool:
        """Whether the cells are numbers, rather than text, booleans, dates or categories."""
        if isinstance(self._values, nw.Series):
            return self._values.dtype.is_numeric()
        if isinstance(self._values, np.ndarray):
            return self._values.dtype.kind in "iuf"
        examples = dict(zip(map(type, self._values), self._values, strict=True))
        kinds = {kind for kind, cell in examples.items() if not is_missing(cell)}
        return bool not in kinds and all(issubclass(k, (numbers.Real, Decimal)) for k in kinds)

    @property
    def declared(self) -> tuple[Any, ...]:
        """The categories that the column's type lists, in order, whether or not they occur."""
        if not isinstance(values := self._values, nw.Series):
            return ()
        if self.is_pandas:
            return tuple(getattr(values.to_native().dtype, "categories", ()))
        return tuple(values.dtype.categories) if isinstance(values.dtype, nw.Enum) else ()

    @property
    def has_pandas_gaps(self) -> bool:
        """Whether any missing cells may be pandas' doing: it is its column, or has NaN for None."""
        if isinstance(values := self._values, nw.Series):
            return self.is_pandas
        return any(cell is not None and is_missing(cell) for cell in set(values))

    def check_order(self, index: Any, owner: str) -> None:
        """Refuse a Series whose rows pandas would pair with those of `index` in another way."""
        if self.index is None or index is None or self.index.equals(index):
            return
        if self.index.isin(index).all():
            raise ValueError(
                f"{self.name} has the index of {owner} in another order; reindex it to match them "
                f"by label, or pass {self.name}.to_numpy() to match them by position"
            )

    def numbers(self) -> Array:
        """Return numbers or booleans as float64, with NaN where missing. It may be a view."""
        values = self._values
        if isinstance(values, nw.Series):
            if values.dtype.is_numeric() or values.dtype == nw.Boolean:
                return np.asarray(values.cast(nw.Float64).to_numpy(), np.float64)
        elif isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            return values.astype(np.float64, copy=False)
        elif not isinstance(values, np.ndarray) and set(map(type, values)) <= {float, bool}:
            return np.array(values, np.float64)  # Scores all differ, so coding them would be slow.
        codes, labels = self.categories()
        for label in labels:
            if not isinstance(label, (numbers.Real, Decimal)):
                kind = "the text " * isinstance(label, str)
                raise TypeError(f"{self.name} must hold numbers, got {kind}{label!r}")
        try:
            return np.array([*labels, np.nan], np.float64).take(codes)
        except OverflowError:
            raise ValueError(f"{self.name} holds a number too large for float64") from None

    def missing(self) -> Array:
        """Return a mask of the missing cells."""
        mask: Array = np.isnan(self.numbers()) if self.is_numeric else self.categories().codes < 0
        return mask

    def weights(self) -> Array:
        """Return the cells as float64 weights, which must be finite and not negative."""
        weights = self.numbers()
        if len(weights) and not (weights.min() >= 0 and weights.max() < np.inf):
            row = np.argmin((weights >= 0) & (weights < np.inf))
            raise ValueError(
                f"{self.name} must hold finite weights of at least 0, "
                f"got {weights[row]} in row {row}"
            )
        return weights

    def categories(self) -> Categories:
        """Return the distinct labels, and each cell's index among them. Callers share the codes."""
        if self._categories is None:
            self._categories = self._code()
        return self._categories

    def _code(self) -> Categories:
        values = self._values
        if not len(values):
            return Categories(np.zeros(0, np.int8), ())
        if isinstance(values, nw.Series):
            plain = values.dtype.is_integer() or values.dtype == nw.Boolean
            if not (values.dtype.is_float() or (plain and not values.null_count())):
                return code_series(values, self.declared)
            values = values.to_numpy()
        if isinstance(values, np.ndarray):
            return code_integers(values) if values.dtype.kind in "biu" else code_sortable(values)
        try:
            return code_objects(values)
        except TypeError as error:
            raise TypeError(f"{self.name} must hold one label in each cell: {error}") from None


class Table:
    """A pandas, Polars or PyArrow frame, or a dict of columns. Columns are converted on demand."""

    def __init__(self, table: Any, name: str = "table") -> None:
        self.name = name
        self._columns: dict[Any, Column] = {}
        self._repeated: set[Any] = set()
        self._index = table.index if nw.dependencies.is_pandas_dataframe(table) else None
        if isinstance(table, Mapping):
            self._columns = {key: Column(table[key], f"column {key!r}") for key in table}
            self.names: tuple[Any, ...] = tuple(table)
            self._index = self._shared_index()
            lengths = {len(column): key for key, column in self._columns.items()}
            if len(lengths) > 1:
                sizes = ", ".join(f"{key!r} has {length}" for length, key in lengths.items())
                raise ValueError(f"the columns of {name} must have one length: {sizes}")
            self._known, self._rows = set(self.names), next(iter(lengths), 0)
            return
        table, self._repeated = _without_repeats(table)
        self._frame = nw.from_native(table, pass_through=True)
        if not isinstance(self._frame, nw.DataFrame):
            raise TypeError(
                f"{name} must be a pandas, Polars or PyArrow frame (not a lazy one) or a dict of "
                f"columns, got {type(table).__name__}"
            )
        self.names = tuple(self._frame.columns)
        self._known, self._rows = set(self.names), len(self._frame)

    def _shared_index(self) -> Any:
        """Return the index that the pandas Series among a dict's columns must all have, if any."""
        series = [column for column in self._columns.values() if column.index is not None]
        for column in series[1:]:
            if not column.index.equals(series[0].index):
                raise ValueError(
                    f"{series[0].name} and {column.name} of {self.name} have different indexes; "
                    f"pass pandas.DataFrame({self.name}) to match their rows by label, or each "
                    "column's .to_numpy() to match them by position"
                )
        return series[0].index if series else None

    def __len__(self) -> int:
        return self._rows

    def __contains__(self, key: Hashable) -> bool:
        try:
            return key in self._known
        except TypeError:  # A list, say.
            return False

    def __getitem__(self, key: Hashable) -> Column:
        if key not in self:
            raise ValueError(f"{self.name} has no column {key!r}; it has {listing(self.names)}")
        if key in self._repeated:
            raise ValueError(f"{self.name} has several columns named {key!r}; keep one of them")
        if key not in self._columns:
            self._columns[key] = Column(self._frame.get_column(key), f"column {key!r}")
        return self._columns[key]

    def weights(self, weights: Any) -> Array | None:
        """Return what a ``weights=`` argument stands for: None, a column's name, or one per row."""
        if weights is None:
            return None
        column = self[weights] if isinstance(weights, (str, int)) else Column(weights, "weights")
        if len(column) != len(self):
            raise ValueError(f"weights has {len(column)} values for {len(self)} rows")
        column.check_order(self._index, self.name)
        return column.weights()


def _without_repeats(frame: Any) -> tuple[Any, set[Any]]:
    """Return a frame with one column of each name, as Narwhals needs, and the repeated names."""
    is_arrow = nw.dependencies.is_pyarrow_table(frame)
    if not (is_arrow or nw.dependencies.is_pandas_like_dataframe(frame)):
        return frame, set()
    names = list(frame.column_names if is_arrow else frame.columns)
    if repeated := {name for name, times in Counter(names).items() if times > 1}:
        first = [names.index(name) for name in dict.fromkeys(names)]
        frame = frame.select(first) if is_arrow else frame.iloc[:, first]
    return frame, repeated
