#!/usr/bin/env python3
"""Times single operators in Stepwell and in ONNX Runtime, at a small and a large size.

Prints a Markdown table. A ratio above 1 means that Stepwell is faster. ONNX Runtime's inputs and
outputs are bound beforehand. At the small size its call from Python would still outweigh the
operator, so each runtime's time there is the slope from one copy of the operator to many.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import onnx
import operator_cases
import timing
from onnx import helper, numpy_helper
from operator_cases import Node
from timing import Timer

COPIES = 17
LEAST_RATIO = 0.8


def write_model(folder: Path, node: Node, copies: int) -> None:
    """Each copy has its own inputs, so that no runtime can merge them."""
    folder.mkdir()
    domain, _, op = node.op.rpartition(".")
    shared = ["" if array is None else f"w{index}" for index, array in enumerate(node.constants)]
    pairs = zip(node.constants, shared, strict=True)
    weights = [numpy_helper.from_array(array, name) for array, name in pairs if array is not None]
    nodes, inputs, outputs = [], list[onnx.ValueInfoProto](), []
    for copy in range(copies):
        names = [f"x{copy}_{index}" for index in range(len(node.fed))]
        results = [f"y{copy}_{index}" for index in range(node.outputs)]
        for name, array in zip(names, node.fed, strict=True):
            tensor = numpy_helper.from_array(array, name)
            onnx.save_tensor(tensor, folder / f"input_{len(inputs)}.pb")
            # Open sizes keep a runtime from computing a Shape at load.
            inputs.append(
                helper.make_tensor_value_info(
                    name,
                    tensor.data_type,
                    ["n", *array.shape[1:]] if op == "Shape" else array.shape,
                )
            )
        nodes.append(
            helper.make_node(op, names + shared, results, domain=domain, **node.attributes)
        )
        outputs += [helper.make_empty_tensor_value_info(name) for name in results]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, op, inputs, outputs, weights)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")


def bound_timer(folder: Path, threads: int) -> Timer:
    session = timing.onnxruntime_session(folder / "model.onnx", threads)
    binding, feed = session.io_binding(), timing.read_feed(folder)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return timing.python_timer(lambda _: session.run_with_iobinding(binding), [feed], threads > 1)


def measure(binary: Path, node: Node, counts: list[int], args: argparse.Namespace) -> list[float]:
    """Nanoseconds in Stepwell and in ONNX Runtime. With two counts of copies, it is the slope."""
    timers = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            folder, threads = Path(scratch, str(count)), f"--threads={args.threads}"
            write_model(folder, node, count)
            timers[f"ours{count}"] = timing.stepwell_timer(
                binary, folder / "model.onnx", [folder], threads
            )
            timers[f"peer{count}"] = bound_timer(folder, args.threads)
        times = timing.interleave(timers, args.rounds, args.seconds)
    if len(counts) == 1:
        return [times["ours1"], times["peer1"]]
    return [
        max(times[f"{who}{COPIES}"] - times[f"{who}1"], 1) / (COPIES - 1)
        for who in ("ours", "peer")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="times the names that match it")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each runtime in a round")
    args = parser.parse_args()
    cases = {
        name: case for name, case in operator_cases.cases().items() if re.search(args.pattern, name)
    }
    if not cases:
        parser.error(f"no operator matches '{args.pattern}'")

    binary, ratios = timing.build_stepwell(), {}
    print("| µs | small | ORT | ratio | large | ORT | ratio |\n|---|--:|--:|--:|--:|--:|--:|")
    for name, (small, large) in cases.items():
        times = [measure(binary, small, [1, COPIES], args), measure(binary, large, [1], args)]
        ratios[name] = [peer / ours for ours, peer in times]
        cells = (f"{ours / 1e3:.3g} | {peer / 1e3:.3g} | {peer / ours:.2f}" for ours, peer in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (statistics.geometric_mean(column) for column in zip(*ratios.values(), strict=True))
    print("| geometric mean | | | {:.2f} | | | {:.2f} |".format(*means))
    slow = [name for name, both in ratios.items() if min(both) < LEAST_RATIO]
    print(f"\nUnder {LEAST_RATIO}: {'; '.join(slow) or 'none'}")


if __name__ == "__main__":
    main()
