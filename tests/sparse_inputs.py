"""Random dense, sparse and ragged inputs for the tests of ops that work by index."""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st
from oracle import check
from tensorflow.python.framework import op_def_registry

generators = st.integers(0, 2**32).map(np.random.default_rng)
REALS = ["float32", "float64", "float16", "bfloat16", "int8", "int32", "int64", "uint8"]


def raw(name, /, *inputs, **attrs):
    """Call an op with its inputs in order."""
    names = [arg.name for arg in op_def_registry.get(name).input_arg]
    return getattr(tf.raw_ops, name)(**dict(zip(names, inputs, strict=True)), **attrs)


def check_refusal(name, *inputs, **attrs):
    """Ranks are hidden, so that the kernel objects, and not shape inference."""
    check(lambda *x: raw(name, *x, **attrs), *inputs, shapes=[None] * len(inputs), fails=True)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def sizes(rng, rank, least=0):
    return tuple(int(max(least, pick(rng, [0, 1, 2, 3, 3, 4, 5]))) for _ in range(rank))


def dense(rng, shape, dtype="float32", special=False):
    """Few distinct values, to give ties. With `special`, NaN, infinities and extreme integers too."""
    small = np.asarray(rng.integers(-4, 5, shape))
    if dtype == "string":
        return np.array([b"", b"a", b"a\0", b"b", b"\xff", b"ab", b"B", b"c" * 200, b"d"], object)[small, ...]
    dtype = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)
    if dtype.kind == "c":
        return np.asarray(small + 1j * rng.integers(-1, 2, shape), dtype)
    x = np.asarray(small if dtype.kind in "iub" else small / 2).astype(dtype)
    if special and dtype.kind != "b":
        extremes = (
            [np.iinfo(dtype).min, np.iinfo(dtype).max]
            if dtype.kind in "iu"
            else [np.nan, np.inf, -np.inf, -0.0]
        )
        x = np.where(rng.random(shape) < 0.15, rng.choice(np.array(extremes, dtype), shape), x)
    return x


def sparse(rng, shape, dtype="float32", shuffled=False):
    indices = np.argwhere(rng.random(shape) < pick(rng, [0.1, 0.5, 0.5, 1]))
    if shuffled:
        indices = rng.permutation(indices)
    return indices, dense(rng, len(indices), dtype), np.array(shape, np.int64)


def ragged(rng, rank, dtype="float32", inner=(), splits_dtype=np.int64, least=0):
    """The splits, and then the values."""
    [count], splits = sizes(rng, 1, least), []
    for _ in range(rank):
        splits.append(np.cumsum([0, *rng.integers(0, 4, count)]).astype(splits_dtype))
        count = splits[-1][-1]
    return *splits, dense(rng, (count, *inner), dtype)
