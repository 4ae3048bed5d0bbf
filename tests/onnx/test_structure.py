"""How a model may be put together: functions, node order, sparse weights, sequences, optionals."""

import json
import subprocess

import numpy as np
import onnx
import pytest
import zoo
from onnx import helper, numpy_helper, parser

HEADER = '<ir_version: 10, opset_import: ["": 21, "own": 1]>'
X = np.float32([1, -2, 3])


def model(text, *functions):
    imports = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    return parser.parse_model(HEADER + text + "".join(imports + body for body in functions))


def outcome(folder, model, *cases):
    """The message of the failure, if there is one. It is the same without optimising."""
    zoo.write(folder / "case", model, cases, rtol=1e-6, atol=0)
    (passed, failures), plain = (zoo.check(folder, *mode) for mode in ((), ("--no-optimize",)))
    assert plain[0] == passed
    return failures.get("case")


def test_functions_take_attributes_defaults_and_missing_inputs(tmp_path):
    graph = """g (float[3] x) => (float[3] a, float[3] b) {
        a = own.Twice <slope = 0.5> (x)
        low = Constant <value_float = -0.1> ()
        b = own.Twice (x, low)
    }"""
    twice = """Twice <slope: float = 0.25> (x, low) => (y) {
        a = own.Leak <by: float = @slope> (x)
        b = own.Leak (a)
        y = Clip (b, low)
    }"""
    leak = "Leak <by> (x) => (y) { y = LeakyRelu <alpha: float = @by> (x) }"
    expected = [np.float32([1, -0.01, 3]), np.float32([1, -0.005, 3])]
    assert outcome(tmp_path, model(graph, twice, leak), ([X], expected)) is None


def chain(levels, calls):
    step = "".join(f"v{at + 1} = own.F{{next}} (v{at}) " for at in range(calls))
    functions = [
        f"F{at} (v0) => (v{calls}) {{ {step.format(next=at + 1)} }}" for at in range(levels)
    ]
    last = f"F{levels} (x) => (y) {{ y = Identity (x) }}"
    return model("g (float[3] x) => (float[3] y) { y = own.F0 (x) }", *functions, last)


@pytest.mark.parametrize(
    ("calling", "message"),
    [
        (chain(46, 1), None),
        (chain(48, 1), "nest over 48 deep"),
        (chain(40, 2), "expand to over 1048576 nodes"),
        (
            model(
                "g (float[3] x) => (float[3] y) { y = own.F (x) }", "F (x) => (y) { y = own.F (x) }"
            ),
            "or recur",
        ),
    ],
)
def test_functions_have_limits(tmp_path, calling, message):
    found = outcome(tmp_path, calling, ([X], [X]))
    assert found is None if message is None else message in found


def test_nodes_may_come_in_any_order(tmp_path):
    backwards = model("""g (float[3] x, bool c) => (float[3] y) {
        y = If (c) <
            then_branch = t () => (float[3] r) { r = Add (inner, b) inner = Abs (x) },
            else_branch = e () => (float[3] r) { r = Identity (a) }
        >
        b = Mul (a, a)
        a = Neg (x)
    }""")
    cases = ([X, np.True_], [abs(X) + X * X]), ([X, np.False_], [-X])
    assert outcome(tmp_path, backwards, *cases) is None


def test_a_cycle_is_named(tmp_path):
    cycle = model("g (float[3] x) => (float[3] y) { y = Add (x, z) z = Neg (y) }")
    assert "node 'y' depends on itself" in outcome(tmp_path, cycle, ([X], [X]))


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([1, 5], None),
        ([[0, 1], [1, 2]], None),
        ([[0, 3], [1, 2]], "index [0, 3] is outside [2, 3]"),
    ],
)
def test_sparse_weights(tmp_path, indices, message):
    summed = model("g (float[3] x) => (float[2, 3] y) { y = Sum (x, w, c) }")
    values, indices = (numpy_helper.from_array(a, "w") for a in (X[:2], np.int64(indices)))
    sparse = helper.make_sparse_tensor(values, indices, [2, 3])
    summed.graph.sparse_initializer.append(sparse)
    summed.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    found = outcome(tmp_path, summed, ([X], [X + np.float32([[0, 2, 0], [0, 0, -4]])]))
    assert found is None if message is None else message in found


def test_a_loop_builds_a_sequence_of_any_shapes_under_an_optional(tmp_path):
    growing = model("""
    g (optional(seq(float)) start, float[3] x, int64 n) => (seq(float) all, int64 count) {
        has = OptionalHasElement (start)
        first = If (has) <
            then_branch = t () => (seq(float) r) { r = OptionalGetElement (start) },
            else_branch = e () => (seq(float) r) { r = SequenceEmpty () }
        >
        all = Loop (n, "", first) <body = b
            (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity (c)
            zero = Constant <value_ints = [0]> ()
            end = Unsqueeze (i, zero)
            part = Slice (x, zero, end)
            t = SequenceInsert (s, part)
        }>
        count = SequenceLength (all)
    }""")
    given = [np.float32(7), np.ones((2, 0, 3), "f"), np.eye(2, dtype="f")]
    given[0] = np.asarray(given[0])
    cases = [
        ([start, X, np.int64(trips)], [items, np.int64(len(items))])
        for start in (None, given)
        for trips in (3, 0, 3)
        for items in [(start or []) + [X[:end] for end in range(trips)]]
    ]
    assert outcome(tmp_path, growing, *cases) is None


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s = SequenceConstruct (x) y = Neg (s)", "expected a tensor, got a sequence"),
        ("y = SequenceLength (x)", "expected a sequence, got a tensor"),
        (
            "s = SequenceConstruct (x) p = Constant <value_int = -2> () y = SequenceAt (s, p)",
            "out of range",
        ),
        ("s = SequenceEmpty () t = SequenceErase (s) y = SequenceLength (t)", "out of range"),
        ("o = Optional <type = float[3]> () y = OptionalGetElement (o)", "an optional is empty"),
        ("y = Cast <to = 8> (x)", "strings are not supported"),
    ],
)
def test_misuse_is_named(tmp_path, nodes, message):
    misused = model(f"g (float[3] x) => (float[3] y) {{ {nodes} }}")
    assert message in outcome(tmp_path, misused, ([X], [X]))


def test_run_reads_and_writes_sequences(tmp_path):
    onnx.save(model("g (seq(float) s) => (seq(float) t) { t = SequenceErase (s) }"), tmp_path / "m")
    np.savez(tmp_path / "s.npz", X, X[:1], X[:2])
    subprocess.run(
        [zoo.STEPWELL, "run", "m", "--input=s=s.npz", "--output=."], cwd=tmp_path, check=True
    )
    written = [np.load(path).tolist() for path in sorted(tmp_path.glob("output_*"))]
    assert written == [X.tolist(), X[:1].tolist()]


def test_external_data_may_lie_past_four_gigabytes(tmp_path):
    added, offset = model("g (float[3] x) => (float[3] y) { y = Add (x, w) }"), 5 << 30
    weight = onnx.TensorProto(name="w", dims=[3], data_type=1, data_location=1)
    for key, value in (("location", "data"), ("offset", str(offset))):
        weight.external_data.add(key=key, value=value)
    added.graph.initializer.append(weight)
    zoo.write(tmp_path / "case", added, [([X], [X + X])], rtol=0, atol=0)
    with open(tmp_path / "case/data", "wb") as file:
        file.seek(offset)  # The hole takes no room.
        file.write(X.tobytes())
    assert zoo.check(tmp_path) == (1, {})


@pytest.mark.parametrize(
    ("least", "message"), [(0.4, None), (0.5, "the cosine is 0.4286, under 0.5")]
)
def test_a_loose_tolerance_may_ask_for_a_cosine(tmp_path, least, message):
    zoo.write(
        tmp_path / "case",
        model("g (float[3] x) => (float[3] y) { y = Abs (x) }"),
        [([X], [X])],
        0,
        0,
    )
    (tmp_path / "case/data.json").write_text(json.dumps({"atol": 9, "cosine": least}))
    assert zoo.check(tmp_path)[1].get("case") == (message and f"output 'y': {message}")
