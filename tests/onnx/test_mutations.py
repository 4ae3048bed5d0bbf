"""Seeded mutations of real models: each runs or is refused, within 4 GB and 10 seconds.

MUTATIONS=START:END chooses the seeds.
"""

import functools
import os
import random
import resource
import subprocess

import numpy as np
import onnx
import pytest
import zoo
from onnx import numpy_helper

MODELS = ("silero_vad", "magika", "silero_vad", "minilm", "silero_vad", "magika", "piper")
EXTREMES = (0, 1, -1, 2, -2, 3, 7, 33, 255, 10**4, 10**6, 2**31 - 1, -(2**31), 2**40, 2**62)


@functools.cache
def original(name):
    return (zoo.model_folder(name) / "model.onnx").read_bytes()


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def tensors_in(graph):
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    return [*graph.initializer, *(found.t for found in attributes if found.HasField("t"))]


def change_attribute(graph, rng):
    attribute = rng.choice([attribute for node in graph.node for attribute in node.attribute])
    if attribute.ints:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(EXTREMES)
        del attribute.ints[: rng.random() < 0.1]
    attribute.i, attribute.f = rng.choice(EXTREMES), rng.choice([0, -1, 1e38, float("nan")])


def change_integers(graph, rng):
    tensor = rng.choice([found for found in tensors_in(graph) if found.data_type == found.INT64])
    values = np.array(numpy_helper.to_array(tensor))
    values.flat[rng.randrange(values.size)] = rng.choice(EXTREMES)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def change_declaration(graph, rng):
    tensor = rng.choice(tensors_in(graph))
    if rng.random() < 0.3:
        tensor.data_type = rng.randrange(30)
    elif rng.random() < 0.5:
        rng.shuffle(dims := [*tensor.dims, *[1] * rng.randrange(3)])
        tensor.dims[:] = dims
    else:
        tensor.dims[rng.randrange(len(tensor.dims))] = rng.choice(EXTREMES)


def rewire(graph, rng):
    node, other = rng.choice(graph.node), rng.choice(graph.node)
    names = node.input if rng.random() < 0.9 else node.output
    names[rng.randrange(len(names))] = rng.choice([*other.output, *other.input, ""])


def change_operator(graph, rng):
    node, known = (
        rng.choice(graph.node),
        sorted({schema.name for schema in onnx.defs.get_all_schemas()}),
    )
    node.op_type = rng.choice([rng.choice(known), rng.choice(graph.node).op_type])
    del node.attribute[: rng.choice([0, len(node.attribute)])]


def drop_something(graph, rng):
    node = rng.choice(graph.node)
    items = rng.choice([graph.node, graph.output, node.input, node.output, node.attribute])
    del items[rng.randrange(len(items))]


def mutated(data, rng):
    if rng.random() < 0.15:
        data = bytearray(data[: rng.choice([len(data), rng.randrange(len(data))])])
        for _ in range(rng.randrange(1, 6)):
            # The structure is at the two ends, and the weights are between them.
            at = int(rng.expovariate(1 / 5000)) * rng.choice([1, -1]) % max(len(data), 1)
            data[at : at + 1] = rng.randbytes(1)
        return data
    model = onnx.load_from_string(data)
    changes = [change_attribute, change_integers, change_declaration]
    changes += [change_integers, rewire, change_operator, drop_something]
    left = rng.choice([1, 1, 2, 3])
    while left:
        graphs = list(graphs_in(model.graph))
        (graph,) = rng.choices(graphs, [len(graph.node) for graph in graphs])
        try:
            rng.choice(changes)(graph, rng)
            left -= 1
        except (IndexError, ValueError):
            continue  # The graph has nothing of that kind.
    return model.SerializeToString()


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("MUTATIONS", "0:70").split(":"))))
def test_a_mutated_model_runs_or_is_refused(seed, tmp_path_factory):
    name, path = MODELS[seed % len(MODELS)], tmp_path_factory.getbasetemp() / "mutated.onnx"
    path.write_bytes(mutated(original(name), random.Random(seed)))
    case = zoo.model_folder(name) / "test_data_set_0"
    command = [zoo.STEPWELL, "run", path, "--inputs", case, "--timeout", "5"]
    result = subprocess.run(command, capture_output=True, timeout=10, preexec_fn=cap_memory)
    assert result.returncode in (0, 1) and b"panicked" not in result.stderr, result.stderr


@pytest.mark.parametrize("name", ["empty.onnx", "empty.mindir"])
def test_a_file_of_countless_empty_nodes_is_refused(name, tmp_path):
    # Both formats have the graph in field 7, and its nodes in field 1. The length is 2 ** 26.
    (tmp_path / name).write_bytes(b"\x3a\x80\x80\x80\x20" + b"\x0a\x00" * (1 << 25))
    command = [zoo.STEPWELL, "run", tmp_path / name]
    result = subprocess.run(command, capture_output=True, preexec_fn=cap_memory)
    assert result.returncode == 1 and b"too many parts" in result.stderr, result.stderr
