"""Fake and real quantisation, against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check
from tensorflow.python.framework import test_util

raw = tf.raw_ops
seeds = st.integers(0, 2**16)
ranges = st.sampled_from([(-6, 6), (0, 0), (0, 2.55), (-1.3, 0), (0.5, 3), (-0.1, 63.65), (-3, -1)])
storage = st.sampled_from([tf.quint8, tf.qint8, tf.quint16, tf.qint16])


def values(seed, shape=(2, 5, 3)):
    """Half of them are multiples of a quarter, which often fall between two steps."""
    x = np.random.default_rng(seed).normal(0, 2, shape)
    return np.where(x > 0, np.round(x * 4) / 4, x).astype(np.float32)


def plain(tensors):
    return [
        tf.bitcast(x, np.dtype(x.dtype.as_numpy_dtype)[0]) if x.dtype.is_quantized else x for x in tensors
    ]


@given(seeds, ranges, st.sampled_from([2, 8, 16]), st.booleans())
def test_fake_quantisation_rounds_to_the_same_steps(seed, ends, bits, narrow):
    def build(x, low, high):
        options = {"inputs": x, "num_bits": bits, "narrow_range": narrow}
        return (
            raw.FakeQuantWithMinMaxArgs(min=ends[0], max=ends[1] + 1, **options),
            raw.FakeQuantWithMinMaxVars(min=low, max=high, **options),
            raw.FakeQuantWithMinMaxVarsPerChannel(min=low * [1, 0, 2], max=high * [1, 0, 2], **options),
        )

    check(build, values(seed), *np.float32(ends))


@given(seeds, ranges, st.sampled_from([-1, 2]), st.lists(st.booleans(), min_size=4, max_size=4))
def test_quantize_and_dequantize_rounds_to_the_same_steps(seed, ends, axis, flags):
    def build(x, low, high):
        options = dict(zip(["signed_input", "range_given", "narrow_range"], flags))
        options |= {"input": x, "input_min": low, "input_max": high, "axis": axis, "num_bits": 6}
        mode = "HALF_UP" if flags[-1] else "HALF_TO_EVEN"
        # Only V3 still takes given ranges for each channel.
        versions = [] if flags[1] and axis > 0 else [raw.QuantizeAndDequantizeV2, raw.QuantizeAndDequantizeV4]
        return raw.QuantizeAndDequantizeV3(**options), [op(round_mode=mode, **options) for op in versions]

    check(build, values(seed), *(np.float32(end if axis < 0 else [end, 2 * end, 0]) for end in ends))


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
@given(seeds, ranges, storage, st.sampled_from([-1, 2]), st.booleans())
def test_quantizing_gives_the_same_integers(mode, seed, ends, dtype, axis, narrow):
    def build(x, low, high):
        options = {"mode": mode, "narrow_range": narrow, "axis": None if axis < 0 else axis}
        quantized = tf.quantization.quantize(x, low, high, dtype, **options)
        return plain(quantized), tf.quantization.dequantize(*quantized, **options)

    ends = (np.float32(end if axis < 0 else [end, 2 * end, 0]) for end in ends)
    check(build, values(seed), *ends, fails=... if mode == "MIN_FIRST" and axis > 0 else None)


@pytest.mark.parametrize("given", [True, False])
def test_the_first_quantize_and_dequantize_takes_its_range_from_attrs(given):
    def build(x):
        test_util.set_producer_version(x.graph, 21)
        return raw.QuantizeAndDequantize(input=x, range_given=given, input_min=-1, input_max=2)

    check(build, values(0))


def quantized(x):
    return raw.QuantizeV2(
        input=x, min_range=tf.reduce_min(x), max_range=tf.reduce_max(x), T=tf.quint8, mode="MIN_FIRST"
    )


def operands(names, *tensors):
    """Keyword arguments for the integers of each tensor, and then for the ends of each."""
    flat = [x[0] for x in tensors] + [end for x in tensors for end in x[1:]]
    return dict(zip(names.split(), flat, strict=True))


@given(seeds, st.sampled_from(["SAME", "VALID"]))
def test_a_network_of_eight_bit_ops_gives_the_same_integers(seed, padding):
    def build(x, w, bias):
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": padding}
        inputs = operands(
            "input filter min_input max_input min_filter max_filter", quantized(x), quantized(w)
        )
        wide = raw.QuantizedConv2D(**inputs, strides=[1, 1, 1, 1], padding=padding)
        inputs = operands("input input_min input_max", wide)
        low, high = raw.RequantizationRange(**inputs)
        y = raw.Requantize(**inputs, requested_output_min=low, requested_output_max=high, out_type=tf.quint8)
        inputs = operands("input bias min_input max_input min_bias max_bias", y, quantized(bias))
        biased = raw.QuantizedBiasAdd(**inputs, out_type=tf.qint32)
        y = raw.QuantizeDownAndShrinkRange(
            **operands("input input_min input_max", biased), out_type=tf.quint8
        )
        features, pooled = (
            operands("features min_features max_features", y),
            operands("input min_input max_input", y),
        )
        results = [wide, biased, raw.QuantizedRelu(**features), raw.QuantizedRelu6(**features)]
        results += [raw.QuantizedMaxPool(**pooled, **window), raw.QuantizedAvgPool(**pooled, **window)]
        results += [raw.QuantizedReshape(**operands("tensor input_min input_max", y), shape=[-1])]
        return [plain(result) for result in results]

    check(build, values(seed, (1, 5, 5, 2)), values(seed + 1, (2, 2, 2, 3)), values(seed + 2, (3,)))


@given(seeds)
def test_eight_bit_tensors_multiply_add_and_join(seed):
    def build(x, y):
        x, y = quantized(x), quantized(y)
        pair = operands("x y min_x max_x min_y max_y", x, y)
        product = raw.QuantizedMatMul(**operands("a b min_a max_a min_b max_b", x, y), transpose_b=True)
        parts, lows, highs = map(list, zip(x, y))
        joined = raw.QuantizedConcat(concat_dim=1, values=parts, input_mins=lows, input_maxes=highs)
        return [
            plain(result) for result in (product, raw.QuantizedMul(**pair), raw.QuantizedAdd(**pair), joined)
        ]

    check(build, values(seed, (3, 4)), values(seed + 1, (3, 4)))


@pytest.mark.parametrize("shapes", [((3, 4), ()), ((1, 1), (3, 4)), ((1,), (1,))])
def test_a_single_eight_bit_value_is_added_exactly(shapes):
    def build(x, y):
        x, y = (tf.bitcast(x, tf.quint8), -1.0, 1.0), (tf.bitcast(y, tf.quint8), -0.013, 97.3)
        return plain(raw.QuantizedAdd(**operands("x y min_x max_x min_y max_y", x, y)))

    check(build, *(np.full(shape, 201, np.uint8) for shape in shapes))


def test_a_layer_of_zeros_can_be_convolved():
    def build(x, w):
        x = tf.bitcast(x, tf.quint8), 0.0, 0.0
        inputs = operands("input filter min_input max_input min_filter max_filter", x, quantized(w))
        return plain(raw.QuantizedConv2D(**inputs, strides=[1, 1, 1, 1], padding="SAME"))

    check(build, np.zeros((1, 3, 3, 2), np.uint8), values(0, (2, 2, 2, 3)))


@pytest.mark.parametrize("mode", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
@given(seeds, st.integers(1, 20), st.integers(1, 20), st.integers(1, 4))
def test_eight_bit_images_resize_to_the_same_integers(mode, seed, height, width, channels):
    def build(x):
        inputs = operands("images min max", quantized(x))
        return plain(raw.QuantizedResizeBilinear(**inputs, size=[height, width], **mode))

    check(build, values(seed, (2, 5, 7, channels)))
