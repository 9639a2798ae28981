import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from oracle import assert_same, check, load_graph
from sparse_inputs import REALS, check_refusal, dense, generators, pick, raw, sizes

from unflow.ops.searching import top_k


@given(generators)
def test_top_k_prefers_the_first_of_equals(rng):
    width = pick(rng, [1, 6, 40, 700])
    x = dense(
        rng, (*sizes(rng, rng.integers(3)), width), pick(rng, [*REALS, "uint32", "uint64"]), special=True
    )
    x[x != x] = 0
    k = min(width, pick(rng, [0, 1, 2, 3, 4, 30, 300, 700]))
    check(
        lambda x, count: [
            tf.math.top_k(x, count),
            tf.math.top_k(x, count, sorted=False, index_type=tf.int64),
        ],
        x,
        i32(k),
    )


def test_top_k_of_distinct_values():
    x = f32(np.random.default_rng(0).normal(size=(40, 300)))
    check(lambda x: [tf.math.top_k(x, 20), tf.math.top_k(x, 21, sorted=False), tf.math.approx_max_k(x, 3)], x)


def test_the_first_top_k_takes_k_as_an_attr():
    x = f32([[1, 3, 2], [6, 5, 4]])
    with tf.Graph().as_default() as graph:
        definition = tf.compat.v1.GraphDef(versions={"producer": 6})  # Later versions refuse the op.
        node = definition.node.add(name="top", op="TopK", input=["x"])
        node.attr["k"].i, node.attr["T"].type = 2, tf.float32.as_datatype_enum
        definition.node.append(tf.constant(x, name="x").op.node_def)
    graph.as_graph_def = lambda: definition
    for got, want in zip(load_graph(graph).run(["top:0", "top:1"]), tf.math.top_k(x, 2)):
        assert_same(got, want.numpy())


def test_approximate_top_k_finds_the_smallest_on_any_axis():
    x = f32(np.random.default_rng(0).normal(size=(5, 3)))
    with tf.Graph().as_default() as graph:
        outputs = tf.math.approx_min_k(x, 2, reduction_dimension=0)
    values, indices = load_graph(graph).run([out.name for out in outputs])
    assert_same(values, np.sort(x, 0)[:2])
    assert_same(indices, i32(x.argsort(0)[:2]))


@given(generators)
def test_in_top_k_counts_ties_and_not_what_is_not_finite(rng):
    predictions = dense(rng, sizes(rng, 2), special=True)
    targets = rng.integers(-1, 5, len(predictions))
    check(
        lambda x, t, k: [raw("InTopKV2", x, t, k), raw("InTopK", x, t, k=2)],
        predictions,
        targets,
        rng.integers(4),
    )


@given(generators)
def test_nth_element_counts_from_either_end(rng):
    x = dense(rng, (*sizes(rng, rng.integers(3)), 6), pick(rng, REALS))
    check(lambda *x: [raw("NthElement", *x, reverse=r) for r in (False, True)], x, i32(rng.integers(6)))


@given(generators)
def test_bounds_agree_even_with_nan_and_disorder(rng):
    dtype, height = pick(rng, REALS), pick(rng, [0, 1, 3, 30])
    rows, values = (dense(rng, (height, pick(rng, [0, 1, 4, 9])), dtype, special=True) for _ in range(2))
    rows = np.sort(rows) if rng.random() < 0.7 else rows
    check(lambda *x: [raw("LowerBound", *x), raw("UpperBound", *x, out_type=tf.int64)], rows, values)


@given(generators)
def test_roll_adds_up_shifts_on_one_axis(rng):
    x = dense(rng, sizes(rng, rng.integers(1, 4)), pick(rng, ["float32", "string", "int64"]))
    axes = rng.integers(-x.ndim, x.ndim, pick(rng, [(), (1,), (3,)]))
    shifts = rng.integers(-9, 9, axes.shape)
    check(lambda x, shift: [tf.roll(x, shift, axes), tf.roll(x, shifts, axes)], x, shifts)


@given(generators)
def test_indices_are_inverted_and_unravelled(rng):
    dtype = pick(rng, [i32, i64])
    dims = dtype(sizes(rng, rng.integers(1, 4), 1))
    indices = dtype(rng.integers(0, dims.prod(), pick(rng, [(), (4,)])))
    permutation = dtype(rng.permutation(rng.integers(6)))
    check(
        lambda x, *rest: [tf.math.invert_permutation(x), tf.unravel_index(*rest)], permutation, indices, dims
    )


@pytest.mark.parametrize(
    "case",
    [
        ("TopKV2", f32([1, 2]), i32(3)),
        ("TopKV2", f32([1, 2]), i32(-1)),
        ("NthElement", f32([1, 2]), i32(2)),
        ("InTopKV2", f32([[1, 2]]), i32([0, 1]), i32(1)),
        ("UpperBound", f32([[1, 2]]), f32([[1], [2]])),
        ("InvertPermutation", i32([0, 0])),
        ("InvertPermutation", i32([-1, 0])),
        ("UnravelIndex", i32([6]), i32([2, 3])),
        ("UnravelIndex", i32([0]), i32([2, 0])),
        ("Roll", f32([1, 2]), i32(1), i32(1)),
        ("Roll", f32([1, 2]), i32([1, 1]), i32([0])),
    ],
)
def test_bad_searches_are_refused(case):
    check_refusal(*case)


def test_in_top_k_on_many_classes():
    scores = np.random.default_rng(0).integers(0, 900, (40, 1000)).astype(np.float32)
    targets = np.argsort(-scores)[np.arange(40), np.arange(40) % 9]
    scores[3, 999], targets[5] = np.nan, 1000
    check(lambda scores, targets: tf.math.in_top_k(targets, scores, 5), scores, targets)


@pytest.mark.parametrize("shifts", [[2**33 + 2**31 + 1, 0], [2**31 - 1, 2**31 - 1], [3, 2**31 - 1]])
def test_roll_keeps_32_bits_of_its_shifts(shifts):
    check(lambda x, shifts: tf.roll(x, shifts, [0, 0]), np.arange(7), np.int64(shifts))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("width", "k"), [(6, 1), (6, 3), (6, 6), (700, 1), (700, 3), (700, 699)])
def test_nan_ranks_below_every_number(dtype, width, k):
    """TensorFlow's answer depends on where the NaN is, so it is given the lowest number in its place."""
    scores = np.stack([np.random.default_rng(row).permutation(width) for row in range(3)]).astype(dtype)
    scores[0, 0], scores[1, 2], scores[1, 4], scores[2, 1] = np.nan, -np.nan, -np.inf, np.inf
    ranks = np.nan_to_num(scores.astype(np.float32), nan=-2, neginf=-1, posinf=width)
    want = tf.math.top_k(ranks, k).indices.numpy()
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(dtype, [None, width])
        nth = tf.raw_ops.NthElement(input=x, n=k - 1, reverse=True)
        fetches = [*tf.math.top_k(x, k), tf.math.top_k(x, k, sorted=False).indices, nth]
        fetches.append(tf.math.approx_min_k(-tf.cast(x, tf.float32), k).indices)
    for mode in ("eager", "machine"):
        got = load_graph(graph, mode).run([each.name for each in fetches], {x.name: scores})
        values, indices, unsorted, last, least = got
        assert_same(indices, want)
        assert_same(least, want)
        assert_same(np.sort(unsorted), np.sort(want))
        assert_same(values, np.take_along_axis(scores, want, 1))
        assert_same(last, values[:, -1])


@pytest.mark.parametrize("k", [1, 33, 1000])
@pytest.mark.parametrize("dtype", [f32, np.float16, np.float64])
def test_top_k_of_long_rows(k, dtype):
    rng, width = np.random.default_rng(k), 6011
    special = rng.choice([0.0, -0.0, -1, -np.inf, np.inf], width, p=[0.4, 0.4, 0.1, 0.099, 0.001])
    rows = [rng.standard_normal(width), np.arange(width), -np.arange(width), np.zeros(width), special]
    check(lambda x: tf.math.top_k(x, k), np.array([*rows, np.full(width, -np.inf)], dtype))


def test_nan_ranks_last_in_long_rows():
    x = np.full((2, 20000), np.nan, f32)
    x[0, [7, 19000]], x[1, 300:] = [-np.inf, -0.0], -np.arange(19700)
    values, indices = top_k(x, np.array(4), dtype=np.dtype(i32))
    assert indices.tolist() == [[19000, 7, 0, 1], [300, 301, 302, 303]]
    assert_same(values, np.take_along_axis(x, indices, 1))
    assert np.signbit(values[0, 0])


@pytest.mark.parametrize("dtype", [np.float64, i32, np.uint64])
def test_top_k_of_long_rows_with_few_ties(dtype):
    x = np.random.default_rng(0).integers(0, 3000, (7, 5003)).astype(dtype)
    x[2, -1] = 3000
    check(lambda x: [tf.math.top_k(x, k) for k in (2, 50)], x, modes=["eager"])


@pytest.mark.parametrize(("width", "k"), [(2, 2), (22, 11), (32, 2), (32, 32)])
def test_top_k_of_many_short_rows(width, k):
    x = f32(np.random.default_rng(0).integers(-4, 5, (3, 40_000 // width, width)))
    x[x == 4], x[x == -4] = np.inf, -np.inf
    check(lambda x: tf.math.top_k(x, k), x, modes=["default"])
