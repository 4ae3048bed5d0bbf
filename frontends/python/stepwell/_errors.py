"""The exceptions, and what the native module calls to raise them."""

import threading
from typing import Protocol


class Error(RuntimeError):
    """Any failure of Stepwell. If a callback raised an exception, that is the `__cause__`."""

    node: str | None = None
    """The name of the node that failed, if one did."""


class FormatError(Error):
    """A model or another file is malformed."""


class Unsupported(Error, NotImplementedError):
    """The request is valid, but Stepwell does not implement it."""


class InvalidArgument(Error, ValueError):
    """A name, type, shape or value does not fit where it is used."""


class FileError(Error):
    """A file could not be read or written."""


class OutOfMemory(Error):
    """An allocation failed or would pass the memory limit."""


class NotFinite(Error):
    """A node made a NaN or an infinity, and the engine was checking for that."""


class Cancelled(Error):
    """The step was cancelled."""


class TimedOut(Error):
    """The call passed its timeout."""


_BY_KIND: dict[str, type[Error]] = {
    "Format": FormatError,
    "Unsupported": Unsupported,
    "Invalid": InvalidArgument,
    "Io": FileError,
    "OutOfMemory": OutOfMemory,
    "NotFinite": NotFinite,
    "Cancelled": Cancelled,
    "TimedOut": TimedOut,
}


def make(kind: str, message: str, node: str | None) -> Error:
    error = _BY_KIND.get(kind, Error)(message)
    error.node = node
    return error


class _Terminable(Protocol):
    terminate: bool


def poll(run_options: _Terminable | None) -> bool:
    """Raises if the running step must stop. Returns whether it is worth asking again."""
    if run_options is not None and run_options.terminate:
        raise Cancelled("the step was cancelled: RunOptions.terminate is set")
    return run_options is not None or threading.current_thread() is threading.main_thread()
