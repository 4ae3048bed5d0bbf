"""Single layers and functions. Each is exported with its gradients, unless it has none."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from common import Export, Maker, Rng, noise, seeded
from mindspore import Tensor, mint, nn, ops

Function = Callable[..., Any]
F = mint.nn.functional


class Apply(nn.Cell):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def construct(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class Gradients(nn.Cell):
    """A layer's result, and the gradients of a function of it by the first input and weights."""

    def __init__(self, layer: nn.Cell) -> None:
        super().__init__()
        self.layer = layer
        weights = layer.trainable_params() or None
        self.differentiate = ms.value_and_grad(self.score, 0, weights, has_aux=True)

    def score(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        result = self.layer(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        return ops.sin(result).sum(), result

    def construct(self, *inputs: Tensor) -> Any:
        return self.differentiate(*inputs)


def layer(
    build: Function, *shapes: tuple[int, ...], trains: bool = False, back: bool = True
) -> Maker:
    def make(rng: Rng) -> Export:
        net = seeded(Apply(build()), rng)
        inputs = [2 * noise(rng, *shape) for shape in shapes or [(2, 3, 4)]]
        return Export(
            Gradients(net) if back else net,
            [inputs],
            trains,
        )

    return make


def function(*shapes: tuple[int, ...], back: bool = True) -> Callable[[Function], Function]:
    def register(body: Function) -> Function:
        LAYERS[body.__name__] = layer(lambda: body, *shapes, back=back)
        return body

    return register


IMAGE, ROWS, PAIR = (2, 4, 7, 6), (3, 4), [(2, 3, 4), (3, 1)]
LABELS = Tensor(np.array([1, 0, 3], np.int32))
LONG = Tensor(np.array([1, 0, 3], np.int64))
PICKS = Tensor(np.array([[2, 0], [2, 1]], np.int32))
WEIGHTS = Tensor(np.array([0.5, 1, 2, 3], np.float32))


class Sum(nn.Cell):
    def __init__(self, *layers: nn.Cell) -> None:
        super().__init__()
        self.layers = nn.CellList(list(layers))

    def construct(self, x: Tensor) -> Tensor:
        return ops.stack([each(x) for each in self.layers])


LAYERS: dict[str, Maker] = {
    "activations": layer(
        lambda: Sum(
            nn.ReLU(),
            nn.ReLU6(),
            nn.LeakyReLU(),
            nn.ELU(),
            nn.SeLU(),
            nn.CELU(),
            nn.GELU(),
            nn.GELU(False),
            nn.FastGelu(),
            nn.Sigmoid(),
            nn.Tanh(),
            nn.SiLU(),
            nn.Mish(),
            nn.HSwish(),
            nn.HSigmoid(),
            nn.Softsign(),
            nn.LogSigmoid(),
            nn.Hardtanh(),
            nn.Tanhshrink(),
            nn.SoftShrink(),
            nn.HShrink(),
            nn.Softmax(1),
            nn.LogSoftmax(),
            nn.PReLU(3),
            nn.Threshold(0.1, 2.0),
        )
    ),
    "glu": layer(nn.GLU),
    "conv": layer(
        lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), "pad", (1, 2, 0, 1), has_bias=True), IMAGE
    ),
    "conv_dilated": layer(lambda: nn.Conv2d(4, 6, 3, dilation=2, group=2), IMAGE),
    "conv_strided": layer(lambda: nn.Conv2d(4, 3, 3, 3, "valid"), IMAGE),
    "conv1d": layer(lambda: nn.Conv1d(3, 2, 3, has_bias=True)),
    "conv3d": layer(lambda: nn.Conv3d(2, 3, 2), (1, 2, 3, 4, 3)),
    "conv_transpose": layer(lambda: nn.Conv2dTranspose(4, 2, 3, 2, has_bias=True), IMAGE),
    "conv1d_transpose": layer(lambda: nn.Conv1dTranspose(3, 2, 3, 2, "pad", 1)),
    "max_pool": layer(lambda: nn.MaxPool2d(3, 2, "same"), IMAGE),
    "max_pool_padded": layer(lambda: nn.MaxPool2d(3, 2, "pad", 1), IMAGE),
    "max_pool1d": layer(lambda: nn.MaxPool1d(2, 2)),
    "mean_pool": layer(lambda: nn.AvgPool2d(3, 2, "same"), IMAGE),
    "mean_pool_padded": layer(lambda: nn.AvgPool2d(3, 2, "pad", 1), IMAGE),
    "mean_pool1d": layer(lambda: nn.AvgPool1d(2, 2)),
    "adaptive_mean": layer(lambda: nn.AdaptiveAvgPool2d((3, 2)), IMAGE),
    "adaptive_max": layer(lambda: nn.AdaptiveMaxPool2d((1, 2)), IMAGE),
    "batch_norm": layer(lambda: nn.BatchNorm2d(4), IMAGE),
    "batch_norm1d": layer(lambda: nn.BatchNorm1d(4), (8, 4), trains=True),
    "layer_norm": layer(lambda: nn.LayerNorm((3, 4), 1, 1)),
    "group_norm": layer(lambda: nn.GroupNorm(2, 4), IMAGE),
    "pixel_shuffle": layer(lambda: nn.PixelShuffle(2), IMAGE),
    "attention": layer(lambda: nn.MultiheadAttention(4, 2), (2, 3, 4), (5, 3, 4), (5, 3, 4)),
    "transformer": layer(
        lambda: nn.Transformer(4, 2, 1, 1, 8, 0.0), (2, 3, 4), (5, 3, 4), back=False
    ),
    "lstm": layer(lambda: nn.LSTM(4, 3, 2, bidirectional=True), back=False),
    "lstm_back": layer(lambda: nn.LSTM(4, 3), trains=True),
    "gru": layer(lambda: nn.GRU(4, 3), back=False),
    "rnn": layer(lambda: nn.RNN(4, 3)),
    "mint_linear": layer(lambda: mint.nn.Linear(4, 2)),
    "mint_group_norm": layer(lambda: mint.nn.GroupNorm(2, 4), IMAGE),
}


@function()
def softplus(x):
    return ops.softplus(x) + ops.Softplus()(x)


@function()
def trigonometry(x):
    return (
        ops.cos(x)
        + ops.tan(x / 9)
        + ops.atan(x)
        + ops.asin(x / 9)
        + ops.acos(x / 9)
        + ops.sinh(x / 3)
        + ops.cosh(x / 3)
        + ops.erf(x)
        + ops.erfc(x)
    )


@function()
def powers(x):
    return (
        ops.exp(x / 3)
        + ops.expm1(x / 3)
        + ops.log1p(x.abs())
        + ops.rsqrt(x * x + 1)
        + ops.sqrt(x.square() + 1)
        + ops.log(x**2 + 1)
        + ops.reciprocal(x + 9)
        + 2 ** (x / 3)
    )


@function(back=False)
def rounding(x):
    return (
        ops.floor(x),
        ops.ceil(x),
        ops.round(x),
        ops.sign(x),
        ops.trunc(x),
        x // 0.7,
        x % 0.7,
        x.int() // 2,
        x.int() % 2,
        x.int() / 2,
        ops.isnan(x),
        ops.isfinite(x),
        ops.isinf(x),
        x.half(),
        x.long(),
        x.bool(),
    )


@function(*PAIR)
def arithmetic(x, y):
    return (
        ops.maximum(x, y) * y
        - ops.minimum(x, y) / (y * y + 1)
        + (1 - x)
        + ops.where(x > y, x, -y)
        + ops.clamp(x, -1, 1)
        + ops.addn([x, x])
    )


@function(*PAIR, back=False)
def logic(x, y):
    return (
        x >= y,
        x <= y,
        x == y,
        x != y,
        ops.logical_and(x > 0, y < 0),
        ops.logical_or(x > 0, y < 0),
        ops.logical_not(x > 0),
        ops.logical_xor(x > 0, y < 0),
        (x > 0).all(),
        (x > 0).any(1),
    )


@function()
def reductions(x):
    return (
        x.sum(1)
        + x.mean(1)
        + ops.amax(x, 1)
        + ops.amin(x, 1)
        + ops.prod(x / 2, 1)
        + x.max()
        + x.min()
        + ops.max(x, 1)[0]
        + ops.min(x, 1)[0]
        + ops.logsumexp(x, 1)
        + ops.cumsum(x, 1).sum(1)
    )


@function()
def variance(x):
    return x.var(1) + x.std(1) + ops.norm(x, dim=1) + ops.L2Normalize(1)(x).sum(1)


@function(back=False)
def extremes(x):
    return (
        x.argmax(1),
        x.argmin(1),
        ops.Argmax()(x),
        ops.Argmin()(x),
        ops.argmax(x),
        ops.max(x, 1),
    )


@function(back=False)
def sorting(x):
    return (ops.topk(x, 2), ops.sort(x, 1), ops.argsort(x))


@function()
def shapes(x):
    return ops.concat(
        [
            ops.stack(ops.unstack(x, 1), 2).reshape(2, -1),
            ops.flatten(x.swapaxes(0, 2)).T.reshape(2, -1),
            ops.tile(x, (1, 2, 1)).view(2, -1),
            x.unsqueeze(1).broadcast_to((2, 2, 3, 4)).flatten(start_dim=1),
            ops.flip(x, (1,)).expand_dims(0).squeeze(0).reshape(2, -1),
        ],
        1,
    )


@function()
def slices(x):
    return (
        x[0].sum()
        + x[:, 1:, ::2].sum()
        + x[..., None, 3].sum()
        + x[:, 1][0]
        + ops.slice(x, (0, 1, 0), (1, 2, 4))
        + ops.split(x, 2, 2)[1].sum()
        + ops.split(x, [1, 3], 2)[1].sum()
        + ops.chunk(x, 2)[0].sum()
        + x.narrow(1, 1, 1)
    )


@function()
def gathers(x):
    return (
        ops.gather(x, PICKS, 1).sum()
        + x[LABELS % 2].sum()
        + ops.gather_nd(x, PICKS % 2)
        + ops.gather_elements(x[0], 0, PICKS).sum()
        + ops.index_select(x, 2, LABELS).sum()
    )


@function()
def assignment(x):
    y = x * 2
    y[0] = x[1]
    y[:, 1:, 0] = 3.0
    y += x
    return y


@function(back=False)
def fills(x):
    return (
        ops.ones_like(x),
        ops.zeros_like(x),
        ops.ones((2, 3)) + x.sum(),
        ops.full((2,), 3.0) * x.sum(),
        ops.arange(4) + x,
        ops.eye(3, 4) + x,
        ops.one_hot(x.argmax(1), 3),
        ops.tril(x),
        ops.triu(x, 1),
        ops.repeat_interleave(x, 2, 1),
    )


@function(IMAGE)
def pads(x):
    return ops.pad(x, (1, 2, 0, 1)).sum() + nn.Pad(((0, 0), (0, 0), (1, 1), (2, 0)))(x)


@function(IMAGE, back=False)
def mirror_pads(x):
    return (
        ops.pad(x, (1, 2, 0, 1), "reflect"),
        ops.pad(x, (1, 2, 0, 1), "replicate"),
        ops.MirrorPad("REFLECT")(x, Tensor([[0, 0], [0, 0], [1, 1], [2, 0]])),
    )


@function(*PAIR)
def products(x, y):
    return (
        ops.bmm(x, x.swapaxes(1, 2)) @ y
        + ops.BatchMatMul(True, False)(x, x).sum()
        + ops.dense(x, x[0], y[:, 0])
    )


@function(IMAGE)
def max_pool_function(x):
    return ops.max_pool2d(x, 3, 2, 1, ceil_mode=True)


@function(IMAGE)
def nearest(x):
    return ops.interpolate(x, (14, 9), mode="nearest")


@function(IMAGE)
def nearest_classic(x):
    return ops.ResizeNearestNeighbor((14, 9))(x)


@function(IMAGE)
def bilinear(x):
    return ops.interpolate(x, (10, 9), mode="bilinear") + ops.interpolate(
        x, (10, 9), mode="bilinear", align_corners=True
    )


@function(ROWS)
def entropy(x):
    return (
        ops.cross_entropy(x, LABELS, WEIGHTS, 0)
        + ops.cross_entropy(x, LABELS, label_smoothing=0.1)
        + ops.nll_loss(x, LABELS)
        + nn.SoftmaxCrossEntropyWithLogits()(x, ops.softmax(x * x))
        + nn.SoftmaxCrossEntropyWithLogits(True)(x, LABELS)
    )


@function(ROWS)
def nll(x):
    return ops.NLLLoss()(x, LABELS, WEIGHTS)


@function(ROWS, ROWS)
def distances(x, y):
    return (
        nn.L1Loss()(x, y)
        + nn.SmoothL1Loss()(x, y)
        + nn.HuberLoss()(x, y)
        + ops.mse_loss(x, y)
        + nn.RMSELoss()(x, y)
    )


@function(ROWS, ROWS)
def binary_entropy(x, y):
    return (
        nn.BCELoss()(x.sigmoid(), y.sigmoid())
        + nn.BCEWithLogitsLoss()(x, y.sigmoid())
        + ops.SigmoidCrossEntropyWithLogits()(x, y.sigmoid())
    )


@function(ROWS, ROWS)
def divergence(x, y):
    return nn.KLDivLoss("sum")(x, ops.softmax(y))


@function(ROWS)
def mint_entropy(x):
    return mint.nn.CrossEntropyLoss()(x, LONG)


@function(*PAIR)
def mint_arithmetic(x, y):
    return (
        mint.add(x, y, alpha=2)
        + mint.sub(x, y, alpha=3) * mint.div(x, 2)
        + mint.pow(x / 4, 2)
        + mint.clamp(x, -1, 1)
        + mint.mean(x, 1, True)
        + mint.sum(x, 0)
        + mint.matmul(x, x[0].T).mean()
        + mint.bmm(x, mint.transpose(x, 1, 2)).mean()
    )


@function()
def views(x):
    y = x * 2
    y.mul_(3)
    z = y + 1
    y.add_(x)
    return y * z


@function()
def strides(x):
    middle = ops.strided_slice(x, (0, 0, 0), (2, 3, 4), (1, 2, 3))
    return middle + ops.strided_slice(x, (1, 0), (2, 0), (1, 1), 0, 0, 2, 0, 1)[0, 0]


@function(back=False)
def subscripts(x):
    return x[:, ::-1], x[..., None, -1], x[-1, :-1, None], x[:, LABELS % 3], x[1, 1:, -3::2]


@function()
def scatters(x):
    rows = ops.tensor_scatter_add(x, PICKS % 2, x[0, :2])
    return rows + ops.tensor_scatter_elements(x[0], PICKS, x[1, :2, :2], 0, "add")


@function(*PAIR)
def blends(x, y):
    mixed = ops.lerp(x, y, 0.25) + ops.addcmul(x, x, y) + ops.addcdiv(x, y, x * x + 1)
    return mixed + ops.xlogy(x, y * y) + ops.SquaredDifference()(x, y) + ops.log2(x * x)


@function((1, 2, 4, 5, 4))
def volumes(x):
    return ops.MaxPool3D(2, 2)(x) + ops.AvgPool3D(2, 2)(x)


def dropped(x):
    y = ops.dropout(x, 0.25)
    return y.sum(), y


@function((2, 4, 3, 3), back=False)
def noise_laws(x):
    """What holds of random results whatever the generator, since MindSpore's is not ours."""
    (_, y), gradient = ms.value_and_grad(dropped, has_aux=True)(x)
    planes = ops.dropout2d(ops.ones_like(x), 0.5)
    spread = ops.standard_normal((200, 200)).std(), ops.UniformReal()((200, 200)).mean() * 2
    return (
        gradient * x - y,
        gradient * (gradient - 4 / 3),
        planes.var((2, 3)),
        ops.stack(spread).round(),
    )


@function(back=False)
def in_place(x):
    y = x * 2
    y.sub_(x, alpha=3)
    y.div_(4)
    y /= x.abs() + 1
    y -= 2
    z = x + 0
    z.copy_(y[0])
    return y, z


@function(*PAIR, back=False)
def rarities(x, y):
    quotients = mint.div(x, y, rounding_mode="floor"), mint.div(x, 2, rounding_mode="trunc")
    remainders = ops.fmod(x, y), ops.remainder(x, y), ops.DivNoNan()(x, y.floor())
    sizes = ops.log10(x * x), ops.Inv()(x), ops.ReduceProd()(x, 1), mint.min(x, 1), ops.argmin(x, 1)
    return quotients, remainders, sizes, ops.clamp(x, y, y + 1), x.int() & 5, ops.stop_gradient(x)


class Table(nn.Cell):
    """Weights that are written by index."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = ms.Parameter(Tensor(np.zeros((4, 4), np.float32)), name="rows")

    def construct(self, x: Tensor) -> Tensor:
        ops.scatter_update(self.rows, LABELS, x)
        ops.scatter_add(self.rows, LABELS // 2, x)
        ops.ScatterNdUpdate()(self.rows, PICKS, x[0, :2])
        ops.assign_sub(self.rows, self.rows / 4)
        ops.ApplyGradientDescent()(self.rows, 0.1, self.rows * self.rows)
        return self.rows * 1


LAYERS["table"] = layer(Table, ROWS, back=False)
MAKERS = {f"layer_{name}": maker for name, maker in LAYERS.items()}
