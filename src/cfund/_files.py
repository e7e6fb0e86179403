"""Writing a file so that a crash or a full disk leaves the previous one whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once the block has ended without an error."""
    target = os.path.realpath(path)  # A symbolic link keeps pointing at the file.
    folder = os.path.dirname(target)
    # The target's own name may be as long as a name can be, so this one does not repeat it.
    temporary = os.path.join(folder, f"cfund-{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            _inherit_access(temporary, target)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == temporary:  # The caller has never heard of that one.
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
    _sync_folder(folder)


def _inherit_access(new: str, old: str) -> None:
    """Give `new` the group, owner and permissions of `old`, as far as this user may."""
    if not os.path.isfile(old):
        return
    status = os.stat(old)
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(new, -1, status.st_gid)  # A member of the group may do this,
            os.chown(new, status.st_uid, -1)  # and only root this.
    shutil.copystat(old, new)


def _sync_folder(folder: str) -> None:
    """Make a renaming outlast a power cut. Windows and some file systems have no way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
