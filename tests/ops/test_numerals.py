import numpy as np
import pytest
import tensorflow as tf
from oracle import check, load_graph, strings

import unflow

ops = tf.raw_ops
FORMS = [
    *b"+1 +-1 -0 007 1. .5 . - 1e 1e+ 1e5 1E-5 1e+5x 1..2".split(),
    *b"1f 1,5 1_0 0x10 -0x1.8p1 0x 0x.8 0x1p 0x1p99999".split(),
    *b"inf -INF infinity infi nan -nan nan( 1e40 1e-50 1e400 1e-400 1e99999999999999999999 1e-45".split(),
    *b"3.4028235677973366e38 16777217 16777217.0000000000001".split(),
    *b"0x1.000001000000000000001p0 9007199254740993".split(),
    *(b"%d" % (sign * 2**bits + step) for sign in (1, -1) for bits in (31, 32, 63, 64) for step in (-1, 0)),
    *[
        b"",
        b" ",
        b" 1 ",
        b"\v1\n",
        b"- 1",
        b"1 2",
        b"1\0",
        b"0" * 40 + b"1",
        b"1" * 5000,
        b"0." + b"1" * 5000,
    ],
]


def number_reader(dtype):
    with tf.Graph().as_default() as graph:
        numbers = tf.strings.to_number(tf.compat.v1.placeholder(tf.string, None, "x"), dtype)
    model = load_graph(graph)
    return lambda x: model.run([numbers.name], {"x:0": x})[0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint32", "uint64"])
def test_numbers_have_tensorflows_grammar(dtype):
    read = number_reader(dtype)
    for text in FORMS:
        try:
            want = tf.strings.to_number([text], dtype).numpy()
        except tf.errors.InvalidArgumentError:
            with pytest.raises(unflow.Error, match="could not convert"):
                read(strings([text]))
        else:
            assert read(strings([text])).tobytes() == want.tobytes(), text


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_decimals_are_rounded_correctly(dtype):
    random = np.random.default_rng(0)
    numbers = random.normal(size=2000) * 10.0 ** random.integers(-25, 25, 2000)
    singles = numbers.astype(np.float32)
    ties = singles.astype(np.float64) + np.spacing(singles) / 2
    patterns = b"%r", b"%f", b"%g", b"%.15e", b"%.17g", b"%.25g"
    texts = strings([[pattern % x for pattern in patterns] for x in [*numbers.tolist(), *ties.tolist()]])
    np.testing.assert_array_equal(
        number_reader(dtype)(texts), tf.strings.to_number(texts, dtype).numpy(), strict=True
    )


def padded(x, **attrs):
    return [
        ops.AsString(input=x, width=width, fill=fill, **attrs)
        for width in (-1, 12)
        for fill in ["", *" +-0#"]
    ]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint32", "uint64"])
def test_integers_are_written_as_tensorflow_writes_them(dtype):
    limits = np.iinfo(dtype)
    check(padded, np.array([[0, 9, 10], [100, limits.min, limits.max]], dtype), shapes=[[None, 3]])


@pytest.mark.parametrize("dtype", ["float16", tf.bfloat16.as_numpy_dtype, "float32", "float64", "complex64"])
def test_floats_are_written_as_tensorflow_writes_them(dtype):
    styles = {}, {"precision": 0}, {"scientific": True, "precision": 2}, {"shortest": True}
    x = np.array([0, -0.0, 0.5, 2.5, -1e-5, 12345.678, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    check(lambda x: [padded(x, **style) for style in styles], x, shapes=[[None]])


def test_bools_and_strings_are_written_too():
    check(lambda b, s: [padded(b), padded(s), padded(s, precision=1)], [True, False], strings([b"", b"abc"]))


@pytest.mark.parametrize("x", [np.int64(-5), np.zeros((0, 2), np.int32)])
def test_numbers_keep_their_shape_both_ways(x):
    check(lambda x: [tf.strings.as_string(x), tf.strings.to_number(tf.strings.as_string(x))], x)


@pytest.mark.parametrize("attrs", [{"precision": 1}, {"scientific": True}, {"fill": "x"}, {"fill": " +"}])
def test_formats_that_do_not_fit_are_refused(attrs):
    check(lambda x: ops.AsString(input=x, **attrs), np.int32([1]), fails=True)
