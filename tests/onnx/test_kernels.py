"""Operators with many attributes agree with ONNX Runtime, on seeded draws of all of them."""

import numpy as np
import pytest
from peer_cases import Case, Fed, disagreements, either, floats, image, pick


def resize(rng):
    case, mode = Case(opset=19, atol=5e-5), pick(rng, "nearest", "linear", "cubic")
    shape = (pick(rng, 1, 2), pick(rng, 1, 3, 20), *rng.integers(2, 50, 2))
    coordinates = pick(
        rng,
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    data = floats(rng, *shape)
    if mode == "nearest":
        attributes["nearest_mode"] = pick(
            rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
        data = (data * 20).astype(pick(rng, np.float32, np.int32, np.int8))
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": pick(rng, -0.5, -0.75), "exclude_outside": pick(rng, 0, 1)}
    if mode != "nearest" and coordinates == "half_pixel":
        attributes["antialias"] = pick(rng, 0, 1)
    scales = np.float32([1, 1, *(pick(rng, 0.5, 0.7, 1.5, 2, 3.3) for _ in range(2))])
    sizes = np.int64([*shape[:2], *rng.integers(2, 90, 2)])
    steering = pick(rng, [either(rng, scales)], [None, either(rng, sizes)])
    case.add("Resize", image(rng, case, data), None, *steering, **attributes)
    return case


def top_k(rng):
    case, shape = Case(), rng.permutation([pick(rng, 1, 9, 700), 3, pick(rng, 1, 40)])
    data = floats(rng, *shape, scale=20).astype(
        pick(rng, np.float32, np.float64, np.int64, np.int32)
    )
    axis = int(rng.integers(-3, 3))
    count = np.int64([min(shape[axis], pick(rng, 1, 2, 5, 50, 700))])
    case.add("TopK", Fed(data), count, outputs=2, axis=axis, largest=pick(rng, 0, 1))
    return case


def einsum(rng):
    case, sizes = Case(atol=2e-4), dict(zip("abcde", rng.integers(1, 7, 5), strict=True))
    terms = [
        "".join(rng.choice([*sizes], rng.integers(1, 5))) for _ in range(pick(rng, 1, 2, 2, 3))
    ]
    output = "".join(
        label for label in rng.permutation(sorted({*"".join(terms)})) if rng.integers(2)
    )
    dots, lead = pick(rng, ("", ()), ("...", (2, 3)))
    first, *others = (floats(rng, *lead, *(sizes[label] for label in term)) for term in terms)
    equation = ",".join(dots + term for term in terms) + pick(
        rng, dots and "->...", f"->{dots}{output}"
    )
    case.add("Einsum", Fed(first), *(either(rng, x) for x in others), equation=equation)
    return case


def recurrent(rng):
    case, (op, gates, functions) = Case(), pick(rng, ("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, passes = pick(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    time, batch, depth, hidden = pick(rng, 1, 6, 25), pick(rng, 1, 7), 9, pick(rng, 1, 5, 40)
    attributes = {"direction": direction, "hidden_size": hidden}
    if rng.integers(3) == 0:
        attributes["clip"] = 0.7
    if rng.integers(3) == 0:
        names = ("Sigmoid", "Tanh", "Softsign", "Relu")
        attributes["activations"] = [pick(rng, *names) for _ in range(passes * functions)]
    if op != "RNN":
        attributes["linear_before_reset" if op == "GRU" else "input_forget"] = pick(rng, 0, 1)

    def weights(*shape):
        return either(rng, floats(rng, passes, *shape, scale=0.15))

    optional = [
        weights(2 * gates * hidden),
        Fed(rng.integers(1, time + 1, batch, np.int32)),
        weights(batch, hidden),
        *([weights(batch, hidden), weights(3 * hidden)] if op == "LSTM" else []),
    ]
    inputs = [weights(gates * hidden, depth), weights(gates * hidden, hidden)]
    inputs += [pick(rng, value, None) for value in optional]
    case.add(
        op, Fed(floats(rng, time, batch, depth)), *inputs, outputs=2 + (op == "LSTM"), **attributes
    )
    return case


def pool(rng):
    case, op, rank = Case(), pick(rng, "MaxPool", "AveragePool", "LpPool"), pick(rng, 1, 2, 2, 3)
    sizes = [*rng.integers(7, 10, rank - 1), pick(rng, 7, 20, 70)]
    taps = rng.integers(1, 5, rank)
    attributes = {
        "kernel_shape": taps,
        "strides": rng.integers(1, 4, rank),
        "dilations": pick(rng, [1] * rank, rng.integers(1, 3, rank)),
        "pads": rng.integers(0, [*taps] * 2),
        "ceil_mode": pick(rng, 0, 1),
    }
    if op == "MaxPool":
        attributes |= {"storage_order": pick(rng, 0, 1), "outputs": pick(rng, 1, 2)}
    elif op == "AveragePool":
        attributes["count_include_pad"] = pick(rng, 0, 1)
    else:
        attributes["p"] = pick(rng, 1, 2, 3)
    case.add(op, image(rng, case, floats(rng, 2, pick(rng, 1, 3, 9, 70), *sizes)), **attributes)
    return case


def grouped_conv(rng):
    case, rank, groups, outputs = (
        Case(atol=1e-4),
        pick(rng, 1, 2),
        pick(rng, 2, 5, 21),
        pick(rng, 2, 4, 8),
    )
    inputs, taps = pick(rng, 1, 2, outputs - 1, outputs), rng.integers(1, 4, rank)
    data = image(rng, case, floats(rng, 2, groups * inputs, *rng.integers(5, 20, rank)))
    weights, bias = floats(rng, groups * outputs, inputs, *taps), floats(rng, groups * outputs)
    steps = {name: rng.integers(1, 3, rank) for name in ("strides", "dilations")}
    pads = rng.integers(0, 3, 2 * rank)
    case.add(
        "Relu",
        case.add("Conv", data, weights, pick(rng, bias, None), group=groups, pads=pads, **steps),
    )
    return case


def depthwise_conv(rng):
    case, channels = Case(atol=1e-4), pick(rng, 2, 3, 19)
    sizes = pick(rng, [301], [23, 29], [7, 9, 11])
    rank, data = len(sizes), image(rng, case, floats(rng, 2, channels, *sizes))
    weights = either(rng, floats(rng, channels, 1, *rng.integers(1, 4, rank)))
    steps = {"dilations": rng.integers(1, 3, rank), "strides": [pick(rng, 1, 1, 2)] * rank}
    bias, pads = pick(rng, floats(rng, channels), None), rng.integers(0, 3, 2 * rank)
    result = case.add("Conv", data, weights, bias, group=channels, pads=pads, **steps)
    scale, shift = (Fed(floats(rng, *pick(rng, [], [channels] + [1] * rank))) for _ in range(2))
    case.add("Add", case.add("Mul", result, scale), shift)
    return case


def padded_conv(rng):
    """A padding before a convolution, as TensorFlow exports it, and near misses."""
    case, rank = Case(atol=1e-4), pick(rng, 1, 2)
    pads = rng.integers(pick(rng, 0, 0, -1), 3, (2, rank + 2))
    pads[:, 0], pads[:, 1] = 0, pick(rng, 0, 0, 0, 1)
    order = pick(rng, [0, *range(2, rank + 2), 1], [*range(rank + 2)])
    data = floats(rng, 2, 3, *rng.integers(6, 12, rank)).transpose(order)
    fill, mode = np.float32(pick(rng, 0, 0, 0, 1)), pick(rng, "constant", "constant", "edge")
    padded = case.add("Pad", Fed(data.copy()), pads[:, order].ravel(), fill, mode=mode)
    if order[1] != 1:
        padded = case.add("Transpose", padded, perm=np.argsort(order))
    own = pick(rng, {}, {"pads": rng.integers(0, 2, 2 * rank)}, {"auto_pad": "SAME_UPPER"})
    weights = floats(rng, 5, 3 + pads[:, 1].sum(), *rng.integers(1, 4, rank))
    case.add("Conv", padded, weights, strides=rng.integers(1, 3, rank), **own)
    return case


def square_conv(rng):
    """3 by 3 filters on few channels, in images and volumes, and near misses."""
    case, channels = Case(atol=1e-4), pick(rng, 11, 12, 16, 33)
    deep = pick(rng, [], [], [1], [1], [3])
    taps, steps = [*deep, 3, 3], [*(pick(rng, 1, 1, 2) for _ in deep), 1, 1]
    pads = rng.integers(0, [*(pick(rng, 1, 1, 2) for _ in deep), 3, 3] * 2)
    data = floats(rng, pick(rng, 1, 2), channels, *(3 for _ in deep), *rng.integers(15, 27, 2))
    weights = floats(rng, pick(rng, 4, 5, 9, 16, 35), channels, *taps, scale=0.05)
    bias = pick(rng, None, floats(rng, len(weights)))
    case.add("Conv", image(rng, case, data), weights, bias, strides=steps, pads=pads)
    return case


def pointwise_conv(rng):
    """1 by 1 filters on large planes, with the operators that follow them, and near misses."""
    case, channels = Case(atol=1e-4), pick(rng, 1, 3, 16, 70)
    sizes = pick(rng, [511], [512], [777], [23, 29], [3, 16, 16])
    data = floats(rng, pick(rng, 1, 2), channels, *sizes)
    weights = floats(rng, pick(rng, 1, 6, 31), channels, *(1 for _ in sizes), scale=0.2)
    bias = pick(rng, None, floats(rng, len(weights)))
    own = pick(rng, {}, {}, {"pads": rng.integers(0, 2, 2 * len(sizes))})
    result = case.add("Conv", image(rng, case, data), either(rng, weights), bias, **own)
    if rng.integers(2):
        addend = floats(rng, len(weights), *(1 if own else pick(rng, 1, size) for size in sizes))
        case.add(pick(rng, "Relu", "Tanh"), case.add("Add", result, Fed(addend)))
    return case


def transposed_conv(rng):
    case, rank, groups = Case(atol=1e-4), pick(rng, 1, 1, 2, 2, 3), pick(rng, 1, 1, 1, 2)
    strides = rng.integers(1, 4, rank)
    taps = strides * rng.integers(1, 4, rank) + pick(rng, 0, 0, 0, 1)
    inputs, outputs = groups * pick(rng, 1, 5, 40), pick(rng, 1, 3, 20)
    data = image(rng, case, floats(rng, pick(rng, 1, 2), inputs, *rng.integers(5, 9, rank)))
    weights = either(rng, floats(rng, inputs, outputs, *taps, scale=0.2))
    attributes = {"strides": strides, "group": groups, "pads": rng.integers(0, 3, 2 * rank)}
    attributes |= pick(rng, {}, {}, {"output_padding": strides - 1}, {"dilations": [2] * rank})
    bias = pick(rng, None, floats(rng, groups * outputs))
    case.add("ConvTranspose", data, weights, bias, **attributes)
    return case


def softmax(rng):
    case, shape = Case(), [pick(rng, 1, 3), *rng.permutation([pick(rng, 2, 21, 49), 19, 31])]
    data = floats(rng, *shape, scale=pick(rng, 1, 40))
    op = pick(rng, "Softmax", "LogSoftmax")
    case.add(op, image(rng, case, data), axis=int(rng.integers(4)))
    return case


def attention(rng):
    """Spelled out, at sizes around those of vectors, tiles and blocks, with each kind of mask."""
    case, depth, width = Case(), pick(rng, 1, 7, 64), pick(rng, 1, 9, 64)
    queries, keys = pick(rng, 1, 4, 17, 49, 130), pick(rng, 1, 7, 120, 121, 300)
    query, key, value = (
        case.add("Transpose", Fed(floats(rng, 2, rows, 3, columns)), perm=order)
        for rows, columns, order in (
            (queries, depth, [0, 2, 1, 3]),
            (keys, depth, [0, 2, 3, 1]),
            (keys, width, [0, 2, 1, 3]),
        )
    )
    scores = case.add("Mul", case.add("MatMul", query, key), np.float32(pick(rng, 0.1, 0.5)))
    if shape := pick(rng, (), (2, 1, 1, keys), (queries, keys), (3, queries, 1)):
        mask = floats(rng, *shape)
        mask[..., : pick(rng, 0, shape[-1] - 1)] = -np.inf
        scores = case.add("Add", scores, Fed(mask))
    case.add("MatMul", case.add("Softmax", scores), value)
    return case


def large(rng):
    """Sizes at which kernels split their work, with ties and ragged ends."""
    case, shape = Case(atol=1e-3), rng.permutation([pick(rng, 1, 3), pick(rng, 37, 301), 611])
    dtype, axis = pick(rng, np.float32, np.float32, np.int32), int(rng.integers(3))
    data = image(rng, case, np.round(floats(rng, *shape, scale=3)).astype(dtype))
    places = Fed(rng.integers(-shape[axis], shape[axis], shape))
    pads = np.minimum(rng.integers(0, 3, 6), [*shape - 1] * 2)
    op, inputs, attributes = pick(
        rng,
        (pick(rng, "ArgMax", "ArgMin"), (), {"axis": axis, "select_last_index": pick(rng, 0, 1)}),
        (pick(rng, "ReduceSum", "ReduceMax"), (np.int64([axis]),), {}),
        ("Concat", (Fed(np.ones(shape, dtype)), data), {"axis": axis}),
        ("Pad", (pads, dtype(7)), {"mode": pick(rng, "constant", "reflect", "edge")}),
        ("Tile", (np.int64([2, 1, 3]),), {}),
        ("Trilu", (Fed(rng.integers(-50, 50, ())),), {"upper": pick(rng, 0, 1)}),
        ("Less", (floats(rng, *pick(rng, shape, shape[2:], (shape[1], 1), ())).astype(dtype),), {}),
        ("Gather", (Fed(places.array.ravel()[:200]),), {"axis": axis}),
        ("GatherElements", (places,), {"axis": axis}),
    )
    case.add(op, data, *inputs, **attributes)
    return case


def fourier(rng):
    case, parts = Case(atol=1e-3), pick(rng, 1, 2)
    one_sided, length = pick(rng, 0, int(parts == 1)), pick(rng, 1, 7, 16, 30, 37)
    if rng.integers(2):
        window, step = pick(rng, None, floats(rng, length)), np.int64(pick(rng, 1, 9))
        signal = Fed(floats(rng, 2, 100, *pick(rng, [parts], [] if parts == 1 else [2])))
        case.add("STFT", signal, step, window, np.int64(length), onesided=one_sided)
        return case
    signal, axis = Fed(floats(rng, 3, 12, 17, parts)), np.int64(pick(rng, 1, -2))
    inverse = pick(rng, 0, 1 - one_sided)
    case.add(
        "DFT", signal, pick(rng, None, np.int64(length)), axis, onesided=one_sided, inverse=inverse
    )
    return case


@pytest.mark.parametrize(
    "make",
    [
        *(resize, top_k, einsum, recurrent, pool, grouped_conv, padded_conv, transposed_conv),
        *(square_conv, pointwise_conv, depthwise_conv, softmax, attention, large, fourier),
    ],
)
def test_agrees_with_onnxruntime(make, tmp_path):
    assert disagreements(tmp_path, make, 120) == {}
