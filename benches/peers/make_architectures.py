#!/usr/bin/env python3
"""Export well-known architectures with random weights, and lay them out as make_models.py does.

They cover families that have no small ONNX file to download, through both of PyTorch's exporters.
It also needs torch, torchvision, timm, transformers and onnxscript.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from make_models import CACHE, Model, Tensors, main
from make_other_models import ids, mask, noise, one_case
from torchvision import models

PHOTO = {"x": noise(1, 3, 224, 224)}
SCENE = {"x": noise(1, 3, 256, 256)}
TEXT = {"input_ids": ids(48), "attention_mask": mask(48)}
LAYERS = {"num_hidden_layers": 4, "num_attention_heads": 4}
ENCODER = LAYERS | {"vocab_size": 9000, "hidden_size": 256, "intermediate_size": 1024}


@dataclass(frozen=True)
class Untrained:
    """A network that `make` builds, exported for the shapes of `feed`."""

    make: Callable[[], Any]
    feed: Tensors
    dynamo: bool = False

    def fetch(self) -> Path:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        network, inputs = self.make(), tuple(map(torch.from_numpy, self.feed.values()))
        norms = [layer for layer in network.modules() if hasattr(layer, "running_mean")]
        # Biases of zero would be dropped, and unfitted statistics let activations vanish.
        for vector in (weight for weight in network.parameters() if weight.dim() == 1):
            vector.add_(torch.randn_like(vector), alpha=0.1)
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            network.train()(*(torch.cat([x, torch.randn_like(x), -2 * x]) for x in inputs))
        path = CACHE / "untrained.onnx"
        CACHE.mkdir(parents=True, exist_ok=True)
        options = {"dynamo": self.dynamo, "external_data": False, "verbose": False}
        torch.onnx.export(network.eval(), inputs, path, input_names=list(self.feed), **options)
        return path


def vision(name: str, feed: Tensors = PHOTO, *, dynamo: bool = False) -> Untrained:
    return Untrained(partial(timm.create_model, name), feed, dynamo)


def transformer(name: str, feed: Tensors, **settings: Any) -> Untrained:
    config = transformers.AutoConfig.for_model(name, return_dict=False, **settings)
    return Untrained(partial(transformers.AutoModel.from_config, config), feed, dynamo=True)


SOURCES = {
    "bilstm": Untrained(
        partial(torch.nn.LSTM, 80, 128, 2, bidirectional=True), {"x": noise(100, 1, 80)}
    ),
    "conformer": transformer(
        "wav2vec2-conformer",
        {"x": noise(1, 32000)},
        **LAYERS | {"hidden_size": 144, "intermediate_size": 576, "conv_dim": [64] * 7},
    ),
    "convnext": vision("convnext_atto", dynamo=True),
    "deberta": transformer(
        "deberta-v2", TEXT, **ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "densenet": vision("densenet121"),
    "efficientnet": vision("efficientnet_b0", dynamo=True),
    "ghostnet": vision("ghostnet_100"),
    "googlenet": Untrained(partial(models.googlenet, aux_logits=False, init_weights=False), PHOTO),
    "levit": vision("levit_128s"),
    "lraspp": Untrained(
        partial(models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None), SCENE
    ),
    "mobilenet_v2": vision("mobilenetv2_100"),
    "mobilenet_v3": vision("mobilenetv3_small_100", dynamo=True),
    "mobilevit": vision("mobilevit_xxs", SCENE),
    "modernbert": transformer("modernbert", TEXT, **ENCODER, pad_token_id=0),
    "qwen3": transformer("qwen3", TEXT, **ENCODER, num_key_value_heads=2, use_cache=False),
    "r2plus1d": Untrained(models.video.r2plus1d_18, {"x": noise(1, 3, 4, 112, 112)}),
    "regnet": vision("regnety_004"),
    "resnext": vision("resnext26ts"),
    "segformer": transformer("segformer", SCENE),
    "shufflenet": Untrained(models.shufflenet_v2_x1_0, PHOTO),
    "squeezenet": Untrained(models.squeezenet1_1, PHOTO),
    "swin": vision("swin_tiny_patch4_window7_224", dynamo=True),
}

if __name__ == "__main__":
    main({name: Model(it, one_case("b1", **it.feed), 1e-3, 1e-3) for name, it in SOURCES.items()})
