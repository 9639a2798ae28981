"""Losses, patches, rarer pools and the gradient ops, against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check, load_graph
from tensorflow.python.framework import test_util

raw = tf.raw_ops
seeds = st.integers(0, 2**16)
floats = st.sampled_from([np.float32, np.float64, np.float16])
paddings = st.sampled_from(["SAME", "VALID"])
steps = st.tuples(st.just(1), st.integers(1, 3), st.integers(1, 3), st.just(1)).map(list)
images = st.tuples(st.integers(1, 2), st.integers(3, 8), st.integers(3, 8), st.integers(1, 3))


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@given(seeds, st.integers(0, 3), st.integers(1, 4), floats)
def test_losses_match(seed, batch, classes, dtype):
    def build(logits, labels, ids):
        return (
            raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=labels),
            raw.SoftmaxCrossEntropyWithLogits(features=labels, labels=logits),
            raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=ids),
            raw.L2Loss(t=logits),
        )

    labels = abs(normal(seed + 1, (1, classes), dtype))
    check(build, normal(seed, (batch, classes), dtype), labels, np.arange(batch) % classes)


@pytest.mark.parametrize("label", [-1, 1, 3])
def test_sparse_loss_ignores_masked_classes_and_refuses_unknown_ones(label):
    def build(logits, labels):
        return raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels)

    check(build, np.float32([[-np.inf, 1, 2]]), np.int32([label]), fails=label != 1)


@given(images, steps, steps, steps, paddings, st.sampled_from([np.float32, np.int32]))
def test_patches_and_dilation_take_the_same_windows(shape, window, strides, rates, padding, dtype):
    x, w = ((normal(0, each) * 9).astype(dtype) for each in (shape, (*window[1:3], shape[-1])))
    options = {"strides": strides, "rates": rates, "padding": padding}
    check(lambda x: raw.ExtractImagePatches(images=x, ksizes=window, **options), x, fails=...)
    check(lambda x, w: raw.Dilation2D(input=x, filter=w, **options), x, w, fails=...)


@given(steps, steps, paddings)
def test_volume_patches_match(window, strides, padding):
    def build(x):
        return raw.ExtractVolumePatches(
            input=x, ksizes=[1, 2, *window[1:]], strides=[1, 2, *strides[1:]], padding=padding
        )

    check(build, normal(0, (2, 4, 5, 6, 2)))


@given(images, steps, steps, paddings, st.booleans())
def test_ties_go_to_the_first_maximum(shape, window, strides, padding, with_batch):
    def build(x):
        options = {"ksize": window, "strides": strides, "padding": padding}
        y, argmax = raw.MaxPoolWithArgmax(input=x, include_batch_in_index=with_batch, **options)
        return (
            y,
            argmax,
            raw.MaxPoolGradWithArgmax(
                input=x, grad=y, argmax=argmax, include_batch_in_index=with_batch, **options
            ),
            raw.MaxPoolGrad(orig_input=x, orig_output=y, grad=y + 1, **options),
            raw.MaxPoolGradV2(orig_input=x, orig_output=y, grad=y + 1, **options),
            raw.AvgPoolGrad(orig_input_shape=tf.shape(x), grad=y, **options),
        )

    check(build, normal(0, shape).round())


@given(images, st.sampled_from([0, 2, 40]), st.sampled_from([0.5, 0.75, 1.3]))
def test_local_response_normalisation_matches(shape, radius, beta):
    check(lambda x: tf.nn.lrn(x, radius, 2, 0.3, beta), normal(0, shape))


@given(images, st.floats(1, 3), st.booleans(), st.booleans(), seeds, st.sampled_from([np.float32, np.int32]))
def test_seeded_fractional_pools_draw_the_same_edges(shape, ratio, even, overlapping, seed, dtype):
    options = {"pooling_ratio": [1, ratio, 1.44, 1], "pseudo_random": even, "overlapping": overlapping}
    options |= {"deterministic": True, "seed": seed, "seed2": 5}
    x = (normal(seed, shape) * 9).astype(dtype)
    check(lambda x: [op(value=x, **options) for op in (raw.FractionalMaxPool, raw.FractionalAvgPool)], x)


@pytest.mark.parametrize("deterministic", [True, False])
def test_unseeded_fractional_pools_change_between_calls_unless_deterministic(deterministic):
    with tf.Graph().as_default() as graph:
        x = tf.zeros([1, 300, 2, 1])
        edges = raw.FractionalMaxPool(value=x, pooling_ratio=[1, 1.5, 1, 1], deterministic=deterministic)[1]
    model = load_graph(graph)
    assert np.array_equal(model.run([edges.name], {}), model.run([edges.name], {})) == deterministic


@pytest.mark.parametrize("formats", [("NHWC", "NCHW"), ("HWNC", "WCHN"), ("NDHWC", "NCWDH")])
def test_axes_and_sizes_move_between_formats(formats):
    def build(x):
        options = dict(zip(["src_format", "dst_format"], formats))
        vectors = x[:rank], x[: rank - 2], tf.reshape(x, [rank, 2])
        return raw.DataFormatDimMap(x=x, **options), [
            raw.DataFormatVecPermute(x=y, **options) for y in vectors
        ]

    rank = len(formats[0])
    check(build, np.arange(-rank, rank, dtype=np.int32))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_elementwise_gradients_match(dtype):
    def build(a, b):
        by_input = raw.ReluGrad, raw.Relu6Grad, raw.LeakyReluGrad, raw.SoftplusGrad, raw.SoftsignGrad
        by_output = (
            raw.TanhGrad,
            raw.SigmoidGrad,
            raw.SqrtGrad,
            raw.RsqrtGrad,
            raw.ReciprocalGrad,
            raw.InvGrad,
        )
        return (
            [op(gradients=a, features=b) for op in by_input],
            [op(gradients=a, outputs=b) for op in (raw.EluGrad, raw.SeluGrad)],
            [op(y=b, dy=a) for op in by_output],
        )

    check(build, normal(0, 7, dtype), np.array([-9, -0.5, 0, 0.3, 6, 7, np.nan], dtype))


@given(images, steps, steps, paddings)
def test_filter_gradients_match(shape, window, strides, padding):
    def build(x, w):
        plain = tf.nn.conv2d(x, w, strides, padding)
        depthwise = tf.nn.depthwise_conv2d(x, w, [1, strides[1], strides[1], 1], padding)
        return [tf.gradients(y * y, w) for y in (plain, depthwise)]

    check(build, normal(0, shape), normal(1, (*window[1:3], shape[-1], 2)))


@pytest.mark.parametrize(("training", "data_format"), [(True, "NHWC"), (True, "NCHW"), (False, "NHWC")])
def test_batch_norm_and_bias_gradients_match(training, data_format):
    def build(x, dy, scale, mean, variance):
        inputs = {
            "y_backprop": dy,
            "x": x,
            "scale": scale,
            "reserve_space_1": mean,
            "reserve_space_2": variance,
        }
        inputs |= {"is_training": training, "data_format": data_format}
        return (
            [op(**inputs)[:3] for op in (raw.FusedBatchNormGrad, raw.FusedBatchNormGradV2)],
            raw.FusedBatchNormGradV3(reserve_space_3=mean, **inputs)[:3],
            raw.BiasAddGrad(out_backprop=dy, data_format=data_format),
        )

    check(build, *normal(0, (2, 2, 3, 4, 3)), *abs(normal(1, (3, 3))))


@pytest.mark.parametrize("scale", [True, False])
def test_the_gradient_of_the_first_batch_norm_matches(scale):
    def build(x, dy, mean, variance, gamma):
        test_util.set_producer_version(x.graph, 8)
        options = {"variance_epsilon": 0.01, "scale_after_normalization": scale}
        return raw.BatchNormWithGlobalNormalizationGrad(
            t=x, m=mean, v=variance, gamma=gamma, backprop=dy, **options
        )

    check(build, *normal(0, (2, 2, 3, 4, 3)), *abs(normal(1, (3, 3))))


def test_average_pooling_of_volumes_spreads_its_gradient():
    check(lambda x: tf.gradients(tf.nn.avg_pool3d(x, 2, 2, "SAME") ** 2, x), normal(0, (1, 3, 4, 5, 2)))


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_mirror_padding_folds_back(mode):
    check(
        lambda x, pads: raw.MirrorPadGrad(input=x, paddings=pads, mode=mode),
        normal(0, (6, 5)),
        [[1, 2], [2, 0]],
    )
