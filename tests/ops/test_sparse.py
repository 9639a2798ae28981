import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import int64 as i64
from oracle import check, load_graph
from sparse_inputs import REALS, check_refusal, dense, generators, pick, raw, sizes, sparse

import unflow

KINDS = ["float32", "int64", "string", "bool"]
PAIR = i64([[0, 1], [1, 0]]), f32([1, 2]), i64([2, 2])


@given(generators)
def test_unordered_entries_are_rearranged(rng):
    shape, dtype = sizes(rng, rng.integers(1, 4), 2), pick(rng, KINDS)
    axis = rng.integers(-len(shape), len(shape))

    def build(indices, values, shape, default, start, size):
        x = indices, values, shape
        return (
            raw("SparseReorder", *x),
            raw("SparseFillEmptyRows", *x, default),
            raw("SparseToDense", indices, shape, values, default, validate_indices=False),
            raw("SparseSplit", axis, *x, num_split=2),
            raw("SparseSlice", *x, start, size),
            raw("SparseConcat", *([part, part] for part in x), concat_dim=axis),
            [raw("SparseReshape", indices, shape, new) for new in ([-1], shape[::-1], [1, shape[-1], -1])],
        )

    box = rng.integers(0, 4, (2, len(shape)))
    check(build, *sparse(rng, shape, dtype, shuffled=rng.random() < 0.6), dense(rng, (), dtype), *box)


def test_many_entries_and_huge_shapes_are_reordered():
    rng = np.random.default_rng(0)
    indices, values, shape = sparse(rng, (150, 120), shuffled=True)
    for scale in (1, 2**22, 2**50):
        check(lambda *x: raw("SparseReorder", *x), indices * scale, values, shape * scale)


@given(generators)
def test_two_sparse_tensors_merge(rng):
    shape, dtype = sizes(rng, rng.integers(1, 4), 1), pick(rng, ["float32", "float64", "int8", "int64"])
    a, b = (sparse(rng, shape, dtype, shuffled=rng.random() < 0.2) for _ in range(2))

    def build(threshold, *x):
        return raw("SparseAdd", *x, threshold), raw("SparseSparseMaximum", *x), raw("SparseSparseMinimum", *x)

    check(build, a[1].dtype.type(rng.integers(3)), *a, *b)


@given(generators)
def test_gradients_find_their_entries(rng):
    shape = sizes(rng, 2, 1)

    def build(*x):
        total, sliced = raw("SparseAdd", *x, 1.0), raw("SparseSlice", *x[:3], [1, 1], [2, 2])
        filled = raw("SparseFillEmptyRows", *x[:3], 3.0)
        return (
            raw("SparseAddGrad", total[1], x[0], x[3], total[0]),
            raw("SparseSliceGrad", sliced[1], x[0], [1, 1], sliced[0]),
            [raw(f"{kind}FillEmptyRowsGrad", filled[3], filled[1]) for kind in ("Sparse", "Ragged")],
        )

    check(build, *sparse(rng, shape), *sparse(rng, shape))


@given(generators)
def test_dense_operands_broadcast_to_sparse_ones(rng):
    shape, dtype = sizes(rng, rng.integers(1, 4), 1), pick(rng, ["float32", "float16", "int32", "int64"])
    other = dense(rng, [pick(rng, [1, size]) for size in shape[rng.integers(len(shape) + 1) :]], dtype)
    other[other == 0] = 3

    def build(whole, *x):
        return [raw(f"SparseDenseCwise{how}", *x) for how in ("Add", "Mul", "Div")], raw(
            "SparseTensorDenseAdd", *x[:3], whole
        )

    check(build, dense(rng, shape, dtype), *sparse(rng, shape, dtype, shuffled=True), other)


@given(generators)
def test_sparse_matrices_multiply_dense_ones(rng):
    dtype = pick(rng, ["float32", "float16", "float64", "int32", "complex64"])
    m, k, n = pick(rng, [sizes(rng, 3), sizes(rng, 3, 1), (70, 90, 60)])
    adjoint_a, adjoint_b = rng.integers(2, size=2).astype(bool).tolist()
    a = sparse(rng, (k, m) if adjoint_a else (m, k), dtype, shuffled=True)
    b = dense(rng, (n, k) if adjoint_b else (k, n), dtype)
    check(lambda *x: raw("SparseTensorDenseMatMul", *x, adjoint_a=adjoint_a, adjoint_b=adjoint_b), *a, b)


@given(generators)
def test_reductions_see_only_the_entries_that_are_there(rng):
    rank = rng.integers(1, 4)
    x = sparse(rng, sizes(rng, rank, 1), pick(rng, ["float32", "float64", "int8", "int64"]), shuffled=True)
    axes, keep_dims = i32(rng.integers(-rank, rank, pick(rng, [(), 0, 1, 2]))), bool(rng.integers(2))
    names = [f"SparseReduce{how}{form}" for how in ("Sum", "Max") for form in ("", "Sparse")]
    check(lambda *x: [raw(name, *x, axes, keep_dims=keep_dims) for name in names], *x)


@given(generators)
def test_softmax_sees_only_the_entries_that_are_there(rng):
    x = sparse(rng, sizes(rng, rng.integers(2, 4), 1), pick(rng, REALS[:3]), shuffled=True)
    check(lambda *x: raw("SparseSoftmax", *x), *x)


@given(generators)
def test_serialized_tensors_have_the_same_bytes_and_stack_again(rng):
    dtype = pick(rng, [*KINDS, "float16"])

    def build(*x):
        one, many = raw("SerializeSparse", *x[:3]), raw("SerializeManySparse", *x[:3])
        batch = [[one, raw("SerializeSparse", *x[3:])]] * 2
        variants = raw("SerializeManySparse", *x[3:], out_type=tf.variant)
        stacked = [raw("DeserializeSparse", each, dtype=dtype) for each in (one, tf.stack(batch), variants)]
        return one, many, stacked, raw("DeserializeManySparse", many, dtype=dtype)

    rank = rng.integers(2, 4)
    check(build, *sparse(rng, sizes(rng, rank, 1), dtype), *sparse(rng, sizes(rng, rank, 1), dtype))


def test_a_map_gives_back_what_was_added():
    def build(*x):
        one = raw("AddSparseToTensorsMap", *x, shared_name="one")
        many = raw("AddManySparseToTensorsMap", *x, name="many")
        return [
            raw("TakeManySparseFromTensorsMap", handles, dtype=tf.float32, shared_name=name)
            for name, handles in (("one", [one]), ("many", many[::-1]))
        ]

    check(build, *PAIR)
    check_refusal("TakeManySparseFromTensorsMap", i64([5]), dtype=tf.float32, shared_name="none")


@pytest.mark.parametrize(
    "case",
    [
        ("SparseToDense", i64([[1], [0]]), i64([2]), f32([1, 2]), f32(0)),
        ("SparseToDense", i64([[1], [1]]), i64([2]), f32([1, 2]), f32(0)),
        ("SparseToDense", i64([[-1]]), i64([2]), f32([1]), f32(0)),
        ("SparseReshape", PAIR[0], PAIR[2], i64([3, -1])),
        ("SparseReshape", PAIR[0], PAIR[2], i64([-1, -1])),
        ("SparseFillEmptyRows", *PAIR[:2], i64([1, 2]), f32(0)),
        ("SparseFillEmptyRows", *PAIR[:2], i64([2]), f32(0)),
        ("SparseSparseMaximum", *PAIR, PAIR[0] + 1, *PAIR[1:]),
        ("SparseReorder", PAIR[0], f32([1]), PAIR[2]),
        ("SparseSlice", *PAIR, i64([0]), i64([1])),
        ("SparseAdd", *PAIR, *PAIR[:2], i64([2, 3]), f32(0)),
        ("SparseDenseCwiseMul", *PAIR, f32([1, 2, 3])),
        ("SparseTensorDenseAdd", *PAIR[:2], i64([2, 1]), f32([[1], [2]])),
        ("SparseTensorDenseMatMul", *PAIR[:2], i64([2, 1]), f32([[1]])),
        ("SparseReduceSum", *PAIR, i32(2)),
        ("SerializeManySparse", PAIR[0][::-1], *PAIR[1:]),
    ],
)
def test_bad_sparse_tensors_are_refused(case):
    check_refusal(*case)


def test_damaged_serialized_tensors_are_refused():
    parts = raw("SerializeSparse", *PAIR).numpy()
    check_refusal("DeserializeSparse", parts, dtype=tf.int32)
    check_refusal("DeserializeSparse", parts[::-1], dtype=tf.float32)
    check_refusal("DeserializeSparse", np.array([part[:-1] for part in parts], object), dtype=tf.float32)


def test_a_batch_past_the_limit_is_refused_at_once():
    with tf.Graph().as_default() as graph:
        out = raw("SerializeManySparse", *PAIR[:2], i64([2**30, 2]))
    with pytest.raises(unflow.Error, match="the limit is"):
        load_graph(graph).run([out.name])
