"""Files that outlast a run: who may read them, who may write them, and changing them while they are open."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foredraft import system
from foredraft.errors import InputError

# Windows does not replace a file that is open. A virus scanner or an indexer holds a new one for a moment.
_REPLACE_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5) if sys.platform == "win32" else ()


def private_folder(path: Path) -> Path:
    """Makes the folder if need be. Only this user can then read what is in it."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if not system.restrict_to_owner(path):  # they could read prompts, and plant what changes replies
        raise PermissionError(errno.EACCES, "it belongs to another user", str(path))
    return path


@contextmanager
def exclusive(lock_file: Path, refusal: str) -> Iterator[None]:
    """Holds a lock, or raises `refusal` at once if someone else does. A killed process holds none."""
    import filelock  # it takes 50 ms to import

    try:
        held = filelock.FileLock(lock_file, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(refusal) from None
    with held:
        try:
            yield
        finally:
            remove(lock_file)  # on Windows, filelock does this once it has closed the file


def replace(source: Path, destination: Path) -> None:
    """Renames in one step. On Windows it fails if either file stays open or mapped, here or elsewhere."""
    for pause in _REPLACE_PAUSES:
        with suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(pause)
    try:
        os.replace(source, destination)
    except PermissionError as error:
        if sys.platform == "win32":
            error.strerror = "it is open in another program, or read-only"
        raise


def remove(path: Path) -> bool:
    """Returns whether the file is gone. On Windows, one that is open or mapped stays."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)
        return True
    return False


def file_version(path: Path) -> tuple[int, int, int]:
    """Changes with any write, and is far cheaper than reading the file."""
    descriptor = system.open_for_reading(path)
    try:
        status = os.fstat(descriptor)
        return status.st_size, status.st_mtime_ns, system.change_time(descriptor)
    finally:
        os.close(descriptor)
