"""python tensorflow_answers.py MODEL FILE [CASES]: write requests, with TensorFlow's answers, as JSON.

The requests are those of a cases.jsonl.xz, or else the example's.
"""

import base64
import json
import lzma
import sys

import numpy as np
import tensorflow.compat.v1 as tf


def recorded_requests(path):
    with lzma.open(path, "rt") as lines:
        calls = [call for line in lines for call in json.loads(line)["calls"] if "error" not in call]
    return [
        (call["signature"], {name: decode(each) for name, each in call["inputs"].items()}) for call in calls
    ]


def decode(tensor):
    if tensor["dtype"] == "string":
        return np.array([base64.b64decode(item) for item in tensor["data"]], object).reshape(tensor["shape"])
    return np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])


def described(values, infos):
    """Bytes are written as Latin-1."""
    return {
        name: {
            "dtype": infos[name].dtype,
            "shape": np.shape(value),
            "values": [
                each.decode("latin-1") if isinstance(each, bytes) else each
                for each in np.ravel(value).tolist()
            ],
        }
        for name, value in values.items()
    }


def main(model, file, cases=None):
    from unflow import example, formats

    requests = recorded_requests(cases) if cases else [("serving_default", example.REQUEST)]
    calls = []
    with tf.Session(graph=tf.Graph()) as session:
        signatures = tf.saved_model.load(
            session, ["serve"], str(formats.open_model(model).folder)
        ).signature_def
        for name, inputs in requests:
            signature = signatures[name]
            feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
            outputs = session.run({key: info.name for key, info in signature.outputs.items()}, feeds)
            sides = {
                "inputs": described(inputs, signature.inputs),
                "outputs": described(outputs, signature.outputs),
            }
            calls.append({"signature": name, **sides})
    with open(file, "w") as stream:
        json.dump(calls, stream)


if __name__ == "__main__":
    main(*sys.argv[1:])
