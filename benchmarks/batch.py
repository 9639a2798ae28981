"""Scores deepfm rows from Parquet to Parquet, beside TensorFlow with Arrow.

    python benchmarks/batch.py MODELS

MODELS holds `deepfm/`: a SavedModel whose inputs are vectors of floats and strings. Each side runs in a
process of its own and is timed from its start to its end. TensorFlow's best way is found beforehand.
"""

import argparse
import collections
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_SIZES = (1024, 4096, 16384, 65536)
ROW_GROUP = 100_000
TRIAL_ROWS = 65536

Run = collections.namedtuple("Run", "seconds cpu_seconds megabytes printed")


def make_rows(model, path, count):
    """Skewed categorical values, one in twenty of them empty, as in a click log."""
    import unflow

    inputs, rng = unflow.load(model).signatures["serving_default"].inputs, np.random.default_rng(0)
    words = pa.array([""] + [f"{number * 2654435761 % 2**32:08x}" for number in range(1, 1 << 20)])

    def column(spec):
        if not spec.dtype.hasobject:
            return rng.standard_normal(count, np.float32)
        return words.take(rng.zipf(1.2, count) % len(words) * (rng.random(count) > 0.05))

    pq.write_table(pa.table({name: column(spec) for name, spec in inputs.items()}), path, ROW_GROUP)


def repeat_rows(source, path, times):
    table = pq.read_table(source)
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(times):
            writer.write_table(table, ROW_GROUP)


def tensorflow_scorer(model):
    import tensorflow.compat.v1 as tf

    session = tf.Session(graph=tf.Graph())
    version = max(Path(model).glob("[0-9]*"), key=lambda path: int(path.name), default=model)
    signature = tf.saved_model.load(session, ["serve"], str(version)).signature_def["serving_default"]
    fetches = {name: info.name for name, info in signature.outputs.items()}

    def one(batch):
        feeds = {
            info.name: batch[name].to_numpy(zero_copy_only=False) for name, info in signature.inputs.items()
        }
        return pa.table(session.run(fetches, feeds))

    def score(batches, threads):
        with ThreadPoolExecutor(threads) as pool:
            waiting = collections.deque()
            for batch in batches:
                waiting.append(pool.submit(one, batch))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            yield from (each.result() for each in waiting)

    return score


def read_as_bytes(source, size):
    """TensorFlow takes bytes faster than str."""
    for batch in pq.ParquetFile(source).iter_batches(size):
        yield batch.cast(
            pa.schema(f.with_type(pa.binary()) if f.type == pa.string() else f for f in batch.schema)
        )


def tune_tensorflow(model, source):
    score, seconds = tensorflow_scorer(model), {}
    rows = next(read_as_bytes(source, TRIAL_ROWS))
    list(score([rows[:1024]], 1))
    for size in BATCH_SIZES:
        for threads in {1, len(os.sched_getaffinity(0))}:
            started = time.perf_counter()
            list(score([rows[start : start + size] for start in range(0, len(rows), size)], threads))
            seconds[size, threads] = time.perf_counter() - started
    print(*min(seconds, key=seconds.get))


def run_tensorflow(model, source, output, size, threads):
    score, started = tensorflow_scorer(model), time.perf_counter()
    pq.write_table(pa.concat_tables(score(read_as_bytes(source, int(size)), int(threads))), output)
    print(time.perf_counter() - started)


def measure(*arguments):
    started = time.perf_counter()
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3", "ORT_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        printed = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    return Run(
        time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, printed
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    model, rows = arguments.models / "deepfm", arguments.rows
    with tempfile.TemporaryDirectory() as folder:
        small, large, ours, theirs = (
            Path(folder, f"{name}.parquet") for name in ("1", "10", "ours", "theirs")
        )
        # In other processes, because a child's peak memory starts at its parent's.
        measure(__file__, "make_rows", model, small, rows)
        measure(__file__, "repeat_rows", small, large, 10)
        size, threads = measure(__file__, "tune_tensorflow", model, small).printed.split()
        peer = measure(__file__, "run_tensorflow", model, small, theirs, size, threads)
        command = ("-m", "unflow", "predict", model, "--overwrite", "-o", ours)
        once = min(measure(*command, small) for _ in range(2))  # The first may fill Numba's cache.
        got, expected = pq.read_table(ours), pq.read_table(theirs)
        for name in expected.column_names:
            np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-5)
        tenfold = measure(*command, large)
        assert pq.read_metadata(ours).num_rows == 10 * rows
    for name, count, run in [
        ("TensorFlow", rows, peer),
        ("unflow", rows, once),
        ("unflow", 10 * rows, tenfold),
    ]:
        times = f"{run.seconds:6.1f} s {run.cpu_seconds:6.1f} s of CPU"
        print(f"{name:10} {count:>12,} rows {times} {run.megabytes:6.0f} MB")
    print(
        f"TensorFlow took {float(peer.printed):.1f} s after loading, in batches of {size}, {threads} at once."
    )
    print("The scores agree.\n")
    for what, figure, target in [
        ("time, as a share of TensorFlow's", once.seconds / peer.seconds, 1 / 3),
        ("time for ten times the rows", tenfold.seconds / once.seconds, 10),
        ("memory for ten times the rows", tenfold.megabytes / once.megabytes, 1.1),
    ]:
        print(f"{what:34}{figure:6.2f}   target {target:5.2f}   {'met' if figure <= target else 'MISSED'}")


if __name__ == "__main__":
    steps = {step.__name__: step for step in (make_rows, repeat_rows, tune_tensorflow, run_tensorflow)}
    if sys.argv[1:] and sys.argv[1] in steps:
        steps[sys.argv[1]](*(int(each) if each.isdigit() else each for each in sys.argv[2:]))
    else:
        main()
