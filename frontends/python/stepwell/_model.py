"""A model, and how it is pickled."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import _native
from ._errors import FileError

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Addition: TypeAlias = tuple[str, tuple[Any, ...]]


class Port(NamedTuple):
    """The declaration of an input, an output or a weight."""

    name: str
    dtype: np.dtype[Any]
    shape: list[int | str | None] | None
    """Each axis is a size, the name of an open size, or `None`."""
    is_sequence: bool
    is_optional: bool


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about it."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class _Contents:
    """A model's bytes, and the path that its external data lies beside."""

    data: bytes
    path: Path | None = None


class _File:
    """Keeps a model's file readable without holding its bytes, though it be moved or deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise FileError(f"{path}: {error.strerror}") from error
        weakref.finalize(self, self._file.close)
        self._stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def contents(self) -> _Contents:
        # A forked process shares the file's position, so that is not used.
        descriptor, data = self._file.fileno(), bytearray()
        while part := os.pread(descriptor, 1 << 28, len(data)):
            data += part
        if self._read_stamp() != self._stamp:
            raise FileError(f"cannot pickle the model: {self._path} has changed since it was read")
        return _Contents(bytes(data), self._path)


class Model:
    """A graph and its weights, which all of its sessions share, on any thread.

    A pickle holds the model's bytes and what was added to its engine. External data is not in it,
    and must be at the same path wherever the pickle is loaded.
    """

    def __init__(self, source: Source | _Contents, additions: tuple[Addition, ...] = ()) -> None:
        engine = _native.Engine()
        for method, arguments in additions:
            getattr(engine, method)(*arguments)
        self._additions = additions
        self._source: _File | _Contents
        if isinstance(source, str | os.PathLike):
            self._source = _File(Path(source).absolute())
            self._native = engine.load(source)
        else:
            if not isinstance(source, _Contents):
                source = _Contents(
                    source if isinstance(source, bytes) else bytes(memoryview(source))
                )
            self._source = source
            self._native = engine.load_bytes(source.data, source.path)

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._source
        return Model, (source.contents() if isinstance(source, _File) else source, self._additions)

    @property
    def inputs(self) -> list[Port]:
        return [Port(*fields) for fields in self._native.inputs()]

    @property
    def outputs(self) -> list[Port]:
        return [Port(*fields) for fields in self._native.outputs()]

    @property
    def weights(self) -> list[Port]:
        """The weights that a step can be given like inputs, and `Session.state` can read."""
        return [Port(*fields) for fields in self._native.weights()]

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata(**self._native.metadata())

    def session(
        self,
        *,
        threads: int | None = None,
        device: str = "cpu",
        stream: int | None = None,
        optimize: bool = True,
        memory_limit: int | None = None,
        timeout: float | None = None,
        seed: int | None = None,
    ) -> _native.Session:
        """Opens a session.

        `threads` defaults to one a core. `memory_limit` bounds the bytes of tensors, not counting
        weights, and `timeout` the seconds of each call. `stream` is the handle of a CUDA stream to
        run on, which must outlive the session.
        """
        place = {"device": device, "stream": stream, "threads": threads}
        limits = {"memory_limit": memory_limit, "timeout": timeout}
        return self._native.session(place | limits | {"optimize": optimize, "seed": seed})
