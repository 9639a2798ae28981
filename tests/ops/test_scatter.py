import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from numpy import float32 as f32
from numpy import int32 as i32
from oracle import assert_same, check
from sparse_inputs import check_refusal, dense, generators, pick, raw, sizes
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from unflow.ops.scatter import scatter_rows


@given(generators)
def test_scatters_combine_repeated_indices(rng):
    x = dense(rng, sizes(rng, rng.integers(1, 4), 1), pick(rng, ["float32", "float64", "int32", "int64"]))
    depth, batch = rng.integers(1, x.ndim + 1), sizes(rng, rng.integers(1, 3))
    indices = rng.integers(0, x.shape[:depth], (*batch, depth))
    updates = dense(rng, batch + x.shape[depth:], x.dtype.name, special=True)

    def build(x, indices, updates):
        names = [f"TensorScatter{how}" for how in ("Update", "Add", "Sub", "Min", "Max")]
        changed = [raw(name, x, indices, updates) for name in [*names, "ScatterNdNonAliasingAdd"]]
        return changed, tf.scatter_nd(indices, updates, tf.shape(x, tf.int64))

    check(build, x, indices, updates)


@pytest.mark.parametrize("dtype", ["string", "bool", "complex64"])
def test_scatters_take_other_dtypes(dtype):
    rng = np.random.default_rng(0)

    def build(x, indices, updates):
        return tf.tensor_scatter_nd_update(x, indices, updates), tf.scatter_nd(indices, updates, [3, 2])

    check(build, dense(rng, (3, 2), dtype), i32([[2], [0], [2]]), dense(rng, (3, 2), dtype))


def test_bad_indices_can_be_ignored():
    inputs = f32([1, 2, 3]), i32([[-1], [1], [3]]), f32([4, 5, 6])
    check(lambda *x: raw("TensorScatterAdd", *x, bad_indices_policy="IGNORE"), *inputs)


def test_integer_rows_divide_towards_zero():
    x, indices, updates = i32([[-50, 50], [7, -(2**31)]]), i32([0, 1, 0]), i32([[3, -3], [-2, 2], [-2, -2]])
    want = tf.Variable(x).scatter_div(tf.IndexedSlices(tf.constant(updates), tf.constant(indices)))
    assert_same(scatter_rows(x, indices, updates, how="div"), want.numpy())


@given(generators)
def test_inplace_rows_wrap_around(rng):
    x = dense(rng, sizes(rng, rng.integers(1, 4)), pick(rng, ["float32", "int64"]))
    rows = i32(rng.integers(-7, 7, rng.integers(4)))
    updates = dense(rng, rows.shape + x.shape[1:], x.dtype.name)

    def build(x, *rest):  # TensorFlow writes to the operand, so each op needs its own.
        return [raw(f"Inplace{how}", raw("DeepCopy", x), *rest) for how in ("Update", "Add", "Sub")]

    check(build, x, rows, updates)


@given(generators)
def test_slices_are_written_where_they_are_read(rng):
    x = dense(rng, sizes(rng, 3, 1), pick(rng, ["float32", "int32", "string"]))
    index = pick(
        rng, [np.s_[0, -1, 0], np.s_[::-1, None, 1:], np.s_[..., ::2], np.s_[-1, ..., None], np.s_[3:1]]
    )

    def build(x, value):
        read = x[index].op
        names = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
        masks = {name: read.get_attr(name) for name in names}
        return (
            raw("TensorStridedSliceUpdate", *read.inputs, value, **masks),
            raw("StridedSliceGrad", tf.shape(x), *read.inputs[1:], value, **masks),
        )

    check(build, x, dense(rng, np.empty(x.shape)[index].shape, tf.as_dtype(x.dtype).name))


@pytest.mark.parametrize(
    "case",
    [
        ("ScatterNd", i32([[-1]]), f32([1]), i32([2])),
        ("ScatterNd", i32([[0]]), f32([1]), i32([-2])),
        ("ScatterNd", i32([0, 1]), f32([1, 2]), i32([2])),
        ("ScatterNd", i32([[0]]), f32([1]), i32([0])),
        ("TensorScatterUpdate", f32([1, 2]), i32([[2]]), f32([1])),
        ("TensorScatterUpdate", f32([1, 2]), i32([0, 1]), f32([1, 2])),
        ("TensorScatterAdd", f32([1, 2]), i32([[0]]), f32([1, 2])),
        ("InplaceAdd", f32([[1, 2]]), i32([0]), f32([[1]])),
        ("TensorStridedSliceUpdate", f32([1, 2, 3]), i32([0]), i32([3]), i32([1]), f32([1, 2])),
        ("StridedSliceGrad", i32([1]), i32(0), i32([1]), i32([1]), f32([1])),
        ("StridedSliceGrad", i32([3]), i32([0]), i32([3]), i32([1]), f32([1])),
    ],
)
def test_bad_scatters_are_refused(case):
    check_refusal(*case)


@pytest.mark.parametrize(("rows", "start"), [(1, [1, 1]), (2, [-1, 9]), (0, [0, 0]), (4, [0, 0]), (1, [0])])
def test_a_dynamic_update_is_moved_inside_if_it_fits(rows, start):
    x, update = np.arange(12, dtype=f32).reshape(3, 4), -np.ones((rows, 2), f32)
    check(dynamic_update_slice, x, update, i32(start), fails=rows > 3 or len(start) < 2)


def test_a_cache_is_filled_step_by_step():
    def build(x):
        def step(i, cache):
            row = tf.reduce_sum(cache, 1, keepdims=True) + x[:, i, None]
            return i + 1, dynamic_update_slice(cache, row, [0, i, 0])

        return tf.while_loop(lambda i, _: i < tf.shape(x)[1], step, (0, tf.zeros_like(x)))

    check(build, np.arange(24, dtype=f32).reshape(2, 4, 3))
