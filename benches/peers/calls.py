#!/usr/bin/env python3
"""Times a whole call from Rust, C and Python, beside ONNX Runtime's, and compares library sizes.

It needs the `stepwell` package installed. ONNX Runtime's C library is the one in its wheel, which
has no headers: conda-forge's `onnxruntime-cpp` has them.
"""

import argparse
import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from types import ModuleType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import numpy as np
import onnx
import onnxruntime
import overhead
import stepwell
import timing
from onnx import helper

SIZE, POINTER, TEXT = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_char_p
C_CALLS = 3_000
ROUNDS = 101


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("name", TEXT), ("dtype", ctypes.c_uint32), ("rank", SIZE), ("shape", POINTER)),
        *(("strides", POINTER), ("data", POINTER), ("bytes", SIZE)),
    )


class Trial(ctypes.Structure):
    _fields_ = (
        *(("model", TEXT), ("inputs", ctypes.POINTER(Tensor)), ("input_count", SIZE)),
        *(("outputs", ctypes.POINTER(TEXT)), ("output_count", SIZE)),
        *(("times", POINTER), ("calls", SIZE)),
    )


def build_driver(folder: Path, headers: Path) -> ctypes.CDLL:
    """Installs the C library in `folder`, prints its size, and links calls.c with both."""
    install = ["make", "-sC", str(timing.ROOT / "frontends/c"), "install", f"PREFIX={folder}"]
    subprocess.run([*install, "CARGO_FLAGS=--no-default-features"], check=True)
    ours, theirs = folder / "lib/libstepwell.so", folder / "lib/libonnxruntime.so.1"
    (shipped,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    subprocess.run(["strip", ours], check=True)
    subprocess.run(["strip", shipped, "-o", theirs], check=True)
    sizes = [library.stat().st_size / 1e6 for library in (ours, theirs)]
    print("Stripped C library: {:.1f} MB, against {:.1f} MB\n".format(*sizes))

    driver, source = folder / "calls.so", Path(__file__).with_suffix(".c")
    flags = ["-O2", "-shared", "-fPIC", f"-I{folder}/include", f"-I{headers}"]
    link = [str(ours), str(theirs), f"-Wl,-rpath,{folder}/lib"]
    subprocess.run(["cc", *flags, "-o", str(driver), str(source), *link], check=True)
    return ctypes.CDLL(str(driver))


def c_timer(driver: ctypes.CDLL, runtime: str, model: Path, feed: timing.Feed) -> timing.Timer:
    outputs = [output.name.encode() for output in onnx.load(model).graph.output]
    shapes = {name: np.array(array.shape, np.uintp) for name, array in feed.items()}

    def describe(name: str) -> Tensor:
        array, shape = feed[name], shapes[name].ctypes.data
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Tensor(name.encode(), code, array.ndim, shape, None, array.ctypes.data, array.nbytes)

    def measure(_seconds: float) -> float:
        inputs, times = (Tensor * len(feed))(*map(describe, feed)), np.zeros(C_CALLS, np.int64)
        names = (TEXT * len(outputs))(*outputs)
        trial = Trial(
            bytes(model), inputs, len(feed), names, len(names), times.ctypes.data, C_CALLS
        )
        driver[f"time_{runtime}"](ctypes.byref(trial))
        return float(np.median(times))

    return measure


def python_timer(runtime: ModuleType, model: Path, feed: timing.Feed) -> timing.Timer:
    """Opens a session for each round, as the other timers do: where its weights land matters."""

    def measure(seconds: float) -> float:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        run = functools.partial(runtime.InferenceSession(model, options).run, None)
        return timing.python_timer(run, [feed], has_workers=False)(seconds)

    return measure


def report(label: str, model: Path, case: Path, binary: Path, driver: ctypes.CDLL) -> None:
    feed = timing.read_feed(case)
    timers = {
        "ORT C": c_timer(driver, "onnxruntime", model, feed),
        "C": c_timer(driver, "stepwell", model, feed),
        "Rust": timing.stepwell_timer(binary, model, [case], "--threads=1"),
        "Python": python_timer(stepwell, model, feed),
        "ORT Python": python_timer(onnxruntime, model, feed),
    }
    rounds = timing.take_turns(timers, ROUNDS, seconds=0.05)
    ratio = functools.partial(timing.paired_ratio, rounds)
    cells = [label, f"{statistics.median(times['Rust'] for times in rounds):,.0f}"]
    for language in ("C", "Python"):
        cells += [
            f"{ratio(language, 'Rust') - 1:+.1%}",
            f"{ratio(f'ORT {language}', language):.2f}",
        ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder that make_models.py wrote")
    parser.add_argument("headers", type=Path, help="the folder of onnxruntime_c_api.h")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, binary = Path(name), timing.build_stepwell()
        driver, model = build_driver(folder, options.headers), folder / "add.onnx"
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Virtual cores differ in speed.
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(overhead.chain(1), opset_imports=opsets, ir_version=8), model)
        print("| A call | Rust, ns | C adds | ORT / C | Python adds | ORT / Python |")
        print("|---|--:|--:|--:|--:|--:|")
        report("One kernel", model, overhead.write_case(folder, 16), binary, driver)
        vad = options.models / "silero_vad"
        report("silero_vad", vad / "model.onnx", vad / "test_data_set_0", binary, driver)


if __name__ == "__main__":
    main()
