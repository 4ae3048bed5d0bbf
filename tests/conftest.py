"""What all of the Python tests share. STEPWELL is the command, with the examples beside it."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.
os.environ.setdefault("STEPWELL", str(ROOT / "target/debug/stepwell"))


@pytest.fixture
def example():
    """Runs one of the engine's examples, which `cargo test --workspace` has built."""

    def run(name, *arguments):
        command = [Path(os.environ["STEPWELL"]).with_name("examples") / name, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    return run
