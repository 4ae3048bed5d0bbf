"""What the descriptions of networks share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, nn

Rng = np.random.Generator


@dataclass
class Export:
    """A network, and the inputs of each case. None in `open_shapes` stands for any size.

    MindSpore exports some `mint` layers that it cannot run on a CPU. A `twin` of classic layers
    then gives their results.
    """

    net: nn.Cell
    cases: Sequence[Sequence[np.ndarray]]
    trains: bool = False
    open_shapes: Sequence[Sequence[int | None]] = ()
    twin: nn.Cell | None = None


Maker = Callable[[Rng], Export]


def noise(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def seeded(net: nn.Cell, rng: Rng) -> nn.Cell:
    """Replaces the initial weights, since zeros and ones would hide mistakes."""
    for weight in net.get_parameters():
        if weight.asnumpy().dtype != np.float32:
            continue
        if weight.name.endswith(("gamma", "variance", "running_var")):
            values = 0.5 + rng.random(weight.shape, np.float32)
        else:
            fan_in = weight.size // weight.shape[0] if weight.ndim > 1 else 25
            values = noise(rng, *weight.shape) / np.float32(fan_in**0.5)
        weight.set_data(Tensor(values))
    return net
