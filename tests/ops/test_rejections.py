"""Arguments that have an obvious meaning, and that TensorFlow's kernels reject all the same."""

import numpy as np
import pytest
from oracle import check, floats, tf

raw = tf.raw_ops
CASES = {
    "padding as wide as the pool": (
        lambda x: tf.nn.max_pool2d(x, 2, 1, [[0, 0], [2, 0], [0, 0], [0, 0]]),
        floats(1, 3, 3, 1),
    ),
    "unequal depthwise strides": (
        lambda x: tf.nn.depthwise_conv2d(x, floats(2, 2, 2, 2), [1, 1, 2, 1], "SAME"),
        floats(1, 3, 3, 2),
    ),
    "a vector as a scan's axis": (lambda axis: raw.Cumsum(x=floats(2, 3), axis=axis), np.int32([0])),
    "a vector as a split's axis": (lambda axis: tf.split(floats(4), 2, axis), np.int32([0])),
    "a vector as the depth": (lambda depth: tf.one_hot([1], depth), np.int32([3])),
    "rows of empty params": (lambda x: tf.gather_nd(x, [[0], [1]]), floats(2, 0)),
}


@pytest.mark.parametrize("name", CASES)
def test_what_tensorflow_rejects_is_rejected(name):
    check(*CASES[name], fails=True)


def test_a_pool_over_channels_is_for_images_alone():
    window = [1, 1, 1, 1, 2]
    check(
        lambda x: raw.MaxPool3D(input=x, ksize=window, strides=window, padding="VALID"),
        floats(1, 2, 2, 2, 2),
        fails=True,
    )
