"""Tensor files as NumPy and ONNX write them come back unchanged, and broken ones are refused."""

import struct
import subprocess
import zipfile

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
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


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


def with_header(text, length=None):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", length or len(text)) + text.encode()


def refusal(folder, file):
    result = identity(folder, "f4", file)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_header("{" * 40), "its header is corrupt"),
        (with_header("{'shape': " + "[(" * 40), "its header is corrupt"),
        (with_header("{}", 2**32 - 1), "a header of 4294967295 bytes is over the limit"),
        # Whether the sizes overflow in the parser or after it depends on the build.
        (
            with_header(str({"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**40)})),
            "error: x.npy: ",
        ),
    ],
    ids=["nested sets", "nested lists", "long", "overflowing"],
)
def test_a_hostile_header_is_refused(tmp_path, content, message):
    (tmp_path / "x.npy").write_bytes(content)
    assert message in refusal(tmp_path, "x.npy")


def test_records_are_named(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(2, [("a", "f4"), ("b", "i2")]))
    assert "the array holds records" in refusal(tmp_path, "x.npy")


def test_an_archive_with_a_changed_value_is_refused(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, x=np.float32([1.5]))
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1.5), struct.pack("<f", 2.5)))
    assert refusal(tmp_path, "x.npz") == "error: x.npz: x: Invalid checksum\n"


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (2**60, "over the limit"),
        (200, "larger than its declared"),
        (9000, "the 9000 bytes that it claims"),
    ],
)
def test_an_archive_unpacks_to_no_more_than_it_claims_or_fits(tmp_path, size, message):
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("x.npy", "w") as entry:
            np.save(entry, np.zeros(1000, "f4"))
        archive.getinfo("x.npy").file_size = size
    assert message in refusal(tmp_path, "x.npz")
