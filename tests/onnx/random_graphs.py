"""Seeded random ONNX graphs, with one dimension that is open."""

import random

import numpy as np
import random_layers
import random_rules
from onnx import TensorProto, helper, numpy_helper
from random_rules import SIZES, replaced

OPSETS = [helper.make_opsetid(*opset) for opset in (("", 23), ("com.microsoft", 1), ("local", 1))]


class Graph:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.tensors = [], [], [], []
        self.functions, self.count = [], 0
        self.spiked = set()  # The inputs that are zeros, NaN and infinities.

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def pick(self, *choices):
        return self.random.choice(choices)

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        domain, _, op = op.rpartition(".")
        self.nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), self.name()))
        return self.weights[-1].name

    def ints(self, *values):
        return self.constant(values, np.int64)

    def input(self, shape):
        self.inputs.append((self.name(), shape))
        return self.inputs[-1][0]

    def operand(self, shape, scale=1.0):
        """A weight, or sometimes an input, so that both kinds of kernel are met."""
        if "n" in shape or self.maybe(0.2):
            value = self.input(shape)
            return value if scale == 1 else self.node("Mul", value, self.constant(scale))
        return self.constant(self.numbers.uniform(-scale, scale, shape))

    def function(self, build, *arguments):
        """Calls a new function of the model, whose result `build` makes from its parameters."""
        outer, self.nodes, parameters = self.nodes, [], [self.name() for _ in arguments]
        result, name = build(*parameters), self.name()
        body, self.nodes = self.nodes, outer
        function = helper.make_function("local", name, parameters, [result], body, OPSETS)
        self.functions.append(function)
        return self.node(f"local.{name}", *arguments)

    def values(self, name, shape):
        if name in self.spiked:
            spikes = self.numbers.choice([np.nan, np.inf, -np.inf], shape)
            return np.where(self.numbers.random(shape) < 0.02, spikes, 0)
        return self.numbers.uniform(-1, 1, shape)

    def subgraph(self, inputs, build, shape=None):
        """`build` returns the name and type of each output."""
        outer, self.nodes = self.nodes, []
        outputs = [(self.node("Identity", name), kind) for name, kind in build()]
        nodes, self.nodes = self.nodes, outer
        declared = [helper.make_tensor_value_info(name, kind, shape) for name, kind in outputs]
        return helper.make_graph(nodes, self.name(), inputs, declared)


def elements(shape):
    return np.prod([3 if size == "n" else size for size in shape])


def generate(seed):
    """Returns a model, and a function from the open size to a list of its inputs."""
    g = Graph(seed)
    shape = ()
    while not shape or elements(shape) > 30_000:
        shape = [g.pick(*SIZES) for _ in range(g.pick(1, 2, 3, 3, 4, 4, 4, 5))]
        shape = replaced(shape, g.pick(0, 0, g.random.randrange(len(shape))), "n")
    g.tensors.append((g.input(shape), shape))
    for _ in range(g.random.randint(2, 14)):
        x, shape = g.tensors[-1] if g.maybe(0.8) else g.pick(*g.tensors)
        before = len(g.nodes), len(g.tensors)
        result = g.pick(*(random_rules if g.maybe(0.6) else random_layers).RULES)(g, x, shape)
        if result and elements(result[1]) <= 100_000 and len(result[1]) <= 5:
            g.tensors.append(result)
        else:
            del g.nodes[before[0] :], g.tensors[before[1] :]

    outputs = [g.node("Identity", name) for name, _ in (g.tensors[-1], g.pick(*g.tensors))]
    graph = helper.make_graph(
        g.nodes,
        f"seed {seed}",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in g.inputs],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        g.weights,
    )
    model = helper.make_model(graph, opset_imports=OPSETS, functions=g.functions, ir_version=11)

    def inputs(size):
        shapes = {name: [size if s == "n" else s for s in shape] for name, shape in g.inputs}
        return [np.asarray(g.values(name, shape), np.float32) for name, shape in shapes.items()]

    return model, inputs
