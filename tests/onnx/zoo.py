"""Writes models in the ONNX model-zoo layout, and checks them with the `stepwell` command."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).resolve().parents[2]
STEPWELL = Path(os.environ["STEPWELL"]).resolve()


def model_folder(name):
    """A model that make_models.py wrote to STEPWELL_MODELS. Without it, the test is skipped."""
    folder = Path(os.environ.get("STEPWELL_MODELS", ROOT / "models")).resolve() / name
    if not folder.exists():
        pytest.skip(f"there is no {folder}")
    return folder


def message(port, value):
    if isinstance(value, onnx.TensorProto):
        return value
    if port.type.HasField("optional_type"):
        return numpy_helper.from_optional(value)
    if isinstance(value, list):
        return numpy_helper.from_list(value)
    return numpy_helper.from_array(np.asarray(value))


def write(folder, model, cases, rtol, atol):
    """`cases` holds a list of inputs and a list of outputs for each case."""
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": rtol, "atol": atol}))
    for number, (inputs, outputs) in enumerate(cases):
        case = folder / f"test_data_set_{number}"
        case.mkdir()
        sides = (("input", model.graph.input, inputs), ("output", model.graph.output, outputs))
        for kind, ports, values in sides:
            for index, (port, value) in enumerate(zip(ports, values, strict=False)):
                (case / f"{kind}_{index}.pb").write_bytes(message(port, value).SerializeToString())


def check(*arguments):
    return summary(report(*arguments))


def report(*arguments):
    result = subprocess.run([STEPWELL, "check", *arguments], capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout


def summary(report):
    """Returns the number of cases that pass, and the message of each model that has a failure."""
    failures = re.findall(r"^FAIL  (\S+?)(?: \(case \d+\))?: (.*)", report, re.MULTILINE)
    passed = int(re.search(r"^(\d+) passed", report, re.MULTILINE)[1])
    return passed, {Path(path).name: message for path, message in failures}


def devices():
    return subprocess.run([STEPWELL, "devices"], capture_output=True, text=True, check=True).stdout


def instruction_sets():
    return devices().split("instruction sets: ")[1].splitlines()[0].split(", ")
