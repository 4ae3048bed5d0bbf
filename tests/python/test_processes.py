"""Pickles, forks and Ray."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import stepwell
from samples import DOUBLE, FEED, ROOT, TINY, parsed


def negate(step):
    step.write("y", -step.read("y"))


def test_a_pickle_has_the_model_and_its_plugins_but_needs_no_file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(DOUBLE)
    model = stepwell.Engine().add_system("collect", negate).load(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()
    assert pickle.loads(pickle.dumps(model)).session().run({"x": [[1]]})["y"] == -2


def test_a_file_that_has_changed_is_not_pickled_in_the_models_place(tmp_path):
    model = stepwell.load(shutil.copy(TINY, tmp_path / "model.onnx"))
    (tmp_path / "model.onnx").write_bytes(DOUBLE)
    with pytest.raises(stepwell.FileError, match="has changed"):
        pickle.dumps(model)


def test_external_data_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(TINY), "model.onnx", save_as_external_data=True, size_threshold=0)
    session = stepwell.InferenceSession("model.onnx")
    monkeypatch.chdir("/")
    copy = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(copy.run(None, FEED)[0], session.run(None, FEED)[0])


def run_and_count_threads(session, x, results):
    results.put((session.run(None, {"x": x})[0], len(os.listdir("/proc/self/task"))))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_session_that_has_used_its_workers_works_in_a_child(method):
    options = stepwell.SessionOptions(intra_op_num_threads=2)
    square = parsed("square (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    session, x = stepwell.InferenceSession(square, options), np.ones((300, 300), "f")
    expected = session.run(None, {"x": x})[0]
    context = multiprocessing.get_context(method)
    results = context.Queue()
    child = context.Process(target=run_and_count_threads, args=(session, x, results))
    child.start()
    actual, threads = results.get(timeout=60)
    child.join()
    np.testing.assert_array_equal(actual, expected)
    assert threads >= 2


def test_the_ray_example_labels_every_row_without_a_network():
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    example = ROOT / "frontends/python/examples/ray_batch_inference.py"
    # One core each for the two workers, and one for reading.
    resources = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 3}'}
    environment = os.environ | resources | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    command = [*isolated, sys.executable, example, TINY, "--rows", "2000"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    rows = np.random.default_rng(0).normal(size=(2000, 4)).astype("f")
    feed = {"features": rows, "state": np.zeros((2000, 8), "f")}
    labels = stepwell.load(TINY).session().run(feed)["probabilities"].argmax(axis=1)
    expected = f"rows in each class: {np.bincount(labels, minlength=3).tolist()}"
    assert expected in result.stdout, result.stderr
