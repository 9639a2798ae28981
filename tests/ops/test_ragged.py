import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from oracle import check
from sparse_inputs import check_refusal, dense, generators, pick, ragged, raw, sizes

KINDS = ["float32", "int64", "string", "bool"]


def any_ragged(rng, least=0):
    inner = sizes(rng, rng.integers(3), 1)
    return ragged(rng, rng.integers(1, 4), pick(rng, KINDS), inner, pick(rng, [i32, i64]), least)


@given(generators)
def test_padding_crops_and_fills_each_axis(rng):
    *splits, values = any_ragged(rng)
    shape = i64([*(pick(rng, [-1, -1, 0, 2, 6]) for _ in range(len(splits) + 1)), *values.shape[1:]])
    default = dense(
        rng,
        [pick(rng, [1, size]) for size in pick(rng, [(), values.shape[1:]])],
        tf.as_dtype(values.dtype).name,
    )

    def build(fed_shape, default, values, *splits):
        by_ids = [tf.size(splits[0], splits[0].dtype) - 1]
        by_ids += [tf.ragged.row_splits_to_segment_ids(level, out_type=level.dtype) for level in splits]
        forms = [
            (list(splits), ["ROW_SPLITS"] * len(splits)),
            (by_ids, ["FIRST_DIM_SIZE"] + ["VALUE_ROWIDS"] * len(splits)),
        ]
        return [
            raw("RaggedTensorToTensor", each, values, default, parts, row_partition_types=kinds)
            for parts, kinds in forms
            for each in (fed_shape, shape, i64(-1))
        ]

    check(build, shape, default, values, *splits)


@given(generators)
def test_ragged_tensors_are_gathered_and_made_sparse(rng):
    *splits, values = any_ragged(rng, least=1)
    indices = rng.integers(0, len(splits[0]) - 1, sizes(rng, rng.integers(3)))
    rank = indices.ndim + len(splits) - 1

    def build(indices, values, *splits):
        gathered = raw("RaggedGather", splits, values, indices, OUTPUT_RAGGED_RANK=rank)
        return gathered, raw("RaggedTensorToSparse", splits, values)

    check(build, indices, values, *splits)


@given(generators)
def test_ranges_go_either_way(rng):
    dtype, rows = pick(rng, [f32, np.float64, i32, i64]), sizes(rng, 1)
    scale = 0.3 if dtype in (f32, np.float64) else 1
    starts, limits = (dtype(rng.integers(-9, 9, pick(rng, [(), rows])) * scale) for _ in range(2))
    deltas = dtype(rng.choice([-3, -1, 1, 2], pick(rng, [(), rows])) * scale)
    check(
        lambda *x: [raw("RaggedRange", *x, Tsplits=each) for each in (tf.int32, tf.int64)],
        starts,
        limits,
        deltas,
    )


def test_long_and_wide_ranges_keep_their_steps():
    check(lambda *x: raw("RaggedRange", *x), f32(0), f32(10000), f32(0.1))
    check(lambda *x: raw("RaggedRange", *x), i32(-(2**31)), i32(2**31 - 1), i32(2**30))


@given(generators)
def test_empty_rows_get_the_default(rng):
    rows, dtype = rng.integers(0, 5, rng.integers(7)), pick(rng, KINDS)
    check(
        lambda *x: raw("RaggedFillEmptyRows", *x),
        rows,
        dense(rng, len(rows), dtype),
        i64(6),
        dense(rng, (), dtype),
    )


@given(generators)
def test_variants_carry_whole_tensors_and_rows(rng):
    def build(*parts):
        *splits, values = parts
        rank, types = len(splits), {"Tvalues": values.dtype, "Tsplits": splits[0].dtype}

        def decode(x, inner, outer):
            return raw(
                "RaggedTensorFromVariant", x, input_ragged_rank=inner, output_ragged_rank=outer, **types
            )

        whole, rows = (
            raw("RaggedTensorToVariant", splits, values, batched_input=each) for each in (False, True)
        )
        return (
            decode(whole, rank, rank),
            decode(rows, -1, rank),
            decode(tf.stack([rows, rows]), rank - 1, rank + 1),
        )

    check(build, *any_ragged(rng))


def test_gradients_pass_through_variants():
    def build(splits, values):
        rows = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        mapped = tf.map_fn(lambda row: row * row, rows)
        return mapped, tf.gradients(mapped.flat_values, values)

    check(build, i64([0, 2, 2, 3]), f32([1, 2, 3]))


@pytest.mark.parametrize(
    "limits", [(0, 1, 0), (0, np.inf, 1), (0, np.nan, 1), ([0, 1], [1], 1), ([[0]], 1, 1)]
)
def test_bad_ranges_are_refused(limits):
    check_refusal("RaggedRange", *map(f32, limits))


@pytest.mark.parametrize("splits", [[0, 2, 1], [0, 1, 5], [-1, 0, 2]])
@pytest.mark.parametrize(
    "build",
    [
        lambda splits, x: raw("RaggedTensorToSparse", [splits], x),
        lambda splits, x: raw("RaggedGather", [splits], x, [0], OUTPUT_RAGGED_RANK=1),
        lambda splits, x: raw(
            "RaggedTensorToTensor", -1, x, 0.0, [splits], row_partition_types=["ROW_SPLITS"]
        ),
    ],
)
def test_bad_splits_are_refused(build, splits):
    check(build, i64(splits), f32([1, 2]), fails=True)
