"""Functions that MindSpore exports but cannot run on a CPU, each after a twin that it can run."""

from collections.abc import Callable

import numpy as np
from common import Export, Maker, Rng, noise
from layers import IMAGE, LABELS, LONG, ROWS, WEIGHTS, Apply, Function, Gradients
from mindspore import Tensor, mint, nn, ops

F = mint.nn.functional
MAKERS: dict[str, Maker] = {}
SPREAD = Tensor(np.array([1, 2, 0.5, 3], np.float32))


def like(twin: Function, *shapes: tuple[int, ...], back: bool = True) -> Callable[[Function], None]:
    def register(body: Function) -> None:
        def make(rng: Rng) -> Export:
            net, other = (Gradients(Apply(each)) if back else Apply(each) for each in (body, twin))
            inputs = [2 * noise(rng, *shape) for shape in shapes or [(2, 3, 4)]]
            return Export(net, [inputs], twin=other)

        MAKERS[f"mint_{body.__name__}"] = make

    return register


def filter_of(x):
    """Weights that are made of the input, so that their gradient counts too."""
    return x[:, :, :3, :2] / 9


def classic_conv(x):
    return ops.conv2d(x, filter_of(x), x[:, 0, 0, 0], 2, "pad", 1)


@like(classic_conv, IMAGE)
def conv(x):
    return F.conv2d(x, filter_of(x), x[:, 0, 0, 0], 2, 1)


def classic_same(x):
    return ops.conv2d(x, filter_of(x), pad_mode="same")


@like(classic_same, IMAGE, back=False)
def conv_same(x):
    return F.conv2d(x, filter_of(x), padding="same")


def classic_transpose(x):
    convolve = ops.Conv2DTranspose(4, (3, 2), "pad", 1, stride=2)
    return convolve(x, filter_of(x).swapaxes(0, 1), (2, 2, 13, 10))


@like(classic_transpose, IMAGE)
def conv_transpose(x):
    return F.conv_transpose2d(x, filter_of(x).swapaxes(0, 1), None, 2, 1)


def classic_batch_norm(x):
    scale = (x[0, :, 0, 0] / ops.sqrt(SPREAD + 1e-5)).reshape(4, 1, 1)
    return (x - WEIGHTS.reshape(4, 1, 1)) * scale + x[1, :, 0, :1].reshape(4, 1, 1)


@like(classic_batch_norm, IMAGE)
def batch_norm(x):
    return F.batch_norm(x, WEIGHTS, SPREAD, x[0, :, 0, 0], x[1, :, 0, 0])


def classic_layer_norm(x):
    return ops.LayerNorm(2, 2, 1e-5)(x, x[0, 0], x[1, 0])[0]


@like(classic_layer_norm)
def layer_norm(x):
    return F.layer_norm(x, (4,), x[0, 0], x[1, 0])


def classic_rms_norm(x):
    return x * ops.rsqrt((x * x).mean(-1, True) + 1e-6) * x[0, 0]


@like(classic_rms_norm)
def rms_norm(x):
    return ops.rms_norm(x, x[0, 0])


def classic_embedding(x):
    return ops.gather(x, LABELS, 0)


@like(classic_embedding, (4, 3))
def embedding(x):
    return F.embedding(LABELS, x)


def classic_pools(x):
    means = ops.avg_pool2d(x, 3, 2, 1) + ops.adaptive_avg_pool2d(x, (4, 3))
    return ops.max_pool2d(x, 3, 2, 1) + means


@like(classic_pools, IMAGE)
def pools(x):
    return F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1) + F.adaptive_avg_pool2d(x, (4, 3))


def classic_losses(x, y):
    return ops.mse_loss(x, y) + ops.l1_loss(x, y, "sum") + ops.nll_loss(x, LABELS)


@like(classic_losses, ROWS, ROWS)
def losses(x, y):
    return F.mse_loss(x, y) + F.l1_loss(x, y, "sum") + F.nll_loss(x, LONG)


def classic_activations(x):
    # The gradient of `ops.selu` disagrees with finite differences.
    selu = 1.050701 * ops.where(x > 0, x, 1.6732632 * ops.expm1(x))
    smooth = [ops.gelu(x), ops.gelu(x, "tanh"), ops.softplus(x), ops.elu(x), ops.mish(x)]
    return ops.stack([*smooth, ops.leaky_relu(x, 0.01), ops.logsigmoid(x), selu])


@like(classic_activations)
def activations(x):
    smooth = [F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x), F.elu(x), F.mish(x)]
    return mint.stack([*smooth, F.leaky_relu(x), F.logsigmoid(x), F.selu(x)])


def classic_shapes(x):
    parts = [ops.split(x, 3, 2)[1], x.permute(2, 0, 1), x[:, 1:], ops.chunk(x, 2)[1], x[:, 1]]
    rolled = ops.concat([x[:, -1:], x[:, :-1]], 1)
    return ops.concat([part.flatten() for part in [*parts, rolled, ops.pad(x, (1, 0))]])


@like(classic_shapes)
def shapes(x):
    parts = [mint.split(x, 3, 2)[1], mint.permute(x, (2, 0, 1)), mint.narrow(x, 1, 1, 2)]
    parts += [mint.chunk(x, 2)[1], mint.select(x, 1, 1), mint.roll(x, 1, 1), F.pad(x, (1, 0))]
    return mint.cat([mint.flatten(part) for part in parts])


def classic_statistics(x):
    extremes = x.max(), ops.max(x, 1), x.argmax(1), ops.topk(x, 2)[0], ops.sort(x)[0]
    return extremes, x.cumsum(1), x.var(1, 1), x.std(1, 1), ops.norm(x, dim=1), ops.tril(x)


@like(classic_statistics, back=False)
def statistics(x):
    extremes = mint.max(x), mint.max(x, 1), mint.argmax(x, 1), mint.topk(x, 2)[0], mint.sort(x)[0]
    moments = mint.var(x, 1), mint.std(x, 1), mint.norm(x, 2, 1)
    return extremes, mint.cumsum(x, 1), moments, mint.tril(x)


def classic_fills(x):
    hot = ops.one_hot(LONG, 4)
    return ops.ones_like(x), ops.arange(4) + x, ops.where(x > 0, x, 0.0), ops.full_like(x, 2.0), hot


@like(classic_fills, back=False)
def fills(x):
    filled = (
        mint.ones_like(x),
        mint.arange(4) + x,
        mint.where(x > 0, x, 0.0),
        mint.full_like(x, 2.0),
    )
    return filled, F.one_hot(LONG, 4)


def classic_resize(x):
    return ops.interpolate(x, (9, 12)) + ops.interpolate(x, (9, 12), mode="bilinear")


@like(classic_resize, IMAGE)
def resize(x):
    return F.interpolate(x, (9, 12)) + F.interpolate(x, (9, 12), mode="bilinear")


def classic_products(x):
    a, b = x[0], x[1].T
    return (
        2 * a @ b + 3 * a[:, :3],
        x @ x.swapaxes(1, 2) + 1,
        ops.tile(x, (1, 2, 1)),
        x.sum(1, keepdims=True).broadcast_to(x.shape),
    )


@like(classic_products, back=False)
def products(x):
    a, b = x[0], x[1].t()
    batched = mint.baddbmm(mint.ones((2, 3, 3)), x, mint.transpose(x, 1, 2))
    return (
        mint.addmm(a[:, :3], a, b, beta=3, alpha=2),
        batched,
        x.repeat(1, 2, 1),
        x.sum(1, keepdims=True).expand_as(x),
    )


def classic_lines(x):
    weights, nearest = x[:, :, :2] / 4, ops.interpolate(x, (8,))
    return (
        ops.conv1d(x, weights, None, 2, "pad", 1),
        nearest,
        ops.adaptive_avg_pool1d(x, 2),
        ops.pad(x, (1, 2), "reflect"),
    )


@like(classic_lines, back=False)
def lines(x):
    weights, nearest = x[:, :, :2] / 4, F.interpolate(x, scale_factor=2.0)
    return (
        F.conv1d(x, weights, None, 2, 1),
        nearest,
        F.adaptive_avg_pool1d(x, 2),
        F.pad(x, (1, 2), "reflect"),
    )


def classic_picks(x):
    picked = (
        ops.gather(x, LONG, 2) + ops.clamp(x, -1, 1)[..., 1:] + ops.where(x > 0.5, x, 2.0)[..., 1:]
    )
    return picked + ops.repeat_interleave(x, 2, 2)[..., 2:5]


@like(classic_picks)
def picks(x):
    picked = (
        mint.index_select(x, 2, LONG) + F.hardtanh(x)[..., 1:] + F.threshold(x, 0.5, 2.0)[..., 1:]
    )
    return picked + mint.repeat_interleave(x, 2, 2)[..., 2:5]


class Normed(nn.Cell):
    """Batch norm in training mode, whose running statistics have the same names in both styles."""

    def __init__(self, norm: nn.Cell) -> None:
        super().__init__()
        self.norm = norm
        for weight, name in zip(norm.get_parameters(), "abcde", strict=False):
            weight.name = name

    def construct(self, x: Tensor) -> Tensor:
        return self.norm(x)


MAKERS["mint_batch_norm_training"] = lambda rng: Export(
    Gradients(Normed(mint.nn.BatchNorm2d(4))),
    [[noise(rng, *IMAGE)] for _ in range(2)],
    trains=True,
    twin=Gradients(Normed(nn.BatchNorm2d(4))),
)
