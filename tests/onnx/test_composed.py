"""What ONNX's node tests leave out of the composed operators: older opsets, other types and ranks.

The expected results are ONNX Runtime's, or those of ONNX's reference where it has no kernel.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper
from peer_cases import Case, Fed, disagreements, either, floats, pick


def grid_sample(rng):
    case, axes = Case(opset=pick(rng, 16, 20), atol=1e-4), 2
    mode = pick(rng, "linear", "nearest", "cubic")
    if case.opset == 16:
        mode = mode.replace("linear", "bilinear").replace("cubic", "bicubic")
    elif mode != "cubic":
        axes = pick(rng, 2, 3)
    case.add(
        "GridSample",
        Fed(floats(rng, 2, 3, *rng.integers(2, 7, axes))),
        Fed(floats(rng, 2, *rng.integers(1, 5, axes), axes, scale=1.5)),
        mode=mode,
        padding_mode=pick(rng, "zeros", "border", "reflection"),
        align_corners=pick(rng, 0, 1),
    )
    return case


def regions(rng, count):
    corners = rng.uniform(-2, 14, (count, 2))
    return np.hstack([corners, corners + rng.uniform(0, 12, (count, 2))]).astype("f")


def roi_align(rng):
    case, count = Case(opset=pick(rng, 10, 16)), pick(rng, 0, 1, 5)
    mode = {"coordinate_transformation_mode": pick(rng, "half_pixel", "output_half_pixel")}
    case.add(
        "RoiAlign",
        Fed(floats(rng, 2, 3, 9, 11)),
        Fed(regions(rng, count)),
        Fed(rng.integers(0, 2, count)),
        mode=pick(rng, "avg", "max"),
        output_height=pick(rng, 1, 3),
        output_width=2,
        sampling_ratio=pick(rng, 0, 2),
        spatial_scale=pick(rng, 0.5, 1.0),
        **(mode if case.opset == 16 else {}),
    )
    return case


def roi_pool(rng):
    case, boxes = Case(), np.hstack([rng.integers(0, 2, (5, 1)).astype("f"), regions(rng, 5)])
    x, scale = Fed(floats(rng, 2, 3, 9, 11)), pick(rng, 0.5, 1.0)
    case.add("MaxRoiPool", x, Fed(boxes), pooled_shape=[pick(rng, 1, 3), 2], spatial_scale=scale)
    return case


def deform_conv(rng):
    case, groups, shifts = Case(opset=19, peer="reference"), pick(rng, 1, 2), pick(rng, 1, 2)
    case.add(
        "DeformConv",
        Fed(floats(rng, 2, 4, 5, 6)),
        either(rng, floats(rng, 6, 4 // groups, 2, 3)),
        Fed(floats(rng, 2, shifts * 12, 3, 3)),
        floats(rng, 6),
        pick(rng, None, Fed(floats(rng, 2, shifts * 6, 3, 3))),
        group=groups,
        offset_group=shifts,
        kernel_shape=[2, 3],
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
    )
    return case


def determinant(rng):
    case, size = Case(atol=1e-4), pick(rng, 1, 2, 5)
    matrices = floats(rng, *pick(rng, (), (2, 3)), size, size)
    matrices[..., 0] *= pick(rng, 1, 1, 0)
    case.add("Det", Fed(matrices))
    return case


def older_meanings(rng):
    x, channels = Fed(floats(rng, 2, 4, 3)), rng.uniform(0.5, 2, (4, 4, 3)).astype("f")
    opset, op, inputs, attributes = pick(
        rng,
        (11, "Hardmax", [x], pick(rng, {}, {"axis": 0}, {"axis": -1})),
        (7, "BatchNormalization", [x, *channels], {"spatial": 0}),
        (18, "GroupNormalization", [x, floats(rng, 2), floats(rng, 2)], {"num_groups": 2}),
        (11, "ReduceLogSumExp", [x], {"axes": [0, 2], "keepdims": 0}),
        (13, "ReduceL1", [x], {"axes": [-1]}),
        (9, "MeanVarianceNormalization", [x], {"axes": [0, 2]}),
        (9, "Scatter", [x, np.int64([[[3, 0]]]), floats(rng, 1, 1, 2)], {"axis": 1}),
        (7, "Clip", [x], {"min": -0.5}),
        (7, "Dropout", [x], {"ratio": 0.5}),
        (7, "Pad", [x], {"pads": [0, 1, 0, 0, 0, 2], "value": 2.0}),
    )
    case = Case(opset=opset)
    case.add(op, *inputs, **attributes)
    return case


def batched_scan(rng):
    case, ports = Case(opset=8), {}
    for name in ("sum", "term", "next", "shown"):
        ports[name] = helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])
    nodes = [
        helper.make_node("Add", ["sum", "term"], ["next"]),
        helper.make_node("Neg", ["next"], ["shown"]),
    ]
    body = helper.make_graph(nodes, "body", [*ports.values()][:2], [*ports.values()][2:])
    lengths = pick(rng, None, Fed(rng.integers(1, 5, 3)))
    inputs = lengths, Fed(floats(rng, 3, 2)), Fed(floats(rng, 3, 4, 2))
    case.add("Scan", *inputs, outputs=2, body=body, num_scan_inputs=1, directions=[pick(rng, 0, 1)])
    return case


def sequences(rng):
    case, shape, axis = Case(), (3, 5, 2), pick(rng, 0, 1, -1)
    sizes = pick(rng, None, np.int64(2), np.int32([1, 0, shape[axis] - 1]))
    keep = pick(rng, 0, 1) if sizes is None else 1
    items = case.add("SplitToSequence", Fed(floats(rng, *shape)), sizes, axis=axis, keepdims=keep)
    item = case.add("SequenceAt", items, either(rng, np.int64(pick(rng, 0, -1))))
    position = pick(rng, None, either(rng, np.int64(pick(rng, 0, 1, -1))))
    items = case.add("SequenceInsert", items, case.add("Neg", item), position)
    items = case.add("SequenceErase", items, pick(rng, None, np.int32(0)))
    if rng.integers(3):
        case.add("ConcatFromSequence", items, axis=axis, new_axis=1 - keep)
    return case


def layer(rng, dtype):
    """An operator whose vector kernel is for `f32`, with inputs of `dtype`."""
    x, window = Fed(floats(rng, 2, 4, 7, 6)), {"strides": [2, 1], "pads": [1, 0, 1, 1]}
    kernel, vector = floats(rng, 4, 2, 3, 2, scale=0.3), floats(rng, 4)
    pool = window | {"kernel_shape": [3, 2]}
    op, inputs, attributes = pick(
        rng,
        ("MatMul", [x, floats(rng, *pick(rng, (6,), (6, 3), (4, 6, 3)))], {}),
        ("Gemm", [Fed(floats(rng, 5, 3)), floats(rng, 5, 4), vector], {"transA": 1, "beta": 0.5}),
        ("Conv", [x, kernel, vector], window | {"group": 2, "dilations": [1, 2]}),
        ("ConvTranspose", [x, kernel, vector[:2]], window),
        ("MaxPool", [x], pool),
        ("AveragePool", [x], pool | {"count_include_pad": pick(rng, 0, 1)}),
        ("GlobalAveragePool", [x], {}),
        (pick(rng, "Softmax", "LogSoftmax"), [x], {"axis": pick(rng, 1, -1)}),
        ("LayerNormalization", [x, floats(rng, 7, 6), floats(rng, 7, 6)], {"axis": 2}),
        ("InstanceNormalization", [x, vector, vector], {}),
        ("Attention", [x, x, x], {"is_causal": 1}),
    )
    typed = [Fed(a.array.astype(dtype)) if isinstance(a, Fed) else a.astype(dtype) for a in inputs]
    return op, typed, attributes


def doubles(rng):
    op, inputs, attributes = layer(rng, np.float64)
    # The reference keeps the statistics of that one in `f32`.
    peer = "onnxruntime" if op == "LayerNormalization" else "reference"
    case = Case(opset=23, rtol=1e-11, atol=1e-12, peer=peer)
    case.add(op, *inputs, **attributes)
    return case


def halves(rng):
    case = Case(opset=23, rtol=4e-3, atol=4e-3, peer="reference")
    op, inputs, attributes = layer(rng, np.float16)
    case.add(op, *inputs, **attributes)
    return case


def integers(rng):
    case, dtype = Case(peer="reference"), pick(rng, np.int32, np.int64, np.uint32, np.uint64)
    # Products of the 64-bit ones are past what `f64` holds exactly.
    a, b, c = rng.integers(0, 1 << np.iinfo(dtype).bits // 2 - 3, (3, 4, 4)).astype(dtype)
    if rng.integers(2):
        case.add("MatMul", Fed(np.stack([a, c])), either(rng, b))
    else:
        case.add("Gemm", Fed(a % 100), b % 100, c % 100, alpha=pick(rng, 2.0, 0.5), transB=1)
    return case


FORMS = {
    grid_sample: 40,
    roi_align: 30,
    roi_pool: 10,
    deform_conv: 6,
    determinant: 12,
    older_meanings: 50,
    batched_scan: 8,
    sequences: 40,
    doubles: 60,
    halves: 40,
    integers: 16,
}


@pytest.mark.parametrize("make", FORMS, ids=lambda make: make.__name__)
def test_agrees_with_its_peer(tmp_path, make):
    assert disagreements(tmp_path, make, FORMS[make]) == {}
