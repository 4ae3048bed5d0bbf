"""Random graphs agree with ONNX Runtime in every mode, over several shapes on one session."""

import pytest
import zoo

# These must also agree with each other to the last digit that is reported.
EXACT = [
    ("--threads=1", "--strategy=step"),
    ("--threads=2",),
    ("--threads=2", "--strategy=pipeline"),
]
CLOSE = [
    ("--threads=1", "--no-optimize"),
    *(("--threads=1", f"--isa={name}") for name in zoo.instruction_sets()[1:]),
]


def test_threads_and_strategies_change_nothing(graphs):
    first, *others = (zoo.report(graphs, "--poison", *mode) for mode in EXACT)
    assert zoo.summary(first)[1] == {}
    assert [set(other.splitlines()) - set(first.splitlines()) for other in others] == [set(), set()]


@pytest.mark.parametrize("mode", CLOSE, ids=" ".join)
def test_agrees_with_onnxruntime(graphs, mode):
    passed, failures = zoo.check(graphs, "--poison", *mode)
    assert failures == {}
    assert passed == len(list(graphs.glob("*/test_data_set_*")))
