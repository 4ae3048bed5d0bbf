#!/usr/bin/env python3
"""Times what scheduling one kernel and one loop iteration costs in Stepwell and ONNX Runtime.

Each figure is the slope between a short and a long graph of additions on about 16 floats, so
that the cost of the call cancels. Optimisation is off in both, on one thread.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import timing
from onnx import TensorProto, helper, numpy_helper

SHORT, LONG = 100, 2100
ONE = numpy_helper.from_array(np.ones(1, np.float32), "one")


def floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["length"])


def chain(kernels: int) -> onnx.GraphProto:
    nodes = [helper.make_node("Add", [f"x{i}", "one"], [f"x{i + 1}"]) for i in range(kernels)]
    return helper.make_graph(nodes, "chain", [floats("x0")], [floats(f"x{kernels}")], [ONE])


def loop(trips: int) -> onnx.GraphProto:
    number = helper.make_tensor_value_info("number", TensorProto.INT64, [])
    going = helper.make_tensor_value_info("going", TensorProto.BOOL, [])
    add = helper.make_node("Add", ["before", "one"], ["after"])
    body = helper.make_graph(
        [add], "body", [number, going, floats("before")], [going, floats("after")]
    )
    node = helper.make_node("Loop", ["trips", "enter", "x0"], ["y"], body=body)
    constants = {"trips": np.array(trips, np.int64), "enter": np.array(True)}
    weights = [ONE, *(numpy_helper.from_array(value, name) for name, value in constants.items())]
    return helper.make_graph([node], "loop", [floats("x0")], [floats("y")], weights)


def write_case(folder: Path, length: int) -> Path:
    case = folder / f"length_{length}"
    case.mkdir(exist_ok=True)
    tensor = numpy_helper.from_array(np.zeros(length, np.float32), "x0")
    onnx.save_tensor(tensor, case / "input_0.pb")
    return case


def slopes(
    binary: Path, build: Callable[[int], onnx.GraphProto], lengths: Sequence[int], rounds: int
) -> tuple[float, float]:
    """Stepwell's and ONNX Runtime's nanoseconds for one more unit of what `build` makes."""
    with tempfile.TemporaryDirectory() as name:
        cases = [write_case(Path(name), length) for length in lengths]
        feeds = [timing.read_feed(case) for case in cases]
        timers = {}
        for size in (SHORT, LONG):
            model = Path(name) / f"{size}.onnx"
            opsets = [helper.make_opsetid("", 17)]
            onnx.save(helper.make_model(build(size), opset_imports=opsets, ir_version=8), model)
            # With no cache, every change of shape is planned as if it had never been seen.
            options = ("--threads=1", "--no-optimize", "--plan-cache=0")
            timers[f"ours {size}"] = timing.stepwell_timer(binary, model, cases, *options)
            call = timing.onnxruntime_call(model, threads=1, optimize=False)
            timers[f"peer {size}"] = timing.python_timer(call, feeds)
        times = timing.interleave(timers, rounds, seconds=0.2)
    ours, peer = (times[f"{who} {LONG}"] - times[f"{who} {SHORT}"] for who in ("ours", "peer"))
    return ours / (LONG - SHORT), peer / (LONG - SHORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    binary = timing.build_stepwell()
    print("| ns | Stepwell | ORT | ORT / us |\n|---|--:|--:|--:|")
    for label, build, lengths in (
        ("a kernel, on a cached plan", chain, [16]),
        ("a kernel, with a new shape on every step", chain, range(9, 24)),
        ("an iteration of a one-kernel loop", loop, [16]),
    ):
        ours, peer = slopes(binary, build, lengths, rounds)
        print(f"| {label} | {ours:.1f} | {peer:.0f} | {peer / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
