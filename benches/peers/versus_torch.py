#!/usr/bin/env python3
"""Times a BERT of MiniLM's size on a GPU, in Stepwell and in PyTorch, all at full `f32`.

It needs the `stepwell` package installed. The model has seeded weights, and is first written to
MODELS/bert with PyTorch's results. Each call has its tensors on the GPU, and is waited for.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import stepwell
import torch
from timing import Feed, interleave, python_timer
from transformers import BertConfig, BertModel

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
OUTPUT = "last_hidden_state"
SHAPES = [(1, 32), (1, 128), (8, 128), (64, 128)]
WIDTH = 384

Call = Callable[[], object]


class Bert(torch.nn.Module):  # type: ignore[misc]
    """The encoder of `transformers`, with the plain signature that the exporter needs."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 4 * WIDTH}
        self.encoder = BertModel(BertConfig(hidden_size=WIDTH, **sizes), add_pooling_layer=False)
        for weights in self.parameters():
            weights.add_(torch.randn_like(weights) / 50)  # Biases start as zeros, and scales as ones.

    def forward(self, *inputs: Any) -> Any:
        return self.encoder(**dict(zip(INPUTS, inputs, strict=True)))[OUTPUT]


def make_inputs(batch: int, length: int, device: str) -> dict[str, Any]:
    """The last token of each row is padding."""
    tokens = torch.randint(30_000, (batch, length))
    mask = (torch.arange(length) < length - 1).long().repeat(batch, 1)
    return {name: value.to(device) for name, value in zip(INPUTS, (tokens, mask, tokens % 2), strict=True)}


def export(bert: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    axes = {name: {0: "batch", 1: "length"} for name in [*INPUTS, OUTPUT]}
    names = {"input_names": INPUTS, "output_names": [OUTPUT], "dynamic_axes": axes}
    example = tuple(make_inputs(2, 9, "cpu").values())
    torch.onnx.export(bert, example, folder / "model.onnx", dynamo=False, **names)
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-4, "atol": 1e-4}))
    for number, shape in enumerate([(1, 32), (3, 70), (1, 32)]):
        inputs, case = make_inputs(*shape, "cpu"), folder / f"test_data_set_{number}"
        case.mkdir(exist_ok=True)
        for kind, values in (("input", inputs), ("output", {OUTPUT: bert(*inputs.values())})):
            for index, (name, value) in enumerate(values.items()):
                tensor = onnx.numpy_helper.from_array(value.numpy(), name)
                onnx.save_tensor(tensor, case / f"{kind}_{index}.pb")


def captured(call: Call) -> Call:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        call()
    replay: Call = graph.replay
    return replay


def waited(call: Call) -> Callable[[Feed], object]:
    return lambda _: (call(), torch.cuda.synchronize())


def time_shape(bert: Any, model: stepwell.Model, shape: tuple[int, int], compiles: bool) -> dict[str, float]:
    inputs, output = make_inputs(*shape, "cuda"), torch.empty(*shape, WIDTH, device="cuda")
    session = model.session(device="cuda", stream=torch.cuda.current_stream().cuda_stream)
    on_host = {name: value.cpu().numpy() for name, value in inputs.items()}
    calls: dict[str, Call] = {
        "Stepwell": lambda: session.run_on_device(inputs, {OUTPUT: output}),
        "from and to the host": lambda: session.run(on_host),
        "eager": lambda: bert(*inputs.values()),
        "captured": captured(lambda: bert(*inputs.values())),
    }
    if compiles:
        compiled = torch.compile(bert, mode="reduce-overhead")
        calls["compiled"] = lambda: compiled(*inputs.values())
    calls["Stepwell"]()
    torch.testing.assert_close(output, bert(*inputs.values()), rtol=1e-4, atol=1e-4)
    timers = {name: python_timer(waited(call), [{}], has_workers=False) for name, call in calls.items()}
    return interleave(timers, rounds=3, seconds=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only-export", action="store_true", help="this needs no GPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    bert, folder = Bert().eval(), arguments.models / "bert"
    if not folder.exists():
        export(bert, folder)
    if arguments.only_export:
        return
    model = stepwell.load(folder / "model.onnx")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; µs, and ratio to Stepwell\n")
    print("| Batch, tokens | Stepwell | From and to the host | Eager | Captured | Compiled |")
    print("|---|--:|--:|--:|--:|--:|")
    for shape in SHAPES:
        times = time_shape(bert.cuda(), model, shape, shape == SHAPES[0] and not arguments.no_compile)
        ours, from_host, *peers = (nanoseconds / 1000 for nanoseconds in times.values())
        cells = [f"{ours:.0f}", f"{from_host:.0f}", *(f"{peer:.0f} ({peer / ours:.2f})" for peer in peers), ""]
        print(f"| {shape[0]}, {shape[1]} | {' | '.join(cells[:5])} |", flush=True)


if __name__ == "__main__":
    main()
