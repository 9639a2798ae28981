"""Kernels in int8 and bfloat16, held to the NumPy rules. Like `test_processors`, it needs no TensorFlow."""

import functools
from pathlib import Path

import numpy as np
import pytest

from unflow import prims as p
from unflow.compiler import pipeline
from unflow.compiler.backends.llvm.tiled.backend import has_instructions
from unflow.compiler.backends.precision import PRECISIONS, Narrowing, with_rounded_operands
from unflow.compiler.plan import Options, Plan
from unflow.ir.resources import Store
from unflow.ir.values import Type
from unflow.prims import fused

# On normal numbers, whose range is about 6 deviations, rounding to 254 steps errs by 6 / 254 / sqrt(12), or
# 0.7%. Weights of 7 bits add twice that. bfloat16 errs by 2^-8 / sqrt(12) at most, in each operand.
ERRORS = {"int8": 0.025, "bfloat16": 0.004}
MASKED = (fused.ScoreStep(p.add, (None, 0)),)


@pytest.fixture(params=PRECISIONS)
def precision(request):
    if not has_instructions(request.param):
        pytest.skip(f"this processor has no products of {request.param}")
    return request.param


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def plan_for(build, precision, *inputs, known=slice(1, None), layers=None, threads=3):
    def record(block):
        shapes = (np.full(x.ndim, None) for x in inputs)
        types = []
        for x, shape in zip(inputs, shapes):
            shape[known] = x.shape[known]
            types.append(Type(x.dtype, tuple(shape)))
        return [build(*map(block.add_param, types))]

    block = pipeline.stage(Store(Path()), record, rewrite=False).block
    plan = Plan(block, Options(threads=threads, strict=True, narrowing=Narrowing(precision, layers)))
    plan.prepare()
    return plan


def error(got, want):
    return np.linalg.norm(got - np.float64(want)) / np.linalg.norm(np.float64(want))


def check(build, precision, *inputs, tolerance=1, **options):
    """The answer is near the exact one, is rounded, and is the same for a row alone."""
    plan = plan_for(build, precision, *inputs, **options)
    [got], want = plan.run(*inputs), build(*inputs)
    assert plan.narrow_layers and got.shape == want.shape
    for row, wanted in zip(got, want):
        assert 1e-5 < error(row, wanted) < ERRORS[precision] * tolerance
    np.testing.assert_array_equal(plan.run(*(x[-1:] for x in inputs))[0], got[-1:])
    return plan


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 16, 64), (37, 71, 45), (150, 2100, 1100)])
def test_dense_layers_have_a_scale_for_each_row_and_column(precision, rows, depth, columns):
    sizes = np.float32(10) ** (np.arange(columns, dtype=np.float32) % 9 - 4)
    w, x = (
        floats(depth, columns) * sizes,
        floats(rows, depth) * np.geomspace(1e-20, 1e10, rows, dtype="f")[:, None],
    )
    check(lambda x: p.affine(x, w, np.zeros(columns, "f")) / sizes, precision, x)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_operands_do_not_saturate(precision, sign):
    x, w = np.full((3, 4096), 3 * sign, np.float32), np.tile(np.float32([0.5, -0.5]), (4096, 16))
    [got] = plan_for(p.matmul, precision, x, w).run(x, w)
    np.testing.assert_allclose(got, x @ w, 1e-5)
    [got] = plan_for(lambda x: p.matmul(x, w), precision, x).run(x)
    np.testing.assert_allclose(got, x @ w, 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("depth", [35, 93])
def test_what_is_not_finite_gives_what_the_exact_layer_gives(precision, depth, value):
    x, w = floats(4, depth), floats(depth, 32)
    plan = plan_for(lambda x: p.matmul(x, w), precision, x)
    for column in (2, depth - 1):
        given = x.copy()
        given[1, column] = value
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(plan.run(given)[0][1], (given @ w)[1])


def test_zeros_and_no_rows(precision):
    w, bias = floats(20, 32) * (np.arange(32) > 0), floats(32)
    plan = plan_for(lambda x: p.affine(x, w, bias), precision, x := np.zeros((2, 20), np.float32))
    np.testing.assert_allclose(plan.run(x)[0], [bias, bias], 1e-6)
    assert plan.run(x[:0])[0].shape == (0, 32)


@pytest.mark.parametrize("known", [slice(1, None), slice(0)], ids=["known", "open"])
def test_products_of_two_inputs(precision, known):
    check(p.matmul, precision, floats(3, 21, 37), floats(3, 37, 50), known=known)


@pytest.mark.parametrize(
    ("shape", "filter_shape", "stride", "dilation", "pad"),
    [
        ((2, 15, 14, 3), (3, 3, 3, 20), 2, 1, 1),
        ((2, 9, 50, 70), (3, 3, 70, 33), 1, 1, 1),
        ((2, 9, 8, 24), (1, 1, 24, 40), 2, 1, 0),
        ((2, 90, 16), (5, 8, 64), 1, 3, 4),
        ((2, 5, 6, 7, 6), (2, 2, 2, 6, 16), 1, 1, 0),
    ],
    ids=["stem", "wide", "pixels", "grouped", "volume"],
)
def test_convolutions(precision, shape, filter_shape, stride, dilation, pad):
    w, bias, rank = floats(*filter_shape), floats(filter_shape[-1]), len(shape) - 2
    window = {"strides": (stride,) * rank, "dilations": (dilation,) * rank, "pads": ((pad, pad),) * rank}
    x = floats(*shape) + 1
    x[0] *= 1000
    for known in (slice(1, None), slice(-1, None)):
        plan = check(lambda x: p.conv(x, w, bias, **window), precision, x, known=known)
    [layer] = plan.narrow_layers
    estimate = with_rounded_operands(layer, precision, [x, w, bias])
    assert 0.4 < error(estimate, want := p.conv(x, w, bias, **window)) / error(plan.run(x)[0], want) < 1.2


@pytest.mark.parametrize("known", [slice(1, None), slice(2, None)], ids=["known", "open"])
def test_attention(precision, known):
    def build(x, mask):
        mask = p.transpose(mask, (0, 3, 2, 1))
        return fused.attention(x * 0.3, -x, x * x, mask, scale=0.25, before=MASKED, after=())

    x, mask = floats(2, 43, 3, 26), np.where(floats(2, 43, 1, 1) > 1, -np.inf, 0).astype("f")
    check(build, precision, x, mask, known=known)


def test_many_small_attention_weights_keep_their_share(precision):
    """One key has 600 times the weight of each of 600 others, which all lie below half a step."""
    query, key, value = (np.zeros((1, 601, 1, 32), np.float32) for _ in range(3))
    query[..., 0], key[0, 0, 0, 0], value[0, 0] = 1, np.log(600), 1

    def build(*operands):
        return fused.attention(*operands, scale=1.0, before=(), after=())

    [got] = plan_for(build, precision, query, key, value).run(query, key, value)
    np.testing.assert_allclose(got, 0.5, atol=0.05)


def test_only_permitted_layers_are_narrow(precision):
    x, w = floats(5, 64), floats(64, 64)
    plan = plan_for(lambda x: p.matmul(x, w), precision, x, layers=frozenset())
    assert not plan.narrow_layers and error(plan.run(x)[0], x @ w) < 1e-6


def test_the_bits_do_not_depend_on_the_threads(precision):
    x, w = floats(300, 200), floats(200, 700)
    plans = [plan_for(lambda x: p.matmul(x, w), precision, x, threads=threads) for threads in (1, 4)]
    np.testing.assert_array_equal(*(plan.run(x)[0] for plan in plans))


@pytest.mark.parametrize(
    "activation",
    [p.sigmoid, fused.swish, *(functools.partial(fused.gelu, approximate=how) for how in ("none", "tanh"))],
    ids=["sigmoid", "swish", "gelu", "gelu_by_tanh"],
)
def test_activations_after_a_narrow_layer_keep_four_digits(precision, activation):
    """The input is zero, so the layer gives exactly its bias."""
    x, w, bias = np.zeros((2, 16), "f"), floats(16, 512), np.linspace(-12, 12, 512, dtype="f")
    bias[:2] = -200, 200
    plan = plan_for(lambda x: activation(p.affine(x, w, bias)), precision, x)
    assert plan.narrow_layers
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(plan.run(x)[0][0], activation(bias), 2e-4, 1e-4)
