"""Time every model that has recorded calls beside TensorFlow: `python recorded.py FOLDER [NAME...]`.

FOLDER/NAME/cases.jsonl.xz is as cases.py describes. TensorFlow runs each call as a Session callable,
as TensorFlow Serving does. The two take turns, and a figure is the mean over a model's calls of each
call's median.
"""

import statistics
import sys
import time
from pathlib import Path

import cases
from reference import Reference, tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

import unflow
from unflow._process import background


def median_seconds(call):
    times, end = [], time.perf_counter() + 0.1
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(0.03)  # Lets spinning worker threads go to sleep.
    return statistics.median(times)


def both_ways(model, reference, call):
    inputs = {name: cases.decode(x) for name, x in call.get("inputs", call.get("feeds", {})).items()}
    if "signature" in call:
        signature = reference.signatures[call["signature"]]
        feeds = {signature.inputs[name].name: x for name, x in inputs.items()}
        fetches, targets = [info.name for info in signature.outputs.values()], []
        ours = lambda: model.predict(inputs, call["signature"])  # noqa: E731
    else:
        feeds, fetches, targets = inputs, list(call["fetches"]), call.get("targets", [])
        ours = lambda: model.run(fetches, inputs, targets)  # noqa: E731
    run = reference.session._make_callable_from_options(
        CallableOptions(feed=feeds, fetch=fetches, target=targets)
    )
    return ours, lambda: run(*feeds.values())


def measure(folder):
    case = cases.read(folder / "cases.jsonl.xz")[0]
    path, tags = str(folder / case["model"]), case.get("tags")
    model, reference = unflow.load(path, tags), Reference(path, tags)
    figures = []
    for call in case["calls"]:
        if "error" not in call:
            pair = both_ways(model, reference, call)
            for function in pair * 3:
                function()
            if call.get("outputs") or call.get("fetches"):  # Not an initialiser.
                for _ in range(2):  # What calls set compiling is finished first, as in a process that lasts.
                    median_seconds(pair[0])
                    background.wait()
                figures.append([median_seconds(function) for function in pair])
    return [1e3 * statistics.mean(column) for column in zip(*figures)]


def main():
    folder, ratios = Path(sys.argv[1]), []
    print(f"{'ms a call':32}{'unflow':>10}{'TensorFlow':>12}{'ratio':>8}")
    for name in sys.argv[2:] or sorted(file.parent.name for file in folder.glob("*/cases.jsonl.xz")):
        try:
            ours, theirs = measure(folder / name)
        except (tf.errors.OpError, RuntimeError, ValueError, OSError) as error:
            print(f"{name:32}TensorFlow cannot run it: {type(error).__name__}")
            continue
        ratios.append(theirs / ours)
        print(f"{name:32}{ours:10.3f}{theirs:12.3f}{ratios[-1]:8.2f}", flush=True)
    print(f"geometric mean over {len(ratios)} models: {statistics.geometric_mean(ratios):.2f}x TensorFlow")


if __name__ == "__main__":
    main()
