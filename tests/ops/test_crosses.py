import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, load_graph, strings

import unflow

ops = tf.raw_ops


def values(random, count, text):
    numbers = random.integers(-(2**63), 2**63, count) >> random.integers(0, 64, count)
    return numbers.astype("S").astype(object) if text else numbers


def sparse_column(random, batch, text):
    indices = np.argwhere(random.random((batch, 4)) < 0.6)
    return [indices, values(random, len(indices), text), np.int64([batch, 4])]


@pytest.mark.parametrize(("indices", "count"), [((7, 0), 7), ((7, 2), 1)])
def test_a_column_whose_parts_do_not_fit_is_refused(indices, count):
    def cross(indices, ids):
        return sparse_cross([indices], [ids], [np.int64([1, 7])], [])

    check(cross, np.zeros(indices, np.int64), np.zeros(count, np.int64), fails=True)


def sparse_cross(indices, values, shapes, dense, hashed=True, buckets=0, key=1):
    return ops.SparseCross(
        indices=indices,
        values=values,
        shapes=shapes,
        dense_inputs=dense,
        hashed_output=hashed,
        num_buckets=buckets,
        hash_key=key,
        out_type=tf.int64 if hashed else tf.string,
        internal_type=tf.string if all(x.dtype == tf.string for x in [*values, *dense]) else tf.int64,
    )


@given(
    st.integers(0, 2**32),
    st.integers(0, 4),
    st.lists(st.booleans(), min_size=3, max_size=3),
    st.sampled_from([0, 1, 1000]),
    st.integers(-(2**63), 2**63 - 1),
)
def test_sparse_crosses_agree(seed, batch, texts, buckets, key):
    random = np.random.default_rng(seed)
    first, second = (sparse_column(random, batch, text) for text in texts[:2])
    dense = values(random, batch * 2, texts[2]).reshape(batch, 2)

    def build(*x):
        columns = {"indices": x[0:6:3], "values": x[1:6:3], "shapes": x[2:6:3], "dense_inputs": x[6:]}
        # The strong hash of a dense integer crashes TensorFlow.
        hashable = columns if texts[2] else columns | {"dense_inputs": []}
        return [
            sparse_cross(*columns.values(), True, buckets, key),
            sparse_cross(*columns.values(), False),
            ops.SparseCrossV2(**columns, sep="--"),
            ops.SparseCrossHashed(**columns, num_buckets=buckets, strong_hash=False, salt=[key, 3]),
            ops.SparseCrossHashed(**hashable, num_buckets=buckets, strong_hash=True, salt=[key, 3]),
        ]

    check(build, *first, *second, dense)


@given(st.integers(0, 2**32), st.integers(0, 4), st.permutations("RSD"), st.booleans())
def test_ragged_crosses_agree(seed, batch, order, text):
    random = np.random.default_rng(seed)
    splits = np.append(0, random.integers(0, 4, batch).cumsum()).astype(np.int32 if text else np.int64)

    def build(flat, splits, indices, items, shape, dense):
        ragged = tf.RaggedTensor.from_row_splits(flat, splits, validate=False)
        columns = {"R": ragged, "S": tf.SparseTensor(indices, items, shape), "D": dense}
        inputs = [columns[kind] for kind in order]
        return tf.ragged.cross(inputs), tf.ragged.cross_hashed(inputs), tf.ragged.cross_hashed(inputs, 7, 5)

    dense = values(random, batch, text).reshape(batch, 1)
    check(build, values(random, splits[-1], text), splits, *sparse_column(random, batch, not text), dense)


def test_entries_after_one_out_of_order_are_left_out():
    indices = np.int64([[0, 0], [2, 0], [1, 0], [2, 1]])
    check(lambda i, v, s: sparse_cross([i], [v], [s], []), indices, np.arange(4), np.int64([3, 2]))


@pytest.mark.parametrize(
    "indices, count, shape", [([[0, 0]], 2, [2, 1]), ([[0, 0]], 1, [3, 1]), ([[0, 0, 0]], 1, [2, 1, 1])]
)
def test_columns_that_do_not_fit_are_refused(indices, count, shape):
    inputs = np.int64(indices), np.arange(count), np.int64(shape), strings([[b"a"], [b"b"]])
    check(lambda i, v, s, d: sparse_cross([i], [v], [s], [d]), *inputs, fails=True)


@pytest.mark.parametrize("hashed", [True, False])
def test_a_cross_too_large_for_memory_is_refused(hashed):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.int64, [None, None], "x")
        crossed = sparse_cross([], [], [], [x] * 8, hashed)[1]
    with pytest.raises(unflow.Error, match="more than"):
        load_graph(graph).run([crossed.name], {"x:0": np.zeros((1, 256), np.int64)})
