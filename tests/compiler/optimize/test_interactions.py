"""Pairs of a ranker's fields are gathered, and their inner products come from one product of matrices."""

import itertools

import pytest
from oracle import check, compiled, floats, tf


def pairs_of(x):
    fields = tf.unstack(x[:, :, None], axis=1)
    return [tf.concat(side, 1) for side in zip(*itertools.combinations(fields, 2))]


@pytest.mark.parametrize("batch", [0, 3])
def test_inner_products_of_all_pairs_are_one_product(batch):
    used = compiled(lambda x: tf.reduce_sum(tf.multiply(*pairs_of(x)), 2), floats(batch, 9, 4))
    assert used["matmul"] == 1 and not used["reduce_sum"]


def test_pairs_are_gathered_for_other_uses():
    def build(x):
        return tf.tensordot(tf.multiply(*pairs_of(x)), floats(4, 2), 1)

    assert not compiled(build, floats(3, 9, 4))["matmul"]


def test_a_few_pairs_of_many_stay_sums():
    def build(x):
        return tf.reduce_sum(tf.gather(x, [0, 8, 3], axis=1) * tf.gather(x, [5, 1, 3], axis=1), 2)

    assert not compiled(build, floats(3, 9, 4))["matmul"]


def test_a_pair_past_the_end_still_fails():
    def build(x):
        return tf.reduce_sum(tf.gather(x, [0, 0, 1], axis=1) * tf.gather(x, [0, 2, 1], axis=1), 2)

    check(build, floats(3, 2, 4), shapes=[[None, 2, 4]], fails=True)
