"""What `--dump` writes for a real model, against ONNX Runtime's values for the same nodes."""

import csv
import os
import subprocess

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime loads.

import numpy as np
import onnx
import onnxruntime as ort
import zoo
from onnx import numpy_helper


def test_every_node_of_minilm_has_onnxruntimes_value(tmp_path):
    folder = zoo.model_folder("minilm")
    case = folder / "test_data_set_1"
    command = [zoo.STEPWELL, "run", folder / "model.onnx", "--inputs", case, "--dump", tmp_path]
    subprocess.run([*command, "--check-finite"], check=True, capture_output=True)

    model = onnx.load(folder / "model.onnx")
    feed = {
        port.name: numpy_helper.to_array(onnx.load_tensor(case / f"input_{index}.pb"))
        for index, port in enumerate(model.graph.input)
    }
    nodes = {node.name: node for node in model.graph.node}
    names = [name for node in nodes.values() for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = ort.InferenceSession(model.SerializeToString()).run(names, feed)
    expected = dict(zip(names, values, strict=True))

    step = tmp_path / "rank_0/Net/0/0"
    with (step / "statistic.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert {row["Op Name"] for row in rows} == set(nodes)
    for row in rows:
        node = nodes[row["Op Name"]]
        (file,) = step.glob(f"{node.op_type}.*.{row['Task ID']}.0.*.output.{row['Slot']}.*.npy")
        value = expected[node.output[int(row["Slot"])]]
        scale = np.abs(value.astype("d")).max(initial=0)
        np.testing.assert_allclose(
            np.load(file), value, rtol=1e-4, atol=1e-5 * scale, err_msg=node.name, strict=True
        )
        np.testing.assert_allclose(float(row["Max Value"]), np.load(file).max())
