"""Hypothesis strategies for dense tensors, with the values that kernels get wrong."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int32, np.int64]


def shapes(min_dims=0, max_dims=3, min_side=0):
    return hnp.array_shapes(min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=4)


@st.composite
def arrays(draw, dtype, shape, special=True):
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind == "O":
        return np.array(rng.choice(np.array([b"", b"a", b"b\0", b"\xff"], object), shape), object)
    if dtype.kind in "iu":
        values = np.asarray(rng.integers(-5 if dtype.kind == "i" else 0, 6, shape)).astype(dtype)
        odd = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        values = np.asarray(rng.integers(-24, 25, shape) / 8).astype(dtype)
        odd = np.array([np.nan, np.inf, -np.inf, 0], dtype)
    if special and draw(st.booleans()):
        values = np.where(rng.random(shape) < 0.25, rng.choice(odd, shape), values)
    return values


@st.composite
def tensors(draw, dtypes, shape=None, special=True):
    return draw(arrays(draw(st.sampled_from(dtypes)), draw(shapes() if shape is None else shape), special))


@st.composite
def broadcasting(draw, dtypes, count=2, special=True):
    dtype = draw(st.sampled_from(dtypes))
    found = draw(hnp.mutually_broadcastable_shapes(num_shapes=count, max_dims=3, min_side=0, max_side=3))
    return [draw(arrays(dtype, shape, special)) for shape in found.input_shapes]
