"""Measure the memory of a ranking model with one large embedding table, at its peak and after many calls.

    python table.py FOLDER [--gigabytes 2] [--precision int8]

The first run exports the model to FOLDER, for which it needs tensorflow-cpu. Linux only.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

WIDTH, IDS = 64, 20


def export(folder, rows):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        ids = tf.placeholder(tf.int64, [None, IDS])
        x = tf.reduce_mean(tf.gather(tf.Variable(tf.random.normal([rows, WIDTH], seed=0)), ids), 1)
        for width in (128, 1):
            x = tf.tanh(x @ tf.Variable(tf.random.normal([x.shape[1], width], stddev=0.1, seed=width)))
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(session, str(folder), {"ids": ids}, {"score": x})


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(folder, rows, precision):
    import unflow

    random, started = np.random.default_rng(0), time.perf_counter()

    def requests(count):
        return ({"ids": random.integers(rows, size=(128, IDS))} for _ in range(count))

    model = unflow.load(folder, precision=precision, calibration=requests(8))
    print(f"loaded in {time.perf_counter() - started:.1f} s: {model.calibration.summary}")
    print(f"the whole process, after loading: {megabytes('VmRSS'):.0f} MB, at most {megabytes('VmHWM'):.0f}")
    for request in requests(1000):
        model.predict(request)
    print(f"after 1,000 calls: {megabytes('VmRSS'):.0f} MB, at most {megabytes('VmHWM'):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--precision", default="int8")
    arguments = parser.parse_args()
    rows = int(arguments.gigabytes * 1e9) // (4 * WIDTH)
    if not (folder := arguments.folder / f"table-{rows}").exists():
        command = f"import table; table.export({str(folder.resolve())!r}, {rows})"
        subprocess.run([sys.executable, "-c", command], cwd=Path(__file__).parent, check=True)
    measure(folder, rows, arguments.precision)
