"""The digits example, on scikit-learn's data."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_a_resumed_run_equals_an_unbroken_one_and_labels_held_back_digits(tmp_path, example):
    data, state = tmp_path / "digits.npz", tmp_path / "state.safetensors"
    script = ROOT / "engine/examples/train_digits/data.py"
    subprocess.run([sys.executable, script, data], check=True)
    report = example("train_digits", data, state).stdout
    assert "weights are the same in both runs" in report
    assert float(re.search(r"held-back digits: (.*)%", report)[1]) > 95
