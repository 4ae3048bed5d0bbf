"""The rules of random graphs for rarer operators, most of which Stepwell composes from others."""

import numpy as np
from onnx import TensorProto, helper
from random_rules import fixed_axes, is_image, matmul, replaced, softmax, transpose


def on_fixed_axis(rule):
    """Gives `rule` an axis that is not the open one."""
    return lambda g, x, shape: (
        (fixed_axes(shape) and rule(g, x, shape, g.pick(*fixed_axes(shape)))) or None
    )


def activation(g, x, shape):
    own = ["Elu", "Selu", "Celu", "Softsign", "Mish", "Gelu", "Atan", "Asinh", "Cos"]
    fused = [f"com.microsoft.{name}" for name in ("Gelu", "FastGelu", "QuickGelu")]
    return g.node(g.pick(*own, *fused), x), shape


def non_finite(g, x, shape):
    """Sends NaN and infinities through a few operators, and then makes numbers of them."""
    spikes = g.input(shape)
    g.spiked.add(spikes)
    x = g.node("Add", x, spikes)
    for _ in range(g.pick(1, 2)):
        if g.maybe():
            x = g.node(g.pick("Abs", "Neg", "Sigmoid", "Tanh", "Erf", "LeakyRelu", "Atan"), x)
        else:
            x, shape = g.pick(matmul, transpose, running_sum)(g, x, shape) or (x, shape)
    finite = g.node("Where", g.node("IsInf", x), g.node("Sign", x), x)
    return g.node("Where", g.node("IsNaN", x), g.constant(0.25), finite), shape


def layer_norm(g, x, shape):
    if not shape or shape[-1] == "n":
        return None
    scale, shift = g.operand(shape[-1:]), g.operand(shape[-1:])
    forms = [("LayerNormalization", scale, shift), ("RMSNormalization", scale)]
    if len(shape) == 3:
        forms += [("com.microsoft.SkipLayerNormalization", g.operand(shape), scale, shift)] * 2
    op, *inputs = g.pick(*forms)
    return g.node(op, x, *inputs, epsilon=0.1), shape


def channel_norm(g, x, shape):
    if not is_image(shape):
        return None
    vectors = g.operand(shape[1:2]), g.operand(shape[1:2])
    if len(shape) == 4 and g.maybe(0.3):
        return g.node("LRN", x, size=g.pick(1, 3, 5), alpha=0.1), shape
    if g.maybe():
        return g.node("InstanceNormalization", x, *vectors, epsilon=0.1), shape
    groups = g.pick(*(count for count in (1, 2, 3, shape[1]) if shape[1] % count == 0))
    # ONNX Runtime's variance is a difference of squares, which loses digits to a large mean.
    x = g.node("Tanh", x)
    return g.node("GroupNormalization", x, *vectors, num_groups=groups, epsilon=0.1), shape


@on_fixed_axis
def reduction(g, x, shape, axis):
    op = g.pick("ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceSumSquare")
    total = g.node(op, g.node("Tanh", x), g.ints(axis))
    return g.node("Div", total, g.constant(shape[axis])), replaced(shape, axis, 1)


@on_fixed_axis
def running_sum(g, x, shape, axis):
    flags = {"exclusive": g.pick(0, 1), "reverse": g.pick(0, 1)}
    sums = g.node("CumSum", x, g.constant(axis, np.int64), **flags)
    return g.node("Div", sums, g.constant(shape[axis])), shape


@on_fixed_axis
def largest(g, x, shape, axis):
    count = g.random.randint(1, shape[axis])
    values, _ = g.node("TopK", x, g.ints(count), outputs=2, axis=axis, largest=g.pick(0, 1))
    return values, replaced(shape, axis, count)


@on_fixed_axis
def scatter(g, x, shape, axis):
    places = g.numbers.integers(-shape[axis], shape[axis], replaced((1,) * len(shape), axis, 3))
    updates = g.operand(replaced(shape, axis, 3))
    indices = g.node("Expand", g.constant(places, np.int64), g.node("Shape", updates))
    how = g.pick("add", "mul", "max", "min")
    return g.node("ScatterElements", x, indices, updates, axis=axis, reduction=how), shape


@on_fixed_axis
def marks(g, x, shape, axis):
    """Multiplies by a mask that comes from the order of an input's elements."""
    chances = g.input(shape)
    if g.maybe():
        return g.node("Mul", x, g.node("Hardmax", chances, axis=axis)), shape
    best = g.node("ArgMax", chances, axis=axis, keepdims=0)
    mask = g.node("OneHot", best, g.ints(shape[axis]), g.constant([0.5, -1]), axis=axis)
    return g.node("Mul", x, mask), shape


@on_fixed_axis
def sequence(g, x, shape, axis):
    items = g.node("SplitToSequence", x, g.constant(g.pick(1, 2, 9), np.int64), axis=axis)
    extra = g.operand(replaced(shape, axis, 2))
    items = g.node("SequenceInsert", items, extra, g.constant(g.pick(0, 1, -1), np.int64))
    joined = g.node("ConcatFromSequence", items, axis=axis)
    return joined, replaced(shape, axis, shape[axis] + 2)


@on_fixed_axis
def scan(g, x, shape, axis):
    rest = replaced(shape, axis)
    names = g.name(), g.name()
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, rest) for name in names]

    def body():
        return [(g.node("Tanh", g.node("Sub", *names)), TensorProto.FLOAT)] * 2

    attributes = {"scan_input_axes": [axis], "scan_input_directions": [g.pick(0, 1)]}
    attributes |= {"num_scan_inputs": 1, "body": g.subgraph(inputs, body, rest)}
    return g.node("Scan", g.operand(rest), x, outputs=2, **attributes)[1], (shape[axis], *rest)


def bits(g, x, shape):
    numbers = g.node("Cast", g.node("Mul", g.input(shape), g.constant(99.0)), to=TensorProto.INT32)
    op = g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod")
    mixed = g.node("Cast", g.node(op, numbers, g.constant(-27, np.int32)), to=TensorProto.FLOAT)
    return g.node("Add", x, g.node("Div", mixed, g.constant(99.0))), shape


def doubles(g, x, shape):
    wide, _ = softmax(g, g.node("Cast", x, to=TensorProto.DOUBLE), shape) or (None, None)
    return wide and (g.node("Cast", wide, to=TensorProto.FLOAT), shape)


def triangle(g, x, shape):
    diagonal = g.constant(g.pick(-1, 0, 2), np.int64)
    return len(shape) >= 2 and (g.node("Trilu", x, diagonal, upper=g.pick(0, 1)), shape)


def pixels(g, x, shape):
    if len(shape) != 4 or not is_image(shape):
        return None
    batch, channels, height, width = shape
    if channels % 4 == 0 and g.maybe():
        spread = g.node("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
        return spread, (batch, channels // 4, height * 2, width * 2)
    if height % 2 == width % 2 == 0 and g.maybe():
        return g.node("SpaceToDepth", x, blocksize=2), (
            batch,
            channels * 4,
            height // 2,
            width // 2,
        )
    if g.maybe():
        larger = g.node("Resize", x, "", g.constant([1, 1, 2, 2]), mode=g.pick("nearest", "linear"))
        return larger, (batch, channels, height * 2, width * 2)
    border = g.pick("zeros", "border", "reflection")
    samples = g.node("GridSample", x, g.operand((batch, 3, 4, 2), 1.2), padding_mode=border)
    return samples, (batch, channels, 3, 4)


def attention(g, x, shape):
    if len(shape) != 3 or shape[2] == "n":
        return None
    heads = g.pick(*(count for count in (1, 2, 4) if shape[2] % count == 0))
    if g.maybe():
        key, value = g.operand(shape), g.operand(shape)
        flags = {"num_heads": heads, "unidirectional": g.pick(0, 1)}
        return g.node("com.microsoft.MultiHeadAttention", x, key, value, **flags), shape
    shared = g.pick(1, heads)
    key, value = (g.operand((*shape[:2], shape[2] // heads * shared)) for _ in range(2))
    flags = {"q_num_heads": heads, "kv_num_heads": shared, "is_causal": g.pick(0, 1)}
    return g.node("Attention", x, key, value, softcap=g.pick(0.0, 2.0), **flags), shape


def spelled_log_softmax(g, x, shape):
    if not shape:
        return None
    axes = [g.ints(g.random.randrange(len(shape)))] * 2
    if g.maybe(0.3):
        axes[1] = g.ints(g.random.randrange(len(shape)))
    shifted = g.node("Sub", x, g.node("ReduceMax", x, axes[0]))
    total = g.node("ReduceSum", g.node("Exp", shifted), axes[1])
    return g.node("Sub", shifted, g.node("Log", total)), shape


def call(g, x, shape):
    def gated(value, gate):
        return g.node("Mul", value, g.function(lambda own: g.node("Sigmoid", own), gate))

    return g.function(gated, x, g.pick(x, g.operand(shape))), shape


RULES = (
    *(activation, non_finite, non_finite, layer_norm, channel_norm, reduction, running_sum),
    *(largest, scatter, marks, sequence, scan, bits, doubles, triangle, pixels, pixels),
    *(attention, attention, spelled_log_softmax, call),
)
