"""A fast engine for ONNX and MindIR models.

    session = stepwell.load("model.onnx").session()
    outputs = session.run({"x": array})

`import stepwell as onnxruntime` also serves programs that were written for ONNX Runtime.
"""

from ._engine import Engine, WatchedNode, load
from ._errors import (
    Cancelled,
    Error,
    FileError,
    FormatError,
    InvalidArgument,
    NotFinite,
    OutOfMemory,
    TimedOut,
    Unsupported,
)
from ._inference import InferenceSession, NodeArg
from ._model import Model, ModelMetadata, Port
from ._native import VERSION, Profile, Session, Step
from ._settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)

__version__ = VERSION

__all__ = [
    "Cancelled",
    "Engine",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "FormatError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidArgument",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "NotFinite",
    "OutOfMemory",
    "Port",
    "Profile",
    "RunOptions",
    "Session",
    "SessionOptions",
    "Step",
    "TimedOut",
    "Unsupported",
    "WatchedNode",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
