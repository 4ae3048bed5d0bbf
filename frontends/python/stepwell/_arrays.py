"""Element types by name, and what the native module calls for values that it cannot borrow."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# For each of NumPy's and ml_dtypes' names: Stepwell's, and ONNX's.
TYPES = {
    "float32": ("f32", "float"),
    "float64": ("f64", "double"),
    "float16": ("f16", "float16"),
    "bfloat16": ("bf16", "bfloat16"),
    "bool": ("bool", "bool"),
    **{f"int{bits}": (f"i{bits}", f"int{bits}") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64)},
    "float8_e4m3fn": ("f8e4m3fn", "float8e4m3fn"),
    "float8_e4m3fnuz": ("f8e4m3fnuz", "float8e4m3fnuz"),
    "float8_e5m2": ("f8e5m2", "float8e5m2"),
    "float8_e5m2fnuz": ("f8e5m2fnuz", "float8e5m2fnuz"),
    "float8_e8m0fnu": ("f8e8m0", "float8e8m0"),
    "float6_e2m3fn": ("f6e2m3", "float6e2m3"),
    "float6_e3m2fn": ("f6e3m2", "float6e3m2"),
    "float4_e2m1fn": ("f4e2m1", "float4e2m1"),
}

_NARROW_INTEGERS = {"int2": np.int8, "int4": np.int8, "uint2": np.uint8, "uint4": np.uint8}


def numpy_type(own_name: str) -> np.dtype[Any]:
    name = next(name for name, (own, _) in TYPES.items() if own == own_name)
    if hasattr(np, name) or name == "bool":
        return np.dtype(name)
    import ml_dtypes  # It is slow to import, and few models need it.

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def own_type(described: DTypeLike) -> str | None:
    return TYPES.get(np.dtype(described).name, (None,))[0]


def dense(value: Any, declared: np.dtype[Any]) -> NDArray[Any]:
    """`value` in native byte order, aligned and row-major. What has no type takes `declared`."""
    array = np.asarray(value)
    if not hasattr(value, "__array__"):
        array = _as_declared(array, value, declared)
    if wide := _NARROW_INTEGERS.get(array.dtype.name):
        # A tensor holds each as the byte of the same value.
        array = array.astype(wide).view(array.dtype)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.require(array, native, ["C_CONTIGUOUS", "ALIGNED"])


def _as_declared(array: NDArray[Any], value: Any, declared: np.dtype[Any]) -> NDArray[Any]:
    """What is no number, or a fraction where an integer is due, keeps its type and is refused."""
    if array.dtype.kind not in "biuf":
        return array
    if array.dtype.kind == "f" and declared.kind in "biu" and np.any(array != np.trunc(array)):
        return array
    return np.asarray(value, declared)
