"""From the third level on, a loop starts from the types that it had when it was last recorded."""

import pytest
from oracle import check, floats, tf

pytestmark = pytest.mark.usefixtures("control_flow")


def test_maps_nest():
    def mapped(x):
        return tf.map_fn(mapped, x) + 1 if x.shape.rank else tf.sin(x)

    check(mapped, floats(2, 1, 2, 1, 2, 3), shapes=[[None] * 6])


def test_deep_loops_of_one_name_may_carry_other_types():
    def doubled(x, depth):
        def body(i, y):
            if depth == 0:
                return i + 1, tf.concat([y, y + 1], 0)
            whole = tf.function(doubled, autograph=False)(tf.cast(y[None], tf.int32), depth - 1)
            return i + 1, tf.function(doubled, autograph=False)(y, depth - 1) + tf.cast(
                tf.size(whole), y.dtype
            )

        unknown = tf.TensorShape([None] * x.shape.rank)
        return tf.while_loop(lambda i, y: i < 1 + (depth == 0), body, [0, x], [tf.TensorShape([]), unknown])[
            1
        ]

    check(lambda x: doubled(x, 3), floats(2) * 10, shapes=[[2]])
