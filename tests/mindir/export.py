"""Exports networks to MindIR with MindSpore's own results, in the layout of `stepwell check`.

A pattern is a name, or a glob such as 'train_*'. The cases of a training network are consecutive
steps, and its state.safetensors holds the weights after the last.
"""

import argparse
import fnmatch
import json
import multiprocessing
import shutil
import sys
from pathlib import Path

import layers
import mindspore as ms
import mint_layers
import networks
import numpy as np
from safetensors.numpy import save_file

MAKERS = {**networks.MAKERS, **layers.MAKERS, **mint_layers.MAKERS}
TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}


def flatten(result: object) -> list[np.ndarray]:
    if isinstance(result, tuple | list):
        return [array for item in result for array in flatten(item)]
    return [result.asnumpy() if isinstance(result, ms.Tensor) else np.array(result)]


def weights(net: ms.nn.Cell) -> dict[str, np.ndarray]:
    return {weight.name: weight.asnumpy().copy() for weight in net.get_parameters()}


def write(name: str, folder: Path, most_cases: int | None) -> None:
    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    export = MAKERS[name](np.random.default_rng(0))
    net, first = export.net.set_train(export.trains), weights(export.net)
    signature = [ms.Tensor(array) for array in export.cases[0]]
    if export.open_shapes:
        shapes = zip(export.open_shapes, signature, strict=True)
        signature = [ms.Tensor(shape=shape, dtype=given.dtype) for shape, given in shapes]
        net.set_inputs(*signature)
    ms.export(net, *signature, file_name=str(folder / "model"), file_format="MINDIR")
    (folder / "model.mindir").chmod(0o644)

    if export.twin is not None:
        net = export.twin.set_train(export.trains)
    for number, inputs in enumerate(export.cases[:most_cases]):
        case = folder / f"test_data_set_{number}"
        case.mkdir()
        outputs = flatten(net(*(ms.Tensor(array.copy()) for array in inputs)))
        for kind, arrays in ("input", inputs), ("output", outputs):
            for position, array in enumerate(arrays):
                np.save(case / f"{kind}_{position}.npy", array)
    last = weights(net)
    if changed := {key: last[key] for key in last if not np.array_equal(first[key], last[key])}:
        save_file(changed, folder / "state.safetensors")
        (folder / "state.safetensors").chmod(0o644)
    (folder / "data.json").write_text(json.dumps(TOLERANCES) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outdir", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--cases", type=int, help="the most cases or steps of each")
    arguments = parser.parse_args()
    failed = []
    for name in (name for glob in arguments.patterns for name in fnmatch.filter(MAKERS, glob)):
        folder = arguments.outdir / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        job = name, folder, arguments.cases
        # MindSpore keeps global state, and some of its failures end the process.
        worker = multiprocessing.get_context("fork").Process(target=write, args=job)
        worker.start()
        worker.join()
        print("FAILED" if worker.exitcode else "wrote", name, flush=True)
        if worker.exitcode:
            shutil.rmtree(folder)
            failed.append(name)
    if failed:
        sys.exit(f"MindSpore could not export or run: {', '.join(failed)}")


if __name__ == "__main__":
    main()
