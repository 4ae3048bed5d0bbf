"""The most common operators, each at a small and a large size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

Array = NDArray[Any]
RNG = np.random.default_rng(0)


@dataclass
class Node:
    """An operator on fed inputs, and then on constants. `None` leaves one out."""

    op: str
    fed: list[Array]
    constants: list[Array | None] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1


def x(*shape: int) -> Array:
    return RNG.standard_normal(shape, np.float32)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def below(limit: int, *shape: int, dtype: type = np.int64) -> Array:
    return RNG.integers(0, limit, shape).astype(dtype)


def scalar(value: float, dtype: type = np.float32) -> Array:
    return np.array(value, dtype)


def node(op: str, fed: Array | list[Array], *constants: Array | None, **attributes: Any) -> Node:
    outputs = attributes.pop("outputs", 1)
    return Node(op, fed if isinstance(fed, list) else [fed], list(constants), attributes, outputs)


def elementwise(rows: int, width: int) -> dict[str, Node]:
    a, b, flags = x(rows, width), x(rows, width), x(rows, width) > 0
    unary = "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Gelu Erf Exp Neg Abs Floor Sin Cos"
    return {
        **{op: node(op, a) for op in unary.split()},
        **{op: node(op, abs(a)) for op in ("Sqrt", "Log", "Reciprocal")},
        **{op: node(op, [a, b]) for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
        **{op: node(op, [a, b]) for op in ("Equal", "Less", "Greater")},
        "Add, a row": node("Add", a, x(width)),
        "Add, i64": node("Add", [below(99, rows, width), below(99, rows, width)]),
        "Pow, 3": node("Pow", a, scalar(3)),
        "Pow, 1.7": node("Pow", abs(a), scalar(1.7)),
        "PRelu": node("PRelu", a, x(width)),
        "Clip": node("Clip", a, scalar(0), scalar(6)),
        "Not": node("Not", flags),
        "And": node("And", [flags, b > 0]),
        "Where": node("Where", [flags, a, b]),
        "Where, a scalar": node("Where", [flags, a], scalar(0)),
        "Cast, to f16": node("Cast", a, to=TensorProto.FLOAT16),
        "Cast, from f16": node("Cast", a.astype(np.float16), to=TensorProto.FLOAT),
        "Cast, from i64": node("Cast", below(99, rows, width), to=TensorProto.FLOAT),
        "Cast, to i64": node("Cast", a, to=TensorProto.INT64),
    }


def lanes(rows: int, width: int) -> dict[str, Node]:
    a = x(rows, width)
    cases = {
        "LayerNormalization": node("LayerNormalization", a, x(width), x(width)),
        "LogSoftmax": node("LogSoftmax", a),
        "TopK": node("TopK", a, ints(5), outputs=2),
        "TopK, half": node("TopK", a[:16], ints(width // 2), outputs=2),
        "NonZero": node("NonZero", a > 1),
        "ReduceSum, all": node("ReduceSum", a),
    }
    for axis, where in ((1, ""), (0, ", outer")):
        for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"):
            cases[op + where] = node(op, a, ints(axis))
        cases["ArgMax" + where] = node("ArgMax", a, axis=axis)
        cases["Softmax" + where] = node("Softmax", a, axis=axis)
        cases["CumSum" + where] = node("CumSum", a, scalar(axis, np.int64))
    return cases


def movement(rows: int, width: int) -> dict[str, Node]:
    a, heads, places = x(rows, width), x(1, rows, 4, width // 4), below(rows, rows, 1)
    count = scalar(rows * width, np.int64)
    return {
        "Reshape": node("Reshape", a, ints(-1, 4)),
        "Unsqueeze": node("Unsqueeze", a, ints(0)),
        "Squeeze": node("Squeeze", heads, ints(0)),
        "Flatten": node("Flatten", heads),
        "Shape": node("Shape", a),
        "Transpose": node("Transpose", a),
        "Transpose, heads": node("Transpose", heads, perm=[0, 2, 1, 3]),
        "Transpose, to planes": node("Transpose", x(rows, width, 3), perm=[2, 0, 1]),
        "Transpose, to pixels": node("Transpose", x(3, rows, width), perm=[1, 2, 0]),
        "Transpose, u8": node("Transpose", below(99, rows, width, dtype=np.uint8)),
        "Concat": node("Concat", [a, x(rows, width)], axis=1),
        "Split": node("Split", a, axis=1, num_outputs=2, outputs=2),
        "Slice": node("Slice", a, ints(1), ints(-1), ints(1)),
        "Slice, steps": node("Slice", a, ints(0), ints(width), ints(1), ints(2)),
        "Pad": node("Pad", a, ints(1, 1, 1, 1)),
        "Pad, reflect": node("Pad", a, ints(0, 3, 0, 3), mode="reflect"),
        "Expand": node("Expand", x(rows, 1), ints(rows, width)),
        "Tile": node("Tile", x(rows // 2, width // 2), ints(2, 2)),
        "Trilu": node("Trilu", a),
        "ConstantOfShape": node("ConstantOfShape", ints(rows, width)),
        "Range": node("Range", [scalar(0, np.int64), count], scalar(1, np.int64)),
        "Gather": node("Gather", [a, below(rows, rows)]),
        "Gather, inner": node("Gather", [a, below(width, width)], axis=1),
        "GatherElements": node("GatherElements", [a, below(width, rows, width)], axis=1),
        "GatherND": node("GatherND", [a, places]),
        "ScatterND": node("ScatterND", [a, RNG.permutation(rows)[:, None], x(rows, width)]),
    }


def images(channels: int, side: int) -> dict[str, Node]:
    a, vector, same = x(1, channels, side, side), abs(x(channels)), {"pads": [1] * 4}
    halve, double = {"strides": [2, 2]}, np.array([1, 1, 2, 2], np.float32)
    return {
        "Conv": node("Conv", a, x(channels, channels, 3, 3), vector, **same),
        "Conv, 1x1": node("Conv", a, x(2 * channels, channels, 1, 1)),
        "Conv, depthwise": node("Conv", a, x(channels, 1, 3, 3), group=channels, **same),
        "Conv, groups of 4": node("Conv", a, x(channels, 4, 3, 3), group=channels // 4, **same),
        "ConvTranspose": node("ConvTranspose", a, x(channels, 16, 4, 4), **halve, **same),
        "MaxPool": node("MaxPool", a, kernel_shape=[3, 3], **halve, **same),
        "MaxPool, 1 channel": node("MaxPool", x(1, 1, side, side * channels), kernel_shape=[3, 3]),
        "AveragePool": node("AveragePool", a, kernel_shape=[2, 2], **halve),
        "GlobalAveragePool": node("GlobalAveragePool", a),
        "BatchNormalization": node("BatchNormalization", a, *[vector] * 4),
        "InstanceNormalization": node("InstanceNormalization", a, vector, vector),
        "DepthToSpace": node("DepthToSpace", a, blocksize=2, mode="CRD"),
        **{
            f"Resize, {mode}": node("Resize", a, None, double, mode=mode)
            for mode in ("nearest", "linear", "cubic")
        },
    }


def products(rows: int, width: int) -> dict[str, Node]:
    a, heads, steps = x(rows, width), x(4, rows, width // 4), x(rows // 4, 2, width)
    codes, weights = below(255, rows, width, dtype=np.uint8), below(99, width, width, dtype=np.int8)
    scale, zero = scalar(0.02), scalar(128, np.uint8)
    blocks = below(255, width, width // 16, 8, dtype=np.uint8), x(width, width // 16)

    def recurrent(op: str, gates: int) -> Node:
        both = (x(1, gates * width, width) / width for _ in range(2))
        return node(op, steps, *both, hidden_size=width)

    return {
        "MatMul": node("MatMul", a, x(width, width)),
        "MatMul, batched": node("MatMul", [heads, x(4, width // 4, rows)]),
        "Gemm": node("Gemm", a, x(width, width), x(width), transB=1),
        "Einsum": node("Einsum", [heads, heads + 1], equation="hid,hjd->hij"),
        "LSTM": recurrent("LSTM", 4),
        "GRU": recurrent("GRU", 3),
        "STFT": node("STFT", x(1, rows * width, 1), scalar(width // 2, np.int64), x(width)),
        "QuantizeLinear": node("QuantizeLinear", a, scale, zero),
        "DequantizeLinear": node("DequantizeLinear", codes, scale, zero),
        "DynamicQuantizeLinear": node("DynamicQuantizeLinear", a, outputs=3),
        "MatMulInteger": node("MatMulInteger", codes, weights, zero),
        "MatMulNBits": node(
            "com.microsoft.MatMulNBits", a, *blocks, K=width, N=width, block_size=16
        ),
    }


FAMILIES: list[tuple[Callable[[int, int], dict[str, Node]], tuple[int, int], tuple[int, int]]] = [
    (elementwise, (8, 64), (512, 1024)),
    (lanes, (8, 64), (512, 1024)),
    (movement, (8, 64), (512, 1024)),
    (images, (16, 8), (64, 56)),
    (products, (8, 64), (256, 512)),
]


def cases() -> dict[str, tuple[Node, Node]]:
    """Each case by name, small and then large."""
    found: dict[str, tuple[Node, Node]] = {}
    for family, small, large in FAMILIES:
        larger = family(*large)
        found |= {name: (case, larger[name]) for name, case in family(*small).items()}
    return found
