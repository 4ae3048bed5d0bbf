"""Published programs, unmodified, on ONNX Runtime and under `python -m stepwell`."""

import json
import subprocess
import sys
import wave

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from samples import ROOT, TINY


def on_both(folder, script, *arguments):
    """What `script` prints on each runtime."""
    checked = "import sys, onnxruntime\nprint(onnxruntime.InferenceSession.__module__)\n"
    (folder / "program.py").write_text(checked + script)
    for runtime, prefix in (("onnxruntime", []), ("stepwell", ["-m", "stepwell"])):
        command = [sys.executable, *prefix, "program.py", *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0 and result.stdout.startswith(runtime), result.stderr
        yield json.loads(result.stdout.splitlines()[-1])


def assert_same_labels_and_scores(theirs, ours):
    assert [label for label, _ in ours] == [label for label, _ in theirs]
    assert [score for _, score in ours] == pytest.approx([score for _, score in theirs], abs=1e-3)


def test_magika_names_the_same_types(tmp_path):
    script = """import json, magika
results = magika.Magika().identify_paths(sys.argv[1:])
print(json.dumps([(result.output.label, result.score) for result in results]))"""
    files = [ROOT / name for name in ("README.md", "Cargo.toml", "engine/src/session.rs")]
    theirs, ours = on_both(tmp_path, script, *files, TINY, __file__)
    assert_same_labels_and_scores(theirs, ours)
    assert [label for label, _ in ours][:3] == ["markdown", "toml", "rust"]


def test_rapidocr_reads_the_same_text(tmp_path):
    lines, image = (
        ["Stepwell runs models", "Invoice 2048-77"],
        Image.new("RGB", (640, 200), "white"),
    )
    ImageDraw.Draw(image).text((30, 30), "\n\n".join(lines), "black", ImageFont.load_default(40))
    image.save(tmp_path / "page.png")
    script = """import json, rapidocr
result = rapidocr.RapidOCR()("page.png")
print(json.dumps(list(zip(result.txts, map(float, result.scores)))))"""
    theirs, ours = on_both(tmp_path, script)
    assert_same_labels_and_scores(theirs, ours)
    assert [text for text, _ in ours] == lines


def test_piper_says_the_same(tmp_path):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, _ = (hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json"))

    def speak(*runtime):
        quiet = ["--noise-scale", "0", "--noise-w-scale", "0"]
        command = [sys.executable, *runtime, "-m", "piper", "-m", model, "-f", "out.wav", *quiet]
        subprocess.run(command, cwd=tmp_path, input=b"The well has many steps.", check=True)
        with wave.open(str(tmp_path / "out.wav")) as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(int)

    theirs, ours = speak(), speak("-m", "stepwell")
    assert len(ours) == len(theirs) > 20_000
    assert np.abs(ours - theirs).max() <= 32, "a thousandth of full scale"
