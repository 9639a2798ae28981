"""Seeded inputs for op_cases.py. A function here returns a maker, so only cases that run pay for theirs."""

import functools

import numpy as np
from reference import tf


def maker(function):
    """Gives `function` a generator that its arguments seed."""

    def later(*arguments, seed=0, **keywords):
        return lambda: function(np.random.default_rng(seed), *arguments, **keywords)

    return functools.wraps(function)(later)


@maker
def floats(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@maker
def unit(rng, *shape):
    return rng.uniform(0.01, 0.99, shape).astype(np.float32)


@maker
def ints(rng, limit, *shape, dtype=np.int64, ordered=False):
    values = rng.integers(0, limit, shape, dtype)
    return np.sort(values) if ordered else values


@maker
def bools(rng, *shape):
    return rng.random(shape) < 0.3


@maker
def definite(rng, count, size):
    x = rng.standard_normal((count, size, size), np.float32)
    return x @ x.mT / size + np.eye(size, dtype=np.float32)


@maker
def boxes(rng, *shape):
    corners = rng.uniform(0, 0.8, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(0.02, 0.2, (*shape, 2))], -1).astype(np.float32)


@maker
def splits(rng, rows, total):
    return np.concatenate([[0], np.sort(rng.integers(0, total, rows - 1)), [total]])


@maker
def coordinates(rng, count, *shape, ordered=True):
    flat = rng.choice(np.prod(shape), count, replace=False)
    return np.stack(np.unravel_index(np.sort(flat) if ordered else flat, shape), 1)


@functools.cache
def vocabulary(alphabet="abcdefghijklmnopqrstuvwxyzeeeaaoiAB019"):
    rng = np.random.default_rng(0)
    letters = np.array(list(alphabet))
    return sorted({"".join(rng.choice(letters, rng.integers(2, 11))) for _ in range(20_000)})


def strings(texts):
    return np.array([text.encode() for text in texts], object)


@maker
def words(rng, *shape):
    return rng.choice(strings(vocabulary()), shape)


@maker
def sentences(rng, count, foreign=False):
    known = vocabulary("abcdeÄéßжЯλ中文字😀") if foreign else vocabulary()
    extras = ["<br />", "it's", "2024-05-17", "ann@example.org", "well,", "end.", "(so)", "", "\t"]
    return strings(map(" ".join, rng.choice(np.array(known + extras * 400, object), (count, 20))))


@maker
def numerals(rng, count, form):
    return strings(form.format(*row) for row in rng.normal(0, 1e4, (count, 4)))


@maker
def examples(rng, count):
    def example():
        message = tf.train.Example()
        features = message.features.feature
        features["dense"].float_list.value.extend(rng.random(16))
        features["ids"].int64_list.value.extend(rng.integers(0, 10**6, rng.integers(10)))
        features["word"].bytes_list.value.append(b"w%d" % rng.integers(1000))
        return message.SerializeToString()

    return np.array([example() for _ in range(count)], object)


@maker
def sequence_examples(rng, count):
    def example():
        message = tf.train.SequenceExample()
        for _ in range(rng.integers(1, 30)):
            message.feature_lists.feature_list["steps"].feature.add().float_list.value.extend(rng.random(4))
        return message.SerializeToString()

    return np.array([example() for _ in range(count)], object)


@maker
def photo(rng, height, width):
    """Smooth, with a little grain, so that it compresses as a photograph does."""
    waves = np.sin(np.arange(height)[:, None, None] / rng.uniform(9, 60, 3))
    waves = waves * np.cos(np.arange(width)[:, None] / rng.uniform(9, 60, 3))
    return (128 + 100 * waves + rng.normal(0, 4, waves.shape)).astype(np.uint8)


def encoded(encode, make):
    """What TensorFlow's `encode` makes of another input."""

    def run():
        with tf.Graph().as_default(), tf.Session() as session:
            return np.array(session.run(encode(make())), object)

    return run
