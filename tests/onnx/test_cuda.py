"""The GPU passes whatever the CPU passes. Without a GPU or its emulator, these are skipped."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import zoo

HEAVY = {"Attention", "Conv", "LSTM", "LayerNorm", "MatMul"}

pytestmark = pytest.mark.skipif("cuda: unavailable" in zoo.devices(), reason="there is no GPU")


def failures(folder, *options):
    """As `zoo.check`, in several processes, since most of the time goes to compiling kernels."""
    models, count = sorted(folder.iterdir()), min(os.cpu_count(), 6)
    with ThreadPoolExecutor(count) as pool:
        shares = pool.map(lambda at: zoo.check(*models[at::count], *options), range(count))
    passed, failed = zip(*shares, strict=True)
    print(f"{folder.name} {' '.join(options)}: {sum(passed)} passed")
    return {name: message for share in failed for name, message in share.items()}


@pytest.mark.parametrize("options", [(), ("--no-optimize",)], ids=" ".join)
@pytest.mark.parametrize("cases", ["node_cases", "graphs"])
def test_agrees_with_the_cpu(request, cases, options):
    folder, options = request.getfixturevalue(cases), ("--poison", "--seed=0", *options)
    on_cpu, on_gpu = (failures(folder, f"--device={name}", *options) for name in ("cpu", "cuda"))
    assert {name: message for name, message in on_gpu.items() if name not in on_cpu} == {}


@pytest.mark.parametrize("name", ["silero_vad", "magika", "bert"])
def test_real_models_pass_with_their_heavy_kernels_on_the_device(name):
    folder = zoo.model_folder(name)
    assert zoo.check(folder, "--device=cuda", "--poison")[1] == {}
    inputs = f"--inputs={folder / 'test_data_set_0'}"
    command = [zoo.STEPWELL, "inspect", folder / "model.onnx", inputs, "--json", "--device=cuda"]
    kernels = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["kernels"]
    heavy = [kernel for kernel in kernels if kernel["operator"] in HEAVY and kernel["launched"]]
    assert {kernel["device"] for kernel in heavy} == {"cuda:0"}
