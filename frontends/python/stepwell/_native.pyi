from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Self, TypeAlias, TypedDict, final, type_check_only

from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

__all__ = ["VERSION", "Engine", "Model", "Profile", "Session", "SessionPool", "Step", "has_cuda"]

VERSION: str

_Path: TypeAlias = str | PathLike[str]
_Feed: TypeAlias = Mapping[str, Any]
_Outputs: TypeAlias = dict[str, Any]

def has_cuda() -> bool:
    """Whether NVIDIA's driver and compiler can be loaded. It does not open a GPU."""

@final
class Session:
    """The memory, plans and state of one stream of calls. It serves one call at a time.

    After a step fails or is cancelled, the session still works and its state is as it was.
    """

    def run(self, inputs: _Feed) -> _Outputs:
        """Runs one step, and returns new arrays for the outputs and the pinned tensors.

        Arrays are read where they lie. Lists and numbers take the input's declared type. A
        sequence is a list of arrays, and an absent optional is `None`.
        """

    def run_on_device(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> _Outputs:
        """Runs one step on inputs that may be on the GPU, and writes `outputs` to tensors there.

        Such tensors come from any library that speaks DLPack. An output is written densely at the
        start of its tensor. The result has its shape, and new arrays for the other outputs.
        """

    def run_steps(
        self,
        batches: Iterable[_Feed],
        observe: Callable[[_Outputs], object] | None = None,
        *,
        count: int | None = None,
    ) -> int:
        """Runs a step on each batch, up to `count`, and returns how many ran.

        An input that a batch leaves out keeps its value. A system can end the call early.
        """

    def run_steps_with(
        self,
        first: _Feed,
        respond: Callable[[_Outputs], _Feed | None],
        *,
        count: int | None = None,
    ) -> int:
        """Runs steps until `respond`, which gives the inputs that change, returns `None`."""

    def carry(self, output: str, input: str, *, once: bool = False) -> None:
        """Feeds `output` back as `input` without a copy, after each step or only the next."""

    def state(self, name: str) -> NDArray[Any] | None:
        """A copy of a carried input or of a weight, unless it has no value yet."""

    def reset_state(self) -> None:
        """Forgets carried state, and gives the weights their values in the model again."""

    def save_state(self, path: _Path) -> None:
        """Writes carried state and weights to a safetensors file, replacing it only when whole."""

    def restore_state(self, path: _Path) -> None:
        """Replaces them by what was saved. If the file does not fit, they stay as they were."""

    def pin(self, name: str) -> None:
        """Adds an intermediate tensor to each step's outputs."""

    def unpin(self, name: str) -> None: ...
    def trim(self) -> None:
        """Gives back the memory that steps have used. State stays."""

    def cancel(self) -> None:
        """From any thread, fails the running step, and every later one until `resume`."""

    def resume(self) -> None: ...
    def take_profile(self) -> Profile:
        """What `Engine.profile` has measured since this was last called."""

    @property
    def total_steps(self) -> int: ...

@final
class Step:
    """The running step, for as long as the system that was given it runs."""

    def read(self, name: str) -> NDArray[Any]:
        """A copy of an input, or once it is computed of an output or a pinned tensor."""

    def write(self, name: str, value: ArrayLike) -> None:
        """Overwrites an output or a pinned tensor with a value of its type and shape."""

    def stop(self) -> None:
        """Makes this step the last of its call."""

    @property
    def count(self) -> int:
        """The steps that this call has finished."""

@type_check_only
class _Kernel(TypedDict):
    name: str
    operator: str
    nodes: list[str]
    launches: int
    seconds: float
    flops: int
    bytes: int

@final
class Profile:
    """The measurements of some steps. `str` of it is a table."""

    @property
    def steps(self) -> int: ...
    @property
    def stages(self) -> dict[str, float]:
        """The seconds in each stage."""

    @property
    def kernels(self) -> list[_Kernel]:
        """The totals of each kernel, slowest first."""

    def trace(self) -> str:
        """The timeline as Chrome trace JSON, for Perfetto."""

    def html(self, title: str = "model") -> str:
        """A self-contained page with the timeline, the hottest kernels and the arena."""

@disjoint_base
class SessionPool:
    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self: ...
    def _open(self, model: Model, device: str, threads: int | None, optimize: bool) -> None: ...
    def run(
        self, output_names: Sequence[str] | None, input_feed: _Feed, run_options: Any = None
    ) -> list[Any]:
        """Runs the model, and returns the named outputs, or all of them for `None` or `[]`."""

@final
class Model:
    def inputs(self) -> list[Any]: ...
    def outputs(self) -> list[Any]: ...
    def weights(self) -> list[Any]: ...
    def metadata(self) -> dict[str, Any]: ...
    def session(self, options: dict[str, Any]) -> Session: ...

@final
class Engine:
    def allow_tf32(self) -> None: ...
    def check_finite(self) -> None: ...
    def record(self, capacity: int) -> None: ...
    def profile(self) -> None: ...
    def dump(self, folder: _Path, nodes: list[str], steps: str, inputs: bool) -> None: ...
    def dump_config(self, path: _Path) -> None: ...
    def add_system(
        self, name: str, stage: str, before: bool, system: Callable[[Step], object]
    ) -> None: ...
    def after_node(self, nodes: list[str], watcher: Callable[..., object]) -> None: ...
    def add_operator(self, domain: str, name: str, bind: Callable[..., object]) -> None: ...
    def load(self, path: _Path) -> Model: ...
    def load_bytes(self, bytes: bytes, path: _Path | None) -> Model: ...
