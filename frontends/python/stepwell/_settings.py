"""ONNX Runtime's options and switches. Those that tune only its own internals do nothing here."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ._errors import InvalidArgument, Unsupported
from ._native import has_cuda

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """`ORT_DISABLE_ALL` turns folding and fusion off, and every other level turns them on."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Only the first two attributes have an effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise InvalidArgument(f"the options have no entry '{key}'")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Does nothing: plans are made for the sizes that come."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Does nothing: plans are made for the sizes that come."""

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f"cannot load {path}: add its operators with Engine.add_operator")


@dataclass(slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the calls that were given these options."""

    terminate: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Does nothing."""


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if has_cuda() else [CPU]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU" if has_cuda() else "CPU"


def set_default_logger_severity(level: int) -> None:
    """Does nothing: Stepwell keeps no log."""


def set_default_logger_verbosity(level: int) -> None:
    """Does nothing: Stepwell keeps no log."""


def disable_telemetry_events() -> None:
    """Does nothing: Stepwell has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: Stepwell has no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Does nothing: NVIDIA's libraries are taken from the library path."""
