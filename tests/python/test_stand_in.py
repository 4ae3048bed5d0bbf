"""`InferenceSession` and `onnx.backend`, against ONNX Runtime and ONNX's own cases."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import stepwell
import stepwell.backend
from samples import DOUBLE, ENDLESS, FEED, FOREVER, TINY, parsed


@pytest.mark.parametrize("source", [TINY, str(TINY), TINY.read_bytes()], ids=type)
@pytest.mark.parametrize("names", [None, [], ["next_state"], ("next_state", "probabilities")])
def test_run_gives_what_onnxruntime_does(source, names):
    feed = FEED | {"features": FEED["features"].tolist()}
    ours, theirs = (
        runtime.InferenceSession(source).run(names, feed) for runtime in (stepwell, onnxruntime)
    )
    assert isinstance(ours, list) and all(array.flags.writeable for array in ours)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_a_model_is_described_as_onnxruntime_does():
    graph = """described (float[n, 2, ?] x, seq(int64[]) items, bool flag, float[1] bias)
        => (float[n, 2, ?] y, seq(int64[]) same, bool other) <float[1] bias = {1}> {
        y = Add(x, bias)
        same = Identity(items)
        other = Not(flag)
    }"""
    header = ', producer_name: "maker", model_version: 7, metadata_props: ["character": "a b"]'
    model = parsed(graph, header + ', domain: "org.example", doc_string: "about"')

    def describe(runtime):
        session = runtime.InferenceSession(model)
        ports = (
            session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
        )
        fields = stepwell.ModelMetadata.__dataclass_fields__
        metadata = [getattr(session.get_modelmeta(), name) for name in fields]
        return [(port.name, port.type, port.shape) for port in ports], metadata

    assert describe(stepwell) == describe(onnxruntime)


def test_every_option_of_onnxruntime_is_accepted():
    for name in ("SessionOptions", "RunOptions"):
        theirs, ours = getattr(onnxruntime, name), getattr(stepwell, name)()
        for attribute, member in vars(theirs).items():
            if isinstance(member, property) and attribute != "training_mode":
                setattr(ours, attribute, getattr(theirs(), attribute))
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        theirs = getattr(onnxruntime, name).__members__
        assert getattr(stepwell, name).__members__ == {key: int(theirs[key]) for key in theirs}


def test_providers_come_in_any_form_and_fall_back_to_the_cpu():
    cpu = "CPUExecutionProvider"
    with warnings.catch_warnings(action="error"):
        for providers in ([cpu], (cpu,), [(cpu, {"arena_extend_strategy": "kSameAsRequested"})]):
            assert stepwell.InferenceSession(TINY, providers=providers).get_providers() == [cpu]
    with pytest.warns(UserWarning, match="'TensorrtExecutionProvider' is not available"):
        stepwell.InferenceSession(TINY, None, ["TensorrtExecutionProvider", cpu], [{}, {}])


def test_disabling_optimisation_turns_folding_off():
    calls = []
    engine = stepwell.Engine().add_operator("test", "Note", lambda x: calls.append(x) or x)
    model = engine.load(parsed("note () => (float y) <float c = {1}> { y = test.Note(c) }"))
    options = stepwell.SessionOptions()
    options.graph_optimization_level = stepwell.GraphOptimizationLevel.ORT_DISABLE_ALL
    stepwell.InferenceSession(model, options)
    assert not calls
    stepwell.InferenceSession(model)
    assert len(calls) == 1


def test_several_threads_call_one_session():
    session = stepwell.InferenceSession(DOUBLE)

    def check(size):
        x = np.full((size, 50), size, "f")
        return np.array_equal(session.run(None, {"x": x})[0], 2 * x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(2000)))


def test_terminate_stops_a_call_on_any_thread():
    session, options = stepwell.InferenceSession(ENDLESS), stepwell.RunOptions()
    threading.Timer(0.1, setattr, [options, "terminate", True]).start()
    with ThreadPoolExecutor() as pool, pytest.raises(stepwell.Cancelled, match="terminate"):
        pool.submit(session.run, None, FOREVER, options).result()
    with pytest.raises(stepwell.Cancelled):
        session.run(None, {"trips": 1, "x": 1}, options)


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_a_program_and_its_children_get_the_stand_in(tmp_path, how):
    (tmp_path / "program.py").write_text("""if True:
        import subprocess, sys
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        print(__name__, sys.argv[1:], InvalidArgument.__module__, flush=True)
        child = "import onnxruntime; print(onnxruntime.InferenceSession.__module__)"
        sys.exit(3 + subprocess.call([sys.executable, "-c", child]))
    """)
    command = [sys.executable, "-m", "stepwell", *how, "-m", "--help"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    expected = "__main__ ['-m', '--help'] stepwell._errors\nstepwell._inference\n"
    assert (result.returncode, result.stdout) == (3, expected), result.stderr


def test_the_backend_runs_a_node_and_a_model():
    node = onnx.helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    outputs = stepwell.backend.run_node(node, [np.array([1.0, 5.0, 3.0]), np.array([2])])
    assert (outputs.values.tolist(), outputs[1].tolist()) == ([5, 3], [1, 2])
    assert stepwell.backend.run_model(onnx.load_from_string(DOUBLE), [[[2]]])["y"] == 4
    assert not stepwell.backend.supports_device("CUDA")
