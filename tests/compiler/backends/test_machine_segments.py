"""Segments and sets as machine code, against TensorFlow."""

import numpy as np
import pytest
from oracle import check, floats, tf


@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_max, tf.reduce_min])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_ragged_rows_are_reduced_in_machine_code(reduce, dtype):
    def build(values, rows):
        return reduce(tf.RaggedTensor.from_value_rowids(values, rows, 5, validate=False), 1)

    values = (floats(6, 11) * 9).astype(dtype)
    check(build, values, np.int64([0, 0, 2, 2, 2, 3]), shapes=[[None, 11], [None]], modes=["machine"])


@pytest.mark.parametrize("last", [1, 7, -1])
def test_machine_code_drops_large_values_and_refuses_negative_ones(last):
    def build(x):
        return tf.raw_ops.Bincount(arr=x, size=4, weights=np.int64([]))

    check(build, np.int32([3, 0, 3, last]), shapes=[[None]], modes=["machine"], fails=last < 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "ids", "fails"),
    [
        ([3, 0, 0, 2], [1, 1, 1, 4], False),
        ([], [], False),
        ([3, 0, 0, 4], [1, 1, 1, 4], True),
        ([3, 0, 0, 2], [1, 2, 1, 4], True),
        ([3, 0, 0, 2], [-1, 1, 1, 4], True),
        ([3, 0, 0, 2], [1, 1, 1, 6], True),
    ],
)
def test_sorted_segments_are_summed_and_averaged(dtype, rows, ids, fails):
    def build(data, rows, ids):
        selected = tf.gather(data, rows)
        return [
            *(each(selected, ids) for each in (tf.math.segment_sum, tf.math.segment_mean)),
            tf.sparse.segment_mean(data, rows, ids),
            tf.sparse.segment_sqrt_n(data, rows, ids, num_segments=6),
        ]

    inputs = floats(4, 11).astype(dtype), np.int32(rows), np.int64(ids)
    check(build, *inputs, shapes=[[None, 11], [None], [None]], modes=["machine"], fails=fails)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("rows", "width"), [(5, 9), (3, 0), (2, 700)])
def test_rows_are_combined_as_sets(dtype, rows, width):
    def build(a, b):
        sparse_a, sparse_b = map(tf.sparse.from_dense, (a, b))
        results = [
            tf.sets.intersection(a, b),
            tf.sets.union(a, sparse_b),
            tf.sets.difference(sparse_a, sparse_b),
            tf.sets.difference(a, b, aminusb=False),
        ]
        return [(x.indices, x.values, x.dense_shape) for x in results], tf.sets.size(sparse_a)

    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 2 + width // 2, (rows, n)).astype(dtype) for n in (width, 4))
    check(build, a, b, shapes=[[None, None]] * 2, modes=["machine"])
