"""Whole loops and branches as machine code. `oracle.check` also holds every op on lists to it."""

import signal
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from oracle import as_model, assert_same, building_frames, check, floats

import unflow
from unflow.compiler import plan
from unflow.deadlines import deadline

v1 = tf.compat.v1


@pytest.fixture
def whole(monkeypatch):
    """Python must drive no loop and no branch."""

    def fail(*arguments):
        pytest.fail("Python drives a loop or a branch")

    monkeypatch.setattr(plan, "_plan_with_python_loops", fail)
    monkeypatch.setattr(plan._Writer, "_control", fail)


def check_whole(build, *inputs, frames=False):
    with building_frames(frames):
        check(
            build, *inputs, shapes=[[None, *x.shape[1:]] if x.ndim else [] for x in inputs], modes=["machine"]
        )


def viterbi(scores):
    moves = floats(4, 4)

    def forward(state, step):
        paths = state[0][:, None] + moves
        return step + tf.reduce_max(paths, 0), tf.argmax(paths, 0, tf.int32)

    totals, sources = tf.scan(forward, scores[1:], (scores[0], tf.zeros([4], tf.int32)))
    return tf.scan(lambda tag, row: row[tag], sources, tf.argmax(totals[-1], 0, tf.int32), reverse=True)


def warping_distance(costs):
    def row(above, cost):
        best = tf.minimum(above, tf.concat([[1e9], above[:-1]], 0))
        return tf.scan(lambda left, each: each[0] + tf.minimum(left, each[1]), (cost, best), tf.constant(1e9))

    return tf.foldl(row, costs[1:], tf.cumsum(costs[0]))


def positive_parts(x):
    """Each round gives a part of another length."""
    parts = tf.TensorArray(x.dtype, tf.shape(x)[0], infer_shape=False, element_shape=[None])
    return tf.while_loop(
        lambda i, _: i < tf.shape(x)[0],
        lambda i, parts: (i + 1, parts.write(i, tf.boolean_mask(x[i], x[i] > 0))),
        (0, parts),
    )[1].concat()


def greedy_tokens(x):
    """It emits a token only in some rounds, into an array and into a tensor that grows."""

    def step(i, emitted, tokens):
        token = tf.argmax(x[i], 0, tf.int32)
        return i + 1, *tf.cond(
            token > 0,
            lambda: (emitted.write(emitted.size(), token), tf.concat([tokens, [token]], 0)),
            lambda: (emitted, tokens),
        )

    first = 0, tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[]), tf.zeros([0], tf.int32)
    shapes = tf.TensorShape([]), tf.TensorShape(None), tf.TensorShape([None])
    _, emitted, tokens = v1.while_loop(lambda i, *_: i < tf.shape(x)[0], step, first, shapes)
    return emitted.stack(), tokens


def pendulum(x):
    x = tf.cast(x, tf.float64)
    return tf.scan(lambda s, h: s + 0.1 * h * tf.sin(tf.reverse(s, [0])), x, x[0])


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("build", [viterbi, warping_distance, positive_parts, greedy_tokens, pendulum])
def test_loops_with_their_lists_are_one_function(whole, build, frames):
    check_whole(build, floats(21, 4), frames=frames)


def kalman_filter(x):
    move, see = floats(4, 4) / 4, floats(4, 4, seed=1)

    def step(state, seen):
        mean, spread = move @ state[0], move @ state[1] @ move.T + np.eye(4, dtype=np.float32)
        total = see @ spread @ see.T + np.eye(4, dtype=np.float32)
        gain = tf.transpose(tf.linalg.cholesky_solve(tf.linalg.cholesky(total), see @ spread))
        mean += spread @ see.T @ tf.linalg.solve(total, seen[:, None] - see @ mean)
        return mean, spread - gain @ tf.linalg.inv(tf.linalg.inv(total)) @ tf.transpose(gain)

    return tf.scan(step, x, (tf.zeros([4, 1]), tf.eye(4)))


def beam_search(x):
    """Most beams start at minus infinity, and so tie."""

    def step(state, logits):
        scores, places = tf.math.top_k(tf.reshape(state[0][:, None] + tf.nn.log_softmax(logits), [-1]), 40)
        return scores, places // 4

    return tf.scan(
        step, tf.cast(x, tf.float64), (tf.one_hot(0, 40, np.float64(0), -np.float64("inf")), tf.range(40))
    )


@pytest.mark.parametrize("build", [kalman_filter, beam_search])
def test_small_systems_and_rankings_stay_in_the_loop(whole, build):
    check_whole(build, floats(6, 4))


def whitening(x):
    """One triangle serves a batch of columns."""
    lower = np.tril(floats(4, 4)) / 4 + np.eye(4, dtype=np.float32)

    def step(state, row):
        return tf.linalg.triangular_solve(lower * (2 + tf.tanh(row)), state + 1)

    return tf.scan(step, x, x[..., None])


def rare_steps(x):
    """Machine code has no rules for these. They give one result, several, and one of a size that varies."""

    def step(state, row):
        square = state[:, None] * row + 3 * tf.eye(4)
        sign, logarithm = tf.linalg.slogdet(square)
        distinct = tf.unique(tf.cast(row > 0, tf.float32)).y
        return tf.tanh(tf.math.lgamma(state * state + 1) + sign * logarithm / 9) * tf.reduce_mean(
            distinct + 1
        )

    return tf.scan(step, x)


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("build", [whitening, rare_steps])
def test_rare_steps_leave_the_rest_of_the_loop_compiled(whole, build, frames):
    check_whole(build, floats(6, 4), frames=frames)


def test_a_rare_step_beside_large_products_is_called_from_tiled_code(whole):
    weights = floats(512, 512) / 24

    def build(x):
        return tf.foldl(lambda y, _: tf.math.lgamma(2 + tf.tanh(y @ weights)) + y, tf.range(3), x)

    check(build, floats(40, 512), modes=["tiled"])


def test_the_error_of_a_rare_step_names_its_node():
    def build(x):
        return tf.scan(lambda total, row: total + tf.math.bincount(row, None, 4, 4, name="counts"), x)

    rows = np.int32([[0, 1, 2, 3], [1, 1, 2, 2], [1, -1, 2, 2]])
    with pytest.raises(unflow.Error, match="counts"):
        as_model(build, (tf.int32, [None, 4]))(rows)


def rollout_gradient(x):
    weights, bias = floats(4, 4) / 2, tf.reduce_mean(x, 0)

    def step(i, y):
        return i + 1, y + tf.tanh(y @ weights + bias) * y[:, 1::2][:, -1:]

    y = tf.while_loop(lambda i, _: i < 5, step, (0, x))[1]
    return y, tf.gradients(tf.reduce_sum(y * y), x)


def scan_gradient(x):
    """Each row is read twice, so its gradients are added up."""
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0], clear_after_read=False, element_shape=[4]).unstack(x)
    y = tf.scan(
        lambda state, i: tf.tanh(state * rows.read(i)) + rows.read(i // 2), tf.range(tf.shape(x)[0]), x[0]
    )
    return tf.gradients(tf.reduce_sum(y * y), x)


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("build", [rollout_gradient, scan_gradient])
def test_a_loop_and_its_gradient_are_one_function(whole, build, frames):
    check_whole(build, floats(3, 4) / 4, frames=frames)


def test_the_rewrites_of_a_scans_gradient_keep_its_answers():
    check(scan_gradient, floats(3, 4), shapes=[[None, 4]], modes=["rewritten"])


def test_what_would_fail_in_a_branch_not_taken_or_a_loop_of_no_rounds_does_not(whole):
    def build(x, count):
        def step(i, total):
            return i + 1, tf.cond(i > 5, lambda: total + tf.reshape(x, [7, 4])[6], lambda: total + 1)

        some = tf.while_loop(lambda i, _: i < count, step, (0, x[0]))[1]
        return some, tf.while_loop(lambda i, _: i < count - 3, lambda i, y: (i + 1, y + x[99]), (0, x[0]))[1]

    check_whole(build, floats(2, 4), np.array(3, np.int32))


def test_an_error_in_a_late_round_names_its_node():
    def step(x, i, total):
        return i + 1, total + tf.gather(x, i, name="pick")

    call = as_model(
        lambda x, count: tf.while_loop(lambda i, _: i < count, lambda *v: step(x, *v), (0, 0.0))[1],
        (tf.float32, [None]),
        (tf.int32, []),
    )
    with pytest.raises(unflow.Error, match=r"pick.*50"):
        call(np.ones(50, np.float32), 51)
    assert call(np.ones(50, np.float32), 50) == [50]


@pytest.mark.parametrize("fault", ["write twice", "read twice", "beyond", "other shape", "never set"])
def test_an_array_fails_as_in_tensorflow(fault):
    def build(x):
        def step(i, array, total):
            row = x[: i + 1] if fault == "other shape" else x
            array = array.write({"write twice": i // 2, "beyond": i * 2}.get(fault, i), row)
            return i + 1, array, total + (tf.reshape(array.read(0), [-1]) if fault == "read twice" else x)

        first = 0, tf.TensorArray(x.dtype, 4 + (fault == "never set"), infer_shape=False), x
        _, array, total = v1.while_loop(lambda i, *_: i < 4, step, first)
        return array.stack(), total

    with building_frames(True):
        check(build, floats(4), shapes=[[None]], modes=["machine"], fails=True)


def test_heavy_rounds_are_passed_on_and_light_ones_are_not(monkeypatch):
    weights, passed_on, prepared = floats(64, 64) / 8, [], plan._plan_with_python_loops
    monkeypatch.setattr(plan, "_plan_with_python_loops", lambda *each: passed_on.append(1) or prepared(*each))
    call = as_model(
        lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y @ weights)), (0, x))[1],
        (tf.float32, [None, 64]),
    )
    for rows, expected in ((2, []), (1000, [1])):
        x = want = floats(rows, 64)
        for _ in range(3):
            want = np.tanh(want @ weights)
        assert_same(call(x)[0], want)
        assert passed_on == expected


def endless():
    """A loop that ends at once for a factor of zero, and never for one."""
    call = as_model(
        lambda factor: tf.while_loop(lambda x: x > 0.5, lambda x: x * factor, [1.0], name="spin"),
        (tf.float32, []),
    )
    call(0.0)
    return call


def test_a_deadline_stops_a_loop(whole):
    call = endless()
    with deadline(0.02), pytest.raises(unflow.DeadlineError, match="spin"):
        call(1.0)
    assert call(0.0) == [0]


def test_another_thread_runs_during_a_loop_and_can_interrupt_it(whole):
    call, main = endless(), threading.get_ident()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)

    def interrupt():
        while sys._current_frames()[main].f_code.co_filename != "<plan>":
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGUSR1)

    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call(1.0)
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, previous)


def test_memory_stays_flat_over_many_rounds_and_none_is_left(whole):
    def build(x, count):
        def step(i, y, last):
            inner = tf.math.lgamma(tf.map_fn(lambda each: each * each + 1, x[: i % 50 + 1]))
            y = tf.cond(i % 3 > 0, lambda: tf.concat([y[-9:], inner], 0), lambda: y)
            return i + 1, y, last.write(0, y)

        first = 0, x, tf.TensorArray(x.dtype, 1, infer_shape=False, element_shape=[None])
        shapes = tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape(None)
        return v1.while_loop(lambda i, *_: i < count, step, first, shapes)[2].read(0)

    call, x = as_model(build, (tf.float32, [None]), (tf.int32, [])), floats(50)
    call(x, 1)

    def peak():
        tracemalloc.start()
        call(x, 30_000)
        held = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return held

    # Another test's thread may still allocate, so the least of several counts.
    left, most = np.min([peak() for _ in range(5)], 0)
    assert left < 2000 and most < 60_000


def test_a_scatter_changes_a_carried_tensor_in_place_and_never_an_input(whole):
    def build(x):
        def step(i, y):
            return i + 1, tf.tensor_scatter_nd_update(y, [[i]], [y[i - 1] + y[i]])

        return tf.while_loop(lambda i, _: i < tf.size(x), step, (1, x))[1]

    call, x = as_model(build, (tf.int32, [None])), np.ones(10**6, np.int32)
    with deadline(60):  # With a copy in each round, it would move four terabytes.
        assert_same(call(x)[0], np.arange(1, 10**6 + 1, dtype=np.int32))
    assert (x == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_loop_ranks_few_or_many_and_keeps_the_first_of_equals(whole, dtype):
    def build(rows, k):
        return tf.map_fn(
            lambda row: tuple(tf.math.top_k(row, k)), rows, fn_output_signature=(rows.dtype, tf.int32)
        )

    rows = np.rint(floats(3, 203) * [[1], [30], [1e8]]).astype(dtype)
    for k in (0, 9, 70, 203):
        check_whole(build, rows, np.array(k, np.int32))


def test_a_loop_with_convolutions_and_large_products_is_tiled_code(whole):
    def build(x):
        def step(state, row):
            near = tf.nn.conv1d(state[..., None], floats(5, 1, 8) / 4, 1, "SAME")
            gate, new = tf.split(tf.concat([state, row], 1) @ (floats(600, 600) / 24), 2, 1)
            return tf.sigmoid(gate) * tf.tanh(new + tf.reduce_mean(near, 2))

        return tf.scan(step, x, x[0])

    check(build, floats(5, 19, 300), shapes=[[None, None, 300]], modes=["tiled"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_draws_tensorflows_stateless_numbers(whole, dtype):
    def build(x):
        def step(i):
            noise = tf.random.stateless_normal(tf.shape(x), [i, -7], dtype=x.dtype)
            noise += tf.random.stateless_uniform([5], [3, i], dtype=x.dtype)
            return noise, tf.random.stateless_categorical(x + noise, 6, [i, i])

        return tf.map_fn(step, tf.range(4), fn_output_signature=(x.dtype, tf.int64))

    x = floats(3, 5).astype(dtype)
    x[0, 1:3] = -np.inf, np.nan
    check_whole(build, x)


def test_unseeded_numbers_differ_in_each_round_and_each_call(whole):
    def build(x):
        return tf.map_fn(lambda _: tf.random.uniform([3], dtype=tf.float64), x)

    call = as_model(build, (tf.float64, [None]))
    drawn = np.array([call(np.zeros(20)) for _ in range(2)])
    assert len(np.unique(drawn)) == 120 and drawn.min() >= 0 and drawn.max() < 1


@pytest.mark.parametrize("width", [3, 8, 22])
def test_a_loop_sums_exponentials_over_rows_of_any_width(whole, width):
    check_whole(
        lambda x: tf.scan(lambda a, b: tf.reduce_logsumexp(a[:, None] + b, 1), x, x[0, 0]),
        floats(4, width, width),
    )
