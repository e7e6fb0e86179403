"""The one rule by which `cfund.bayes` and `cfund.causal` match labels.

1. A label finds its equal among known labels. Failing that, it finds the only one with the same
   `spelling`, which ignores padding and capitals, and reads ``"1.0"`` as 1, ``"true"`` as True
   and ``"(0, 5]"`` as pandas' interval.
2. Blank text is missing. Text such as ``"NA"`` is missing among known labels that lack it.
3. Where no labels are known, a column's own are used. Those that differ only in padding are one,
   as are ``"Yes"`` and ``"yes"``. Others that differ only in capitals are refused, since ``"Ill"``
   beside ``"ill"`` is a slip but ``"Aa"`` beside ``"aa"`` is a genotype.
4. pandas reads ``None`` and ``NA`` in a file as missing. Where such a word is a known label and a
   pandas column has gaps in its place, the column is refused.

The categories that a column's type declares keep their capitals and words such as ``"NA"``: that is
how a user insists on a label. But ``astype("category")`` declares every slip too, so padding,
blanks, yes and no are still tidied there, and ``"Ill"`` never counts against a positive ``"ill"``.

`position` finds one label, `recode` a column among known labels, and `own_labels` a column among
its own. `indicator` makes a column 1 and 0, and `refuse_measurements` guards any of them.
"""

from __future__ import annotations

import contextlib
import datetime
import numbers
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from cfund._categories import MISSING, Categories, code_dtype, is_missing
from cfund._checks import Array, listing
from cfund._tables import Column

# What other programs write for a gap. "None" is not here: it is more often an answer than a gap.
_GAP_WORDS = frozenset({"na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", ".", "?"})
_PANDAS_GAPS = frozenset(
    {"", "None", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null"}
)
_NO_YES = ((0, 1), ("no", "yes"), ("n", "y"))
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_BIN = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
_AMOUNT = re.compile(r"[-+]?[$€£]?\s?[-+]?\.?\d[\d,. ]*(e[-+]?\d+)?\s?[%$€£]?")
_DATE = re.compile(r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ]?[a-z]{3,9}[- ]?\d{2,4})([ t].*)?")
KEEP_WORDS = "pandas.read_csv(..., keep_default_na=False, na_values=[''])"


def spelling(label: Any) -> Any:
    """Return what all the ways to write `label` have in common."""
    if isinstance(label, tuple):
        return tuple(map(spelling, label))
    if isinstance(label, (numbers.Number, np.bool_)):
        return label
    text = " ".join(str(label).split()).casefold()  # Files hold a date or a bin as its text.
    if bounds := _BIN.fullmatch(text):
        return tuple(map(spelling, bounds.groups()))
    if _NUMBER.fullmatch(text):
        with contextlib.suppress(ValueError):
            return int(text)  # A long identifier would lose digits as a float.
        return float(text)
    return {"true": True, "false": False}.get(text, text)


def is_gap(label: Any) -> bool:
    """Return whether `label` is blank, or a word such as ``"NA"`` that programs write for a gap."""
    return isinstance(label, str) and (not label.strip() or spelling(label) in _GAP_WORDS)


def find(label: Any, labels: Sequence[Any]) -> int | None:
    """Return the index of `label` among `labels`, if it has one. It is never taken for an index."""
    if isinstance(label, np.ndarray) and not label.ndim:
        label = label.item()
    if not isinstance(label, Hashable) or is_missing(label):
        return None
    with contextlib.suppress(ValueError):
        return labels.index(label)
    for form in (_unpadded, spelling):
        wanted = form(label)
        if len(found := [i for i, known in enumerate(labels) if form(known) == wanted]) == 1:
            return found[0]
    return None


def position(label: Any, labels: Sequence[Any], name: str) -> int:
    """Return the index that `find` gives, or say that `name` has no such label."""
    if (index := find(label, labels)) is None:
        raise ValueError(f"{name} has no label {label!r}; its labels are {listing(labels, 30)}")
    return index


def lost_by_pandas(labels: Sequence[Any]) -> list[str]:
    """Return those of `labels` that pandas reads from a file as missing."""
    return [label for label in labels if isinstance(label, str) and label in _PANDAS_GAPS]


def recode(column: Column, labels: Sequence[Any], name: str) -> Array:
    """Return the cells as indices into the known `labels` of `name`, with -1 where missing."""
    codes, found = column.categories()
    if found == labels:
        return codes
    known = {label: index for index, label in enumerate(labels)}
    indices = []
    for label in found:
        index = known[label] if label in known else find(label, labels)
        if index is None:
            index = MISSING if is_gap(label) else position(label, labels, name)
        indices.append(index)
    lost = [x for x in lost_by_pandas(labels) if x not in found and x not in column.declared]
    if lost and codes.min(initial=0) < 0 and column.has_pandas_gaps:
        raise ValueError(
            f"{column.name} has missing cells and never the label {lost[0]!r}, which pandas reads "
            f"from a file as missing. Read it with {KEEP_WORDS}; or, if the cells are truly "
            f"missing, make the column a pandas.Categorical that lists {lost[0]!r}"
        )
    return _renumbered(codes, indices, len(labels))


def own_labels(column: Column, *, gap_words: bool = True, can_list: bool = True) -> Categories:
    """Return a column's categories, with one label for each thing that it spells.

    With `gap_words`, text such as ``"NA"`` is missing if the other labels are numbers, or yes and
    no. Otherwise it stays a label, for it may be North America; `is_gap` finds it there.
    `can_list` says that the public call has an argument in which to list the labels.
    """
    codes, found = categories = column.categories()
    if not any(isinstance(label, str) for label in found):
        return categories
    declared = bool(column.declared)
    others = {spelling(label) for label in found if not is_gap(label)}
    plain = _yes_among(others) is not None or not any(isinstance(x, str) for x in others)
    groups: dict[Any, list[int]] = {}
    for index, label in enumerate(found):
        if _unpadded(label) != "" and not (gap_words and plain and not declared and is_gap(label)):
            # "01" and "1", or "1.1" and "1.10", may be two codes; but among 0 and 1 they are not.
            exact = isinstance(label, str) and _NUMBER.fullmatch(label.strip()) and others - {0, 1}
            form = _unpadded if exact or (declared and not plain) else spelling
            groups.setdefault(form(label), []).append(index)
    if len(groups) == len(found):
        return categories
    indices = [MISSING] * len(found)
    labels: list[Any] = []
    for members in groups.values():
        twins = [found[index] for index in members]
        if not plain and len(set(map(_unpadded, twins))) > 1:
            in_options = "in labels= or states=, or " * can_list
            raise ValueError(
                f"{column.name} has {listing(twins)}, which differ only in how they are written; "
                f"spell them alike or, if they are different things, list them {in_options}as the "
                "column's categories (pandas.Categorical or polars.Enum)"
            )
        for index in members:
            indices[index] = len(labels)
        labels.append(min(twins, key=lambda label: len(str(label))))
    return Categories(_renumbered(codes, indices, len(labels)), tuple(labels))


def declared_labels(column: Column) -> tuple[Any, ...]:
    """Return the categories of a column's type, less those that `own_labels` tidies away."""
    slips = set(column.categories().labels) - set(own_labels(column).labels)
    return tuple(label for label in column.declared if label not in slips)


def the_yes(labels: Sequence[Any]) -> Any:
    """Return the label that means yes, if `labels` are one yes and one no; otherwise None."""
    words = [spelling(label) for label in labels]
    yes = _yes_among(set(words)) if len(words) == len(set(words)) == 2 else None
    return None if yes is None else labels[words.index(yes)]


def indicator(column: Column, positive: Any) -> Array:
    """Return 1.0 where a cell is `positive`, 0.0 at any other label and NaN where it is missing."""
    codes, labels = own_labels(column)
    if (index := find(positive, labels)) is None:
        raise ValueError(
            f"positive must be a value of {column.name} ({listing(labels)}), got {positive!r}"
        )
    refuse_doubtful_negatives(column, labels, positive)
    return np.append(np.arange(len(labels)) == index, np.nan).take(codes)


def refuse_doubtful_negatives(column: Column, labels: Sequence[Any], positive: Any) -> None:
    """Refuse a label that would count as a no, but may be a gap or `positive` in other capitals."""
    index = find(positive, labels)
    negatives = [label for at, label in enumerate(labels) if at != index]
    refuse_gap_words(column, negatives)
    refuse_synonyms(column, labels)
    folded = _unpadded(str(positive)).casefold()
    if twins := [x for x in negatives if isinstance(x, str) and _unpadded(x).casefold() == folded]:
        raise ValueError(
            f"{column.name} has {listing(twins)}, which would count against positive={positive!r}; "
            f"spell them alike or, if they are different things, pass column == {positive!r}"
        )


def refuse_gap_words(column: Column, labels: Sequence[Any]) -> None:
    """Refuse text such as ``"NA"`` among `labels`, where a gap taken for a label would mislead."""
    if words := [label for label in labels if is_gap(label) and label not in column.declared]:
        raise ValueError(
            f"{column.name} holds the text {words[0]!r}, which may be a label or a missing value. "
            f"Make it missing (polars.read_csv has null_values={words[0]!r}), or declare it among "
            "the column's categories (pandas.Categorical or polars.Enum)"
        )


def refuse_synonyms(column: Column, labels: Sequence[Any]) -> None:
    """Refuse a column of yes and no that has two words for either, as ``"Y"`` and ``"yes"`` are."""
    spelt = {spelling(label): label for label in labels}
    answers = [[spelt[w] for w in words if w in spelt] for words in zip(*_NO_YES, strict=True)]
    if all(answers) and len(twins := max(answers, key=len)) > 1:
        raise ValueError(
            f"{column.name} has {listing(twins)}, which look like one answer written in several "
            "ways; spell them alike or, if they are different things, rename them"
        )


def refuse_measurements(column: Column, labels: Sequence[Any], advice: str, most: int = 20) -> None:
    """Refuse more than `most` labels that are dates, or numbers or dates stored as text.

    The message ends with `advice`. Declared categories pass, and so do cells of a numeric type.
    """
    if len(labels) <= most or column.declared:
        return
    sample = labels[:: len(labels) // 100 + 1]
    text = [label.strip().casefold() for label in sample if isinstance(label, str)]
    times = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    for kind, matches in (
        ("dates or times", [label for label in sample if isinstance(label, times)]),
        ("dates stored as text", list(filter(_DATE.fullmatch, text))),
        ("numbers stored as text", list(filter(_AMOUNT.fullmatch, text))),
    ):
        if len(matches) > 0.8 * len(sample):  # One "unknown" is enough to make a column text.
            raise ValueError(
                f"{column.name} holds {kind} ({listing(labels, 3)}), which would be "
                f"{len(labels):,} unrelated categories; {advice}"
            )


def _unpadded(label: Any) -> Any:
    return " ".join(label.split()) if isinstance(label, str) else label


def _yes_among(words: set[Any]) -> Any:
    return next((yes for no, yes in _NO_YES if words <= {no, yes}), None)


def _renumbered(codes: Array, indices: Sequence[int], count: int) -> Array:
    return np.array([*indices, MISSING], code_dtype(count)).take(codes)
