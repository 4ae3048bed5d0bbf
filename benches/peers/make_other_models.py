#!/usr/bin/env python3
"""Lay out more real models, of other families, as make_models.py does with its own.

The speed targets do not name these, so they show whether the gains are general.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from make_models import (
    PPOCR,
    Array,
    Cases,
    Export,
    Model,
    Run,
    Source,
    Tensors,
    main,
    printed,
    resnet_cases,
    voice,
)


def noise(*shape: int) -> Array:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def ids(count: int) -> Array:
    return np.random.default_rng(count).integers(5, 9000, (1, count))


def mask(count: int) -> Array:
    return np.ones((1, count), np.int64)


def text_cases(*lengths: int) -> Callable[[Run], Cases]:
    def cases(_: Run) -> Cases:
        for n in lengths:
            feed = {"input_ids": ids(n), "attention_mask": mask(n)}
            yield f"s{n}", feed | {"position_ids": np.arange(n)[None]}

    return cases


def one_case(label: str, **feed: Array) -> Callable[[Run], Cases]:
    return lambda _: iter([(label, feed)])


def whisper_decoder_cases(_: Run) -> Cases:
    for label, past, new in (("prefill 4", 0, 4), ("decode past 10", 10, 1)):
        feed: Tensors = {"input_ids": ids(new), "encoder_hidden_states": noise(1, 1500, 384)}
        feed |= {"use_cache_branch": np.array([past > 0]), "cache_position": np.arange(new) + past}
        for side, length in (("decoder", past), ("encoder", 1500 if past else 0)):
            slots = (f"{layer}.{side}.{part}" for layer in range(4) for part in ("key", "value"))
            feed |= {f"past_key_values.{slot}": noise(1, 6, length, 64) for slot in slots}
        yield label, feed


def line_cases(_: Run) -> Cases:
    for batch in (1, 6):
        yield f"b{batch}", {"x": np.repeat(printed("Total due", 48, 192, 32), batch, axis=0)}


DISTILBERT = Export(
    "distilbert/distilbert-base-uncased",
    "12040accade4e8a0f71eabdb258fecc2e7e948be",
    "feature-extraction",
)
DINO = Export(
    "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", "feature-extraction"
)
GPT2 = Export(
    "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa", "text-generation"
)
T5 = Export(
    "google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4", "text2text-generation"
)
WAV2VEC = Export(
    "facebook/wav2vec2-base-960h",
    "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
    "automatic-speech-recognition",
)
WHISPER = Export(
    "openai/whisper-tiny",
    "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "automatic-speech-recognition-with-past",
)

SOURCES: dict[str, tuple[Source, Callable[[Run], Cases]]] = {
    "dinov2": (DINO, resnet_cases),
    "distilbert": (DISTILBERT, text_cases(11, 77)),
    "distilgpt2": (GPT2, text_cases(1, 50)),
    "ppocr_cls": (
        replace(PPOCR, file="rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        line_cases,
    ),
    "ppocr_det": (
        replace(PPOCR, file="rapidocr/models/PP-OCRv6_det_small.onnx"),
        one_case("320 by 480", x=printed("Total due: $128.40\nExit 4", 320, 480, 40)),
    ),
    "t5_decoder": (
        replace(T5, file="decoder_model.onnx"),
        one_case(
            "s5",
            input_ids=ids(5),
            encoder_attention_mask=mask(40),
            encoder_hidden_states=noise(1, 40, 512),
        ),
    ),
    "t5_encoder": (replace(T5, file="encoder_model.onnx"), text_cases(40)),
    "wav2vec2": (WAV2VEC, one_case("2 s", input_values=voice(32000, 16000)[None])),
    "whisper_decoder": (replace(WHISPER, file="decoder_model_merged.onnx"), whisper_decoder_cases),
    "whisper_encoder": (
        replace(WHISPER, file="encoder_model.onnx"),
        one_case("30 s", input_features=noise(1, 80, 3000) * np.float32(0.3)),
    ),
}

if __name__ == "__main__":
    main({name: Model(*source, rtol=1e-3, atol=1e-3) for name, source in SOURCES.items()})
