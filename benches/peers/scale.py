#!/usr/bin/env python3
"""Shows how time and memory grow when a model is ten times the usual size, in three ways.

Each figure is of a whole `stepwell run`. The largest model takes 5 GB of disk and of memory.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import overhead
import timing
from onnx import TensorProto, helper

WIDTH = 4096


def many_kernels(_folder: Path, count: int) -> onnx.GraphProto:
    return overhead.chain(count)


def many_inputs(_folder: Path, count: int) -> onnx.GraphProto:
    nodes = [helper.make_node("Neg", [f"x{i}"], [f"y{i}"]) for i in range(count)]
    inputs, outputs = ([overhead.floats(f"{name}{i}") for i in range(count)] for name in "xy")
    return helper.make_graph(nodes, "wide", inputs, outputs)


def many_weights(folder: Path, count: int) -> onnx.GraphProto:
    """A chain of products with 64 MiB of external data each."""
    weights, values = [], np.random.default_rng(0).random((WIDTH, WIDTH), np.float32) / WIDTH
    with (folder / "weights").open("wb") as file:
        for i in range(count):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=values.shape)
            place = {"location": "weights", "offset": file.tell(), "length": values.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            weight.data_location = TensorProto.EXTERNAL
            weights.append(weight)
            values[0, 0] = i
            file.write(values.data)
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(count)]
    ports = overhead.floats("x0"), overhead.floats(f"x{count}")
    return helper.make_graph(nodes, "heavy", ports[:1], ports[1:], weights)


def measure(binary: Path, build: Callable[[Path, int], onnx.GraphProto], size: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        model, report = Path(name) / "model.onnx", Path(name) / "peak"
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(build(Path(name), size), opset_imports=opsets), model)
        os.sync()
        length = WIDTH if build is many_weights else 16
        command = [str(binary), "run", str(model), f"--dim=length={length}"]
        # GNU time, because a child's own count starts from this process's peak.
        timed, start = ["time", "--format=%M", f"--output={report}", *command], time.perf_counter()
        subprocess.run(timed, check=True, capture_output=True)
        return (
            f"{size:,} | {time.perf_counter() - start:.3f} | {int(report.read_text()) / 1e3:,.0f}"
        )


def main() -> None:
    binary = timing.build_stepwell()
    print("| | Usual | s | MB | Ten times | s | MB |\n|---|--:|--:|--:|--:|--:|--:|")
    for label, build, size in (
        ("Nodes", many_kernels, 100_000),
        ("Inputs, and as many outputs", many_inputs, 100),
        ("External weights of 64 MiB", many_weights, 8),
    ):
        cells = (measure(binary, build, size * factor) for factor in (1, 10))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
