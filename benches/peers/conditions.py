#!/usr/bin/env python3
"""Checks what matters besides the time of a step, on the models that make_models.py lays out.

Prints Markdown tables: loading and memory beside ONNX Runtime, new lengths on every call, AVX2,
a busy core, and the processor time of a session that mostly waits. It needs Linux and two cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import compare
import numpy
import onnx
import timing
from timing import Feed

# A child starts with its parent's peak of memory, so a small interpreter stands between them.
MEASURED = """
import json, os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(json.dumps({"peak": usage.ru_maxrss / 1024, "cpu": usage.ru_utime + usage.ru_stime}))
sys.exit(status != 0)
"""

# What Python and NumPy take is reported, so that it does not count against ONNX Runtime.
ONNXRUNTIME_LOAD = """
import json, resource, sys, time, numpy
python = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
import onnxruntime
feed, options = dict(numpy.load(sys.argv[2])), onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
start = time.perf_counter_ns()
onnxruntime.InferenceSession(sys.argv[1], options).run(None, feed)
print(json.dumps({"ns": time.perf_counter_ns() - start, "python": python}))
"""

PAUSE = 0.03

# For some models, a case, and its inputs with a length that is shorter by a given amount.
SHORTER: dict[str, tuple[int, Callable[[str, Any, int], Any]]] = {
    "minilm": (1, lambda _, x, by: x[:, by:]),
    "minilm_int8": (1, lambda _, x, by: x[:, by:]),
    "ppocr_rec": (0, lambda _, x, by: x[..., by:]),
    "piper": (0, lambda name, x, by: {"input": x[..., by:], "input_lengths": x - by}.get(name, x)),
    "smollm2": (
        1,
        lambda name, x, by: x[:, :, by:] if x.ndim == 4 else x[:, by:] if "mask" in name else x,
    ),
}


def measured(*command: str | Path) -> dict[str, float]:
    """What a command prints as JSON, with its peak of memory in MB and its processor seconds."""
    wrapped = [sys.executable, "-I", "-S", "-c", MEASURED, *command]
    lines = subprocess.run(wrapped, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return {key: value for line in lines for key, value in json.loads(line).items()}


class Subject:
    """One model, on its first case."""

    def __init__(self, binary: Path, folder: Path, rounds: int, seconds: float) -> None:
        self.binary, self.folder, self.rounds, self.seconds = binary, folder, rounds, seconds
        self.model, self.case = folder / "model.onnx", folder / "test_data_set_0"

    def bench(self, *options: str) -> dict[str, float]:
        return measured(
            self.binary, "bench", self.model, f"--inputs={self.case}", "--json", *options
        )

    def ratio(self, cases: Sequence[Path], tried: list[str], usual: list[str]) -> float:
        """The time of a step with the options `tried`, over that with the `usual` ones."""
        timers = {
            name: timing.stepwell_timer(self.binary, self.model, cases, *options)
            for name, options in (("tried", tried), ("usual", usual))
        }
        rounds = timing.take_turns(timers, self.rounds, self.seconds)
        return timing.paired_ratio(rounds, "tried", "usual")

    def loading(self, scratch: Path) -> Iterator[str]:
        """Each runtime's milliseconds to the first result and peak of memory, and the ratios."""
        numpy.savez(scratch / "feed.npz", allow_pickle=False, **timing.read_feed(self.case))
        ours, theirs = [], []
        for _ in range(self.rounds):
            run = self.bench("--threads=1", "--steps=1")
            ours.append(((run["load_ns"] + run["first_ns"]) / 1e6, run["peak"]))
            run = measured(sys.executable, "-c", ONNXRUNTIME_LOAD, self.model, scratch / "feed.npz")
            theirs.append((run["ns"] / 1e6, run["peak"] - run["python"]))
        for own, other in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True):
            yield from (f"{min(own):.0f}", f"{min(other):.0f}", f"{min(other) / min(own):.1f}")

    def new_lengths(self, scratch: Path) -> str:
        """How much slower eight lengths are when no plan is cached than when all are."""
        if self.folder.name not in SHORTER:
            return ""
        number, shorten = SHORTER[self.folder.name]
        feed = timing.read_feed(self.folder / f"test_data_set_{number}")
        cases = [scratch / f"{self.folder.name}_{by}" for by in range(8)]
        for by, case in enumerate(cases):
            write_feed({name: shorten(name, x, by) for name, x in feed.items()}, case)
        return f"{self.ratio(cases, ['--threads=1', '--plan-cache=0'], ['--threads=1']) - 1:+.0%}"

    def avx2(self) -> str:
        """Its speed, as a share of the fastest instruction set's."""
        return f"{self.ratio([self.case], ['--threads=1'], ['--threads=1', '--isa=avx2']):.0%}"

    def busy_core(self) -> str:
        """How much slower two threads are than one, while another process has one of the cores."""
        spin = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\nwhile 1: 0"
        with subprocess.Popen([sys.executable, "-c", spin]) as busy:
            try:
                return f"{self.ratio([self.case], ['--threads=2'], ['--threads=1']) - 1:+.0%}"
            finally:
                busy.kill()


def idle_share(binary: Path, folder: Path) -> float:
    """The share of a core that pauses between short calls add to what two threads use."""
    steps, case = 200, folder / "test_data_set_2"
    command = [binary, "bench", folder / "model.onnx", f"--inputs={case}", "--threads=2", "--json"]
    paused, busy = (
        measured(*map(str, command), f"--steps={steps}", f"--pause={pause}")["cpu"]
        for pause in (PAUSE, 0)
    )
    return (paused - busy) / (steps * PAUSE)


def write_feed(feed: Feed, case: Path) -> None:
    case.mkdir()
    for number, (name, value) in enumerate(feed.items()):
        onnx.save_tensor(onnx.numpy_helper.from_array(value, name), case / f"input_{number}.pb")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that make_models.py wrote")
    parser.add_argument("names", nargs="*", help="default: every model in it")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each timing in a round")
    parser.add_argument("--only", choices=["loading", "running"], help="print one of the tables")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    binary, folders = timing.build_stepwell(), compare.choose_models(parser, args)
    subjects = [Subject(binary, folder, args.rounds, args.seconds) for folder in folders]

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.only != "running":
            compare.print_header(
                "Model", "First result, ms", "ORT", "Ratio", "Peak, MB", "ORT", "Ratio"
            )
            for subject in subjects:
                compare.print_row(subject.folder.name, *subject.loading(scratch))
        if args.only != "loading":
            compare.print_header("Model", "New lengths", "AVX2", "Busy core")
            for subject in subjects:
                cells = subject.new_lengths(scratch), subject.avx2(), subject.busy_core()
                compare.print_row(subject.folder.name, *cells)
            if (folder := args.models / "silero_vad") in folders:
                share = idle_share(binary, folder)
                print(f"\nPauses of {PAUSE * 1e3:.0f} ms cost silero_vad {share:.1%} of a core.")


if __name__ == "__main__":
    main()
