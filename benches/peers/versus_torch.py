#!/usr/bin/env python3
"""Times a BERT of MiniLM's size and ResNet-50 on a GPU, in Stepwell and in PyTorch, without TF32.

It needs the `stepwell` package installed. The models have seeded weights, and are first written to
the folder that is given, with PyTorch's results. Each timed call has its tensors on the GPU, and is
waited for.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import stepwell
import torch
import torchvision
from timing import Feed, interleave, python_timer
from transformers import BertConfig, BertModel

Call = Callable[[], object]
Shape = tuple[int, int]


class Bert(torch.nn.Module):  # type: ignore[misc]
    names = ("input_ids", "attention_mask", "token_type_ids")
    shapes = ((1, 32), (1, 128), (8, 128), (64, 128))

    def __init__(self) -> None:
        super().__init__()
        sizes = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        self.encoder = BertModel(BertConfig(hidden_size=384, **sizes), add_pooling_layer=False)
        for weights in self.parameters():
            weights.add_(torch.randn_like(weights) / 50)  # Biases start as zeros.

    def forward(self, *inputs: Any) -> Any:
        return self.encoder(**dict(zip(self.names, inputs, strict=True))).last_hidden_state

    def make_inputs(self, batch: int, length: int) -> list[Any]:
        """The last token of each row is padding."""
        tokens = torch.randint(30_000, (batch, length), device="cuda")
        mask = (torch.arange(length, device="cuda") < length - 1).long().repeat(batch, 1)
        return [tokens, mask, tokens % 2]


class ResNet(torch.nn.Module):  # type: ignore[misc]
    names = ("images",)
    shapes = ((1, 224), (32, 224))

    def __init__(self) -> None:
        super().__init__()
        self.network = torchvision.models.resnet50()

    def forward(self, images: Any) -> Any:
        return self.network(images)

    def make_inputs(self, batch: int, size: int) -> list[Any]:
        return [torch.randn(batch, 3, size, size).to(self.network.fc.weight)]


MODELS: dict[str, tuple[Any, Any]] = {
    "bert": (Bert, torch.float32),
    "bert_f16": (Bert, torch.float16),
    "resnet": (ResNet, torch.float32),
    "resnet_f16": (ResNet, torch.float16),
}


def tolerance(expected: Any) -> float:
    return float(expected.abs().max()) * (1e-2 if expected.dtype == torch.float16 else 2e-5)


def export(module: Any, folder: Path) -> None:
    folder.mkdir(parents=True)
    axes = {
        name: {0: "batch"} | ({1: "length"} if isinstance(module, Bert) else {})
        for name in module.names
    }
    names = {"input_names": module.names, "output_names": ["output"], "dynamic_axes": axes}
    example = tuple(module.make_inputs(2, module.shapes[0][1]))
    torch.onnx.export(module, example, folder / "model.onnx", dynamo=False, **names)
    for number, shape in enumerate([*module.shapes[:2], module.shapes[0]]):
        inputs, case = module.make_inputs(*shape), folder / f"test_data_set_{number}"
        output = module(*inputs)
        case.mkdir()
        for kind, values in (("input", inputs), ("output", [output])):
            for index, value in enumerate(values):
                onnx.save_tensor(
                    onnx.numpy_helper.from_array(value.cpu().numpy()), case / f"{kind}_{index}.pb"
                )
    (folder / "data.json").write_text(json.dumps({"rtol": 0, "atol": tolerance(output)}))


def captured(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    replay: Call = graph.replay
    return replay


def waited(call: Call) -> Callable[[Feed], object]:
    return lambda _: (call(), torch.cuda.synchronize())


def time_shape(module: Any, model: stepwell.Model, shape: Shape, compiles: bool) -> list[float]:
    inputs = module.make_inputs(*shape)
    expected, feed = module(*inputs), dict(zip(module.names, inputs, strict=True))
    output = torch.empty_like(expected)
    session = model.session(device="cuda", stream=torch.cuda.current_stream().cuda_stream)
    calls: dict[str, Call] = {
        "Stepwell": lambda: session.run_on_device(feed, {"output": output}),
        "eager": lambda: module(*inputs),
        "captured": captured(lambda: module(*inputs)),
    }
    if compiles:
        compiled = torch.compile(module, mode="reduce-overhead")
        calls["compiled"] = lambda: compiled(*inputs)
    timers = {
        name: python_timer(waited(call), [{}], has_workers=False) for name, call in calls.items()
    }
    times = interleave(timers, rounds=3, seconds=0.1)
    torch.testing.assert_close(output, expected, rtol=0, atol=tolerance(expected))
    return [nanoseconds / 1000 for nanoseconds in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"default: {list(MODELS)}")
    parser.add_argument(
        "--compile", action="store_true", help="time torch.compile on the first case"
    )
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Model, batch, size; µs (ratio) | Stepwell | Eager | Captured | Compiled |")
    print("|---|--:|--:|--:|--:|")
    for name in arguments.names:
        torch.manual_seed(0)
        (make, dtype), folder = MODELS[name], arguments.folder / name
        module = make().eval().to("cuda", dtype)
        if not folder.exists():
            export(module, folder)
        model = stepwell.load(folder / "model.onnx")
        for shape in module.shapes:
            compiles = arguments.compile and (name, shape) == (arguments.names[0], module.shapes[0])
            ours, *peers = time_shape(module, model, shape, compiles)
            cells = [f"{ours:.0f}", *(f"{peer:.0f} ({peer / ours:.2f})" for peer in peers), ""]
            print(f"| {name}, {shape[0]}, {shape[1]} | {' | '.join(cells[:4])} |", flush=True)


if __name__ == "__main__":
    main()
