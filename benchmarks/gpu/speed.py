"""Time unflow on a device beside eager PyTorch and `torch.compile`, from NumPy arrays to NumPy arrays.

unflow runs in this interpreter, and PyTorch in --torch. Each engine has a process and the device to itself.
The exit status is 1 if their answers differ, or if a call left the device. docs/gpu.md has the method.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import architectures
import numpy as np

MOST_ERROR = {"float32": 1e-3, "tf32": 0.05, "bfloat16": 0.2}
"""Between two engines' answers, as a share of their standard deviation."""
REQUESTS = 4


def unflow_model(name, scale, arguments, folder):
    from graph_layers import GraphLayers

    import unflow

    net, sample = GraphLayers(), architectures.request(name, scale, 2, REQUESTS)
    feeds = [f"{net.placeholder(x)}:0" for x in sample]
    fetch = f"{architectures.ARCHITECTURES[name](net, scale)(*feeds)}:0"
    (path := Path(folder, "graph.pb")).write_bytes(net.graph.SerializeToString())
    options = {"device": arguments.device + "+tf32" * (arguments.precision == "tf32")}
    if arguments.precision == "bfloat16":
        options |= {"precision": "bfloat16", "calibration": dict(zip(feeds, sample))}
    model = unflow.load(path, **options)
    if model.calibration:
        print(f"{name}: {model.calibration.summary}", file=sys.stderr)

    def run(*inputs):
        [answer] = model.run([fetch], dict(zip(feeds, inputs)))
        if model.fallbacks.counts:
            sys.exit(f"{name}: a call left the device: {dict(model.fallbacks.counts)}")
        return answer

    return run


def torch_models(name, scale, arguments):
    """One for each layout of images, since which is quicker depends on the GPU and the precision."""
    import torch
    from torch_layers import TorchLayers

    device = torch.device("cpu" if arguments.device == "xla:cpu" else arguments.device)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = arguments.precision == "tf32"
    torch.backends.cudnn.benchmark = True

    def model(layout):
        forward = architectures.ARCHITECTURES[name](TorchLayers(device, layout), scale)
        if arguments.engine == "compiled":
            torch.compiler.reset()
            forward = torch.compile(forward, dynamic=False, mode=arguments.compile_mode)
        return lambda *inputs: (
            forward(*(torch.from_numpy(x).to(device) for x in inputs)).float().cpu().numpy()
        )

    has_images = architectures.request(name, scale, 1, 0)[0].ndim == 4
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, arguments.precision == "bfloat16"):
        yield from map(model, [torch.channels_last, torch.contiguous_format][: 1 + has_images])


def timed(model, requests, seconds):
    """The median time of a call, and the answers. The first rounds compile and tune, and are not counted."""
    for _ in range(2):
        answers = [model(*inputs) for inputs in requests]
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        for inputs in requests:
            started = time.perf_counter()
            model(*inputs)
            times.append(time.perf_counter() - started)
    return statistics.median(times), np.concatenate(answers)


def measure(arguments):
    """In an engine's own process: writes the time and the answers for each batch size."""
    [name], scale = arguments.names, architectures.SMALL if arguments.small else architectures.FULL
    is_ours = arguments.engine == "unflow"
    models = (
        [unflow_model(name, scale, arguments, arguments.folder)]
        if is_ours
        else torch_models(name, scale, arguments)
    )
    found = {}
    for model in models:
        for rows in arguments.batch:
            requests = [architectures.request(name, scale, rows, seed) for seed in range(REQUESTS)]
            seconds, answers = timed(model, requests, arguments.seconds)
            if rows not in found or seconds < found[rows][0]:
                found[rows] = seconds, answers
    Path(arguments.folder, "found").write_bytes(pickle.dumps(found))


def measured(name, engine, arguments):
    with tempfile.TemporaryDirectory() as folder:
        passed = ("device", "precision", "seconds", "compile_mode")
        options = [f"--{key.replace('_', '-')}={getattr(arguments, key)}" for key in passed]
        options += [*["--small"] * arguments.small, "--batch", *map(str, arguments.batch)]
        python = sys.executable if engine == "unflow" else arguments.torch
        if subprocess.run(
            [python, __file__, name, f"--engine={engine}", f"--folder={folder}", *options]
        ).returncode:
            sys.exit(f"{name} failed on the engine {engine!r}")
        return pickle.loads(Path(folder, "found").read_bytes())


def compare(arguments):
    print(f"{arguments.precision} on {arguments.device}, in milliseconds a call\n")
    print("| model | batch | unflow | eager | compiled | eager / unflow | compiled / unflow | error |")
    print("| --- " * 8 + "|", flush=True)
    differing = []
    for name in arguments.names or architectures.ARCHITECTURES:
        engines = [measured(name, engine, arguments) for engine in ("unflow", "eager", "compiled")]
        for rows in arguments.batch:
            (ours, *theirs), (got, *wanted) = zip(*(found[rows] for found in engines))
            error = np.max([np.sqrt(np.mean(np.square(got - want))) / want.std() for want in wanted])
            times = [f"{1000 * seconds:.3f}" for seconds in (ours, *theirs)]
            cells = name, rows, *times, *(f"{seconds / ours:.2f}" for seconds in theirs), f"{error:.1g}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if not error <= MOST_ERROR[arguments.precision]:
                differing.append(f"{name}/{rows}")
    if differing:
        sys.exit(f"the answers differ from PyTorch's: {', '.join(differing)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"some of {', '.join(architectures.ARCHITECTURES)} (all)")
    add("--device", default=os.environ.get("UNFLOW_DEVICE") or "cuda", help="cuda, cuda:1 or xla:cpu")
    add("--torch", metavar="PYTHON", default=sys.executable, help="an interpreter with PyTorch and NumPy")
    add("--precision", choices=list(MOST_ERROR), default="float32")
    add("--batch", type=int, nargs="+", default=[1, 64])
    add("--seconds", type=float, default=2, help="how long each figure is measured for")
    add("--compile-mode", default="default", help="torch.compile's, such as reduce-overhead")
    add("--small", action="store_true", help="small inputs and few layers, to try the script on a CPU")
    add("--engine", help=argparse.SUPPRESS)
    add("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(architectures.ARCHITECTURES):
        parser.error(f"there is no architecture {min(unknown)!r}")
    (measure if arguments.engine else compare)(arguments)


if __name__ == "__main__":
    main()
