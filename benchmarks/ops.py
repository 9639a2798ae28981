"""Time the common ops on large tensors beside TensorFlow: `python ops.py [PATTERN...] [--threads N]`.

Each case of op_cases.py is exported as a graph with unknown batch size. unflow loads it, TensorFlow
runs it as a Session callable, and the answers must agree. The two take turns. A figure is the median
call: CPU time on one thread, and time on the clock on more.
"""

import argparse
import collections
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

SECONDS_A_TURN = 0.06
TURNS = 3
SLOW = 3
"""No common op should take more than this many times as long as TensorFlow's."""


def median_seconds(calls, clock):
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, taken in zip(calls, times):
            end = clock() + SECONDS_A_TURN
            while (start := clock()) < end:
                call()
                taken.append(clock() - start)
            if clock is time.perf_counter:
                time.sleep(0.03)  # Lets spinning worker threads go to sleep.
    return list(map(statistics.median, times))


def aligned(x):
    """TensorFlow copies an input that does not start at a multiple of 64 bytes."""
    import numpy as np

    if x.dtype.hasobject:
        return x
    room = np.empty(x.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def both_ways(case, threads):
    import numpy as np
    from reference import tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    import unflow

    inputs = [aligned(make()) for make in case.makers]
    with tf.Graph().as_default() as graph:
        places = [tf.placeholder(tf.as_dtype(x.dtype), [None, *x.shape[1:]][: x.ndim]) for x in inputs]
        fetches = [x.name for x in tf.nest.flatten(case.build(*places), expand_composites=True)]
        initialiser = tf.tables_initializer().name
    feeds = {place.name: x for place, x in zip(places, inputs)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pb")
        path.write_bytes(graph.as_graph_def().SerializeToString())
        model = unflow.load(path, threads=threads)
    model.run([], targets=[initialiser])
    # With -1, TensorFlow runs an op on the calling thread and saves the hand-over.
    config = tf.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1)
    session = tf.Session(graph=graph, config=config)
    session.run(initialiser)
    run = session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))
    # unflow may answer with a view, which would leave the work of a transpose to its caller.
    return lambda: [np.asarray(x, order="C") for x in model.run(fetches, feeds)], lambda: run(*inputs)


def agree(got, want):
    import numpy as np

    want = np.array(want, object) if isinstance(want, bytes) else np.asarray(want)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.dtype.kind not in "fc":
        return np.array_equal(got, want)
    share = 1e-2 if want.dtype == np.float16 else 1e-4
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, 10 * share, share * largest, equal_nan=True)


def measure(case, threads):
    ours, theirs = both_ways(case, threads)
    right = all(agree(got, want) for got, want in zip(ours(), theirs(), strict=True))
    return (*median_seconds([ours, theirs], time.process_time if threads == 1 else time.perf_counter), right)


def report(rows):
    print(f"{'ms a call':44}{'unflow':>10}{'TensorFlow':>12}{'time ratio':>12}")
    families = collections.defaultdict(list)
    for name, ours, theirs, right in sorted(rows, key=lambda row: row[2] / row[1]):
        verdict = "" if right else "  WRONG"
        print(f"{name:44}{1e3 * ours:10.3f}{1e3 * theirs:12.3f}{ours / theirs:12.2f}{verdict}")
        families[name.partition("/")[0]].append((ours / theirs, name))
    print(f"\n{'family':14}{'cases':>6}{'geometric mean':>16}{'worst':>8}")
    everything = [each for ratios in families.values() for each in ratios]
    for family, ratios in [*sorted(families.items()), ("all", everything)]:
        mean, (worst, name) = statistics.geometric_mean(ratio for ratio, _ in ratios), max(ratios)
        print(f"{family:14}{len(ratios):6}{mean:16.2f}{worst:8.2f}  {name.partition('/')[2]}")
    print(
        f"{sum(ratio > SLOW for ratio, _ in everything)} take more than {SLOW} times as long as TensorFlow."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions that pick cases by family/name")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    # BLAS and oneDNN read these when they are imported.
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(arguments.threads)
    from op_cases import CASES

    wanted = re.compile("|".join(arguments.patterns), re.IGNORECASE)
    rows = [(name, *measure(case, arguments.threads)) for name, case in CASES.items() if wanted.search(name)]
    if not rows:
        parser.error("no case has such a name")
    report(rows)
    return not all(right for *_, right in rows)


if __name__ == "__main__":
    sys.exit(main())
