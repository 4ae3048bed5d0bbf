"""The `com.microsoft` operators agree with ONNX Runtime, on seeded draws of their forms."""

import numpy as np
import pytest
import zoo
from peer_cases import Case, Fed, disagreements, either, floats, pick


def maybe(rng, value):
    return pick(rng, None, value)


def padding_mask(rng, batch, queries, keys, forms):
    """A mask that leaves every query the first key."""
    lengths = rng.integers(1, keys + 1, batch)
    masks = {
        "none": None,
        "lengths": lengths,
        "bounds": np.concatenate([np.full(batch, keys), lengths - 1]),
        "keys": np.arange(keys) < lengths[:, None],
        "pairs": (rng.random((batch, queries, keys)) < 0.7) | (np.arange(keys) == 0),
    }
    mask = masks[pick(rng, *forms)]
    return None if mask is None else Fed(mask.astype(np.int32))


def scoring(rng):
    return {"scale": pick(rng, 0.0, 0.3), "mask_filter_value": pick(rng, -10000.0, -3.0)}


def attention(rng):
    case, (batch, steps, heads) = Case(), rng.integers(1, 5, 3).tolist()
    width, earlier = pick(rng, 4, 16), pick(rng, 0, 0, 3)
    sizes = [heads * width] * 2 + [heads * (width if earlier else pick(rng, width, 8))]
    attributes = scoring(rng) | {"num_heads": heads, "unidirectional": pick(rng, 0, 1)}
    if sizes[2] != sizes[0]:
        attributes["qkv_hidden_sizes"] = sizes
    forms = ["none", "lengths", "keys", "pairs"] + ["bounds"] * (not attributes["unidirectional"])
    bias = Fed(floats(rng, pick(rng, 1, batch), heads, steps, steps))
    case.add(
        "com.microsoft.Attention",
        Fed(floats(rng, batch, steps, 12)),
        either(rng, floats(rng, 12, sum(sizes), scale=0.3)),
        floats(rng, sum(sizes)),
        padding_mask(rng, batch, steps, earlier + steps, forms),
        Fed(floats(rng, 2, batch, heads, earlier, width)) if earlier else None,
        None if earlier else maybe(rng, bias),
        outputs=2 if earlier else 1,
        **attributes,
    )
    return case


def multi_head(rng):
    case, (batch, steps, heads, keys) = Case(), rng.integers(1, 5, 4).tolist()
    width, form = pick(rng, 4, 16), pick(rng, "cross", "heads", "past", "causal")
    keys, earlier = steps if form in ("past", "causal") else keys, 3 * (form == "past")
    shape = (batch, heads, keys, width) if form == "heads" else (batch, keys, heads * width)
    case.add(
        "com.microsoft.MultiHeadAttention",
        Fed(floats(rng, batch, steps, heads * width)),
        *(Fed(floats(rng, *shape)) for _ in range(2)),
        maybe(rng, floats(rng, 3 * heads * width)),
        padding_mask(rng, batch, steps, earlier + keys, ["none", "lengths", "keys", "pairs"]),
        maybe(rng, Fed(floats(rng, 1, pick(rng, 1, heads), steps, earlier + keys))),
        *(Fed(floats(rng, batch, heads, earlier, width)) for _ in range(2) if earlier),
        outputs=3 if earlier else 1,
        num_heads=heads,
        unidirectional=int(form == "causal" or (form == "past" and pick(rng, 0, 1))),
        **scoring(rng),
    )
    return case


def tables(rng, pairs):
    angles = floats(rng, 64, pairs)
    return np.cos(angles), np.sin(angles)


def grouped(rng, spare=0):
    case, shared, width = Case(), pick(rng, 1, 2), pick(rng, 16, 32)
    heads, earlier, steps = shared * pick(rng, 1, 3), pick(rng, 0, 5, 5), pick(rng, 1, 1, 6)
    batch, total = 1 if earlier and steps > 1 else pick(rng, 1, 2), earlier + steps
    parts = [floats(rng, batch, steps, count * width) for count in (heads, shared, shared)]
    parts = pick(rng, [*map(Fed, parts)], [Fed(np.concatenate(parts, 2)), None, None])
    rotary = pick(rng, 0, 1)
    positions = Fed(np.tile(np.arange(steps) + rng.integers(9), (batch, 1)))
    case.add(
        "com.microsoft.GroupQueryAttention",
        *parts,
        *(Fed(floats(rng, batch, shared, earlier + spare, width)) for _ in range(2)),
        Fed(np.full(batch, total - 1, np.int32)),
        Fed(np.int32(total)),
        *(tables(rng, pick(rng, 8, width // 2)) if rotary else (None, None)),
        maybe(rng, positions) if rotary else None,
        maybe(rng, Fed(floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), steps, total))),
        pick(rng, None, None, floats(rng, heads)),
        outputs=3,
        num_heads=heads,
        kv_num_heads=shared,
        do_rotary=rotary,
        rotary_interleaved=pick(rng, 0, 1),
        local_window_size=pick(rng, -1, -1, 3),
        softcap=pick(rng, 0.0, 0.0, 2.0),
        smooth_softmax=pick(rng, 0, 0, 1),
        scale=pick(rng, 0.0, 0.3),
    )
    return case


def rotary(rng):
    case, (batch, steps, heads) = Case(), rng.integers(1, 5, 3).tolist()
    shape = pick(rng, (batch, steps, heads * 8), (batch, heads, steps, 8))
    partly = pick(rng, {}, {"num_heads": heads, "rotary_embedding_dim": 4})
    case.add(
        "com.microsoft.RotaryEmbedding",
        Fed(floats(rng, *shape)),
        Fed(rng.integers(0, 50, pick(rng, (1,), (batch, steps)))),
        *tables(rng, 2 if partly else 4),
        interleaved=pick(rng, 0, 1),
        **partly,
    )
    return case


def skip_norm(rng):
    case, shape, simple = Case(), (2, 3, pick(rng, 5, 70)), pick(rng, "", "Simplified")
    skip = Fed(floats(rng, *pick(rng, shape, shape[1:], (1, *shape[1:]))))
    vectors = [maybe(rng, floats(rng, shape[2])) for _ in range(1 if simple else 2)]
    op = f"com.microsoft.Skip{simple}LayerNormalization"
    inputs = Fed(floats(rng, *shape)), skip, floats(rng, shape[2]), *vectors
    case.add(op, *inputs, outputs=4, **pick(rng, {}, {"epsilon": 0.1}))
    return case


def simplified_norm(rng):
    case, axis = Case(), pick(rng, -1, 1)
    inputs = Fed(floats(rng, 2, 3, 20)), floats(rng, *(2, 3, 20)[axis:])
    case.add("SimplifiedLayerNormalization", *inputs, axis=axis, epsilon=0.01)
    return case


def embed_norm(rng):
    case, segmented = Case(), pick(rng, False, True)
    words, segments, positions = (Fed(rng.integers(0, 7, (2, 5), np.int32)) for _ in range(3))
    case.add(
        "com.microsoft.EmbedLayerNormalization",
        words,
        segments if segmented else None,
        floats(rng, 7, 20),
        floats(rng, 7, 20),
        floats(rng, 7, 20) if segmented else None,
        floats(rng, 20),
        floats(rng, 20),
        padding_mask(rng, 2, 5, 5, ["none", "keys"]),
        maybe(rng, positions),
        outputs=3,
    )
    return case


def gelus(rng):
    case, x, bias = Case(), Fed(floats(rng, 2, 3, 37, scale=3)), floats(rng, 37)
    op, inputs, attributes = pick(
        rng,
        ("Gelu", [x], {}),
        ("BiasGelu", [x, bias], {}),
        ("FastGelu", [x, maybe(rng, bias)], {}),
        ("QuickGelu", [x], pick(rng, {}, {"alpha": 1.0})),
    )
    case.add(f"com.microsoft.{op}", *inputs, **attributes)
    return case


def fused_product(rng):
    case, attributes, operands = Case(), {"alpha": pick(rng, 1.0, 0.3)}, []
    for letter, matrix in (("A", [4, 5]), ("B", [5, 6])):
        swapped, moved = rng.integers(2, size=2).tolist()
        rows, columns = matrix[:: -1 if swapped else 1]
        operands.append(floats(rng, *((rows, 2, 3) if moved else (2, 3, rows)), columns))
        attributes |= {f"trans{letter}": swapped, f"transBatch{letter}": moved}
    case.add("com.microsoft.FusedMatMul", Fed(operands[0]), either(rng, operands[1]), **attributes)
    return case


def fused_activation(rng):
    case = Case()
    name, values = pick(rng, ("Relu", []), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4]))
    if rng.integers(2):
        named = dict(zip(("activation_alpha", "activation_beta"), values, strict=False))
        inputs = Fed(floats(rng, 3, 4)), floats(rng, 5, 4), floats(rng, 5)
        case.add("com.microsoft.FusedGemm", *inputs, transB=1, activation=name, **named)
        return case
    inputs = Fed(floats(rng, 1, 2, 5, 5)), floats(rng, 3, 2, 2, 2), floats(rng, 3)
    added, listed = maybe(rng, Fed(floats(rng, 1, 3, 4, 4))), values or None
    case.add("com.microsoft.FusedConv", *inputs, added, activation=name, activation_params=listed)
    return case


FORMS = {
    attention: 60,
    multi_head: 60,
    grouped: 100,
    rotary: 20,
    skip_norm: 20,
    simplified_norm: 4,
    embed_norm: 10,
    gelus: 16,
    fused_product: 16,
    fused_activation: 12,
}


@pytest.mark.parametrize("make", FORMS, ids=lambda make: make.__name__)
def test_agrees_with_onnxruntime(tmp_path, make):
    assert disagreements(tmp_path, make, FORMS[make]) == {}


def test_a_cache_with_spare_room_is_refused(tmp_path):
    grouped(np.random.default_rng(0), spare=20).write(tmp_path / "roomy")
    assert "a past with padding or spare room is not supported" in zoo.check(tmp_path)[1]["roomy"]
