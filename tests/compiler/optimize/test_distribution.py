"""A dense layer is distributed over the parts of its input that are repeated, one-hot or counted."""

import numpy as np
import pytest
from oracle import check, compiled, floats, tf


def beside(user, items):
    return tf.concat([tf.tile(user[:, None], [1, tf.shape(items)[1], 1]), items], 2)


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("odd", [1e7, np.inf, np.nan])
def test_a_part_that_is_the_same_for_all_positions_is_multiplied_once(steps, odd):
    def build(user, items):
        return tf.nn.relu((beside(user, items) @ floats(19, 5) + floats(5)) * floats(5, seed=1))

    user = floats(2, 16)
    user[0, 3] = odd
    used = compiled(build, user, floats(2, steps, 3), shapes=[[None, 16], [None, None, 3]])
    assert used == {"regroup": 1, "affine": 2, "add": 1, "relu": 1}


def test_a_row_that_the_whole_batch_shares_is_multiplied_once():
    def build(user, items):
        return tf.tile(user, [tf.shape(items)[0], 1]) @ floats(16, 5) + floats(5)

    used = compiled(build, floats(1, 16), floats(3, 2), shapes=[[1, 16], [None, 2]])
    assert (used["affine"], used["broadcast"]) == (1, 1)


@pytest.mark.parametrize(("neighbours", "layers"), [(2, 1), (4, 2)])
def test_nodes_are_multiplied_before_many_edges_gather_them(neighbours, layers):
    def build(nodes, ids, edges):
        ends = tf.gather(nodes, tf.broadcast_to(ids, [tf.shape(nodes)[0], neighbours]))
        return tf.concat([ends, tf.tile(nodes[:, None, :2], [1, neighbours, 1]) * edges], 2) @ floats(18, 5)

    nodes, ids = floats(6, 16), np.int32([4, 0, 4, 2][:neighbours])
    nodes[1, 9] = np.nan  # No edge takes it.
    shapes = [[None, 16], [neighbours], [neighbours, 2]]
    assert compiled(build, nodes, ids, floats(neighbours, 2), shapes=shapes)["affine"] == layers
    check(build, nodes, ids + 2, floats(neighbours, 2), shapes=shapes, fails=True)


def test_parts_of_unproven_length_must_still_agree():
    def build(user, items):
        return tf.concat([tf.tile(user[:, None], [1, 4, 1]), items], 2) @ floats(19, 5)

    check(build, floats(2, 16), floats(2, 1, 3), shapes=[[None, 16], [None, None, 3]], fails=True)


def test_a_difference_of_two_parts_stays_exact():
    def build(user, items):
        return beside(user, items) @ np.float32(np.vstack([np.eye(16, 3), -np.eye(3)])) + 0.25

    user, items = (np.float32(1e7) + np.rint(floats(*shape) * 4) for shape in ((2, 16), (2, 4, 3)))
    assert compiled(build, user, items)["affine"] == 1


@pytest.mark.parametrize("weight", [0.3, np.inf])
def test_a_one_hot_part_is_a_look_up_if_the_weights_are_finite(weight):
    w = floats(23, 4)
    w[5, 1] = weight
    used = compiled(
        lambda x, ids: tf.concat([x, tf.one_hot(ids, 20)], 1) @ w, floats(4, 3), np.int32([2, 19, 20, -1])
    )
    assert used["gather"] == int(weight < np.inf)


def counts(ids, size, binary):
    """As Keras encodes categories, with its casts between layers."""
    ids = tf.cast(tf.cast(ids % size, tf.float32), tf.int32)
    return tf.raw_ops.DenseBincount(input=ids, size=size, weights=tf.zeros([0]), binary_output=binary)


@pytest.mark.parametrize("batch", [0, 3])
def test_counted_ids_pick_rows_of_the_weights(batch):
    def build(x, ids):
        parts = [counts(ids[:, :1], 40, True), counts(ids, 3, False), counts(ids, 30, False), x]
        return tf.concat([*parts, counts(ids, 20, True)], 1) @ floats(95, 4) + floats(4)

    ids = np.int64([[7, 7, 7], [-1, 0, 2**40], [39, 29, 3]])[:batch]
    used = compiled(build, floats(batch, 2), ids)
    assert (used["dense_bincount"], used["affine"], used["add"]) == (0, 1, 1)


@pytest.mark.parametrize(("size", "is_exact"), [(2**24 + 1, True), (2**24 + 2, False)])
def test_ids_skip_a_float_only_if_it_holds_them_all(size, is_exact):
    used = compiled(
        lambda ids: tf.cast(tf.cast(ids % size, tf.float32), tf.int64), np.int64([2**24 + 1, 2**24])
    )
    assert (used == {"floor_mod": 1}) == is_exact


def test_narrow_layers_on_one_input_become_one():
    def build(x, image):
        experts = [tf.nn.relu(x @ floats(12, 5, seed=seed) + floats(5, seed=seed)) for seed in range(3)]
        filters = [floats(3, 3, 2, count) for count in (1, 4)]
        maps = [tf.nn.conv2d(image, w, stride, "SAME") for w in filters for stride in (1, 2)]
        return experts, x @ floats(12, 1), x @ floats(12, 64), maps

    used = compiled(build, floats(4, 12), floats(2, 6, 7, 2), shapes=[[None, 12], [None, 6, 7, 2]])
    assert (used["affine"], used["conv"]) == (2, 2)


@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_an_image_is_multiplied_before_it_is_enlarged(method):
    def build(coarse, fine):
        joined = tf.concat([tf.image.resize(coarse, [6, 8], method), fine], 3)
        return tf.nn.conv2d(joined, floats(1, 1, 21, 7), 1, "SAME") + floats(7)

    coarse = floats(2, 3, 4, 16)
    coarse[1, 2, 0, 5] = np.nan
    used = compiled(build, coarse, floats(2, 6, 8, 5))
    assert (used["affine"], used["conv"], used["concat"]) == (2, 0, 0)
