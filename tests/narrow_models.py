"""Models for the tests of narrow precisions, exported once, and requests with TensorFlow's answers."""

import functools

import numpy as np
from serving.models import exported

ROWS, WIDTH = 4096, 32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def _dense(tf, x, outputs, name):
    depth = x.shape[-1]
    return tf.matmul(x, tf.Variable(normal(depth, outputs, seed=len(name)) / depth**0.5), name=name)


@exported
def ranker(tf):
    """A table, two large layers and a tiny one. A second signature shares them."""
    ids = tf.placeholder(tf.int32, [None, 4])
    rows = tf.gather(tf.Variable(normal(ROWS, WIDTH)), ids, name="items")
    hidden = tf.nn.relu(_dense(tf, tf.reshape(rows, [-1, 4 * WIDTH]), 256, "first"))
    hidden = tf.nn.relu(_dense(tf, hidden, 128, "second"))
    scores = _dense(tf, hidden, 8, "head")
    return {
        "serving_default": ({"ids": ids}, {"scores": scores}),
        "embed": ({"ids": ids}, {"hidden": hidden}),
    }


def ranked(seed=0, rows=64):
    return {"ids": np.random.default_rng(seed).integers(ROWS, size=(rows, 4), dtype=np.int32)}


@exported
def delicate(tf):
    """Five layers. The third sees one huge feature that it ignores, beside which the others round to zero."""
    h = x = tf.placeholder(tf.float32, [None, 128])
    for name in ("a", "bb"):
        h = tf.tanh(_dense(tf, h, 128, name))
    w = normal(128, 128) / 11
    w[0] = 0
    h = tf.tanh(tf.matmul(tf.maximum(h, np.float32([1e4] + [-9] * 127)), tf.Variable(w), name="ccc"))
    for name in ("dddd", "eeeee"):
        h = tf.tanh(_dense(tf, h, 128, name))
    return {"serving_default": ({"x": x}, {"y": h})}


@exported
def matcher(tf):
    user, x = (tf.placeholder(tf.float32, [None, 128]) for _ in range(2))
    y = _dense(tf, tf.tanh(_dense(tf, user, 128, "tower")) * x, 128, "both")
    return {"serving_default": ({"user": user, "x": x}, {"y": y})}


@exported
def normalised(tf):
    x = tf.placeholder(tf.float32, [None, 128])
    mean, variance = tf.nn.moments(h := _dense(tf, x, 128, "layer"), [1], keepdims=True)
    return {"serving_default": ({"x": x}, {"y": (h - mean) * tf.rsqrt(variance + 1e-5)})}


def features(seed=0, rows=64):
    return {"x": normal(rows, 128, seed=seed)}


@exported
def awkward(tf):
    """A signature for each kind of model that calibration must treat with care."""
    x, flag = tf.placeholder(tf.float32, [None, 128]), tf.placeholder(tf.bool, [])
    ids, path = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.string, [])
    frozen = functools.partial(tf.matmul, x, normal(128, 256))
    counter, holed = tf.Variable(0.0), normal(ROWS, WIDTH, seed=1)
    holed[-1, 0] = np.inf
    trained = tf.Variable(normal(128, 256, seed=2))
    outputs = {
        "branches": tf.cond(
            flag, lambda: frozen(name="taken"), lambda: tf.matmul(x, normal(128, 256, seed=1))
        ),
        "counts": frozen() + counter.assign_add(1.0),
        "random": tf.nn.dropout(frozen(), rate=0.5),
        "labels": tf.argmax(frozen(), 1),
        "trained": tf.matmul(x, trained),
        "train": trained.assign_add(tf.ones([128, 256]) * tf.reduce_mean(x)),
    }
    signatures = {
        name: ({"x": x, "flag": flag} if name == "branches" else {"x": x}, {"y": y})
        for name, y in outputs.items()
    }
    return signatures | {
        "holed": ({"ids": ids}, {"y": tf.gather(tf.Variable(holed), ids)}),
        "offset": ({"ids": ids}, {"y": tf.gather(tf.Variable(normal(ROWS, WIDTH) + _OUTLIER), ids)[:, 1:]}),
        "file": ({"path": path}, {"y": tf.strings.to_number(tf.read_file(path))}),
    }


_OUTLIER = np.float32([1000] + [0] * (WIDTH - 1))


def tensorflows(path, inputs, signature="serving_default"):
    import tensorflow as tf

    results = _loaded(path).signatures[signature](**{key: tf.constant(x) for key, x in inputs.items()})
    [result] = results.values()
    return result.numpy()


@functools.cache
def _loaded(path):
    import tensorflow as tf

    return tf.saved_model.load(str(path))


def error(got, want):
    return np.sqrt(np.mean(np.square(np.float64(got) - want))) / np.std(np.float64(want))
