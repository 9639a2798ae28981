import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from oracle import assert_same, check, load_graph
from sparse_inputs import REALS, check_refusal, dense, generators, pick, raw, sizes


@given(generators)
def test_sorted_segments_reduce_and_fill_their_gaps(rng):
    data = dense(rng, sizes(rng, rng.integers(1, 4)), pick(rng, REALS), special=True)
    ids = np.sort(rng.integers(0, 5, len(data))).astype(pick(rng, [i32, i64]))
    check(lambda *x: [raw(f"Segment{how}", *x) for how in ("Sum", "Mean", "Prod", "Min", "Max")], data, ids)


def test_long_segments_of_scalars_are_summed_with_their_gaps():
    check(tf.math.segment_sum, np.linspace(-1, 3, 900, dtype=f32), np.repeat(i32([1, 2, 5]), 300))


@given(generators)
def test_unsorted_segments_drop_negative_ids(rng):
    data = dense(rng, sizes(rng, rng.integers(1, 4)), pick(rng, REALS), special=True)
    ids = rng.integers(-1, 4, data.shape[: rng.integers(1, data.ndim + 1)])
    check(
        lambda *x: [raw(f"UnsortedSegment{how}", *x) for how in ("Sum", "Prod", "Min", "Max")],
        data,
        ids,
        i32(5),
    )


@pytest.mark.parametrize("how", ["Sum", "Prod", "Min", "Max"])
def test_segments_with_a_count_answer_as_xla_does(how):
    inputs = f32([[1, 2], [3, -4], [5, 6]]), i32([0, 0, 2]), i32(4)
    want = tf.function(lambda: raw(f"Segment{how}V2", *inputs), jit_compile=True)()
    with tf.Graph().as_default() as graph:
        out = raw(f"Segment{how}V2", *inputs)
    assert_same(load_graph(graph).run([out.name])[0], want.numpy())


@given(generators)
def test_sparse_segments_and_their_gradients(rng):
    data = dense(rng, (6, *sizes(rng, rng.integers(3), 1)), pick(rng, REALS[:4]))
    count = rng.integers(1, 12)
    indices, ids = rng.integers(0, 6, count), np.sort(rng.integers(0, 6, count)).astype(pick(rng, [i32, i64]))

    def build(*x):
        return [
            [raw(f"SparseSegment{how}", *x[:3])]
            + [raw(f"SparseSegment{how}{form}", *x) for form in ("WithNumSegments", "Grad", "GradV2")]
            for how in ("Sum", "Mean", "SqrtN")
        ]

    check(build, data, indices, ids, i32(7))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_rows_reduce_as_few_do(dtype):
    rng = np.random.default_rng(0)
    data, ids = dense(rng, (1500, 9), dtype, special=True), np.sort(rng.integers(0, 700, 1500))

    def build(data, indices, ids):
        by_segment = [raw(f"Segment{how}", data, ids) for how in ("Sum", "Prod", "Min", "Max")]
        return by_segment, raw("SparseSegmentMean", data, indices, ids)

    check(build, data, rng.integers(0, 1500, 1500), ids)


@given(generators)
def test_partitioning_and_stitching_move_rows(rng):
    data = dense(rng, sizes(rng, rng.integers(1, 4)), pick(rng, ["float32", "string", "bool"]))
    count = pick(rng, [1, 3, 7])
    partitions = i32(rng.integers(0, count, data.shape[: rng.integers(data.ndim + 1)]))

    def build(data, partitions, places):
        parts, places = (tf.dynamic_partition(x, partitions, count) for x in (data, places))
        return parts, raw("DynamicStitch", places, parts), raw("ParallelDynamicStitch", places, parts)

    check(build, data, partitions, i32(rng.permutation(partitions.size)).reshape(partitions.shape))


def test_stitching_keeps_the_last_of_repeated_indices():
    check(
        lambda a, b, x, y: tf.dynamic_stitch([a, b], [x, y]), i32([0, 1, 0]), i32(1), f32([1, 2, 3]), f32(4)
    )


@pytest.mark.parametrize(
    "case",
    [
        ("SegmentSum", f32([1, 2]), i32([1, 0])),
        ("SegmentMax", f32([1, 2]), i32([-1, 0])),
        ("SegmentMean", f32([1, 2]), i32([0])),
        ("UnsortedSegmentSum", f32([1, 2]), i32([0, 2]), i32(2)),
        ("UnsortedSegmentMin", f32([1, 2]), i32([0, 0]), i32(-1)),
        ("SparseSegmentSum", f32([1, 2]), i32([-1]), i32([0])),
        ("SparseSegmentMean", f32([1, 2]), i32([2]), i32([0])),
        ("SparseSegmentSumWithNumSegments", f32([1, 2]), i32([0]), i32([2]), i32(2)),
        ("SparseSegmentMeanGrad", f32([1, 2]), i32([0]), i32([2]), i32(2)),
        ("SparseSegmentSumGradV2", f32([1, 2]), i32([2]), i32([0]), i32(2)),
    ],
)
def test_bad_segments_are_refused(case):
    check_refusal(*case)


def test_bad_partitions_and_stitches_are_refused():
    check_refusal("DynamicPartition", f32([1, 2]), i32([0, 2]), num_partitions=2)
    check(lambda at, x: tf.dynamic_stitch([at], [x]), i32([-1, 0]), f32([1, 2]), fails=True)
