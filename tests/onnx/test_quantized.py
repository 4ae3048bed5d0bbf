"""Quantised operators and patterns agree with ONNX Runtime, codes exactly."""

import subprocess

import numpy as np
import pytest
import zoo
from ml_dtypes import int4, uint4
from peer_cases import Case, Fed, disagreements, either, floats, image, pick

SIGNS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


def codes(rng, dtype, *shape):
    low, high = {int4: (-8, 7), uint4: (0, 15)}.get(dtype) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    return np.asarray(rng.integers(low, high + 1, shape)).astype(dtype)


def right_codes(rng, dtype, *shape):
    """Codes of 8 bits or of 7, which have a kernel of their own."""
    values = codes(rng, dtype, *shape)
    return values if rng.integers(2) else values // 2 + dtype(64 * (dtype == np.uint8))


def scales(rng, *shape, exponent=-6):
    """Powers of two, so that no order of arithmetic can round a code the other way."""
    return np.asarray(2.0 ** rng.integers(exponent - 1, exponent + 1, shape), np.float32)


def zeros(rng, dtype, *shape):
    return codes(rng, dtype, *shape) if rng.integers(2) else np.zeros(shape, dtype)


def right_operand(case, signs, values, zero):
    """Without VNNI, ONNX Runtime's products of u8 and i8 saturate. So it is given the same product
    with these codes and their zero point 128 higher, as u8."""
    if signs != (np.uint8, np.int8):
        return values, zero
    return [case.substitute(part, lambda x: x.view(np.uint8) ^ 128) for part in (values, zero)]


def conversion(rng):
    case, dtype = Case(), pick(rng, np.uint8, np.int8, np.int16, np.uint16, int4, uint4)
    shape, axis, block = (
        (3, pick(rng, 10, 64), pick(rng, 6, 300)),
        pick(rng, 1, -1),
        pick(rng, 0, 4),
    )
    blocked = [-(-size // 4) if at == axis % 3 else size for at, size in enumerate(shape)]
    own = blocked if block else pick(rng, (), (shape[axis],))
    coding = either(rng, np.float32(rng.uniform(0.01, 0.3, own))), codes(rng, dtype, *own)
    data = image(rng, case, floats(rng, *shape, scale=5))
    quantized = case.add("QuantizeLinear", data, *coding, axis=axis, block_size=block)
    case.add("DequantizeLinear", quantized, *coding, axis=axis, block_size=block)
    return case


def matmul(rng):
    case, (left, right) = Case(), pick(rng, *SIGNS)
    rows, depth, columns = (
        pick(rng, 1, 5, 23, 210),
        pick(rng, 1, 7, 64, 130),
        pick(rng, 1, 20, 64, 110),
    )
    batches = pick(rng, ((), ()), ((2,), ()), ((2, 1), (3,)))
    a = Fed(codes(rng, left, *batches[0], rows, depth))
    b = either(rng, right_codes(rng, right, *batches[1], depth, columns))
    own = () if batches[1] else pick(rng, (), (columns,))
    a_zero, b_zero = codes(rng, left), zeros(rng, right, *own)
    a_scale, b_scale, result = (
        scales(rng),
        scales(rng, *own),
        (scales(rng, exponent=-1), codes(rng, left)),
    )
    form = pick(
        rng, "sums", "codes", *(() if batches[0] else ("gemm",)), *(("reals",) * (left == np.uint8))
    )
    if form == "gemm":
        b = right_codes(rng, right, columns, depth)
    b, b_zero = right_operand(case, (left, right), b, b_zero)
    if form == "sums":
        case.add("MatMulInteger", a, b, a_zero, b_zero)
    elif form == "codes":
        case.add("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, *result)
    elif form == "gemm":
        inputs = a, a_scale, a_zero, b, b_scale, b_zero
        bias = codes(rng, np.int16, columns).astype(np.int32)
        case.add("com.microsoft.QGemm", *inputs, bias, *pick(rng, (), result), transB=1, alpha=0.5)
    else:
        inputs = a, b, a_scale, b_scale, a_zero, b_zero, floats(rng, columns)
        case.add("com.microsoft.MatMulIntegerToFloat", *inputs)
    return case


def dynamic(rng):
    case, dtype, columns = Case(atol=1e-4), pick(rng, np.uint8, np.int8), pick(rng, 3, 100)
    data, own = (
        Fed(floats(rng, 2, pick(rng, 1, 9, 700), 52) + pick(rng, 0, 9)),
        pick(rng, (), (columns,)),
    )
    b, b_scale, b_zero = codes(rng, dtype, 52, columns), scales(rng, *own), zeros(rng, dtype, *own)
    b, b_zero = right_operand(case, (np.uint8, dtype), b, b_zero)
    bias = floats(rng, *pick(rng, (columns,), (2, 1, 1), (1, 1, 1, columns)))
    if rng.integers(4) == 0:
        case.add(
            "com.microsoft.DynamicQuantizeMatMul", data, b, b_scale, b_zero, floats(rng, columns)
        )
        return case
    a, a_scale, a_zero = case.add("DynamicQuantizeLinear", data, outputs=3)
    sums = case.add("Cast", case.add("MatMulInteger", a, b, a_zero, b_zero), to=1)
    product = case.add("Mul", sums, case.add("Mul", a_scale, b_scale))
    case.add("Relu", case.add("Add", bias, product))
    return case


def window(rng):
    """The shapes of an input and its weights, and the attributes of a convolution."""
    rank, groups, channels = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 3), pick(rng, 1, 3, 8, 33)
    taps = rng.integers(1, 4, rank)
    attributes = {
        "group": groups,
        "strides": rng.integers(1, 3, rank),
        "pads": rng.integers(0, [*taps] * 2),
    }
    attributes["dilations"] = pick(rng, [1] * rank, rng.integers(1, 3, rank))
    columns = groups * pick(rng, 1, 5, 70)
    return (2, groups * channels, *rng.integers(5, 9, rank)), (columns, channels, *taps), attributes


def conv(rng):
    case, (left, right), (shape, filters, attributes) = Case(), pick(rng, *SIGNS), window(rng)
    x, w = (
        image(rng, case, codes(rng, left, *shape)),
        either(rng, right_codes(rng, right, *filters)),
    )
    x_zero = codes(rng, left)
    w, w_zero = right_operand(case, (left, right), w, zeros(rng, right))
    if rng.integers(2):
        case.add("ConvInteger", x, w, x_zero, w_zero, **attributes)
        return case
    inputs = x, scales(rng), x_zero, w, scales(rng, *pick(rng, (), filters[:1])), w_zero
    bias = pick(rng, None, codes(rng, np.int16, filters[0]).astype(np.int32))
    case.add("QLinearConv", *inputs, scales(rng, exponent=-1), codes(rng, left), bias, **attributes)
    return case


def simulated(rng):
    """Ordinary operators between pairs of QuantizeLinear and DequantizeLinear."""
    case, (left, right), (shape, filters, attributes) = Case(), pick(rng, *SIGNS), window(rng)

    def rounded(value, coding=None):
        coding = coding or (scales(rng, exponent=-3), codes(rng, left))
        return case.add("DequantizeLinear", case.add("QuantizeLinear", value, *coding), *coding)

    def weights(*sizes):
        axis = pick(rng, 0, 0, 1)
        own = pick(rng, (), (sizes[axis],))
        coding = scales(rng, *own, exponent=-9), zeros(rng, right, *own)
        return case.add("DequantizeLinear", right_codes(rng, right, *sizes), *coding, axis=axis)

    bias = np.round(floats(rng, filters[0]) * 8) / 8
    x = case.add("Conv", rounded(Fed(floats(rng, *shape))), weights(*filters), bias, **attributes)
    x = rounded(pick(rng, x, case.add("Relu", x)))
    other = pick(rng, x, rounded(Fed(floats(rng, filters[0], *[1] * (len(shape) - 2)))))
    coding = scales(rng, exponent=-2), codes(rng, left)
    x = rounded(case.add(pick(rng, "Add", "Mul"), x, other), coding)
    x = rounded(case.add("Reshape", x, np.int64([-1, filters[0]])), pick(rng, coding, None))
    rounded(case.add("Gemm", x, weights(9, filters[0]), np.arange(9, dtype=np.float32), transB=1))
    return case


def wrapped(rng):
    case, dtype = Case(), pick(rng, np.uint8, np.int8)

    def coding():
        return np.float32(rng.uniform(0.01, 0.05)), codes(rng, dtype)

    a, b = ((Fed(codes(rng, dtype, 2, 3, 5, 4)), *coding()) for _ in range(2))
    op, inputs, attributes = pick(
        rng,
        ("Add", (*a, *b, *coding()), {}),
        ("Mul", (*a, *b, *coding()), {}),
        ("Sigmoid", (*a, *coding()), {}),
        ("LeakyRelu", (*a, *coding()), {"alpha": 0.2}),
        ("GlobalAveragePool", (*a, *coding()), {}),
        ("AveragePool", (*a, *coding()), {"kernel_shape": [3, 2]}),
        (
            "Softmax",
            (*a, np.float32(1 / 256), dtype(np.iinfo(dtype).min)),
            {"opset": 13, "axis": 1},
        ),
        ("Concat", (*coding(), *a, *b), {"axis": 2}),
        ("Where", (rng.random(4) < 0.5, *a, *b, *coding()), {}),
    )
    case.add(f"com.microsoft.QLinear{op}", *inputs, **attributes)
    return case


def blocks(rng):
    case, bits, block = Case(atol=1e-4), pick(rng, 2, 4, 4, 8), pick(rng, 16, 32, 128)
    depth, columns = pick(rng, 64, 203, 256), pick(rng, 1, 48, 110)
    count, data = -(-depth // block), Fed(floats(rng, pick(rng, 1, 2), pick(rng, 1, 7, 40), depth))
    factors = floats(rng, columns, count, scale=0.5**bits)
    if rng.integers(3) == 0:
        dtype = pick(rng, int4, uint4, np.int8)
        coding = factors.T / 8, pick(rng, None, codes(rng, dtype, count, columns))
        matrix = codes(rng, dtype, depth, columns)
        case.add(
            "MatMul", data, case.add("DequantizeLinear", matrix, *coding, axis=0, block_size=block)
        )
        return case
    packed_zeros = codes(rng, np.uint8, columns, -(-count * bits // 8))
    zero = pick(rng, None, packed_zeros, *[floats(rng, columns, count)] * (bits == 4))
    inputs = codes(rng, np.uint8, columns, count, block * bits // 8), factors, zero, None
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    if rng.integers(2):
        # Rounding to 8 bits changes no block of integers that has a 127.
        data, sizes["accuracy_level"] = (
            Fed(codes(rng, np.int8, *data.array.shape).clip(-127) / np.float32(64)),
            4,
        )
        data.array[..., ::block] = 127 / 64
    case.add(
        "com.microsoft.MatMulNBits", data, *inputs, pick(rng, None, floats(rng, columns)), **sizes
    )
    return case


def embedding(rng):
    case, (dtype, bits) = Case(), pick(rng, (int4, 4), (uint4, 4), (np.uint8, 4), (np.uint8, 8))
    packing = 8 // bits if dtype == np.uint8 else 1
    zero = pick(rng, None, codes(rng, dtype, 11, -(-3 // packing)))
    inputs = (
        codes(rng, dtype, 11, 48 // packing),
        Fed(rng.integers(-11, 11, (2, 3))),
        floats(rng, 11, 3),
    )
    case.add("com.microsoft.GatherBlockQuantized", *inputs, zero, bits=bits, block_size=16)
    return case


@pytest.mark.parametrize(
    "make", [conversion, matmul, dynamic, conv, simulated, wrapped, blocks, embedding]
)
def test_agrees_with_onnxruntime(make, tmp_path):
    assert disagreements(tmp_path, make, 80) == {}


def test_a_simulated_layer_is_one_integer_kernel(tmp_path):
    rng, case, coding = np.random.default_rng(0), Case(), (np.float32(0.25), np.uint8(3))
    data = case.add("DequantizeLinear", Fed(codes(rng, np.uint8, 1, 8, 5, 5)), *coding)
    weights = case.add("DequantizeLinear", codes(rng, np.int8, 4, 8, 3, 3), scales(rng, 4), axis=0)
    case.add("QuantizeLinear", case.add("Conv", data, weights, floats(rng, 4)), *coding)
    case.write(tmp_path / "layer")
    command = [zoo.STEPWELL, "inspect", tmp_path / "layer/model.onnx"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "ConvInteger" in listing
    assert "Linear" not in listing.split("operator", 1)[1]
