"""Time each kind of request by each protocol: python benchmarks/serving_features.py [WORD...]

The figures are the server's CPU time for one request, sent alone, beside that of the same call in this
process. Words choose the rows whose names hold them. This needs Linux, and TensorFlow to export a model.
"""

import argparse
import contextlib
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import serving_models as models
import serving_requests as requests
from serving_tools import Server

import unflow

SECONDS, ROUNDS = 0.05, 3
FORMS = ("EAS", "gRPC", "REST rows", "REST columns")


def cpu_time(call, clock):
    """The least of a few means, since whatever else runs only adds to them."""
    call()
    means = []
    for _ in range(ROUNDS):
        count, started, end = 0, clock(), time.monotonic() + SECONDS
        while not count or time.monotonic() < end:
            call()
            count += 1
        means.append((clock() - started) / count)
    return min(means)


def predictions(rng):
    """A name, a signature and its inputs."""
    for rows in (1, 300, 5000):
        yield f"36 columns, {rows} rows", "serving_default", models.columns(rng, rows)
    for shape in ((1, 10), (1, 400), (700, 300)):
        size, normal = "x".join(map(str, shape)), rng.standard_normal(shape)
        arrays = {
            "float32": normal.astype(np.float32),
            "float64": normal,
            "float16": normal.astype(np.float16),
            "int64": rng.integers(-5, 30_000, shape),
            "uint8": rng.integers(256, size=shape, dtype=np.uint8),
            "bool": normal > 0,
            "string": models.words(rng, normal.size).reshape(shape),
        }
        yield from ((f"{name} {size}", name, {"x": x}) for name, x in arrays.items())
    yield f"float32 {size}, some NaN", "float32", {"x": np.where(normal > 3, np.nan, arrays["float32"])}
    for count, size in ((1, 50), (5000, 50), (4, 300_000)):
        blobs = np.array([b"\xff" + rng.bytes(size - 1) for _ in range(count)], object)
        yield f"base64 {count} of {size} bytes", "base64", {"x": blobs}
    for rows in (1, 5000):
        yield f"two outputs, {rows} rows", "several", {"ids": rng.integers(models.TABLE_ROWS, size=rows)}


def features(rng, model):
    """A name, the call in this process, and the request in each form that has it."""
    for name, signature, inputs in predictions(rng):
        forms = {form: partial(requests.predict, "m", form, inputs, signature) for form in FORMS}
        yield name, partial(model.predict, inputs, signature), forms
    for rows in (1, 2000):
        columns = models.columns(rng, rows)
        serialized = np.array([each.SerializeToString() for each in requests.examples(columns)], object)

        def run(*signatures, serialized=serialized):
            return [model.predict({"inputs": serialized}, signature) for signature in signatures]

        for signature in ("regress", "classify", "classify_many"):
            verb = signature.partition("_")[0]
            forms = {
                form: partial(requests.on_examples, "m", form, verb, columns, signature)
                for form in ("gRPC", "REST rows")
            }
            yield f"{signature}, {rows} examples", partial(run, signature), forms
        both = {"gRPC": partial(requests.multi_inference, "m", columns)}
        yield f"multi-inference, {rows} examples", partial(run, "classify", "regress"), both
    yield "metadata", lambda: None, {form: partial(requests.metadata, "m", form) for form in FORMS[:3]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--batching", action="store_true", help="switch the server's batching on")
    parser.add_argument("--folder", type=Path, help="keep the exported model here")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = (arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        if not (folder / "1").exists():
            models.export(folder, 1)
        server = stack.enter_context(Server(f"--enable_batching={arguments.batching}", m=folder))
        caller = stack.enter_context(requests.Caller(server.port, server.grpc_port))
        print(f"{'microseconds of CPU time':36}", *(f"{each:>13}" for each in ("in-process", *FORMS)))
        for name, call, forms in features(np.random.default_rng(0), unflow.load(folder, threads=1)):
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            times = [cpu_time(call, time.process_time)]
            times += [
                cpu_time(partial(caller.answer, forms[form]()), server.cpu_seconds) if form in forms else None
                for form in FORMS
            ]
            cells = ("" if each is None else f"{each * 1e6:,.0f}" for each in times)
            print(f"{name:36}", *(f"{cell:>13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
