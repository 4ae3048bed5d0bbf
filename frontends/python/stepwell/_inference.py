"""ONNX Runtime's `InferenceSession`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ._arrays import TYPES
from ._errors import Unsupported
from ._model import Model, ModelMetadata, Port, Source
from ._native import SessionPool, has_cuda
from ._settings import CPU, CUDA, GraphOptimizationLevel, SessionOptions

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, such as `NodeArg("x", "tensor(float)", ["batch", 3])`."""

    name: str
    type: str
    shape: list[int | str | None]


def _describe(port: Port) -> NodeArg:
    kind = f"tensor({TYPES[port.dtype.name][1]})"
    kind = f"seq({kind})" if port.is_sequence else kind
    return NodeArg(port.name, f"optional({kind})" if port.is_optional else kind, port.shape or [])


def _choose_device(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> str:
    """The device of the first provider that has one. Like ONNX Runtime, warns of the others."""
    devices = []
    for index, provider in enumerate(
        [providers] if isinstance(providers, str) else providers or ()
    ):
        name, own = (provider, {}) if isinstance(provider, str) else provider
        own = own or (options[index] if options and index < len(options) else {})
        if name == CPU:
            devices.append("cpu")
        elif name == CUDA and has_cuda():
            devices.append(f"cuda:{own.get('device_id', 0)}")
        else:
            warnings.warn(f"provider '{name}' is not available", stacklevel=3)
    return devices[0] if devices else "cpu"


class InferenceSession(SessionPool):
    """Runs a model as ONNX Runtime's class does. Several threads may call `run` at once."""

    def __init__(
        self,
        path_or_bytes: Source | Model,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._device = _choose_device(providers, provider_options)
        self._options = options = sess_options or SessionOptions()
        if options.enable_profiling or options.optimized_model_filepath:
            warnings.warn(
                "SessionOptions asks for a file that Stepwell does not write", stacklevel=2
            )
        self._model = path_or_bytes if isinstance(path_or_bytes, Model) else Model(path_or_bytes)
        self._start()

    def _start(self) -> None:
        options = self._options
        optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        threads = max(options.intra_op_num_threads, 0) or None
        self._open(self._model._native, self._device, threads, optimize)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(port) for port in self._model.weights]

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU] if self._device == "cpu" else [CUDA, CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Only checks them: a session stays on its device."""
        if _choose_device(providers, provider_options) != self._device:
            raise Unsupported(f"the session is on {self._device}: open another for other providers")

    def disable_fallback(self) -> None:
        """Does nothing: a session stays on its device."""

    def enable_fallback(self) -> None:
        """Does nothing: a session stays on its device."""
