"""Convolutions do no work that padding alone causes."""

import numpy as np
import pytest
from oracle import as_model, compiled, floats, tf


def convolutions_of(build, x):
    """The window and the result's size of each convolution in the plan."""
    call = as_model(build, (tf.float32, [None, *x.shape[1:]]), mode="rewritten")
    call(x)
    [entry] = call.model.loaded.entries.values()
    [variant] = entry.variants.values()
    found = (apply for apply in variant.plan.block.walk() if apply.primitive.name == "conv")
    return [(apply.operands[1].shape[:2], apply.outputs[0].shape[1:3]) for apply in found]


@pytest.mark.parametrize(("rate", "window"), [(3, (3, 3)), (6, (1, 3)), (12, (1, 1))])
def test_an_atrous_convolution_computes_only_what_is_kept_with_only_the_taps_that_meet_the_image(
    rate, window
):
    def build(x):
        return tf.nn.atrous_conv2d(x, floats(3, 3, 4, 6), rate, "SAME") + floats(6)

    assert not compiled(build, x := floats(2, 5, 7, 4))["slice"]
    assert convolutions_of(build, x) == [(window, (5, 7))]


@pytest.mark.parametrize(
    ("size", "width", "stride", "kept"), [(1, 3, 1, 1), (2, 3, 2, 2), (2, 7, 1, 3), (3, 4, 3, 3)]
)
def test_a_window_that_is_wider_than_its_image(size, width, stride, kept):
    def build(x):
        return tf.nn.conv2d(x, floats(width, 3, 4, 6), stride, "SAME")

    compiled(build, x := floats(2, size, 9, 4))
    assert convolutions_of(build, x)[0][0] == (kept, 3)


def test_an_infinite_weight_that_meets_only_padding_stays():
    w = floats(3, 3, 4, 6)
    w[0, 1, 2, 3] = np.inf
    assert convolutions_of(lambda x: tf.nn.conv2d(x, w, 1, "SAME"), floats(2, 1, 9, 4))[0][0] == (3, 3)


@pytest.mark.parametrize(("start", "stop", "slices"), [(1, -1, 0), (0, 4, 1), (2, None, 1), (3, 3, 1)])
def test_a_crop_is_taken_from_the_padding_if_that_is_wide_enough(start, stop, slices):
    def build(x):
        return tf.nn.conv2d(x, floats(3, 3, 4, 6), 1, "SAME")[:, :, start:stop]

    assert compiled(build, floats(2, 5, 7, 4))["slice"] == slices
