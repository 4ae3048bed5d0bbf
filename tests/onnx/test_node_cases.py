"""ONNX's own node tests: each passes or is refused, and none gives a wrong answer."""

import re
import warnings

import pytest
import zoo
from onnx.backend.test.case.node import collect_testcases

REFUSAL = re.compile(r"unsupported|not supported|only dense|on f32 only|opset \d+ is outside")

EXCUSED = {
    r"test_bernoulli.*_expanded": "expects NumPy's own random numbers",
    r"test_logsoftmax_small_log_probability.*_expanded.*": "the spelled-out sum rounds to 1",
    r"test_dft_inverse(_opset19)?": "expects NumPy's rounding noise where the answer is 0",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what a window overhangs the padding by, which ONNX Runtime does not either"
    ),
}


@pytest.fixture(scope="module")
def node_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        ports = [*case.model.graph.input, *case.model.graph.output]
        if all(port.type.HasField("tensor_type") for port in ports):
            zoo.write(folder / case.name, case.model, case.data_sets, case.rtol, case.atol)
    return folder


@pytest.mark.parametrize("options", [(), ("--no-optimize",)])
def test_no_wrong_answer(node_cases, options):
    passed, failures = zoo.check(node_cases, *options)
    wrong = {name: message for name, message in failures.items() if not REFUSAL.search(message)}
    assert {name: wrong[name] for name in wrong if not re.fullmatch("|".join(EXCUSED), name)} == {}
    assert passed >= 1099
