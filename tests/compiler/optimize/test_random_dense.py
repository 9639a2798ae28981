"""Random chains of the motifs that the dense rewrites match, and of near misses, held against TensorFlow.

Each gets usual inputs, hostile ones and sizes that may not fit. `seeds.py` says how to run many more.
"""

import random

import numpy as np
import pytest
from compiler.optimize import hostile
from compiler.optimize.dense_motifs import EXACT, SIZES, SMOOTH, Draw, attention, history, subsample, tokens
from oracle import _SESSION, assert_same, load_graph, tf
from seeds import seeds

import unflow

BATCHES = [3, 1, 0]
FLOATS = ["float32"] * 7 + ["float64"]


def is_tame(x):
    """Whether rounding stays far within the tolerance, which is a share of the largest element."""
    x = np.abs(x.numpy().astype(float))
    return not x.size or (x.size < 5000 and 0.27 < x.max() < 12.3)


def random_steps(rng, first, family, examples):
    """Motifs that TensorFlow takes for each example, with their seeds and which side outputs to keep."""
    runs, steps, lead = examples, [], rng.randrange(2)
    for attempt in range(16):
        step, seed = first if len(steps) == lead and attempt < 12 else rng.choice(family), rng.random()
        shapes = [tuple(x.shape) for x in runs[0]]
        try:
            draws = [Draw(seed, values, shapes) for values in runs]
            results = [step(d, values[-1]) for d, values in zip(draws, runs)]
        except (tf.errors.OpError, ValueError, TypeError, IndexError, ZeroDivisionError):
            continue
        if all(map(is_tame, results)) and 2 <= results[0].ndim <= 5:
            shown = [all(map(is_tame, each)) for each in zip(*(d.shown for d in draws))]
            steps.append((step, seed, shapes, shown))
            runs = [[*values, y] for values, y in zip(runs, results)]
        if len(steps) == 4:
            break
    return steps


def centred(x, mean, seed):
    """`x - mean` in some spelling that is exact, scaled. The scale keeps Grappler from adding to the mean."""
    d, eye = random.Random(seed), tf.eye(x.shape[-1])
    y = d.choice(
        [
            lambda: x - mean,
            lambda: x @ eye - mean,
            lambda: x * 0.5 - mean / 2,
            lambda: x @ (eye - tf.roll(eye, 1, 0)),
            lambda: x - tf.reverse(x, [-1]),
        ]
    )()
    return y * 0.7 + d.choice([0, 0.3])


def random_graph(first, seed):
    """The graph, its inputs and outputs, batches to feed it, and their mean if they may be made hostile."""
    rng = random.Random(f"{first.__name__} {seed}")
    family = rng.choice([each for each in (SMOOTH, EXACT) if first in each])
    rank = {attention: 3, history: 3, tokens: 2, subsample: 4}.get(first) or rng.choice([2, 3, 3, 4, 4, 4, 5])
    sizes = [rng.choice(SIZES[: 8 if rank == 5 else None]) for _ in range(rank - 1)]
    dtype = rng.choice(FLOATS if family is SMOOTH else ["int32", "int64", "float32"])
    rounds = family is SMOOTH and dtype == "float32"
    mean = rng.choice([0, 0, 3000.0, 1e6]) if rounds else 0
    numbers = np.random.default_rng(rng.getrandbits(32))
    batches = [numbers.uniform(-2, 2, (2, batch, *sizes)) for batch in BATCHES]
    batches = [(x + mean if family is SMOOTH else np.rint(2 * x)).astype(dtype) for x in batches]
    spellings = [rng.random(), rng.random()]

    def start(inputs):
        return [centred(x, mean, each) if mean else x for x, each in zip(inputs, spellings)]

    steps = random_steps(rng, first, family, [start(map(tf.constant, batch)) for batch in batches[:2]])
    unknown = rng.choice([0, 0, 0.5, 1])
    declared = [None, *(None if rng.random() < unknown else size for size in sizes[:-1]), sizes[-1]]
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(dtype, declared) for _ in range(2)]
        values, outputs = start(inputs), []
        for step, step_seed, shapes, shown in steps:
            d = Draw(step_seed, values, shapes)
            try:
                values.append(step(d, values[-1]))
            except (ValueError, ZeroDivisionError):  # Some empty results are refused only in a graph.
                break
            outputs += [x for x, is_kept in zip(d.shown, shown, strict=True) if is_kept]
    # Other sizes where any are allowed. The two inputs may disagree, and TensorFlow often refuses them.
    free = [[slice(rng.randint(1, 3) if size is None else None) for size in declared] for _ in inputs]
    batches.append([x[tuple(cuts)] for x, cuts in zip(batches[0], free)])
    return (
        graph,
        [x.name for x in inputs],
        [y.name for y in (values[-1], *outputs)],
        batches,
        mean if rounds else None,
    )


def assert_fails(model, outputs, feeds, error):
    """An op whose values nothing needs may not run, so the op that fails is fetched too."""
    with pytest.raises(unflow.Error):
        model.run([*outputs, *(y.name for y in error.op.outputs[:1])], feeds)


def check_hostile_inputs(session, models, outputs, usual, mean, numbers):
    try:
        wide_session = hostile.in_float64(session.graph)
    except ValueError:  # A fused batch norm has no float64 form.
        return
    ops = session.graph.get_operations()
    pools = [op.outputs[0] for op in ops if op.type == "MaxPool"]
    with wide_session:
        # Of huge logits, a softmax is a step function, which magnifies any rounding without bound.
        has_softmax = any(op.type == "Softmax" for op in ops)
        kinds = hostile.MODEST if has_softmax else hostile.MODEST | hostile.HUGE
        for kind in numbers.choice(list(kinds), 4, replace=False):
            feeds = {name: kinds[kind](x - mean, numbers) + mean for name, x in usual.items()}
            try:
                errors = hostile.rounding_errors(session, wide_session, outputs, feeds, numbers)
            except tf.errors.OpError:  # Some pools and convolutions have no kernel for float64.
                return
            want, pooled = session.run([outputs, pools], feeds)
            if kind == "negative tails" and any(op.type in ("Erfc", "Sigmoid") for op in ops):
                errors = [each + 1e-7 for each in errors]  # Before a layer, GELU and swish have no tail.
            if any((np.abs(each) > 3e38).any() for each in pooled):
                continue  # A maximum that starts from the least float makes all that follows overflow.
            for mode, model in models.items():
                for name, *compared in zip(outputs, model.run(outputs, feeds), want, errors, strict=True):
                    try:
                        hostile.assert_as_accurate(*compared)
                    except AssertionError as error:
                        error.add_note(f"output {name}, mode {mode}, with {kind}")
                        raise


@pytest.mark.parametrize("first", dict.fromkeys(SMOOTH + EXACT))
@pytest.mark.parametrize("seed", seeds(5))
def test_a_random_graph_gives_tensorflows_answers(seed, first):
    graph, inputs, outputs, batches, mean = random_graph(first, seed)
    models = {mode: load_graph(graph, mode) for mode in ("rewritten", "machine")}
    with tf.compat.v1.Session(graph=graph, config=_SESSION) as session:
        for batch in batches:
            feeds = dict(zip(inputs, batch))
            try:
                want = session.run(outputs, feeds)
            except tf.errors.OpError as error:
                for model in models.values():
                    assert_fails(model, outputs, feeds, error)
                continue
            for model in models.values():
                for got, expected in zip(model.run(outputs, feeds), want, strict=True):
                    assert_same(got, expected)
        if mean is not None:
            with np.errstate(all="ignore"):
                usual = dict(zip(inputs, batches[0]))
                check_hostile_inputs(session, models, outputs, usual, mean, np.random.default_rng(seed))
