"""The folders of cases that several devices and modes are checked on.

RANDOM_GRAPHS=FIRST:LAST makes another range of seeds.
"""

import contextlib
import os
import warnings

import pytest
import random_graphs
import zoo
from onnx.backend.test.case.node import collect_testcases
from peer_cases import Case

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "0:400").split(":")))
SIZES = (2, 1, 3, 2, 1)  # The repeats come from the plan cache.


@pytest.fixture(scope="session")
def node_cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    for case in cases:
        name = case.name.removeprefix("test_")
        zoo.write(folder / name, case.model, case.data_sets, case.rtol, case.atol)
    return folder


@pytest.fixture(scope="session")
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
