"""Ragged tensors that come from a split take their rows from it, and their look-ups become bags."""

import pytest
import tf_keras
from oracle import check, compiled, floats, strings, tf

LISTS = strings([b"a b", b"", b"zebra a a c", b"b", b""])
TABLE = floats(9, 3)
SLOW = "argwhere", "bincount", "ragged_bincount", "ragged_coordinates", "ragged_fill_empty_rows", "unpack"


def ids_of(lists):
    return tf.strings.to_hash_bucket_fast(tf.strings.split(lists), 9)


def sparse_look_up(lists):
    words = tf.strings.split(lists).to_sparse()
    ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, 9))
    return tf.nn.safe_embedding_lookup_sparse(TABLE, ids)


def weighted_sum(lists):
    ids = ids_of(lists)
    rows = tf.gather(TABLE, ids.values) * tf.cast(ids.values - 4, tf.float32)[:, None]
    return tf.reduce_sum(ids.with_values(rows), 1)


BAGS = {
    "sparse": sparse_look_up,
    "ragged": lambda lists: tf.nn.safe_embedding_lookup_sparse(TABLE, ids_of(lists), combiner="sqrtn"),
    "sum": lambda lists: tf.reduce_sum(tf.gather(TABLE, ids_of(lists)), 1),
    "mean": lambda lists: tf.reduce_mean(tf.gather(TABLE, ids_of(lists)), 1),
    "weighted": weighted_sum,
    "counts": lambda lists: tf_keras.layers.CategoryEncoding(9, "count")(ids_of(lists)),
    "multi-hot": lambda lists: tf_keras.layers.CategoryEncoding(9, "multi_hot")(ids_of(lists)),
}


@pytest.mark.parametrize("build", BAGS.values(), ids=BAGS)
def test_a_look_up_of_pieces_is_a_bag(build):
    used = compiled(build, LISTS)
    assert used["joined_bags"] == 1
    assert not any(used[name] for name in (*SLOW, "unsorted_segment_reduce"))


@pytest.mark.parametrize("name", ["sparse", "sum", "mean", "counts"])
@pytest.mark.parametrize("rows", [0, 2])
def test_no_row_has_a_piece(name, rows):
    check(BAGS[name], strings([b""] * rows), shapes=[[None]], fails=...)


def test_an_id_outside_the_table_fails_the_sum():
    check(lambda lists: tf.reduce_sum(tf.gather(TABLE[:2], ids_of(lists)), 1), LISTS, fails=True)


def test_each_row_is_repeated_for_its_pieces():
    def build(lists):
        lengths = tf.strings.length(lists)[:, None] * [1, 2]
        return tf.repeat(lengths, tf.strings.split(lists).row_lengths(), 0)

    assert not compiled(build, LISTS)["argwhere"]


@pytest.mark.parametrize("keepdims", [False, True])
def test_a_sparse_matrix_is_summed_by_its_rows(keepdims):
    def build(lists):
        words = tf.compat.v1.string_split(lists)
        lengths = words.with_values(tf.cast(tf.strings.length(words.values), tf.float32))
        return tf.sparse.reduce_sum(lengths, -1, keepdims)

    assert not compiled(build, LISTS)["sparse_reduce"]
