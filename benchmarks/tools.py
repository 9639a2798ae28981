"""Time two tools beside TensorFlow's, as whole commands: python benchmarks/tools.py [RESNET50]

RESNET50 is that network's SavedModel; without it, one is exported first. This needs TensorFlow,
tf-keras and 2.2 GB in the temporary folder. Both sides read from the page cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import unflow

ROUNDS = 3
TENSORS, TENSOR_SHAPE = 32, (16_384, 1024)  # 2 GiB of float32.
EXPORT = """
import sys, tensorflow as tf, tf_keras
tf.saved_model.save(tf_keras.applications.ResNet50(weights=None), sys.argv[1])
"""
READ_OURS = """
import sys, unflow
checkpoint = unflow.read_checkpoint(sys.argv[1])
print(sum(float(checkpoint[name][-1, -1]) for name in sorted(checkpoint)))
"""
READ_THEIRS = """
import sys, tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
print(sum(float(reader.get_tensor(name)[-1, -1]) for name in sorted(reader.get_variable_to_shape_map())))
"""


def python(*arguments):
    """Its seconds and its output."""
    env = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "ORT_DISABLE_TELEMETRY": "1"}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def race(what, target, ours, theirs, agree):
    """Whether the target is met. The first round fills the caches, and shows that both do the job."""
    if not agree(python(*ours)[1], python(*theirs)[1]):
        sys.exit(f"{what}: the two commands disagree")
    rounds = [(python(*ours)[0], python(*theirs)[0]) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds))
    verdict = "met" if other / own >= target else "MISSED"
    print(f"{what:28}{own:8.2f} s{other:10.2f} s{other / own:8.1f}x{target:7}x  {verdict}", flush=True)
    return verdict == "met"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resnet50", nargs="?")
    model = parser.parse_args().resnet50
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            python("-c", EXPORT, model := Path(folder, "resnet50"))
        print(f"{'':28}{'unflow':>10}{'TensorFlow':>12}{'ratio':>9}{'target':>8}")
        inspects = race(
            "inspect resnet50",
            8,
            ["-m", "unflow", "inspect", model, "--all"],
            ["-m", "tensorflow.python.tools.saved_model_cli", "show", "--dir", model, "--all"],
            lambda *texts: all("serving_default" in text for text in texts),
        )
        prefix, rng = Path(folder, "large.ckpt"), np.random.default_rng(0)
        unflow.write_checkpoint(
            prefix, ((f"layer_{number}", rng.random(TENSOR_SHAPE, np.float32)) for number in range(TENSORS))
        )
        reads = race(
            "read a 2 GB checkpoint", 2, ["-c", READ_OURS, prefix], ["-c", READ_THEIRS, prefix], str.__eq__
        )
    sys.exit(0 if inspects and reads else 1)


if __name__ == "__main__":
    main()
