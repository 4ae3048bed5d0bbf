"""Real models give the same results after ONNX Runtime's optimisers have fused their operators."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import onnx
import onnxruntime as ort
import pytest
import zoo
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model


def by_session(source, target):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(source, options)


def by_transformers_tool(source, target):
    options = FusionOptions("bert")
    options.enable_shape_inference = False  # It needs SymPy.
    fused = optimize_model(str(source), "bert", optimization_options=options, opt_level=0)
    fused.save_model_to_file(str(target))


@pytest.mark.parametrize(
    ("name", "optimise", "fused"),
    [
        ("minilm", by_session, {"BiasGelu", "FusedMatMul"}),
        (
            "minilm",
            by_transformers_tool,
            {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization"},
        ),
        ("silero_vad", by_session, set()),
        ("piper", by_session, {"FusedConv"}),
    ],
)
def test_results_stay(tmp_path, name, optimise, fused):
    source = zoo.model_folder(name)
    for path in [source / "data.json", *source.glob("test_data_set_*")]:
        (tmp_path / path.name).symlink_to(path)
    optimise(source / "model.onnx", tmp_path / "model.onnx")
    assert fused <= {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert zoo.check(tmp_path)[1] == {}
