"""Near misses of the rewrites' patterns, and sizes of one or none."""

import pytest
from oracle import check, floats, tf


def test_a_step_past_an_axis_of_one_is_empty():
    check(lambda x: tf.tanh(x)[:, 2:3], floats(2, 1, 3))


def test_a_gather_past_an_axis_of_one_fails():
    check(lambda x: tf.gather(tf.tanh(x), 2, axis=1), floats(2, 1, 3), fails=True)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4), (0, 3, 4), (0, 3, 0)])
def test_a_step_is_taken_through_a_reshape_of_unknown_sizes(shape):
    check(lambda x: tf.tanh(x[..., None, :])[:, 1], floats(*shape))


def test_an_empty_part_must_still_fit_the_others():
    check(lambda x, y: tf.concat([x, y], 0), floats(2, 0), floats(2, 1), fails=True)


def test_reverse_needs_a_flag_for_each_axis():
    check(lambda x, dims: tf.raw_ops.Reverse(tensor=x, dims=dims), floats(2, 3), [True], fails=True)


def test_sizes_that_each_layer_builds_on_stay_small():
    def build(x):
        for layer in range(60):
            x = tf.pad(x, [[0, -tf.shape(x)[0] % (layer % 3 + 2)]])
        return x

    check(build, floats(5), shapes=[[None]])
