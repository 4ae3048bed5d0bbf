"""Small models, written a node at a time, whose expected results come from ONNX Runtime."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import numpy as np
import onnxruntime as ort
import zoo
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

MODES = [
    ("--threads=1", "--no-optimize"),
    ("--threads=3",),
    *(("--threads=1", f"--isa={name}") for name in zoo.instruction_sets()),
]


class Fed:
    """An array that is an input of the model. Other arrays are weights."""

    def __init__(self, array):
        self.array = np.asarray(array)


class Case:
    def __init__(self, opset=21, atol=2e-5, rtol=1e-4, peer="onnxruntime"):
        """The peer may also be "reference", for ONNX's own implementation in NumPy."""
        self.opset, self.atol, self.rtol, self.peer = opset, atol, rtol, peer
        self.nodes, self.weights, self.feed, self.last = [], {}, {}, []
        self.substitutes = {}

    def name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        name = f"given{len(self.weights) + len(self.feed)}"
        if isinstance(value, Fed):
            self.feed[name] = value.array
        else:
            self.weights[name] = np.asarray(value)
        return name

    def substitute(self, value, change):
        """Names an input or a weight, of which the peer is given `change(array)`."""
        name = self.name(value)
        self.substitutes[name] = np.asarray(change((self.feed | self.weights)[name]))
        return name

    def add(self, op, *inputs, outputs=1, **attributes):
        """Adds a node, whose outputs are the model's if it is the last."""
        domain, _, op = op.rpartition(".")
        self.last = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
        names = [self.name(value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, self.last, domain=domain, **attributes))
        return self.last[0] if outputs == 1 else self.last

    def model(self, feed, weights):
        ports = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        constants = [numpy_helper.from_array(x, name) for name, x in weights.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in self.last]
        graph = helper.make_graph(self.nodes, "case", ports, results, constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def write(self, folder):
        feed, weights = (
            {name: self.substitutes.get(name, x) for name, x in arrays.items()}
            for arrays in (self.feed, self.weights)
        )
        expected = self.session(self.model(feed, weights)).run(None, feed)
        cases = [(list(self.feed.values()), expected)]
        zoo.write(folder, self.model(self.feed, self.weights), cases, self.rtol, self.atol)

    def session(self, model):
        if self.peer == "reference":
            return ReferenceEvaluator(model)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return ort.InferenceSession(model.SerializeToString(), options)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def floats(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def either(rng, array):
    """The array as a weight or as an input."""
    return pick(rng, array, array, Fed(array))


def image(rng, case, array):
    """The array as an input, which half of the time lies channels-last."""
    if rng.integers(2):
        return case.name(Fed(array))
    moved = Fed(np.ascontiguousarray(np.moveaxis(array, 1, -1)))
    return case.add("Transpose", moved, perm=[0, array.ndim - 1, *range(1, array.ndim - 1)])


def disagreements(folder, make, count):
    """What fails, in any mode, of `count` cases that `make` draws."""
    for seed in range(count):
        make(np.random.default_rng(seed)).write(folder / str(seed))
    results = {mode: zoo.check(folder, *mode) for mode in MODES}
    return {mode: result[1] for mode, result in results.items() if result != (count, {})}
