"""Random graphs agree with ONNX Runtime in every mode, over several shapes on one session.

RANDOM_GRAPHS=FIRST:LAST runs another range of seeds.
"""

import contextlib
import os

import pytest
import random_graphs
import zoo
from peer_cases import Case

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:400").split(":")))
SIZES = (2, 1, 3, 2, 1)  # The repeats come from the plan cache.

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


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for seed in SEEDS:
        model, make_inputs = random_graphs.generate(seed)
        session, names = Case().session(model), [port.name for port in model.graph.input]

        def case(feed, session=session, names=names):
            return feed, session.run(None, dict(zip(names, feed, strict=True)))

        cases = [case(make_inputs(size)) for size in SIZES]
        # ONNX Runtime refuses many empty tensors, and two of its operators crash on them.
        if all(node.op_type not in ("LSTM", "Scan") for node in model.graph.node):
            with contextlib.suppress(Exception):
                cases.insert(2, case(make_inputs(0)))
        zoo.write(folder / str(seed), model, cases, rtol=1e-4, atol=2e-5)
    return folder


def test_threads_and_strategies_change_nothing(graphs):
    first, *others = (zoo.report(graphs, "--poison", *mode) for mode in EXACT)
    assert zoo.summary(first)[1] == {}
    assert [set(other.splitlines()) - set(first.splitlines()) for other in others] == [set(), set()]


@pytest.mark.parametrize("mode", CLOSE, ids=" ".join)
def test_agrees_with_onnxruntime(graphs, mode):
    passed, failures = zoo.check(graphs, "--poison", *mode)
    assert failures == {}
    assert passed >= len(SEEDS) * len(SIZES)
