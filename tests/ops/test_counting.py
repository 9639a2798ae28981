import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from oracle import check
from sparse_inputs import check_refusal, dense, generators, pick, raw, sizes

KINDS = ["float32", "float64", "int8", "int32", "int64", "string"]


@given(generators)
def test_distinct_values_come_in_the_order_of_their_first_occurrence(rng):
    dtype = pick(rng, KINDS)
    x, y = (dense(rng, pick(rng, [0, 2, 12, 2000]), dtype, special=True) for _ in range(2))

    def build(x, y):
        return raw("Unique", x), raw("UniqueWithCounts", x, out_idx=tf.int64), raw("ListDiff", x, y)

    check(build, x, y)


def test_many_distinct_integers_are_told_apart():
    check(tf.unique_with_counts, np.random.default_rng(0).integers(-3000, 3000, 5000) << 40)


@given(generators)
def test_distinct_slices_are_found_on_any_axis(rng):
    shape = sizes(rng, rng.integers(1, 4))
    x = rng.choice(dense(rng, 2, pick(rng, [*KINDS, "bool"]), special=True), shape)
    axis = [rng.integers(-x.ndim, x.ndim)]
    check(lambda x: [raw(name, x, axis) for name in ("UniqueV2", "UniqueWithCountsV2")], x)


@given(generators)
def test_every_layout_is_counted_in_bins(rng):
    height, width = sizes(rng, 2, 1)
    values = rng.integers(0, 7, (height, width)).astype(pick(rng, [i32, i64]))
    weights = dense(
        rng, values.shape if rng.random() < 0.6 else 0, pick(rng, ["float32", "float64", "int32", "int64"])
    )
    indices = np.argwhere(values >= 0)
    splits = np.sort([0, values.size, *rng.integers(0, values.size + 1, 3)])
    binary = {"binary_output": bool(rng.integers(2))}
    limits = {"minlength": pick(rng, [-1, 0, 9]), "maxlength": pick(rng, [-1, -1, 0, 3, 9]), **binary}

    def build(values, size, indices, splits):
        flat, flat_weights = tf.reshape(values, [-1]), weights.ravel()
        layouts = [
            ("Dense", [values], weights),
            ("Dense", [flat], flat_weights),
            ("Sparse", [indices, flat, [height, width]], flat_weights),
            ("Sparse", [indices[:, :1], flat, [height]], flat_weights),
            ("Ragged", [splits, flat], flat_weights),
        ]
        return raw("Bincount", tf.cast(values, tf.int32), tf.cast(size, tf.int32), weights), [
            (raw(f"{name}Bincount", *x, size, w, **binary), raw(f"{name}CountSparseOutput", *x, w, **limits))
            for name, x, w in layouts
        ]

    check(build, values, values.dtype.type(rng.integers(9)), indices, splits)


@given(generators)
def test_histograms_put_values_on_an_edge_in_the_same_bin(rng):
    dtype = pick(rng, [f32, np.float64, i32, i64])
    scale = pick(rng, [1, 0.1, 1 / 3]) if dtype in (f32, np.float64) else 1
    low, count = rng.integers(-9, 9), rng.integers(1, 12)
    limits = dtype(np.array([low, low + count * rng.integers(1, 3)]) * scale)
    check(tf.histogram_fixed_width, dtype(np.arange(-12, 33) * scale), limits, i32(count))


@pytest.mark.parametrize(
    "case",
    [
        ("Unique", f32([[1]])),
        ("UniqueV2", f32([[1]]), i32([2])),
        ("ListDiff", f32([[1]]), f32([1])),
        ("Bincount", i32([-1]), i32(2), f32([])),
        ("Bincount", i32([1]), i32(-2), f32([])),
        ("DenseBincount", i32([1]), i32(2), f32([1, 2])),
        ("SparseBincount", i64([[2, 0]]), i32([1]), i64([2, 1]), i32(2), f32([])),
        ("RaggedBincount", i64([0, 2]), i32([1]), i32(2), f32([])),
        ("HistogramFixedWidth", f32([np.nan]), f32([0, 1]), i32(2)),
        ("HistogramFixedWidth", f32([1]), f32([1, 1]), i32(2)),
    ],
)
def test_bad_counts_are_refused(case):
    check_refusal(*case)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32])
def test_only_narrow_floats_have_two_zeros(dtype):
    def build(x):
        x = tf.cast(x, dtype)
        return tf.unique(x).idx, tf.raw_ops.UniqueV2(x=x, axis=[0]).idx

    check(build, np.float32([0, -0.0, 0, -0.0, np.nan, np.nan, 1]))
