import json
from collections.abc import Iterator
from pathlib import Path

from fuzz.echo import INPUTS
from unflow.proto import open_inference as pb
from unflow.wire.open_inference.tensors import datatype_of, to_raw

_GRPC, _HTTP, _BARE = (bytes([choice]) for choice in range(3))
_CONTENTS = {"floats": "fp32", "ids": "int64", "words": "bytes", "flags": "bool", "pixels": "uint"}


def make(folder: Path) -> Iterator[bytes]:
    for signature, names in {"serving_default": list(INPUTS), **{name: [name] for name in INPUTS}}.items():
        arrays = {name: INPUTS[name].repeat(2, 0) for name in names}
        heads = [
            {"name": name, "datatype": datatype_of(x.dtype), "shape": x.shape} for name, x in arrays.items()
        ]
        raws, lists = list(map(to_raw, arrays.values())), [x.ravel().tolist() for x in arrays.values()]

        typed = [
            head | {"contents": {f"{_CONTENTS[name]}_contents": values}}
            for name, head, values in zip(names, heads, lists)
        ]
        parameters = {"signature_name": {"string_param": signature}}
        for fields in ({"inputs": heads, "raw_input_contents": raws}, {"inputs": typed}):
            request = pb.ModelInferRequest(
                id="a", parameters=parameters, outputs=[{"name": names[0]}], **fields
            )
            yield _GRPC + request.SerializeToString(deterministic=True)

        classes = {"classification": 1} if names[0] == "floats" else {}
        outputs = [{"name": names[0], "parameters": {"binary_data": True, **classes}}]
        rest = {"id": "a", "parameters": {"signature_name": signature}}
        plain = [head | {"data": values} for head, values in zip(heads, lists)]
        yield _HTTP + json.dumps({"inputs": plain, **rest}, default=bytes.decode).encode()
        sized = [head | {"parameters": {"binary_data_size": len(raw)}} for head, raw in zip(heads, raws)]
        yield (
            _HTTP
            + json.dumps({"inputs": sized, "outputs": outputs, **rest}).encode()
            + b"\n"
            + b"".join(raws)
        )
    yield _BARE + b"\2" + INPUTS["floats"].tobytes()
