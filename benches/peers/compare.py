#!/usr/bin/env python3
"""Times Stepwell, ONNX Runtime and OpenVINO on the models that make_models.py lays out.

Prints a Markdown table for each number of threads. A ratio above 1 means that Stepwell is faster.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import openvino
import timing
from timing import Feed


def openvino_call(model: Path, threads: int, feed: Feed) -> Callable[[Feed], object] | None:
    """Opens a model in OpenVINO at f32, unless it cannot run `feed`."""
    config = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    try:
        request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
        request.infer(feed)
    except RuntimeError:
        return None
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)


def arithmetic(binary: Path, model: Path, case: Path) -> float:
    """The operations of a step's products and convolutions, done plainly."""
    command = [str(binary), "profile", str(model), f"--inputs={case}", "--json", "--steps=1"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(sum(operator["flops"] for operator in report.values()))


def measure(
    binary: Path, folder: Path, threads: int, rounds: int, seconds: float
) -> Iterator[tuple[str, float, dict[str, float]]]:
    """For each case of a model, its label, its operations and each runtime's nanoseconds."""
    model = folder / "model.onnx"
    labels = json.loads((folder / "data.json").read_text(encoding="utf-8"))["cases"]
    cases = [folder / f"test_data_set_{number}" for number in range(len(labels))]
    peers = {
        "onnxruntime": timing.onnxruntime_call(model, threads),
        "openvino": openvino_call(model, threads, timing.read_feed(cases[0])),
    }
    for label, case in zip(labels, cases, strict=True):
        feeds = [timing.read_feed(case)]
        timers = {name: timing.python_timer(call, feeds) for name, call in peers.items() if call}
        timers["stepwell"] = timing.stepwell_timer(binary, model, [case], f"--threads={threads}")
        times = timing.interleave(timers, rounds, seconds)
        yield f"{folder.name}, {label}", arithmetic(binary, model, case), times


def choose_models(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Path]:
    """The folders of the models that the arguments name, or of all."""
    found = sorted(path.parent for path in args.models.glob("*/model.onnx"))
    folders = [args.models / name for name in args.names] or found
    if not folders or set(folders) - set(found):
        parser.error(f"{args.models} holds: {', '.join(path.name for path in found) or 'no model'}")
    return folders


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that make_models.py wrote")
    parser.add_argument("names", nargs="*", help="default: every model in it")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each runtime in a round")
    parser.add_argument("--peak", type=float, default=267, help="a core's FMA limit, in GFLOP/s")
    args = parser.parse_args()
    folders, binary = choose_models(parser, args), timing.build_stepwell()

    for threads in args.threads:
        title = f"Model, case; {threads} thread{'s' * (threads > 1)}"
        print_header(title, "Stepwell, ms", "ORT, ms", "OV, ms", "Ratio", "Of the FMA limit")
        ratios = []
        for folder in folders:
            for label, flops, times in measure(binary, folder, threads, args.rounds, args.seconds):
                ours = times.pop("stepwell")
                ratios.append(min(times.values()) / ours)
                spent = (ours, times["onnxruntime"], times.get("openvino"))
                cells = (f"{time / 1e6:.3g}" if time else "fails" for time in spent)
                share = flops / ours / (args.peak * threads)
                print_row(label, *cells, f"{ratios[-1]:.2f}", f"{share:.0%}")
        print_row("Geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", "")


if __name__ == "__main__":
    main()
