"""Exports a digit classifier and its training step from MindSpore, beside this file."""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

BATCH = 32

ms.set_seed(0)
network = nn.SequentialCell(nn.Dense(64, 48), nn.ReLU(), nn.Dropout(p=0.1), nn.Dense(48, 10))
loss = nn.WithLossCell(network, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
step = nn.TrainOneStepCell(loss, nn.Adam(network.trainable_params(), learning_rate=0.005))

folder = Path(__file__).parent
images, labels = ms.Tensor(np.zeros((BATCH, 64), np.float32)), ms.Tensor(np.zeros(BATCH, np.int32))
ms.export(step.set_train(), images, labels, file_name=str(folder / "step"), file_format="MINDIR")
images = ms.Tensor(shape=[None, 64], dtype=ms.float32)
ms.export(network.set_train(False), images, file_name=str(folder / "network"), file_format="MINDIR")
