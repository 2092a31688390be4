"""Write a file so that it is either the old one or the new one, never a part of either."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from analyzer.errors import AnalysisError


def write_atomically(path: str | os.PathLike[str], data: str | bytes) -> None:
    """Write ``data``, text as UTF-8 with its line ends as given. A link is followed and permissions are kept."""
    payload = data.encode() if isinstance(data, str) else data
    name = os.fspath(path)
    try:
        target = os.path.realpath(os.path.expanduser(name))
        if not os.path.exists(os.path.dirname(target)):
            raise AnalysisError(f"cannot write {name!r}: the directory {os.path.dirname(target)!r} does not exist")
        _replace(target, payload)
    except (OSError, ValueError) as error:  # ValueError: a null character in the path
        raise AnalysisError(f"cannot write {name!r}: {getattr(error, 'strerror', None) or error}") from error


def _replace(target: str, payload: bytes) -> None:
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        with open(target, "wb") as stream:  # a pipe or a device is written to, not replaced
            stream.write(payload)
        return
    if mode is not None and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only")
    # Not tempfile, whose files are private to their owner whatever the umask says.
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as stream:
            if mode is not None:
                os.chmod(draft, stat.S_IMODE(mode))
            stream.write(payload)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
