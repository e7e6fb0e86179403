"""Tables and columns of any library, as NumPy numbers or as category codes with their labels.

None, NaN, NaT and each library's null all count as missing. Text is left as it is, for
`cfund._labels` to interpret.
"""

from __future__ import annotations

import contextlib
import numbers
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import count, islice
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from cfund._checks import Array, as_array

MISSING = -1
_SEQUENCES = (list, tuple, range)
# Types that NumPy lacks, or whose cells may be anything.
_OBJECT_TYPES = (nw.Object, nw.Decimal, nw.Int128, nw.UInt128, nw.List, nw.Array, nw.Struct)
_TEXT_TYPES = (nw.String, nw.Categorical, nw.Enum)
_DENSE_RANGE = 1 << 16  # Integers that span less than this are coded by look-up, without a sort.
_FEW = 8  # Up to this many labels, comparing the column with each beats a search or a look-up.
_SAMPLE = 512  # Cells read to guess the labels of a long column.


class Categories(NamedTuple):
    """A column as indices into its labels."""

    codes: Array  # Signed integers of any width, so widen them before arithmetic; -1 is missing.
    labels: tuple[Any, ...]  # Those that occur, as Python values, sorted or in a declared order.


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Return the first few of `items` for an error message."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit))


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
                return _code_series(values, self.declared)
            values = values.to_numpy()
        if isinstance(values, np.ndarray):
            return _code_integers(values) if values.dtype.kind in "biu" else _code_sortable(values)
        try:
            return _code_objects(values)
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


def is_missing(cell: Any) -> bool:
    """Return whether one cell is None, NaN, NaT or pandas' NA."""
    # NaN and NaT differ from themselves; comparing NA gives no truth value.
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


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


def _code_dtype(labels: int) -> np.dtype[Any]:
    return np.min_scalar_type(-max(labels, 1))


def _in_order(codes: Array, found: Sequence[Any], declared: Sequence[Any] = ()) -> Categories:
    """Renumber `codes`, which index `found`, so that the labels are in order and none is null."""
    found = [x.item() if isinstance(x, (np.number, np.bool_, np.str_)) else x for x in found]
    order = [index for index, label in enumerate(found) if not is_missing(label)]
    rank = {label: index for index, label in enumerate(declared)}
    with contextlib.suppress(TypeError):  # Labels of mixed types stay in order of appearance.
        order = sorted(order, key=lambda index: rank[found[index]] if rank else found[index])
    renumber = np.full(len(found) + 1, MISSING, _code_dtype(len(order)))
    renumber[order] = np.arange(len(order))
    return Categories(renumber.take(codes), tuple(found[index] for index in order))


def _code_series(series: nw.Series[Any], declared: Sequence[Any]) -> Categories:
    """Code text, categories and nullable columns with their own library's hash table."""
    if series.implementation.is_pandas_like():
        codes, uniques = series.to_native().factorize()
        return _in_order(codes, uniques.tolist(), declared)
    if series.implementation.is_pyarrow() and series.dtype == nw.Categorical:
        native = series.to_native()
        series = nw.from_native(native.cast(native.type.value_type), series_only=True)
    if series.null_count() == len(series):
        return Categories(np.full(len(series), MISSING, np.int8), ())
    if (
        series.implementation.is_polars()
        and series.dtype in _TEXT_TYPES
        and not series.null_count()
    ):
        found = series.gather_every(len(series) // _SAMPLE + 1).unique().to_list()
        if (few := _code_few(series, found)) is not None:
            return _in_order(few, found, declared)
    found = series.unique().drop_nulls().to_list()
    coded = series.replace_strict(found, list(range(len(found))), return_dtype=nw.Int32)
    return _in_order(coded.fill_null(MISSING).to_numpy(), found, declared)


def _code_objects(cells: Sequence[Any]) -> Categories:
    if type(cells[0]) is int:
        with contextlib.suppress(TypeError, ValueError):  # Unless all are integers from 0 to 255.
            return _code_integers(np.frombuffer(bytearray(cells), np.uint8))
    index: defaultdict[Any, int] = defaultdict(count().__next__)
    try:  # Python fills bytes much faster than NumPy fills an array.
        codes = np.frombuffer(bytearray(map(index.__getitem__, cells)), np.uint8)
    except ValueError:  # More than 256 labels.
        codes = np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))
    return _in_order(codes, list(index))


def _code_integers(values: Array) -> Categories:
    low, high = values.min(), values.max()
    span = int(high) - int(low)
    if span >= _DENSE_RANGE:
        return _code_sortable(values)
    # The subtraction may wrap in the narrow type; the differences fit it, and so are exact.
    offsets = np.subtract(values, low, dtype=_code_dtype(span + 1), casting="unsafe")
    present = np.zeros(span + 1, bool)
    present[[0, span]] = True
    present[offsets[:: len(offsets) // _SAMPLE + 1]] = True
    codes = offsets if present.all() else _code_few(offsets, np.flatnonzero(present).tolist())
    if codes is None:
        present[offsets] = True
        codes = (present.cumsum() - 1).astype(offsets.dtype).take(offsets)
    kind = bool if values.dtype == bool else int
    labels = tuple(kind(int(low) + offset) for offset in np.flatnonzero(present).tolist())
    return Categories(codes, labels)


def _code_few(values: Array | nw.Series[Any], labels: list[Any]) -> Array | None:
    """Return each cell's index among `labels`, unless they are many or some cell is not one."""
    if len(labels) > _FEW:
        return None
    codes, matched = np.zeros(len(values), np.int8), 0
    for code, label in enumerate(labels):
        equal = np.asarray(values == label)
        matched += int(np.count_nonzero(equal))
        codes += equal.view(np.int8) * code
    return codes if matched == len(values) else None


def _code_sortable(values: Array) -> Categories:
    """Search for each cell among a sample's labels, and sort only the cells that it lacks."""
    labels = np.unique(values[:: len(values) // _SAMPLE + 1])
    if values.dtype.kind in "fiu" and (few := _code_few(values, list(labels))) is not None:
        return Categories(few, tuple(labels.tolist()))
    codes = np.searchsorted(labels[:-1], values)
    unseen = labels[codes] != values
    if unseen.any():
        if values.dtype.kind in "fmM":
            codes[missing := np.isnan(values)] = MISSING
            unseen &= ~missing
        others, inverse = np.unique(values[unseen], return_inverse=True)
        codes[unseen] = len(labels) + inverse
        labels = np.concatenate([labels, others])
    return _in_order(codes, list(labels) if values.dtype.kind in "mM" else labels.tolist())
