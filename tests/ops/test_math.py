import platform

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import as_model, check, strings, tf
from tensors import FLOATS, INTEGERS, arrays, broadcasting, shapes, tensors

raw = tf.raw_ops


def each(names, *inputs, **attrs):
    return [getattr(raw, name)(**dict(zip("xy", inputs)), **attrs) for name in names.split()]


@given(tensors(FLOATS))
def test_functions_of_one_float(x):
    names = "Neg Abs Sign Floor Ceil Round Sqrt Rsqrt Exp Expm1 Log Log1p Square Reciprocal Inv Sigmoid Tanh"
    check(lambda x: each(f"{names} IsNan IsInf IsFinite Erf Erfc", x), x)


@given(tensors(FLOATS[:2]))
def test_trigonometric_functions(x):
    check(lambda x: each("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", x), x)


@given(broadcasting(FLOATS))
def test_functions_of_two_floats(pair):
    names = "AddV2 Sub Mul RealDiv Div Maximum Minimum SquaredDifference DivNoNan MulNoNan Pow"
    check(lambda x, y: each(f"{names} Less LessEqual Greater GreaterEqual Equal NotEqual", x, y), *pair)


@given(broadcasting(FLOATS[:2], special=False))
def test_float_division_and_logarithms(pair):
    check(lambda x, y: each("FloorDiv FloorMod TruncateMod Xdivy Xlogy Xlog1py", x, y), *pair)


@given(broadcasting(INTEGERS))
def test_integer_arithmetic_wraps(pair):
    names = "AddV2 Sub Mul Maximum Minimum Less Equal BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
    check(lambda x, y: each(names, x, y) + each("Neg Abs Sign Square Invert PopulationCount", x), *pair)


@given(tensors(INTEGERS), st.sampled_from([1, 2, 7, -3]))
def test_integer_division_rounds_each_way(x, divisor):
    check(
        lambda x: each("FloorDiv FloorMod TruncateDiv TruncateMod Div", x, x.dtype.as_numpy_dtype(divisor)), x
    )


@pytest.mark.parametrize("name", ["FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod", "Div"])
def test_integer_division_by_zero_fails(name):
    check(lambda x, y: each(name, x, y), np.int32([4, 5]), np.int32([1, 0]), fails=True)


def test_the_least_integer_over_minus_one_does_not_end_the_process():
    check(lambda x, y: each("FloorDiv TruncateDiv", x, y), np.int32([-(2**31), 6]), np.int32([-1, -1]))


def test_large_integers_keep_every_bit():
    check(lambda x, y: [tf.reduce_sum(x), y**39], np.int64([2**53, 1, 2**60]), np.int64([3]))


def test_a_small_sigmoid_is_right_under_a_log():
    check(lambda x: tf.math.log(tf.sigmoid(x)), np.float32([-17, -40, 3]))


@given(
    tensors([*FLOATS, *INTEGERS, np.bool_, np.uint8], special=False),
    st.sampled_from([*FLOATS, np.int64, bool]),
)
def test_cast(x, dtype):
    check(lambda x: tf.cast(x, dtype), x)


@given(broadcasting([np.float32], special=False))
def test_complex_parts(pair):
    def build(x, y):
        z = tf.complex(x, y)
        return z * z, tf.math.real(z), tf.math.imag(z), tf.math.angle(z), tf.abs(z), tf.math.conj(z)

    check(build, *pair)


@given(st.data(), st.sampled_from([np.float32, np.int64, np.bool_, object]), shapes(1))
def test_select_picks_elements_or_rows(data, dtype, shape):
    x, y, mask = (data.draw(arrays(each, shape)) for each in (dtype, dtype, bool))
    rows = data.draw(arrays(bool, shape[:1]))

    def build(x, y, mask, rows):
        return [raw.Select(condition=c, x=x, y=y) for c in (mask, rows)] + [tf.where(mask, x, y)]

    check(build, x, y, mask, rows)


def test_shapes_that_do_not_broadcast_fail_or_compare_unequal():
    x, y = np.float32([1, 2]), np.float32([1, 2, 3])
    check(tf.add, x, y, fails=True)
    check(lambda x, y: tf.add_n([x, y]), x, y[:1], fails=True)
    check(lambda x, y: each("Equal NotEqual", x, y, incompatible_shape_error=False), x, y)


def test_strings_add_and_compare():
    check(
        lambda x, y: [x + y, tf.equal(x, y), tf.equal(x, "a")], strings([b"a", b"b\0"]), strings([b"a", b"b"])
    )


@given(tensors([np.float32, np.float64, np.int32]))
def test_bucketize(x):
    check(lambda x: raw.Bucketize(input=x, boundaries=[-2, -0.5, 0, 0, 1.125]), x)


@given(st.data(), tensors([np.float32, np.float64, np.int32, np.int64], special=False), st.booleans())
def test_reductions(data, x, keepdims):
    axes = data.draw(st.lists(st.integers(0, x.ndim - 1), unique=True)) if x.ndim else []
    functions = [tf.reduce_sum, tf.reduce_prod, tf.reduce_mean, tf.reduce_max, tf.reduce_min]

    def build(x):
        logical = [reduce(x > 0, axes, keepdims) for reduce in (tf.reduce_all, tf.reduce_any)]
        return [reduce(x, axes, keepdims) for reduce in functions] + logical

    check(build, x)


def test_the_largest_of_a_nan_is_nan():
    check(
        lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 1)],
        np.float32([[1, np.nan, 3], [np.inf, -np.inf, 0]]),
    )


@given(tensors([np.float32, np.int32], shapes(1, min_side=1), special=False), st.booleans(), st.booleans())
def test_positions_and_scans(x, exclusive, reverse):
    def build(x):
        scans = [scan(x, -1, exclusive, reverse) for scan in (tf.cumsum, tf.math.cumprod)]
        return [tf.argmax(x, 0), tf.argmin(x, -1, tf.int32), *scans]

    check(build, x)


def test_an_axis_that_arrives_at_run_time():
    check(lambda x, axis: tf.exp(tf.reduce_sum(x, axis)) + 1, np.float32([[1, 2], [3, 4]]), np.int32([1]))


@pytest.mark.parametrize("exponent", [0.5, [0.5], -0.5])
def test_a_power_of_a_half_is_not_a_root(exponent):
    check(lambda x, y: [x**y, 1 / x**y], np.float32([-np.inf, -0.0, -1, 4, np.inf]), np.float32(exponent))


def test_a_nan_from_an_overflow_prevails_in_an_extremum():
    def build(x):
        y = x * x - x * 1e30
        return tf.reduce_max(y, 1), tf.reduce_min(y, 1)

    check(build, np.float32([[1, 1e30, 2], [1, 2, 3]]))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_cumulative_logsumexp_goes_on_after_nan(axis):
    x = np.random.default_rng(0).choice(np.float32([np.nan, np.nan, -np.inf, np.inf, 0.5, -2, 3]), (19, 19))
    check(lambda x: [tf.math.cumulative_logsumexp(x, axis, each, each) for each in (False, True)], x)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="C++ leaves these casts to the processor")
@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_nan_and_numbers_out_of_range_are_cast_as_on_x86(dtype):
    check(lambda x: tf.cast(x, dtype), np.float32([np.nan, np.inf, -np.inf, 3e9, -1e19, 1e19, -1.5] * 5))


@pytest.mark.parametrize("odd", [0, complex(-np.inf, np.nan), 95 + 0j])
def test_many_complex_numbers_have_their_exponentials_and_angles(odd):
    parts = np.random.default_rng(0).normal(size=(2, 40_000)) * [[1], [30]]
    z = np.complex64(parts[0] + 1j * parts[1])
    z[7] = odd
    call = as_model(lambda z: [tf.exp(z), tf.math.angle(z)], (tf.complex64, [None]), mode="default")
    with np.errstate(all="ignore"):
        for got, want in zip(call(z), [np.exp(np.complex128(z)), np.angle(np.complex128(z))]):
            np.testing.assert_allclose(got, want.astype(got.dtype), rtol=1e-6)
