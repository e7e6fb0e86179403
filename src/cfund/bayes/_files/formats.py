"""Network files: their names, compression, size limit and encoding."""

from __future__ import annotations

import gzip
import os
import zlib
from itertools import islice
from pathlib import Path

from cfund._files import atomic_write
from cfund.bayes._errors import LineError
from cfund.bayes._files import bif, xmlbif
from cfund.bayes._model import Model

_SUFFIXES = (".bif", ".xml", ".xmlbif", ".bifxml")
_BLOCK = 1 << 20


def read(path: str | os.PathLike[str], encoding: str | None, max_bytes: int) -> Model:
    """Return the network in a file. Every fault in it is a ValueError that names the file."""
    suffix, zipped = _kind(path)
    try:
        with (gzip.open if zipped else open)(path, "rb") as file:
            # One read would reserve all of a generous limit, however small the file.
            blocks = iter(lambda: file.read(_BLOCK), b"")
            data = b"".join(islice(blocks, max_bytes // _BLOCK + 1))
        if len(data) > max_bytes:
            raise ValueError(f"it is larger than the limit of {max_bytes:,} bytes; raise max_bytes")
        if suffix == ".bif":
            return bif.parse(
                _decode(data, "utf-8" if encoding is None else encoding), max_bytes // 2
            )
        return xmlbif.parse(data if encoding is None else _decode(data, encoding))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{os.fspath(path)}: it is not a whole gzip file: {error}") from None
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def write(model: Model, path: str | os.PathLike[str]) -> None:
    """Replace the file at `path` with `model`, as BIF or XMLBIF."""
    suffix, zipped = _kind(path)
    data = (bif.format_model if suffix == ".bif" else xmlbif.format_model)(model).encode()
    with atomic_write(path) as file:
        file.write(gzip.compress(data, mtime=0) if zipped else data)


def _kind(path: str | os.PathLike[str]) -> tuple[str, bool]:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file's path, got {type(path).__name__}")
    name = Path(path).name.lower()
    if (suffix := Path(name.removesuffix(".gz")).suffix) not in _SUFFIXES:
        raise ValueError(
            f"path must end in {', '.join(_SUFFIXES)}, and then perhaps .gz; "
            f"got {os.fspath(path)!r}"
        )
    return suffix, name.endswith(".gz")


def _decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except (LookupError, TypeError):
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None
    except UnicodeDecodeError as error:
        raise LineError(
            data.count(b"\n", 0, error.start) + 1,
            f'it is not {error.encoding.upper()} text; pass encoding=, say "latin-1" or "utf-16"',
        ) from None
