"""Time int8 beside float32, and beside the int8 of ONNX Runtime and OpenVINO.

    python speed.py FOLDER [NAME...] [--peers PYTHON] [--prepare]

FOLDER is as for compare.py. PYTHON has tensorflow-cpu, tf2onnx, onnxruntime, openvino and nncf. The first
run converts each model, and has NNCF quantise it, and ONNX Runtime in three ways. --prepare does that alone.
Each peer gets its quickest way. All are calibrated on the recorded requests, and errors are against
TensorFlow's answers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
import cases
import compare

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report usage over the network
sys.modules["openvino_telemetry"] = None  # and so would OpenVINO and NNCF
NAMES = "minilm", "whisper_encoder", "efficientnet_v2", "resnet50"
OURS, PEERS = ("float32", "int8"), ("onnxruntime", "openvino")
STATIC = {"static": None, "static-products": ["Conv", "MatMul", "Gemm"]}


def recorded(folder, side):
    """For each case, the inputs or the outputs of its calls."""
    return [
        [{name: cases.decode(x) for name, x in call[side].items()} for call in case["calls"]]
        for case in cases.read(folder / "cases.jsonl.xz")
    ]


def without_erfc(file):
    """tf2onnx cannot convert GELU's erfc(-x * c). The peers get 1 + erf(x / sqrt(2)), which they fuse."""
    import onnx

    model = onnx.load(file)
    graph, replaced = model.graph, {}
    producers = {name: node for node in graph.node for name in node.output}
    for node in (each for each in graph.node if each.op_type == "Erfc"):
        scaling = producers[node.input[0]]
        negation = producers[scaling.input[0]]
        assert (negation.op_type, scaling.op_type) == ("Neg", "Mul")
        one, root, scaled, erf = (f"{node.name}/{part}" for part in ("one", "root", "scaled", "erf"))
        for name, number in ((one, 1), (root, np.sqrt(2))):
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(number, np.float32), name))
        replaced[negation.name] = "Div", [negation.input[0], root], [scaled]
        replaced[scaling.name] = "Erf", [scaled], [erf]
        replaced[node.name] = "Add", [erf, one], list(node.output)
    for node in (each for each in graph.node if each.name in replaced):
        node.CopyFrom(onnx.helper.make_node(*replaced[node.name], name=node.name))
    return model


def quantise(folder):
    import nncf
    import openvino
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        def __init__(self):
            self.left = iter(recorded(folder, "inputs")[0])

        def get_next(self):
            return next(self.left, None)

    source = folder / "int8-source.onnx"
    source.write_bytes((converted := without_erfc(folder / "model.onnx")).SerializeToString())
    attends = any(node.op_type == "Softmax" for node in converted.graph.node)
    narrow = nncf.quantize(
        openvino.Core().read_model(source),
        nncf.Dataset(recorded(folder, "inputs")[0]),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
    )
    openvino.save_model(narrow, folder / "int8-nncf.xml", compress_to_fp16=False)
    q.quant_pre_process(source, source, skip_symbolic_shape=True)
    for name, ops in STATIC.items():
        options = {"activation_type": q.QuantType.QUInt8, "per_channel": True, "op_types_to_quantize": ops}
        q.quantize_static(source, folder / f"int8-{name}.onnx", Reader(), reduce_range=True, **options)
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    q.quantize_dynamic(source, folder / "int8-dynamic.onnx", **options)
    source.unlink()


def open_ours(folder, precision):
    import unflow

    requests = precision and [request for case in recorded(folder, "inputs") for request in case]
    started = time.perf_counter()
    model = unflow.load(folder / "1", precision=precision, calibration=requests)
    model.compile()
    if precision:
        print(f"{folder.name}, ready in {time.perf_counter() - started:.1f} s. {model.calibration.summary}")
    return model.predict


def open_onnxruntime(file):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(file))
    outputs = [output.name for output in session.get_outputs()]
    return lambda request: dict(zip(outputs, session.run(None, request)))


def open_openvino(file):
    import openvino

    model = openvino.Core().compile_model(str(file), "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    call = model.create_infer_request()
    return lambda request: {name: x for port, x in call.infer(request).items() for name in port.names}


def error_of(predict, requests, answers):
    """As unflow measures it: the largest among the outputs, as a share of each one's standard deviation."""
    results = list(map(predict, requests))
    pairs = ([np.concatenate([x[name] for x in side]) for side in (results, answers)] for name in answers[0])
    return max(float(np.sqrt(np.mean(np.square(got - want))) / want.std()) for got, want in pairs)


def seconds_of(predict, requests):
    times, deadline = [], time.perf_counter() + 0.2
    while len(times) < 2 or time.perf_counter() < deadline:
        before = time.perf_counter()
        predict(requests[len(times) % len(requests)])
        times.append(time.perf_counter() - before)
    time.sleep(0.1)  # let spinning worker threads go to sleep before the next engine's turn
    return statistics.median(times)


def child(engine, folder):
    """Report each case's quickest way and its error, and then time a case for each line of standard input."""
    report, sys.stdout = sys.stdout, sys.stderr
    if engine in OURS:
        ways = {"": open_ours(folder, None if engine == "float32" else engine)}
    elif engine == "onnxruntime":
        ways = {name: open_onnxruntime(folder / f"int8-{name}.onnx") for name in (*STATIC, "dynamic")}
    else:
        ways = {"nncf": open_openvino(folder / "int8-nncf.xml")}
    requests, best, errors = recorded(folder, "inputs"), [], []
    for batch, answers in zip(requests, recorded(folder, "outputs")):
        for predict in ways.values():
            predict(batch[0])
        best.append(min(ways, key=lambda way: len(ways) > 1 and seconds_of(ways[way], batch)))
        errors.append(error_of(ways[best[-1]], batch, answers))
    print(json.dumps(list(zip(best, errors))), file=report, flush=True)
    for at in map(int, sys.stdin):
        print(seconds_of(ways[best[at]], requests[at]), file=report, flush=True)


def measure(folder, engines, peers, rounds):
    """Yield each case's name, and each engine's milliseconds, way and error."""
    children, found = {}, {}
    for engine in engines:
        command = [sys.executable if engine in OURS else peers, __file__, "--child", engine, folder]
        children[engine] = subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        found[engine] = json.loads(children[engine].stdout.readline())

    def timed(process, at):
        print(at, file=process.stdin, flush=True)
        return 1e3 * float(process.stdout.readline())

    for at, case in enumerate(cases.read(folder / "cases.jsonl.xz")):
        times = zip(*([timed(each, at) for each in children.values()] for _ in range(rounds)))
        yield (
            case["name"],
            {name: (statistics.median(t), *found[name][at]) for name, t in zip(engines, times)},
        )
    for process in children.values():
        process.communicate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--peers", help="without it, only unflow is timed")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folders, engines = (
        [arguments.folder / name for name in arguments.names],
        OURS + PEERS * bool(arguments.peers),
    )
    for folder in folders if arguments.peers else ():
        if not (folder / "int8-dynamic.onnx").exists():
            compare.convert_to_onnx(folder, arguments.peers)
            subprocess.run([arguments.peers, __file__, "--quantise", folder], check=True)
    if arguments.prepare:
        return
    rows = dict(row for each in folders for row in measure(each, engines, arguments.peers, arguments.rounds))
    print(f"\n{'ms (error) way':20}", *(f"{engine:<32}" for engine in engines))
    for name, figures in rows.items():
        print(
            f"{name:20}", *(f"{f'{ms:.2f} ({error:.2g}) {way}':<32}" for ms, way, error in figures.values())
        )
    for engine in (each for each in engines if each != "int8"):
        ratios = {name: figures[engine][0] / figures["int8"][0] for name, figures in rows.items()}
        by_model = [
            [x for name, x in ratios.items() if name.partition("/")[0] == each.name] for each in folders
        ]
        mean = statistics.geometric_mean(map(statistics.geometric_mean, by_model))
        print(f"int8 is {mean:.2f}x as fast as {engine}, by the geometric mean over the models")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], Path(sys.argv[3]))
    elif sys.argv[1:2] == ["--quantise"]:
        quantise(Path(sys.argv[2]))
    else:
        main()
