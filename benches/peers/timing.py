"""Times Stepwell and its peers on a model, in interleaved rounds."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import onnx
import onnxruntime as ort
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]

Feed = dict[str, NDArray[Any]]
Timer = Callable[[float], float]
"""Runs for about that many seconds, and returns the median nanoseconds of a call."""


def build_stepwell() -> Path:
    """Builds the command, and returns its path. STEPWELL names one to use instead."""
    if "STEPWELL" in os.environ:
        return Path(os.environ["STEPWELL"])
    command = ["cargo", "build", "--release", "--package=stepwell-cli", "--message-format=json"]
    messages = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return Path(next(path for path in built if path))


def read_feed(case: Path) -> Feed:
    """The inputs in a `test_data_set_N` folder, in order."""
    paths = sorted(case.glob("input_*.pb"), key=lambda path: int(path.stem.removeprefix("input_")))
    tensors = (onnx.load_tensor(path) for path in paths)
    return {tensor.name: onnx.numpy_helper.to_array(tensor).copy() for tensor in tensors}


def stepwell_timer(binary: Path, model: Path, cases: Sequence[Path], *options: str) -> Timer:
    """Times `stepwell bench`, whose steps take turns over the cases."""

    def measure(seconds: float) -> float:
        inputs = [f"--inputs={case}" for case in cases]
        command = [str(binary), "bench", str(model), "--json", f"--seconds={seconds}", *inputs]
        report = subprocess.run([*command, *options], check=True, stdout=subprocess.PIPE).stdout
        return float(json.loads(report)["median_ns"])

    return measure


def python_timer(
    call: Callable[[Feed], object], feeds: Sequence[Feed], has_workers: bool = True
) -> Timer:
    """Times `call` as `stepwell bench` times a step."""

    def measure(seconds: float) -> float:
        for feed in [*feeds] * 2:
            call(feed)
        times: list[int] = []
        clock = time.perf_counter_ns
        end = clock() + seconds * 1e9
        for feed in cycle(feeds):
            start = clock()
            call(feed)
            stop = clock()
            times.append(stop - start)
            if len(times) >= 5 and stop > end:
                break
        if has_workers:
            time.sleep(0.1)  # Lets them stop spinning before the next runtime is timed.
        return statistics.median(times)

    return measure


def onnxruntime_session(model: Path, threads: int, optimize: bool = True) -> Any:
    """Opens a model in ONNX Runtime."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_call(model: Path, threads: int, optimize: bool = True) -> Callable[[Feed], object]:
    """The same, as a function of its inputs."""
    session = onnxruntime_session(model, threads, optimize)
    return lambda feed: session.run(None, feed)


def take_turns(timers: Mapping[str, Timer], rounds: int, seconds: float) -> list[dict[str, float]]:
    """Each timer's median in each round."""
    return [{name: timer(seconds) for name, timer in timers.items()} for _ in range(rounds)]


def interleave(timers: Mapping[str, Timer], rounds: int, seconds: float) -> dict[str, float]:
    """The lowest median of each timer, over rounds in which they take turns."""
    results = take_turns(timers, rounds, seconds)
    return {name: min(result[name] for result in results) for name in timers}


def paired_ratio(rounds: Sequence[Mapping[str, float]], name: str, base: str) -> float:
    """The median ratio within a round, for differences smaller than the drift."""
    return statistics.median(times[name] / times[base] for times in rounds)
