"""XLA's rules give TensorFlow's answers, whatever is in the padding."""

import numpy as np
import pytest
from on_device import OnDevice
from oracle import building_frames, floats, tf

from unflow.compiler.backends.precision import Narrowing
from unflow.compiler.backends.xla import lowering, programs, transfers
from unflow.deadlines import deadline
from unflow.errors import DeadlineError


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    """Zeros would hide a missing mask from a sum or an index."""

    class Poisoning:
        def __getattr__(self, name):
            return getattr(np, name)

        def zeros(self, shape, dtype):
            return (
                np.full(np.prod(shape) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)
            )

    monkeypatch.setattr(transfers, "np", Poisoning())


def attention(x, mask):
    q, k, v = (
        tf.transpose(tf.einsum("btd,dhe->bthe", x, floats(6, 2, 3, seed=s)), [0, 2, 1, 3]) for s in range(3)
    )
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * 0.5 + mask[:, None, None, :]) @ v


def lengthwise(x, mask):
    y = x @ floats(6, 6) + mask[:, :, None]
    reductions = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod
    return (
        [reduce(y, 1) for reduce in reductions],
        tf.reduce_mean(y, 0),
        tf.reduce_all(mask < 5, 1),
        tf.argmax(y, 1),
        tf.nn.log_softmax(mask),
        tf.cumsum(y, 1),
        tf.matmul(y, x, transpose_a=True),
        y[:, 0] / tf.cast(tf.shape(y)[1], tf.float32),
        tf.range(tf.shape(y)[0]) + tf.zeros(tf.shape(y)[:1], tf.int32),
    )


@pytest.mark.parametrize(("build", "primitive"), [(attention, "attention"), (lengthwise, "matmul")])
def test_one_program_serves_the_batches_and_lengths_that_it_has_room_for(build, primitive):
    graph = OnDevice(build, [None, None, 6], [None, None], lower_all=True)
    for batch, length in ((3, 5), (4, 8), (3, 7)):
        graph.check(floats(batch, length, 6), floats(batch, length))
    assert primitive in graph.on_device
    assert graph.buckets == [(4, 8)]


def test_taking_the_first_token_leaves_the_length_open():
    graph = OnDevice(
        lambda x, mask: attention(x, mask)[:, :, 0] @ floats(3, 2), [None, None, 6], [None, None]
    )
    for length in (5, 8):
        graph.check(floats(3, length, 6), floats(3, length))
    assert "slice" in graph.on_device
    assert graph.buckets == [(4, 8)]


def test_a_prefix_of_a_table_is_padded_beyond_the_tables_end():
    def build(x):
        positions = tf.constant(floats(6, 4))[: tf.shape(x)[1]]
        return x @ floats(4, 4), positions, tf.reduce_mean(positions @ floats(4, 4), 0)

    graph = OnDevice(build, [None, None, 4])
    for length in (3, 4, 5, 6):
        graph.check(floats(1, length, 4))
    graph.check(floats(1, 7, 4), passed_on="beyond_limits")
    assert graph.buckets == [(1, 4), (1, 8)]


def test_an_axis_that_broadcasts_in_one_call_is_not_padded_there():
    graph = OnDevice(lambda x, y: tf.reduce_sum(x @ floats(2, 2) + y, 1), [None, None, 2], [None, None, 2])
    graph.check(floats(3, 5, 2), floats(3, 1, 2))
    graph.check_fails(floats(3, 5, 2), floats(3, 6, 2), match="broadcast")


@pytest.mark.parametrize(
    "move",
    [
        lambda y: tf.reverse(y, [0]),
        lambda y: tf.concat([y, y], 0),
        lambda y: y[1:],
        lambda y: y[-1],
        lambda y: y[:2],
        lambda y: y[: tf.shape(y)[0] - 1],
        lambda y: y[: 2 * tf.shape(y)[0]],
        lambda y: tf.constant(floats(9, 4))[: -tf.shape(y)[0]] + y[0],
        lambda y: tf.reshape(tf.transpose(y), [-1]),
        lambda y: tf.reshape(y, [-1, 2]),
        lambda y: tf.reshape(y, [4, -1]),
        lambda y: tf.tile(y, [2, 1]),
        lambda y: tf.pad(y, [[1, 2], [0, 0]]),
    ],
)
def test_rows_that_move_along_the_batch_meet_no_padding(move):
    OnDevice(lambda x: move(x @ floats(2, 4)) + 1, [None, 2], lower_all=True).check(floats(3, 2))


def test_images_go_through_convolutions_pools_and_resizing():
    def build(x):
        y = tf.nn.relu6(tf.nn.conv2d(x, floats(3, 3, 3, 4), 2, "SAME") + floats(4))
        y = tf.nn.depthwise_conv2d(y, floats(3, 2, 4, 2), [1] * 4, "SAME", dilations=[2, 1])
        up = tf.nn.conv2d_transpose(y, floats(3, 2, 5, 8), [tf.shape(x)[0], 10, 8, 5], 2)
        pools = tf.nn.max_pool2d(up, 3, 2, "SAME"), tf.nn.avg_pool2d(up, 3, 2, "SAME")
        return pools, [tf.image.resize(y, [7, 3], method) for method in ("bilinear", "nearest")]

    graph = OnDevice(build, [None, 9, 8, 3])
    graph.check(floats(3, 9, 8, 3))
    assert {"conv", "conv_transpose", "pool", "resize"} <= graph.on_device
    assert graph.buckets == [(4,)]


def lstm(x, h, c):
    i, f, new, o = tf.split(x @ floats(3, 16) + h @ floats(4, 16) + floats(16), 4, 1)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(new)
    return tf.sigmoid(o) * tf.tanh(c), c


def gru(x, h):
    given, recalled = tf.split(x @ floats(3, 12) + floats(12), 3, 1), tf.split(h @ floats(4, 12), 3, 1)
    keep, reset = (tf.sigmoid(a + b) for a, b in zip(given[:2], recalled))
    return (keep * h + (1 - keep) * tf.tanh(given[2] + reset * recalled[2]),)


@pytest.mark.parametrize(("cell", "count"), [(lstm, 2), (gru, 1)])
def test_a_recurrent_layer_ends_where_its_steps_do(cell, count):
    import tf_keras

    def step(x, states):
        states = cell(x, *states)
        return states[0], states

    def build(x):
        return tf_keras.backend.rnn(step, x, (tf.zeros([tf.shape(x)[0], 4]),) * count)[1:]

    graph = OnDevice(build, [None, None, 3])
    graph.check(floats(3, 5, 3))
    assert cell.__name__ in graph.on_device
    assert graph.buckets == [(4, 8)]


def test_64_bit_types_keep_all_their_bits():
    graph = OnDevice(lambda x, n: (x @ np.eye(2) - 1, n * 3 + 1), (tf.float64, [None, 2]), (tf.int64, [None]))
    graph.check(np.full((3, 2), 1 + 2.0**-40), np.array([2**53 + 1, -(2**60), 7]))


def test_a_quotient_that_is_whole_is_not_rounded_down():
    def build(x, y):
        return x // 41, tf.cast(x / y, tf.int32), tf.cast(tf.cast(x, tf.float64) // 49, tf.int32)

    OnDevice(build, [None], [], lower_all=True).check(
        np.float32(np.arange(200) * 41 * 49), np.array(41, "f4")
    )


def test_halves_are_rounded_after_each_step():
    graph = OnDevice(lambda x, y: tf.cast(x + y, tf.float32) - 2048, *[(tf.float16, [None])] * 2)
    graph.check(np.float16([2048, 2048, 2048]), np.float16([0.5, 1, 3]))


def test_ids_out_of_range_and_false_assertions_fail_the_call():
    def build(ids, divisor):
        y = tf.gather(floats(5, 2), ids) @ floats(2, 2)
        with tf.control_dependencies(
            [tf.debugging.assert_positive(tf.reduce_sum(y * y, 1) * divisor[0], message="odd")]
        ):
            return tf.identity(y), tf.cast(y[:, 0], tf.int32) // tf.cast(divisor, tf.int32)

    graph = OnDevice(build, (tf.int64, [None]), [None], lower_all=True)
    ones = np.ones(3, np.float32)
    graph.check(np.array([0, 4, 2]), ones)
    graph.check_fails(np.array([0, 5, 2]), ones, match=r"5 is not in \[0, 5\)")
    graph.check_fails(np.array([0, 1, -1]), ones, match=r"-1 is not in")
    graph.check_fails(np.array([0, 1, 2**32]), ones, match="is not in")
    graph.check_fails(np.array([0, 1, 2]), -ones, match="odd")
    graph.check_fails(np.array([0, 1, 2]), np.float32([1, 0, 1]), match="division by zero")
    assert "gather" in graph.on_device


def test_an_index_into_the_padding_is_out_of_range():
    graph = OnDevice(lambda x, ids: tf.gather(x @ floats(2, 2), ids), [None, 2], (tf.int32, [2]))
    graph.check(floats(3, 2), np.int32([2, 0]))
    graph.check_fails(floats(3, 2), np.int32([3, 0]), match=r"3 is not in \[0, 3\)")
    assert graph.buckets == [(4,)]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_embedding_bags_read_tables_on_the_device(combiner):
    def build(ids):
        indices = tf.where(tf.not_equal(ids, -1))
        sparse = tf.SparseTensor(indices, tf.gather_nd(ids, indices), tf.shape(ids, tf.int64))
        return tf.nn.safe_embedding_lookup_sparse([floats(4, 3), floats(3, 3)], sparse, combiner=combiner)

    graph = OnDevice(build, (tf.int64, [None, 3]))
    graph.check(np.array([[0, 6, 3], [-1, -1, -1], [4, -1, 4]]))
    graph.check_fails(np.array([[0, 7, 3]]), match="is not in")
    assert "bags" in graph.on_device


def test_top_k_prefers_the_first_of_equals():
    graph = OnDevice(lambda x: tf.math.top_k(x, 3), [None, 5])
    graph.check(np.float32([[1, 3, 3, -0.0, 3], [-0.0, 0, -1, 0, -0.0], [-np.inf] * 5]))


def rounds(x, count):
    def step(i, h, seen):
        h = tf.cond(i % 2 > 0, lambda: tf.tanh(h @ floats(3, 3)), lambda: h + tf.reduce_mean(h))
        return i + 1, h, seen.write(i, h)

    _, h, seen = tf.while_loop(lambda i, *_: i < count, step, (0, x, tf.TensorArray(tf.float32, 4)))
    return h, seen.stack()


def test_a_loop_runs_on_the_device_with_its_branches_and_lists():
    with building_frames(False):
        graph = OnDevice(rounds, [None, 3], (tf.int32, []))
    graph.check(floats(3, 3), np.int32(4))
    graph.check(floats(4, 3), np.int32(2))
    graph.check_fails(floats(3, 3), np.int32(5), match="no element 4")
    assert {"loop", "branch", "TensorListSetItem"} <= graph.on_device
    assert graph.buckets == [(4,)]


def test_a_loop_that_does_not_end_meets_its_deadline(monkeypatch):
    for module in (lowering, programs):
        monkeypatch.setattr(module, "MOST_ROUNDS", 8)
    turn = np.float32([[0, 1], [1, 0]])
    graph = OnDevice(
        lambda x, n: tf.while_loop(lambda i, h: tf.not_equal(i, n), lambda i, h: (i + 2, h @ turn), (0, x))[
            1
        ],
        [None, 2],
        (tf.int32, []),
    )
    graph.check(floats(1, 2), np.int32(16))
    graph.check(floats(1, 2), np.int32(18), passed_on="beyond_limits")
    with deadline(0.05), pytest.raises(DeadlineError):
        graph.run(floats(1, 2), np.int32(1))


def test_the_cpu_answers_for_an_empty_batch():
    OnDevice(lambda x: x @ floats(2, 2), [None, 2]).check(floats(0, 2), passed_on="empty_tensor")


def test_strings_stay_on_the_host_and_their_dense_layers_do_not():
    def build(words):
        return tf.nn.relu(tf.gather(floats(9, 4), tf.strings.to_hash_bucket_fast(words, 9)) @ floats(4, 2))

    graph = OnDevice(build, (tf.string, [None]))
    graph.check(np.array([b"a", b"bc", b""], object))
    assert graph.on_device == {"gather", "affine", "relu"}


def test_bfloat16_rounds_the_operands_of_products_and_nothing_else():
    x, w = floats(3, 16), floats(16, 4)
    graph = OnDevice(lambda x: x @ w + 1, [None, 16], narrowing=Narrowing("bfloat16"))
    x_rounded, w_rounded = (each.astype(tf.bfloat16.as_numpy_dtype).astype(np.float32) for each in (x, w))
    np.testing.assert_allclose(graph.run(x)[0], x_rounded @ w_rounded + 1, atol=1e-5)
    assert len(graph.plan.narrow_layers) == 1
