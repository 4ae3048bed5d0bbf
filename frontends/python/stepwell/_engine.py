"""The engine. It remembers what was added to it, so that a pickle can add that again."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _native
from ._model import Addition, Model, Source

Stage = Literal[
    "prepare", "infer", "resize", "allocate", "record", "launch", "route", "collect", "count"
]


class WatchedNode(NamedTuple):
    """A node of the model that has just run, with copies of its operands by name."""

    name: str
    operator: str
    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, NDArray[Any]]


def _show_node(watcher: Callable[[WatchedNode], object], *fields: Any) -> None:
    watcher(WatchedNode(*fields))


def _patterns(nodes: str | Iterable[str]) -> list[str]:
    return [nodes] if isinstance(nodes, str) else list(nodes)


@dataclass(frozen=True)
class _Operator:
    kernel: Callable[..., Any]
    shape_rule: Callable[..., Sequence[Sequence[int]]] | None
    output_types: Sequence[DTypeLike] | None
    attributes: dict[str, Any] = field(default_factory=dict)

    def bind(self, attributes: dict[str, Any]) -> "_Operator":
        plain = {
            name: value if np.ndim(value) else np.asarray(value).item()
            for name, value in attributes.items()
        }
        return replace(self, attributes=plain)

    def dtypes(self, inputs: list[DTypeLike]) -> Sequence[DTypeLike]:
        return self.output_types or inputs[:1]

    def infer(self, inputs: list[list[int]]) -> Sequence[Sequence[int]]:
        if self.shape_rule is None:
            return inputs[:1] * (len(self.output_types) if self.output_types else 1)
        return self.shape_rule(*map(tuple, inputs), **self.attributes)

    def compute(self, inputs: list[NDArray[Any]]) -> list[Any]:
        results = self.kernel(*inputs, **self.attributes)
        return list(results) if isinstance(results, tuple) else [results]


class Engine:
    """Observers, systems and operators for the models that are loaded afterwards.

    Each method that adds one returns the engine. If a function of yours raises, its step fails.
    """

    def __init__(self) -> None:
        self._additions: tuple[Addition, ...] = ()

    def _add(self, method: str, *arguments: Any) -> "Engine":
        # Wrong arguments fail here, and not when a model is loaded.
        getattr(_native.Engine(), method)(*arguments)
        self._additions += ((method, arguments),)
        return self

    def load(self, source: Source) -> Model:
        """Reads an ONNX or MindIR model from a path or from bytes."""
        return Model(source, self._additions)

    def allow_tf32(self) -> "Engine":
        """Lets a GPU round the factors of large `float32` products and convolutions to 11 bits."""
        return self._add("allow_tf32")

    def check_finite(self) -> "Engine":
        """Raises `NotFinite` at the first node that makes a NaN or an infinity."""
        return self._add("check_finite")

    def record(self, launches: int = 16) -> "Engine":
        """Lists the last launches in the error of a step that fails."""
        return self._add("record", launches)

    def profile(self) -> "Engine":
        """Times stages and kernels, for `Session.take_profile`."""
        return self._add("profile")

    def dump(
        self,
        folder: str | PathLike[str],
        nodes: str | Iterable[str] = (),
        *,
        steps: str = "all",
        inputs: bool = False,
    ) -> "Engine":
        """Writes the outputs of all nodes, or of those that match, on steps such as `"0|5-8"`.

        A pattern is a node's name, part of an operator's name, or `name-regex(...)`.
        """
        return self._add("dump", folder, _patterns(nodes), steps, inputs)

    def dump_config(self, path: str | PathLike[str]) -> "Engine":
        """Dumps as MindSpore's dump JSON at `path` says."""
        return self._add("dump_config", path)

    def add_system(
        self, stage: Stage, system: Callable[[_native.Step], object], *, before: bool = False
    ) -> "Engine":
        """Calls `system(step)` after the work of `stage`, or before it."""
        name = getattr(system, "__qualname__", repr(system))
        return self._add("add_system", name, stage, before, system)

    def after_node(
        self, nodes: str | Iterable[str], watcher: Callable[[WatchedNode], object]
    ) -> "Engine":
        """Calls `watcher(node)` after each node that matches, as in `dump`."""
        return self._add("after_node", _patterns(nodes), partial(_show_node, watcher))

    def add_operator(
        self,
        domain: str,
        name: str,
        compute: Callable[..., Any],
        *,
        infer: Callable[..., Sequence[Sequence[int]]] | None = None,
        output_types: Sequence[DTypeLike] | None = None,
    ) -> "Engine":
        """Runs ONNX nodes of this operator as `compute(*arrays, **attributes)`.

        That returns an array or a tuple of them, and must depend on nothing else.
        `infer(*shapes, **attributes)` gives the list of their shapes. By default there is one
        output, with the type and shape of the first input.
        """
        return self._add("add_operator", domain, name, _Operator(compute, infer, output_types).bind)


def load(source: Source) -> Model:
    """Reads an ONNX or MindIR model from a path or from bytes."""
    return Model(source)
