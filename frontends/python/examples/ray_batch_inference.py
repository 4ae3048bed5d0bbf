"""Batch inference on Ray Data: classifies random rows with engine/examples/tiny.onnx.

    python ray_batch_inference.py engine/examples/tiny.onnx

The model is pickled to the workers, so they need not see its file.
"""

import argparse
from typing import Any

import numpy as np
import ray
import stepwell
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]]


class Classifier:
    """One for each worker, with a session of its own."""

    def __init__(self, model: stepwell.Model) -> None:
        # Ray gives each worker one core.
        self.session = model.session(threads=1)

    def __call__(self, batch: Batch) -> Batch:
        features = batch["data"]
        state = np.zeros((len(features), 8), np.float32)
        outputs = self.session.run({"features": features, "state": state})
        return {"label": outputs["probabilities"].argmax(axis=1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=stepwell.load)
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()

    rows = np.random.default_rng(0).normal(size=(options.rows, 4)).astype(np.float32)
    labelled = ray.data.from_numpy(np.array_split(rows, 8)).map_batches(
        Classifier,
        fn_constructor_args=[options.model],
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=2),
    )
    labels = np.concatenate([batch["label"] for batch in labelled.iter_batches()])
    print("rows in each class:", np.bincount(labels, minlength=3).tolist())


if __name__ == "__main__":
    main()
