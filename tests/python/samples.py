"""The models that these tests share."""

from pathlib import Path

import numpy as np
import onnx.parser

ROOT = Path(__file__).resolve().parents[2]
TINY = ROOT / "engine/examples/tiny.onnx"
FEED = {"features": np.array([[1, -2, 0.5, 3]], "f"), "state": np.zeros((1, 8), "f")}


def parsed(graph, header=""):
    """The bytes of a model whose graph is given in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": 23, "test": 1] {header}>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


DOUBLE = parsed("double (float[n, m] x) => (float[n, m] y) { y = Add(x, x) }")
ENDLESS = parsed("""endless (int64 trips, float x) => (float y) {
    y = Loop(trips, , x) <body = turn (int64 i, bool go, float a) => (bool again, float b) {
        again = Identity(go)
        b = Neg(a)
    }>
}""")
FOREVER = {"trips": 2**62, "x": 1.0}
