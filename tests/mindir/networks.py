"""Whole networks: for inference, with control flow, and as training steps."""

from collections.abc import Callable
from functools import partial

import mindspore as ms
import numpy as np
from common import Export, Maker, Rng, noise, seeded
from mindspore import Tensor, nn, ops

CLASSES = 5
Optimizer = Callable[[list[ms.Parameter]], nn.Cell]


def perceptron() -> nn.Cell:
    return nn.SequentialCell(nn.Dense(6, 8), nn.Tanh(), nn.Dense(8, CLASSES))


def convolutional() -> nn.Cell:
    return nn.SequentialCell(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2, 2),
        nn.Conv2d(4, 6, 3, stride=2),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.AvgPool2d(2, 2),
        nn.Flatten(),
        nn.Dense(6, CLASSES),
    )


class Mobile(nn.Cell):
    """An inverted residual block with squeeze and excitation."""

    def __init__(self) -> None:
        super().__init__()
        self.widen = nn.SequentialCell(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.mix = nn.SequentialCell(nn.Conv2d(8, 8, 3, group=8), nn.BatchNorm2d(8), nn.HSwish())
        self.gate = nn.SequentialCell(nn.Conv2d(8, 8, 1, has_bias=True), nn.HSigmoid())
        self.narrow, self.head = nn.Conv2d(8, 2, 1), nn.Dense(2, CLASSES)

    def construct(self, x: Tensor) -> Tensor:
        y = self.mix(self.widen(x))
        y = y * self.gate(y.mean((2, 3), True))
        return self.head((x + self.narrow(y)).mean((2, 3)))


class Decoder(nn.Cell):
    """An embedding, one pre-norm block with causal attention, and a classifier.

    The keys have no bias: its gradient is rounding noise, which Adam would scale up to full steps.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norms = nn.Embedding(11, 8), nn.CellList([nn.LayerNorm([8]) for _ in "ab"])
        self.qkv, self.out = nn.Dense(8, 24, has_bias=False), nn.Dense(8, 8)
        self.feed = nn.SequentialCell(nn.Dense(8, 16), nn.GELU(), nn.Dense(16, 8))
        self.head = nn.Dense(8, CLASSES)
        self.future = Tensor(np.triu(np.ones((6, 6), bool), 1))

    def construct(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        heads = self.qkv(self.norms[0](x)).reshape(-1, 6, 3, 2, 4).transpose(2, 0, 3, 1, 4)
        scores = ops.matmul(heads[0], heads[1].swapaxes(-1, -2)) * 0.5
        mixed = ops.matmul(ops.softmax(scores.masked_fill(self.future, -1e9)), heads[2])
        x = x + self.out(mixed.transpose(0, 2, 1, 3).reshape(-1, 6, 8))
        return self.head((x + self.feed(self.norms[1](x)))[:, -1])


class Encoder(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.head = nn.Dense(8, CLASSES)

    def construct(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x).mean(1))


class Reader(nn.Cell):
    """A padded embedding under a GRU, with attention over the tokens that are not padding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.gru = nn.Embedding(11, 4, padding_idx=0), nn.GRU(4, 4, batch_first=True)
        self.attend, self.head = nn.MultiheadAttention(4, 2, batch_first=True), nn.Dense(4, CLASSES)

    def construct(self, tokens: Tensor) -> Tensor:
        x = self.gru(self.embed(tokens))[0]
        return self.head(self.attend(x, x, x, key_padding_mask=tokens == 0)[0].max(1))


class Hourglass(nn.Cell):
    """Down, up, and a skip connection, as in a U-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.SequentialCell(
            nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2, 2)
        )
        self.up, self.head = nn.Conv2dTranspose(4, 2, 2, 2), nn.Conv2d(8, CLASSES, 1)

    def construct(self, x: Tensor) -> Tensor:
        low = self.down(x)
        joined = ops.cat([x, self.up(low), ops.interpolate(low, x.shape[2:])], 1)
        return ops.adaptive_avg_pool2d(self.head(joined), 1).flatten(start_dim=1)


class Step(nn.Cell):
    """A training step written with `value_and_grad`."""

    def __init__(self, loss: nn.Cell, optimizer: nn.Cell, clip: float | None = None) -> None:
        super().__init__(auto_prefix=False)
        self.loss, self.optimizer, self.clip = loss, optimizer, clip
        self.differentiate = ms.value_and_grad(loss, None, loss.trainable_params())

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        loss, gradients = self.differentiate(x, y)
        if self.clip is not None:
            gradients = ops.clip_by_global_norm(gradients, self.clip)
        self.optimizer(gradients)
        return loss


def training(
    build: Callable[[], nn.Cell],
    shape: tuple[int, ...],
    optimizer: Optimizer,
    step: Callable[[nn.Cell, nn.Cell], nn.Cell] = nn.TrainOneStepCell,
    loss: Callable[[], nn.Cell] = nn.CrossEntropyLoss,
    steps: int = 20,
    open_batch: bool = False,
) -> Maker:
    def make(rng: Rng) -> Export:
        net, cases = seeded(build(), rng), []
        for number in range(steps):
            batch = 4 + open_batch * (number % 3)
            x, y = noise(rng, batch, *shape), rng.integers(0, CLASSES, batch, np.int32)
            x = rng.integers(0, 11, x.shape, np.int32) if build in (Decoder, Reader) else x
            cases.append([x, noise(rng, batch, CLASSES) if loss is nn.MSELoss else y])
        cell = step(nn.WithLossCell(net, loss()), optimizer(net.trainable_params()))
        return Export(cell, cases, True, [[None, *shape], [None]] if open_batch else ())

    return make


def open_sizes(build: Callable[[], nn.Cell], *shapes: tuple[int, ...]) -> Maker:
    """Inference on each of `shapes`. A size in which they differ is left open."""
    declared = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    return lambda rng: Export(
        seeded(build(), rng), [[noise(rng, *shape)] for shape in shapes], open_shapes=[declared]
    )


class Loops(nn.Cell):
    """Nested loops, a branch in a loop, and a weight that a loop updates."""

    def __init__(self) -> None:
        super().__init__()
        self.total = ms.Parameter(Tensor(np.zeros(3, np.float32)), name="total")

    def construct(self, x: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
        i = ops.zeros_like(n)
        while i < n:
            j = ops.zeros_like(n)
            while j < i:
                x = x * 0.9 + self.total * 0.01
                j = j + 1
            if x.sum() > 0:
                self.total += x
            x, i = -x, i + 1
        return x + self.total, i


class Exits(nn.Cell):
    """`continue`, `break` and `return` in a loop, and a second loop after it."""

    def construct(self, x: Tensor, n: Tensor) -> Tensor:
        i = ops.zeros_like(n)
        while i < n:
            i = i + 1
            if i == 2:
                continue
            x = x * 1.5 + 1
            if x.max() > 20:
                break
            if x.min() < -1.2:
                return x * 100
        while x.abs().sum() > 1:
            x = x / 2
        return x


class Counted(nn.Cell):
    """A loop whose counter is a Python number, around a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Dense(3, 3)

    def construct(self, x: Tensor, n: Tensor) -> Tensor:
        i = 0
        while i < n:
            x, i = ops.tanh(self.layer(x)), i + 1
        return x


class Branches(nn.Cell):
    """Many branches in a row: copying the code after each into both sides would never end."""

    def construct(self, x: Tensor, n: Tensor) -> Tensor:
        for i in range(24):
            if x[i % 3] > n:
                x = x - 1.5
            elif x.sum() < 0:
                x = x * -0.5
            else:
                x = x + 1
        return x


class Counters(nn.Cell):
    """Counters that are changed in place, and a compound condition."""

    def construct(self, x: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
        i, turns = ops.zeros_like(n), n * 0
        while i < n and x.sum() < 30:
            j = n * 0
            while j < i:
                j += 1
                turns += 1
            x += 2.5
            i += 1
        return x, turns


class Picked(nn.Cell):
    """A layer that an input picks, an assertion and a summary."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.CellList([nn.Dense(3, 3), nn.ReLU(), nn.Tanh(), nn.Dense(3, 3)])
        self.summary = ops.ScalarSummary()

    def construct(self, x: Tensor, n: Tensor) -> Tensor:
        if n > 100:
            raise ValueError("n is too large")
        self.summary("total", x.sum())
        return self.layers[n % 4](x)


class Gated(nn.Cell):
    """A network with a branch, whose gradient is a closure that each side returns."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Dense(6, CLASSES), nn.Dense(6, CLASSES)

    def construct(self, x: Tensor) -> Tensor:
        y = self.first(x)
        if x.sum() > 0:
            y = ops.tanh(y) + self.second(x)
        return y * 2


class Sized(nn.Cell):
    """Python arithmetic on open sizes."""

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = x.shape
        if rows > 2:
            x = x * rows / (columns // 2 + rows % 2)
        positions = ops.arange(columns) + ops.ones((rows, 1))
        return x[1:, : columns - 1].reshape(columns - 1, -1), positions * x[rows - 1]


class Scaler(nn.Cell):
    """Images of open size, down and up again."""

    def __init__(self) -> None:
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 3, 3, 2), nn.Conv2dTranspose(3, 2, 4, 2, "pad", 1)
        self.again = nn.Conv2dTranspose(2, 2, 3, 2)

    def construct(self, x: Tensor) -> Tensor:
        return self.again(self.up(self.down(x)))


def control(build: Callable[[], nn.Cell]) -> Maker:
    return lambda rng: Export(
        seeded(build(), rng), [[noise(rng, 3), np.array(n, np.int32)] for n in (0, 3, 9)]
    )


IMAGE = (2, 8, 8)
momentum = partial(nn.Momentum, learning_rate=0.02, momentum=0.9)
adam = partial(nn.Adam, learning_rate=0.003)
sparse_entropy = partial(nn.SoftmaxCrossEntropyWithLogits, sparse=True, reduction="mean")
OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": partial(nn.SGD, learning_rate=0.1),
    "sgd_momentum": partial(nn.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "sgd_nesterov": partial(nn.SGD, momentum=0.9, nesterov=True),
    "momentum": partial(momentum, weight_decay=0.01, loss_scale=2.0),
    "listed_rates": partial(
        nn.Momentum, learning_rate=[0.1 / i for i in range(1, 30)], momentum=0.5
    ),
    "cosine_rate": lambda weights: nn.Adam(weights, nn.CosineDecayLR(0.001, 0.01, 15)),
    "warm_up": lambda weights: nn.AdamWeightDecay(weights, nn.WarmUpLR(0.01, 5)),
    "adam_nesterov": partial(adam, use_nesterov=True, weight_decay=0.01),
    "amsgrad": partial(adam, use_amsgrad=True),
    "adamw": partial(nn.AdamWeightDecay, learning_rate=0.01, weight_decay=0.1),
    "rmsprop": partial(nn.RMSProp, learning_rate=0.01, momentum=0.5),
    "rmsprop_centered": partial(nn.RMSProp, learning_rate=0.01, centered=True),
    "adagrad": partial(nn.Adagrad, learning_rate=0.1),
    "adadelta": nn.Adadelta,
    "adamax": nn.AdaMax,
}

MAKERS: dict[str, Maker] = {
    "train_batch_norm": training(convolutional, IMAGE, momentum, loss=sparse_entropy),
    "train_decoder": training(Decoder, (6,), adam),
    "train_encoder": training(Encoder, (3, 8), momentum, Step),
    "train_mobile": training(Mobile, IMAGE, OPTIMIZERS["sgd_momentum"]),
    "train_regression": training(perceptron, (6,), OPTIMIZERS["adamw"], Step, nn.MSELoss),
    "train_clipped": training(perceptron, (6,), adam, partial(Step, clip=0.5)),
    "train_open_batch": training(perceptron, (6,), adam, open_batch=True),
    "train_open_images": training(convolutional, IMAGE, momentum, open_batch=True),
    **{
        f"optimizer_{name}": training(perceptron, (6,), made, Step)
        for name, made in OPTIMIZERS.items()
    },
    "train_open_decoder": training(Decoder, (6,), momentum, open_batch=True),
    "train_open_encoder": training(Encoder, (3, 8), momentum, open_batch=True),
    "train_open_mobile": training(Mobile, IMAGE, momentum, open_batch=True),
    "train_reader": training(Reader, (4,), momentum),
    "train_hourglass": training(Hourglass, IMAGE, momentum),
    "train_branch": training(Gated, (6,), momentum),
    "open_lstm": open_sizes(partial(nn.LSTM, 3, 2), (2, 1, 3), (5, 2, 3)),
    "open_sizes": open_sizes(Sized, (2, 3), (5, 4)),
    "open_scaler": open_sizes(Scaler, (1, 2, 4, 4), (1, 2, 5, 7)),
    "control_picked": control(Picked),
    "control_counters": control(Counters),
    "open_encoder": open_sizes(Encoder, (2, 3, 8), (1, 5, 8)),
    "open_mobile": open_sizes(Mobile, (1, 2, 8, 8), (2, 2, 5, 7)),
    "open_images": open_sizes(convolutional, (1, 2, 8, 8), (3, 2, 7, 8)),
    "control_loops": control(Loops),
    "control_exits": control(Exits),
    "control_counted": control(Counted),
    "control_branches": control(Branches),
}
