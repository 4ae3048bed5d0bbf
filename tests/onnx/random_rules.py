"""The rules of random graphs, for the operators that most models are made of.

Shapes are tuples in which "n" stands for the open dimension. Each rule adds a few nodes after a
tensor and returns the result, or None if it does not apply to that shape.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZES = (1, 1, 2, 3, 4, 5, 7, 16, 17, 33, 70)


def fixed_axes(shape):
    return [axis for axis, size in enumerate(shape) if size != "n"]


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def unary(g, x, shape):
    ops = "Relu Sigmoid Tanh Abs Neg Erf LeakyRelu HardSigmoid HardSwish Softplus Sin Identity"
    return g.node(g.pick(*ops.split()), x), shape


def binary(g, x, shape):
    twins = [name for name, other in g.tensors if other == shape]
    if twins and g.maybe():
        other = g.pick(*twins)
    else:
        own = tuple(size if g.maybe(0.6) else 1 for size in shape)
        if len(shape) < 4 and g.maybe(0.1):
            own, shape = (2, *own), (2, *shape)
        elif g.maybe():
            own = own[g.random.randint(0, len(own)) :]
        other = g.operand(own)
    op = g.pick("Add", "Add", "Sub", "Mul", "Max", "Min")
    return g.node(op, *g.pick((x, other), (other, x))), shape


def where(g, x, shape):
    return g.node("Where", g.node("Less", x, g.constant(0.0)), g.constant(0.0), x), shape


def gelu(g, x, shape):
    half, one = g.constant(g.pick(0.5, 0.5, 0.51)), g.constant(g.pick(1.0, [1.0]))
    if g.maybe():
        curve = g.node("Erf", g.node("Div", x, g.constant(g.pick(2**0.5, 2**0.5, 1.4))))
    else:
        cubic = g.node("Mul", g.node("Pow", x, g.constant(3.0)), g.constant(0.044715))
        curve = g.node("Tanh", g.node("Mul", g.node("Add", x, cubic), g.constant(0.7978845608)))
    factors = [x, half, g.node("Add", curve, one)]
    g.random.shuffle(factors)
    return shape and (g.node("Mul", g.node("Mul", *factors[:2]), factors[2]), shape)


def hard_swish(g, x, shape):
    shifted = g.node("Add", x, g.constant(g.pick(3.0, 3.0, 2.0)))
    clipped = g.node("Clip", shifted, g.constant(0.0), g.constant(g.pick(6.0, 6.0, -1.0)))
    return g.node("Div", g.node("Mul", x, clipped), g.constant(6.0)), shape


def transpose(g, x, shape):
    axes = g.random.sample(range(len(shape)), len(shape))
    return shape and (g.node("Transpose", x, perm=axes), tuple(shape[axis] for axis in axes))


def slices(g, x, shape):
    for axis in g.random.sample(fixed_axes(shape), min(1, len(fixed_axes(shape)))):
        size, step = shape[axis], g.pick(1, 1, 2, -1, -3)
        start = g.random.randrange(size)
        end = g.random.randint(start + 1, size + 1) if step > 0 else -size - 1
        length = len(range(size)[start:end:step])
        bounds = (g.ints(value) for value in (start, end, axis, step))
        return g.node("Slice", x, *bounds), replaced(shape, axis, length)
    return None


def reshape(g, x, shape):
    axis = g.random.randrange(len(shape) or 1)
    if len(shape) > axis + 1 and "n" not in shape[axis : axis + 2] and g.maybe():
        result = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    elif shape and shape[axis] != "n" and len(shape) < 5:
        part = g.pick(*(part for part in range(1, shape[axis] + 1) if shape[axis] % part == 0))
        result = replaced(shape, axis, part, shape[axis] // part)
    else:
        return None
    if "n" not in shape:
        return g.node("Reshape", x, g.ints(*result)), result
    size = g.node("Gather", g.node("Shape", x), g.ints(shape.index("n")))
    wanted = g.node("Concat", *(size if s == "n" else g.ints(s) for s in result), axis=0)
    return g.node("Reshape", x, wanted, allowzero=1), result


def expand(g, x, shape):
    if len(shape) > 3:
        return None
    axis = g.random.randint(0, len(shape))
    wanted = g.ints(*replaced((1,) * (len(shape) + 1), axis, 3))
    return g.node("Expand", g.node("Unsqueeze", x, g.ints(axis)), wanted), (
        *shape[:axis],
        3,
        *shape[axis:],
    )


def concat(g, x, shape):
    for axis in g.random.sample(fixed_axes(shape), min(1, len(fixed_axes(shape)))):
        extra = g.pick(0, 1, 5)
        parts = [x, g.operand(replaced(shape, axis, extra))]
        g.random.shuffle(parts)
        return g.node("Concat", *parts, axis=axis), replaced(shape, axis, shape[axis] + extra)
    return None


def pad(g, x, shape):
    limits = [0 if size == "n" else min(size - 1, 3) for size in shape]
    pads = [g.random.randint(0, limit) for limit in limits * 2]
    result = tuple(
        s if s == "n" else s + pads[i] + pads[i + len(shape)] for i, s in enumerate(shape)
    )
    return shape and (
        g.node("Pad", x, g.ints(*pads), mode=g.pick("constant", "reflect", "edge")),
        result,
    )


def gather(g, x, shape):
    for axis in g.random.sample(fixed_axes(shape), min(1, len(fixed_axes(shape)))):
        indices = g.numbers.integers(-shape[axis], shape[axis], g.pick((), (1,), (3,)))
        picked = g.node("Gather", x, g.constant(indices, g.pick(np.int32, np.int64)), axis=axis)
        return picked, replaced(shape, axis, *np.shape(indices))
    return None


def reduce(g, x, shape):
    axes, keep = [axis for axis in fixed_axes(shape) if g.maybe()], g.pick(0, 1)
    op = g.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin")
    result = tuple(1 if i in axes else s for i, s in enumerate(shape) if keep or i not in axes)
    return axes and (g.node(op, x, g.ints(*axes), keepdims=keep), result)


def softmax(g, x, shape):
    axis = g.random.randrange(len(shape) or 1)
    return shape and (g.node(g.pick("Softmax", "LogSoftmax"), x, axis=axis), shape)


def spelled_norm(g, x, shape):
    for axis in g.random.sample(fixed_axes(shape), min(1, len(fixed_axes(shape)))):
        axes = g.ints(axis - g.pick(0, len(shape)))
        centered = g.node("Sub", x, g.node("ReduceMean", x, axes)) if g.maybe() else x
        variance = g.node("ReduceMean", g.node("Pow", centered, g.constant(2.0)), axes)
        g.tensors.append((centered, shape))
        return g.node(
            "Div", centered, g.node("Sqrt", g.node("Add", variance, g.constant(0.1)))
        ), shape
    return None


def matmul(g, x, shape):
    if not shape or shape[-1] == "n":
        return None
    depth, columns = shape[-1], g.pick(*SIZES, 130)
    if g.maybe(0.1):
        return g.node("MatMul", x, g.operand((depth,), depth**-0.5)), shape[:-1]
    batch = tuple(size if g.maybe() else 1 for size in shape[:-2]) if g.maybe(0.3) else ()
    weights = g.operand((*batch, depth, columns), depth**-0.5)
    return g.node("MatMul", x, weights), (*shape[:-1], columns)


def attention(g, x, shape):
    if len(shape) != 4 or "n" in shape[1::2]:
        return None
    (batch, heads, queries, depth), keys, width = shape, g.pick(1, 5, 37, 70), g.pick(8, 64, 70)
    group = g.pick(*(size for size in range(1, heads + 1) if heads % size == 0))

    def repeated(columns):
        own = g.node("Unsqueeze", g.operand((batch, heads // group, keys, columns)), g.ints(2))
        expanded = g.node("Expand", own, g.ints(1, 1, group, 1, 1))
        return g.node("Reshape", expanded, g.ints(0, heads, keys, columns))

    key = g.node("Transpose", repeated(depth), perm=[0, 1, 3, 2])
    scores = g.node("Div", g.node("MatMul", x, key), g.constant(depth**0.5))
    if g.maybe():
        scores = g.node("Add", scores, g.operand((g.pick(1, queries), g.pick(1, keys))))
    weights = g.node("Softmax", scores, axis=g.pick(-1, 3, 2))
    return g.node("MatMul", weights, repeated(width)), (*shape[:3], width)


def window(g, shape, dilated=True):
    """Attributes of a window that fits, and the sizes that it gives."""
    taps = [g.random.randint(1, min(size, 5)) for size in shape[2:]]
    gaps = [
        2 if dilated and 2 * tap <= size and g.maybe(0.3) else 1
        for tap, size in zip(taps, shape[2:], strict=True)
    ]
    strides = [g.pick(1, 1, 1, 2, 3) for _ in taps]
    pads = [g.random.randrange(tap) for tap in taps * 2]
    spans = [
        (tap - 1) * gap + 1 - pads[i] - pads[i + len(taps)]
        for i, (tap, gap) in enumerate(zip(taps, gaps, strict=True))
    ]
    attributes = {"kernel_shape": taps, "strides": strides, "pads": pads, "dilations": gaps}
    return attributes, list(zip(shape[2:], spans, strides, strict=True))


def is_image(shape):
    return len(shape) >= 3 and "n" not in shape[1:]


def conv(g, x, shape):
    if not is_image(shape):
        return None
    groups = g.pick(1, 1, shape[1], *(size for size in (2, 3) if shape[1] % size == 0))
    channels = groups * (g.pick(1, 1, 2) if groups > 3 else g.pick(*SIZES))
    attributes, axes = window(g, shape)
    taps = attributes["kernel_shape"]
    scale, bias = (
        (shape[1] // groups * np.prod(taps)) ** -0.5,
        [g.operand((channels,))] * g.pick(0, 1),
    )
    if g.maybe(0.75):
        weights = g.operand((channels, shape[1] // groups, *taps), scale)
        op, sizes = "Conv", [(size - span) // stride + 1 for size, span, stride in axes]
    else:
        weights = g.operand((shape[1], channels // groups, *taps), scale)
        op, sizes = "ConvTranspose", [(size - 1) * stride + span for size, span, stride in axes]
    if min(sizes) < 1:
        return None
    return g.node(op, x, weights, *bias, group=groups, **attributes), (shape[0], channels, *sizes)


def batch_norm(g, x, shape):
    if not is_image(shape):
        return None
    statistics = (g.constant(g.numbers.uniform(0.5, 1.5, shape[1])) for _ in range(4))
    return g.node("BatchNormalization", x, *statistics), shape


def pool(g, x, shape):
    if not is_image(shape):
        return None
    attributes, axes = window(g, shape, dilated=False)
    op, extra = g.pick(("MaxPool", {}), ("AveragePool", {"count_include_pad": g.pick(0, 1)}))
    sizes = ((size - span) // stride + 1 for size, span, stride in axes)
    return g.node(op, x, **attributes, **extra), (*shape[:2], *sizes)


def lstm(g, x, shape):
    if len(shape) != 3 or shape[2] == "n":
        return None
    (direction, passes), hidden = (
        g.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2)),
        g.pick(3, 20),
    )
    weights = [g.operand((passes, 4 * hidden, size), size**-0.5) for size in (shape[2], hidden)]
    extra = [g.operand((passes, 8 * hidden)), "", g.operand((passes, shape[1], hidden))][
        : g.pick(0, 1, 3)
    ]
    result = g.node("LSTM", x, *weights, *extra, hidden_size=hidden, direction=direction)
    return result, (shape[0], passes, shape[1], hidden)


def same_shape_steps(g, x, shape):
    """A few rules whose own inputs and inner values stay out of the outer graph's list."""
    known = len(g.tensors)
    for _ in range(g.pick(0, 1, 2)):
        rule = g.pick(unary, where, softmax, spelled_norm, select, branch, loop)
        x = (rule(g, x, shape) or (x,))[0]
    del g.tensors[known:]
    return x


def branch(g, x, shape):
    if "n" in shape and g.maybe():
        size = g.node("Gather", g.node("Shape", x), g.ints(shape.index("n")))
        condition = g.node("Less", size, g.ints(2))
    else:
        condition = g.node("Less", g.input(()), g.constant(0.0))
    sides = [
        g.subgraph([], lambda: [(same_shape_steps(g, x, shape), TensorProto.FLOAT)])
        for _ in range(2)
    ]
    return g.node("If", condition, then_branch=sides[0], else_branch=sides[1]), shape


def loop(g, x, shape):
    number, going, carried = g.name(), g.name(), g.name()
    inputs = [
        helper.make_tensor_value_info(number, TensorProto.INT64, []),
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        helper.make_tensor_value_info(carried, TensorProto.FLOAT, None),
    ]

    def body():
        mixed = g.node("Mul", g.node("Add", carried, x), g.constant(0.5))
        return [(going, TensorProto.BOOL), (same_shape_steps(g, mixed, shape), TensorProto.FLOAT)]

    trips, enter = g.constant(g.pick(0, 1, 3), np.int64), g.constant(True, bool)
    return g.node("Loop", trips, enter, g.node("Neg", x), body=g.subgraph(inputs, body)), shape


def select(g, x, shape):
    """Adds the sum of some elements whose number depends on the data."""
    values = g.input((9,))
    indices = g.node("NonZero", g.node("Less", values, g.constant(0.0)))
    return g.node(
        "Add", x, g.node("ReduceSum", g.node("Gather", values, indices), keepdims=0)
    ), shape


def sizes(g, x, shape, depth):
    """A vector of integers that follows from the shape of x, and its length."""
    if depth == 0:
        count = g.pick(1, 1, 2, 3)
        if g.maybe(0.3):
            return g.ints(*(g.random.randint(-2, 5) for _ in range(count))), count
        axes = (g.random.randrange(-len(shape), len(shape)) for _ in range(count))
        return g.node("Gather", g.node("Shape", x), g.ints(*axes)), count
    (a, length), (b, other) = (sizes(g, x, shape, g.random.randrange(depth)) for _ in "ab")
    match g.pick("join", "pick", "divide", "combine", "guard"):
        case "pick":
            scalar = g.node("Gather", a, g.constant(g.random.randrange(-length, length), np.int64))
            return g.node(
                "Unsqueeze", g.node("Neg", scalar) if g.maybe(0.2) else scalar, g.ints(0)
            ), 1
        case "divide":
            return g.node(g.pick("Div", "Mod"), a, g.constant(g.pick(2, -3), np.int64)), length
        case "combine" if 1 in (length, other) or length == other:
            return g.node(g.pick("Add", "Sub", "Mul"), a, b), max(length, other)
        case "guard":
            flat, one = g.node("Reshape", a, g.ints(-1)), numpy_helper.from_array(np.array([1]))
            ones = g.node("ConstantOfShape", g.node("Shape", flat), value=one)
            wanted = g.node("Mul", ones, g.constant(g.pick(-1, -1, 0, 3), np.int64))
            return g.node("Where", g.node("Equal", flat, wanted), ones, flat), length
    return g.node("Concat", a, b, axis=0), length + other


def shape_arithmetic(g, x, shape):
    if not shape:
        return None
    vector, length = sizes(g, x, shape, 4)
    small = g.node("Cast", g.node("Mod", vector, g.ints(7)), to=TensorProto.FLOAT)
    weighted = g.node("Mul", small, g.constant(g.numbers.uniform(-0.2, 0.2, length)))
    return g.node("Add", x, g.node("ReduceSum", weighted, keepdims=0)), shape


VIEWS = (transpose, slices, reshape, expand, concat, pad, gather)
LIGHT = (
    unary,
    unary,
    binary,
    binary,
    binary,
    where,
    gelu,
    hard_swish,
    reduce,
    softmax,
    spelled_norm,
    batch_norm,
    shape_arithmetic,
)
HEAVY = (matmul, matmul, conv, conv, conv, pool, attention, attention, lstm, branch, loop, select)


RULES = (*VIEWS, *LIGHT, *HEAVY)
