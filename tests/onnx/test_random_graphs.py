"""Random graphs agree with ONNX Runtime in every mode, over several shapes on one session.

RANDOM_GRAPHS=FIRST:LAST runs another range of seeds.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import onnxruntime as ort
import pytest
import random_graphs
import zoo

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:400").split(":")))
SIZES = (2, 1, 3, 2, 1, 2)  # The repeats come from the plan cache.

MODES = [
    ("--threads=1", "--no-optimize"),
    ("--threads=2",),
    ("--threads=2", "--strategy=pipeline"),
    *(("--threads=1", f"--isa={name}") for name in zoo.instruction_sets()),
]


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for seed in SEEDS:
        model, make_inputs = random_graphs.generate(seed)
        session = ort.InferenceSession(model.SerializeToString(), options)
        names = [port.name for port in model.graph.input]
        feeds = [make_inputs(size) for size in SIZES]
        cases = [(feed, session.run(None, dict(zip(names, feed, strict=True)))) for feed in feeds]
        zoo.write(folder / str(seed), model, cases, rtol=1e-4, atol=2e-5)
    return folder


@pytest.mark.parametrize("mode", MODES, ids=" ".join)
def test_agrees_with_onnxruntime(graphs, mode):
    assert zoo.check(graphs, *mode) == (len(SEEDS) * len(SIZES), {})
