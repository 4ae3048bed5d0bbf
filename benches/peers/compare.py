#!/usr/bin/env python3
"""Times Stepwell, ONNX Runtime and OpenVINO on the models that make_models.py lays out.

Prints a Markdown table. A ratio above 1 means that Stepwell is faster.
"""

import argparse
import json
import statistics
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


def measure(
    binary: Path, folder: Path, threads: int, rounds: int, seconds: float
) -> Iterator[tuple[str, dict[str, float]]]:
    """For each case of a model, its label and each runtime's nanoseconds."""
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
        yield f"{folder.name}, {label}", timing.interleave(timers, rounds, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that make_models.py wrote")
    parser.add_argument("names", nargs="*", help="default: every model in it")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each runtime in a round")
    args = parser.parse_args()
    found = sorted(path.parent for path in args.models.glob("*/model.onnx"))
    folders = [args.models / name for name in args.names] or found
    if not folders or set(folders) - set(found):
        parser.error(f"{args.models} holds: {', '.join(path.name for path in found) or 'no model'}")

    binary = timing.build_stepwell()
    for threads in args.threads:
        print(f"\n| threads: {threads} | Stepwell ms | ORT ms | OV ms | ORT / us | best / us |")
        print("|---|--:|--:|--:|--:|--:|")
        ratios = []
        for folder in folders:
            for label, times in measure(binary, folder, threads, args.rounds, args.seconds):
                ours = times.pop("stepwell")
                ratios.append((times["onnxruntime"] / ours, min(times.values()) / ours))
                spent = (ours, times["onnxruntime"], times.get("openvino"))
                cells = [f"{time / 1e6:.3g}" if time else "fails" for time in spent]
                cells += [f"{ratio:.2f}" for ratio in ratios[-1]]
                print(f"| {label} | {' | '.join(cells)} |", flush=True)
        means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
        print("| geometric mean | | | | {:.2f} | {:.2f} |".format(*means))


if __name__ == "__main__":
    main()
