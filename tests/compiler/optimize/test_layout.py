"""Concats, transposes and reshapes are merged, or moved out of a product's way."""

import numpy as np
import pytest
from oracle import check, compiled, floats, load_graph, tf


@pytest.mark.parametrize("source", range(1, 3))
@pytest.mark.parametrize("target", range(3))
@pytest.mark.parametrize("batch", [0, 2])
def test_joined_splits_are_transposes(source, target, batch):
    def build(x):
        parts, rows = tf.split(x, 3, source), tf.unstack(x, axis=source)
        return tf.concat(parts, target), tf.stack(parts[1:], target), tf.stack(rows[:2], target)

    assert compiled(build, floats(batch, 6, 3))["concat"] == 0


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: [x[:, 2:4], x[:, :2]],
        lambda x: [x[:, :2], x[:, 3:5]],
        lambda x: [x[:, :2], x[:, 2:5]],
        lambda x: [x[:, 0:4:2], x[:, 4:8:2]],
        lambda x: [x[:, :2], (x + 1)[:, 2:4]],
        lambda x: [x[:, 4:6], x[:, 6:9]],
    ],
)
def test_other_slices_are_still_joined(pick):
    assert compiled(lambda x: tf.concat(pick(x), 1), floats(2, 7))["concat"] == 1


def test_a_row_past_the_end_still_fails():
    def build(x):
        return tf.stack([tf.gather(x, at, axis=1) for at in (1, 2)])

    check(build, floats(3, 2), shapes=[[None, None]], fails=True)


def test_one_value_joined_many_times_is_a_broadcast():
    def build(query, keys):
        tiled = tf.concat([query] * 5, 1)
        return tf.concat([tiled, keys, tiled - keys, tiled * keys], -1) @ floats(12, 4)

    assert compiled(build, floats(2, 1, 3), floats(2, 5, 3))["concat"] == 0


@pytest.mark.parametrize("perm", [(3, 1, 0, 2), (1, 3, 2, 0), (0, 3, 2, 1)])
def test_transposes_merge_across_an_axis_of_size_one(perm):
    def build(x):
        return tf.transpose(tf.transpose(x, [2, 0, 3, 1])[:, None, :, :, 0], perm)

    assert compiled(build, floats(3, 1, 3, 3))["transpose"] <= 1


def test_outer_products_are_made_in_the_order_that_is_wanted():
    def build(x):
        columns = tf.stack(tf.split(x, 3, 2))
        outer = tf.reshape(tf.matmul(columns, columns, transpose_b=True), [3, -1, 16])
        return tf.transpose(outer, [1, 0, 2]) @ floats(16, 2)

    assert steps_of(build, floats(2, 4, 3))[-3:] == ["matmul", "regroup", "affine"]


def steps_of(build, *inputs, shapes=None):
    """As `compiled`, but gives the primitives in order."""
    shapes = shapes or [[None, *x.shape[1:]] for x in inputs]
    check(build, *inputs, shapes=shapes)
    with tf.Graph().as_default() as graph:
        feeds = [tf.compat.v1.placeholder(x.dtype, shape) for x, shape in zip(inputs, shapes)]
        result = build(*feeds)
    model = load_graph(graph)
    model.run([result.name], {feed.name: x for feed, x in zip(feeds, inputs)})
    [variant] = model.loaded.variants()
    return [apply.primitive.name for apply in variant.plan.block.walk()]


@pytest.mark.parametrize("steps", [0, 5])
def test_a_projection_of_heads_meets_its_residual(steps):
    def build(x):
        heads = tf.tanh(tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 2, 3]))
        return tf.reshape(tf.reshape(heads, [-1, 6]) @ floats(6, 6), tf.shape(x)) + x

    assert steps_of(build, floats(2, steps, 6), shapes=[[None, None, 6]])[-2:] == ["affine", "add"]


def test_a_convolution_over_one_axis_meets_its_padding_and_its_activation():
    def build(x):
        return tf.tanh(tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 0], [0, 0]]), floats(3, 4, 4), 1, "VALID")) + x

    found = steps_of(build, floats(2, 5, 4), shapes=[[None, None, 4]])
    assert found == ["regroup", "conv", "tanh", "add", "regroup"]


@pytest.mark.parametrize(
    ("shape", "moves"), [((2, 3), True), ((1, 1), True), ((5, 1, 1), True), ((2, 1), False), ((3,), False)]
)
def test_a_split_into_heads_goes_after_the_steps_that_treat_heads_alike(shape, moves):
    def build(x):
        heads = tf.reshape(tf.tanh(x @ floats(4, 6)), [-1, 5, 2, 3])
        return heads / (tf.reduce_max(x, 2)[:, :, None, None] * floats(*shape))

    x = floats(2, 5, 4)
    x[0, 1], x[1, 2, 0] = 0, np.inf
    assert steps_of(build, x)[-1] == ("regroup" if moves else "divide")


@pytest.mark.parametrize(
    "mix",
    [
        lambda experts, gates: tf.reduce_sum(tf.stack(experts, 1) * gates[:, :, None], 1),
        lambda experts, gates: tf.reduce_sum(gates[:, None] * tf.stack(experts, 2), 2),
        lambda experts, gates: tf.stack(experts, 2) @ gates[:, :, None],
    ],
)
def test_experts_are_mixed_without_being_stacked(mix):
    def build(x):
        experts = [tf.tanh(x @ floats(5, 64, seed=seed)) for seed in range(3)]
        return mix(experts, tf.nn.softmax(x @ floats(5, 3)))

    assert compiled(build, floats(4, 5), shapes=[[None, 5]])["concat"] == 0


def test_equal_weights_are_applied_once():
    w = floats(40, 50)
    assert compiled(lambda x: tf.tanh(x @ w) * tf.tanh(x @ w.copy()), floats(3, 40))["tanh"] == 1


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, 1:2],
        np.s_[..., None],
        np.s_[:, -1],
        np.s_[:, None, 2:, 1],
        np.s_[..., 3:1],
        np.s_[:, -9:9, :-1],
    ],
    ids=str,
)
def test_the_gradient_of_a_slice_is_a_pad(index):
    used = compiled(lambda x: tf.gradients(tf.sin(x[index]), x), floats(2, 4, 3))
    assert not used["slice_into_zeros"]


@pytest.mark.parametrize("index", [np.s_[1:], np.s_[:, ::2], np.s_[:, ::-1]], ids=str)
def test_the_gradients_of_other_slices_stay(index):
    assert compiled(lambda x: tf.gradients(tf.sin(x[index]), x), floats(2, 4, 3))["slice_into_zeros"]
