"""Tensor files as NumPy and ONNX write them come back unchanged."""

import subprocess

import numpy as np
import onnx
import pytest
import zoo
from onnx import helper, numpy_helper


def identity(folder, dtype, file):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ports = [[helper.make_tensor_value_info(name, kind, None)] for name in ("a=b:0/ü", "y")]
    graph = helper.make_graph([helper.make_node("Identity", ["a=b:0/ü"], ["y"])], "copy", *ports)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    command = [zoo.STEPWELL, "run", "model.onnx", f"--input=a=b:0/ü={file}", "--output=out put"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def version_3(path, array):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, array, version=(3, 0))


def typed_fields(path, array):
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    onnx.save_tensor(helper.make_tensor("", kind, array.shape, array.flatten()), path)


WRITERS = {
    "plain.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.array(array, order="F")),
    "big endian.npy": lambda path, array: np.save(path, array.astype(array.dtype.newbyteorder())),
    "version=3.NPY": version_3,
    "one.npz": np.savez,
    "many.npz": lambda path, array: np.savez_compressed(path, z=[1], **{"a=b:0/ü": array}),
    "raw.pb": lambda path, array: onnx.save_tensor(numpy_helper.from_array(array), path),
    "typed.pb": typed_fields,
}


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8", "?"])
def test_round_trip(tmp_path, file, dtype):
    for shape in [(2, 3, 4), (), (0, 2)]:
        array = (np.arange(np.prod(shape, dtype=int)) - 3).astype(dtype).reshape(shape)
        WRITERS[file](tmp_path / file, array)
        assert identity(tmp_path, dtype, file).returncode == 0
        np.testing.assert_array_equal(
            np.load(tmp_path / "out put/output_0.npy"), array, strict=True
        )


def test_a_file_that_is_cut_short_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(4, "f4"))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    result = identity(tmp_path, "f4", "x.npy")
    assert result.returncode == 1
    assert result.stderr == "error: x.npy: the array is cut short: 15 of 16 bytes\n"
