"""The examples and the random operators on real models, against ONNX Runtime.

STEPWELL_MODELS is the folder that make_models.py wrote. A test whose model is not there is skipped.
"""

import json
import os
import re
import subprocess
import sys
import wave

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import numpy as np
import onnxruntime as ort
import zoo
from tokenizers import Tokenizer

sys.path.append(str(zoo.ROOT / "benches/peers"))
from make_models import voice


def test_speech_is_found_where_onnxruntime_finds_it(tmp_path, example):
    model, silence = zoo.model_folder("silero_vad") / "model.onnx", np.zeros(512 * 30)
    samples = (np.concatenate([silence, voice(512 * 40, 16000), silence]) * 8000).astype(np.int16)
    with wave.open(str(tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())

    session, audio = ort.InferenceSession(model), np.pad(samples / 32768, (64, 0)).astype("f")
    state, start, expected = np.zeros((2, 1, 128), "f"), None, ""
    for chunk in range(100):
        feed = {"input": audio[None, chunk * 512 :][:, :576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        if probability > 0.5 and start is None:
            start = chunk
        elif probability < 0.35 and start is not None:
            expected += f"speech from {start * 0.032:.2f} s to {chunk * 0.032:.2f} s\n"
            start = None
    assert expected
    assert example("detect_speech", model, tmp_path / "talk.wav").stdout == expected


def test_generation_equals_onnxruntime_and_moves_no_cache(example):
    folder, prompt = zoo.model_folder("smollm2"), "The harbour was quiet when the first ferry left"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    session, new = ort.InferenceSession(folder / "model.onnx"), tokenizer.encode(prompt).ids
    names = [port.name for port in session.get_inputs()[3:]]
    cache, length, expected = [np.zeros((1, 3, 0, 64), "f")] * len(names), 0, []
    for _ in range(64):
        positions, length = np.arange(length, length + len(new))[None], length + len(new)
        feed = {"input_ids": np.array([new], np.int64), "position_ids": positions}
        feed["attention_mask"] = np.ones((1, length), np.int64)
        logits, *cache = session.run(None, feed | dict(zip(names, cache, strict=True)))
        new = [int(logits[0, -1].argmax())]
        expected += new

    result = example("generate_text", folder, prompt, "--ids", "--tokens=1024")
    assert json.loads(result.stdout)[:64] == expected
    moved, plans = map(int, re.findall(r"(\d+) bytes", result.stderr))
    assert moved == 0
    assert plans <= 32 << 20


def test_piper_varies_from_call_to_call_and_repeats_under_a_seed(tmp_path):
    folder = zoo.model_folder("piper")
    np.save(tmp_path / "scales.npy", np.array([0.667, 1, 0.8], "f"))

    def speak(*options):
        inputs = ["--inputs", folder / "test_data_set_0", f"--input=scales={tmp_path}/scales.npy"]
        command = [zoo.STEPWELL, "run", folder / "model.onnx", *inputs, "--output", tmp_path]
        subprocess.run([*command, *options], check=True, capture_output=True)
        return np.load(tmp_path / "output_0.npy").tobytes()

    first = speak("--seed=1")
    assert first == speak("--seed=1", "--threads=1")
    assert len({first, speak("--seed=1", "--steps=2"), speak("--seed=2"), speak(), speak()}) == 5
