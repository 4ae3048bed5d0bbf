"""ONNX's own node tests: each passes, or stands below with the reason."""

import re

import pytest
import zoo

REFUSAL = re.compile(r"unsupported operators|not supported|opset \d+ is outside")

REFUSED = {
    r"equal_string.*|string_.*|strnormalizer_.*|regex_full_match_.*": "strings",
    r"ai_onnx_ml_.*": "the domain ai.onnx.ml",
    r"adagrad.*|adam.*|.*momentum.*": "the domain ai.onnx.preview.training",
    r"image_decoder_.*": "needs image codecs",
    r"dequantizepacked_empty": "GGUF's format Q2_K",
    r"not_\dd": "opset 1",
}

DIFFERENT = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "expects NumPy's own random numbers",
    r"dft_inverse(_opset19)?": "expects NumPy's rounding noise where the answer is 0",
    r"attention_4d_causal_fp16_expanded": (
        "expects a softmax that rounds each of its steps to f16; two results differ by two units"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what a window overhangs the padding by, which ONNX Runtime does not either"
    ),
}

DIFFERENT_UNFUSED = {
    r"logsoftmax_small_log_probability.*_expanded.*": "the spelled-out sum rounds to 1",
}


def matching(names, patterns):
    return {name for name in names if re.fullmatch("|".join(patterns), name)}


@pytest.mark.parametrize(
    ("options", "different", "least"),
    [((), DIFFERENT, 2164), (("--no-optimize",), DIFFERENT | DIFFERENT_UNFUSED, 2146)],
)
def test_the_lists_are_all_that_fails(node_cases, options, different, least):
    passed, failures = zoo.check(node_cases, "--poison", "--seed=0", *options)
    refused = {name for name, message in failures.items() if REFUSAL.search(message)}
    assert refused == matching((path.name for path in node_cases.iterdir()), REFUSED)
    others = failures.keys() - refused
    assert {name: failures[name] for name in others - matching(others, different)} == {}
    assert [pattern for pattern in different if not matching(others, [pattern])] == []
    assert passed >= least
