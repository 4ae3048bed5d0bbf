"""Observers, and Python functions as systems, watchers and operators."""

import json

import numpy as np
import pytest
import stepwell
from samples import DOUBLE, FEED, TINY, parsed


def test_a_system_reads_writes_and_stops():
    def clamp(step):
        step.write("y", np.minimum(step.read("y"), step.read("x") + 1))
        if step.count == 2:
            step.stop()

    session, seen = stepwell.Engine().add_system("count", clamp).load(DOUBLE).session(), []
    assert session.run_steps([{"x": [[0.5, 5]]}] * 9, seen.append) == 2
    assert seen[1]["y"].tolist() == [[1, 6]]


def test_a_system_that_raises_fails_that_step_with_its_name():
    steps = []

    def grumble(step):
        steps.append(step)
        return 1 / (len(steps) - 1)

    session = stepwell.Engine().add_system("prepare", grumble).load(TINY).session()
    with pytest.raises(stepwell.Error, match=r"system '.*grumble': ZeroDivisionError") as caught:
        session.run(FEED)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert session.run(FEED)["probabilities"].sum() == pytest.approx(1)
    with pytest.raises(stepwell.InvalidArgument, match="has returned"):
        steps[1].read("features")


def test_a_system_cannot_use_its_own_session():
    engine = stepwell.Engine().add_system("collect", lambda _: session.reset_state())
    session = engine.load(TINY).session()
    with pytest.raises(stepwell.Error, match="in use by another call"):
        session.run(FEED)


def test_a_watcher_sees_the_models_own_nodes():
    seen = []
    stepwell.Engine().after_node("Tanh", seen.append).load(TINY).session().run(FEED)
    (node,) = seen
    assert (node.name, node.operator) == ("next_state", "Tanh")
    np.testing.assert_allclose(node.outputs["next_state"], np.tanh(node.inputs["mixed"]), 1e-6)


def test_an_operator_gets_its_attributes_and_its_results_are_checked():
    graph = """rank (float[n] x) => (int64[k] best, float[n] scaled) {
        best, scaled = test.Rank <count = 2, by = "size", factors = [2.0, 3.0]> (x)
    }"""

    def rank(x, count, by, factors):
        assert by == "size"
        return np.argsort(-x)[:count], x * factors.prod()

    engine = stepwell.Engine().add_operator(
        "test", "Rank", rank, infer=lambda x, count, **_: [[count], x], output_types=["i8", "f"]
    )
    session = engine.load(parsed(graph)).session()
    outputs = session.run({"x": [1, 3, 2]})
    assert (outputs["best"].tolist(), outputs["scaled"].tolist()) == ([1, 2], [6, 18, 12])
    with pytest.raises(stepwell.InvalidArgument, match=r"\(Rank\): expected i64 \[2\], got"):
        session.run({"x": [1]})


def test_the_observers_are_at_hand(tmp_path):
    engine = stepwell.Engine().dump(tmp_path, "Softmax", steps="1").check_finite().profile()
    session = engine.load(TINY).session()
    outputs = [session.run(FEED) for _ in range(2)]
    (file,) = tmp_path.glob("rank_0/Net/0/*/*.npy")
    np.testing.assert_array_equal(np.load(file), outputs[1]["probabilities"])

    profile = session.take_profile()
    assert profile.steps == 2 and profile.stages["launch"] > 0 and "Softmax" in str(profile)
    assert {kernel["launches"] for kernel in profile.kernels} == {2}
    assert json.loads(profile.trace())["traceEvents"] and "<canvas" in profile.html()

    with pytest.raises(stepwell.NotFinite) as caught:
        session.run(FEED | {"features": np.array([[3e38, 3e38, -3e38, 3e38]], "f")})
    assert caught.value.node == "projected"
