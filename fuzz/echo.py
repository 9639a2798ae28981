"""A model for requests to call. Its signatures return their inputs, or classify by a constant."""

from pathlib import Path

import numpy as np

import unflow
from fuzz.packing import SCRATCH
from unflow import proto
from unflow.serving.servable import Servable, Source
from unflow.serving.settings import Settings

INPUTS = {
    "floats": np.float32([[0.5, -2]]),
    "ids": np.int64([7]),
    "words": np.array([b"word"], object),
    "flags": np.array([True]),
    "pixels": np.uint8([[[1, 2], [3, 4]]]),
}


def write_echo_model(folder: Path) -> Path:
    saved = proto.SavedModel()
    meta_graph = saved.meta_graphs.add()
    nodes, signatures = meta_graph.graph_def.node, meta_graph.signature_def
    for name, array in INPUTS.items():
        tensor = proto.from_array(array)
        tensor.tensor_shape.dim[0].size = -1
        nodes.add(name=name, op="Placeholder").attr["dtype"].type = tensor.dtype
        info = proto.TensorInfo(name=f"{name}:0", dtype=tensor.dtype, tensor_shape=tensor.tensor_shape)
        for signature in (signatures["serving_default"], signatures[name]):
            signature.inputs[name].CopyFrom(info)
            signature.outputs[name].CopyFrom(info)
    proto.from_array(np.float32([[0.25, 0.75]]), nodes.add(name="scores", op="Const").attr["value"].tensor)
    signatures["classify"].inputs["inputs"].CopyFrom(signatures["words"].inputs["words"])
    signatures["classify"].outputs["scores"].name = "scores:0"
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    return folder


def echo_servable() -> Servable:
    model = unflow.load(write_echo_model(SCRATCH), threads=1, shared=["words"])
    settings = Settings(max_request_bytes=1 << 20, shared_inputs=(("", "words"),))
    return Servable(Source("echo", 1, str(SCRATCH), str(SCRATCH), 0), model, settings)
