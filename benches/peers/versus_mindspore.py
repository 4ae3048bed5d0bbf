#!/usr/bin/env python3
"""Times MindSpore's graph mode, and Stepwell on the MindIR export of the same cell.

The cost of a kernel or an iteration is the slope between a short and a long run of them, so that
the cost of the call cancels. A training step is timed whole.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
import timing
from mindspore import Tensor, nn, ops

SHORT, LONG = 100, 600


@dataclass
class Workload:
    cell: Any
    cases: Sequence[Sequence[np.ndarray]]
    options: Sequence[str] = ()


class Kernels(nn.Cell):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        for position in range(self.count):
            x = ops.mul(x, y) if position % 2 else ops.add(x, y)
        return x


class Iterations(nn.Cell):  # type: ignore[misc]
    """An iteration is a comparison, a sum and a count."""

    def construct(self, x: Tensor, count: Tensor) -> Tensor:
        total, done = x, ops.zeros_like(count)
        while done < count:
            total, done = total + x, done + 1
        return total


def kernels(lengths: Sequence[int], *options: str) -> Callable[[int], Workload]:
    """Fusion is off, since it would leave Stepwell few kernels to schedule."""
    cases = [[np.full(length, 0.5, np.float32)] * 2 for length in lengths]
    return lambda count: Workload(Kernels(count), cases, ["--no-optimize", *options])


def iterations(count: int) -> Workload:
    return Workload(Iterations(), [[np.ones(16, np.float32), np.array(count, np.int32)]])


def training(layers: Sequence[Any], *shape: int) -> Workload:
    network, rng = nn.SequentialCell(*layers), np.random.default_rng(0)
    loss = nn.WithLossCell(network, nn.SoftmaxCrossEntropyWithLogits(True, "mean"))
    step = nn.TrainOneStepCell(loss, nn.Momentum(network.trainable_params(), 1e-4, 0.9))
    batch = [rng.standard_normal((32, *shape), np.float32), rng.integers(0, 10, 32, np.int32)]
    return Workload(step.set_train(), [batch])


def perceptron() -> Workload:
    return training([nn.Dense(64, 128), nn.ReLU(), nn.Dense(128, 10)], 64)


def lenet() -> Workload:
    layers = []
    for channels in (1, 6), (6, 16):
        layers += [nn.Conv2d(*channels, 5, pad_mode="valid"), nn.ReLU(), nn.MaxPool2d(2, 2)]
    layers += [nn.Flatten(), nn.Dense(400, 120), nn.ReLU(), nn.Dense(120, 84), nn.ReLU()]
    return training([*layers, nn.Dense(84, 10)], 1, 32, 32)


def timers(binary: Path, workload: Workload, folder: Path) -> dict[str, timing.Timer]:
    """Exports the workload to a new folder, and returns a timer for each runtime."""
    folders = [folder / f"case_{number}" for number in range(len(workload.cases))]
    for case, arrays in zip(folders, workload.cases, strict=True):
        case.mkdir(parents=True)
        for position, array in enumerate(arrays):
            np.save(case / f"input_{position}.npy", array)
    feeds = [{str(at): Tensor(array) for at, array in enumerate(case)} for case in workload.cases]
    signature = list(feeds[0].values())
    if len(feeds) > 1:
        signature = [Tensor(shape=[None], dtype=tensor.dtype) for tensor in signature]
        workload.cell.set_inputs(*signature)
    ms.export(workload.cell, *signature, file_name=str(folder / "model"), file_format="MINDIR")
    return {
        "ours": timing.stepwell_timer(binary, folder / "model.mindir", folders, *workload.options),
        "peer": timing.python_timer(lambda feed: workload.cell(*feed.values()).asnumpy(), feeds),
    }


def measure(binary: Path, workloads: Sequence[Workload], rounds: int) -> list[float]:
    """Stepwell's and MindSpore's nanoseconds for one workload, or the slope between two."""
    with tempfile.TemporaryDirectory() as folder:
        every = {
            f"{who} {number}": timer
            for number, workload in enumerate(workloads)
            for who, timer in timers(binary, workload, Path(folder) / str(number)).items()
        }
        times = timing.interleave(every, rounds, seconds=0.25)
    if len(workloads) == 1:
        return [times["ours 0"], times["peer 0"]]
    return [(times[f"{who} 1"] - times[f"{who} 0"]) / (LONG - SHORT) for who in ("ours", "peer")]


def slope(build: Callable[[int], Workload]) -> Callable[[], list[Workload]]:
    return lambda: [build(SHORT), build(LONG)]


ROWS: dict[str, Callable[[], list[Workload]]] = {
    "A kernel": slope(kernels([16])),
    "A kernel, taking turns over nine shapes": slope(kernels(range(12, 21))),
    "The same with no plan cache": slope(kernels(range(12, 21), "--plan-cache=0")),
    "A `while` iteration": slope(iterations),
    "Training step, MLP 64-128-10": lambda: [perceptron()],
    "Training step, LeNet-5": lambda: [lenet()],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""], help="words of the rows to measure")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    binary = timing.build_stepwell()
    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_recursion_limit(100 * LONG)
    print("| ns | Stepwell | MindSpore | Ratio |\n|---|--:|--:|--:|")
    for label, build in ROWS.items():
        if any(word in label for word in arguments.rows):
            ours, peer = measure(binary, build(), arguments.rounds)
            print(f"| {label} | {ours:,.1f} | {peer:,.0f} | {peer / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
