"""The examples of extending the engine print what the manual says that they do."""

import re

import pytest

EXPECTED = {
    "kernel_statistics": r"probabilities: Seen \{ launches: 10, largest: 0\.\d+ \}",
    "calibrate": r"features: -2\.000 to 3\.000, scale 0\.01961, zero point -26\n",
    "early_stopping": r"stopped after 20 of 1000 steps",
    "custom_operator": r"f32 \[2\] \[0\.0, 1\.28539",
    "custom_fusion": r"f32 \[2\] \[5\.0, (5\.0000|4\.9999)\d+e30\]",
    "async_device": r"cpu: (\[.*\])\n.*\ncoprocessor: \1\n  Device: Upload .* MatMul .* Download",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, example):
    printed = example(name).stdout
    assert re.search(EXPECTED[name], printed), printed
