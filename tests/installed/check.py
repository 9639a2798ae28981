"""Uses an installed unflow on what `record.py` left: `check.py FOLDER [--beside-tensorflow]`.

Without that flag, TensorFlow must be absent.
"""

import importlib.util
import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import unflow

folder = Path(sys.argv[1]).absolute()
model, cases = folder / "model", pickle.loads((folder / "cases.pickle").read_bytes())
COMMAND = [Path(sys.executable).with_name("unflow")]


def assert_same(got, answers):
    for name, answer in answers.items():
        if np.asarray(got[name]).dtype.kind == "f":
            np.testing.assert_allclose(got[name], answer, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            assert np.asarray(got[name]).tolist() == answer, name


def check_calls(callee):
    for signature, (inputs, answers) in cases.items():
        assert_same(callee.predict(inputs, signature), answers)


def check_server():
    serve = [*COMMAND, "serve", model, "--http-port", "0", "--grpc-port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = []
            while len(urls) < 3:
                line = server.stdout.readline()
                assert line, "the server stopped"
                urls += re.findall(r"^ +(?:gRPC|EAS|REST) +(\S+)", line)
            for url in urls:
                check_calls(unflow.Client(url if "://" in url else f"grpc://{url}/model"))
        finally:
            server.terminate()
    assert server.returncode == 0


def check_commands(scratch):
    def run(*arguments):
        return subprocess.run([*COMMAND, *arguments], cwd=scratch, check=True, stdout=subprocess.PIPE).stdout

    assert b"unflow can run it" in run("inspect", model)
    run("profile", "--example", "--runs", "1", "--html", "profile.html")
    run("checkpoint", "convert", model, "weights.safetensors")
    run("checkpoint", "diff", model, "weights.safetensors")
    if importlib.util.find_spec("pyarrow"):
        inputs, answers = cases["serving_default"]
        rows = [f"{words.decode()},{price}" for words, price in zip(inputs["words"], inputs["price"])]
        Path(scratch, "rows.csv").write_text("\n".join(["words,price", *rows]))
        scored = list(map(json.loads, run("predict", model, "rows.csv").splitlines()))
        assert_same({name: [row[name] for row in scored] for name in answers}, answers)


def check_tensorflow():
    """TensorFlow runs first, so that unflow finds its libraries and its protobuf messages loaded."""
    import tensorflow as tf

    loaded = tf.saved_model.load(str(model))
    for signature, (inputs, answers) in cases.items():
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        got = loaded.signatures[signature](**tensors)
        assert_same({name: tensor.numpy() for name, tensor in got.items()}, answers)
    print(f"TensorFlow {tf.__version__} works")


beside_tensorflow = "--beside-tensorflow" in sys.argv
assert bool(importlib.util.find_spec("tensorflow")) == beside_tensorflow
if beside_tensorflow:
    check_tensorflow()
check_calls(unflow.load(model))
for name in ("sum.keras", "sum.h5"):
    assert_same(unflow.load(folder / name).predict({"x": [[1, 2]]}), {"y": [[21]]})
check_server()
with tempfile.TemporaryDirectory() as scratch:
    check_commands(scratch)
print(f"unflow works on Python {sys.version.split()[0]} with NumPy {np.__version__}")
