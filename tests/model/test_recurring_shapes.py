"""Programs for the exact shapes that recur, and for those that a caller states."""

import gc
import os
import threading

import numpy as np
import pyarrow as pa
import pytest
from oracle import assert_same, floats, tf

import unflow
from unflow._process import background
from unflow.compiler import pipeline
from unflow.compiler.backends import costs
from unflow.compiler.backends.llvm.backend import is_available
from unflow.model import recurring_shapes
from unflow.model.arrow.caller import caller_for
from unflow.model.recurring_shapes import FEWEST_CALLS, MOST_SPECIALIZED

SIGNATURE = "serving_default"


class Dilated(tf.Module):
    """With an open length, TensorFlow writes its dilation as SpaceToBatch, with paddings from `Shape`."""

    def __init__(self):
        self.filter, self.scale = tf.Variable(floats(3, 16, 32)), tf.Variable(floats(32))
        self.calls = tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 16], name="x")])
    def serve(self, x):
        y = tf.nn.convolution(x, self.filter * self.scale, padding="SAME", dilations=4)
        return {"y": tf.nn.relu(y) + tf.cast(tf.range(tf.shape(x)[1]), tf.float32)[:, None]}

    @tf.function(input_signature=[tf.TensorSpec([None], name="x")])
    def count(self, x):
        return {"y": self.calls.assign_add(tf.size(x))}

    @tf.function(input_signature=[tf.TensorSpec([32], name="x")])
    def rescale(self, x):
        return {"y": self.scale.assign(x)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32, name="x")])
    def look_up(self, x):
        return {"y": tf.gather(self.scale, x, name="look_up")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = Dilated(), tmp_path_factory.mktemp("dilated")
    others = {name: getattr(module, name) for name in ("count", "rescale", "look_up")}
    tf.saved_model.save(module, path, {SIGNATURE: module.serve, **others})
    return module, path


@pytest.fixture
def clock(monkeypatch):
    """Each call seems to take `clock.seconds`, and a few such calls have their shape compiled."""

    class Clock:
        seconds, now = 1.0, 0.0

        def __call__(self):
            self.now += self.seconds
            return self.now

    monkeypatch.setattr(recurring_shapes, "perf_counter", made := Clock())
    monkeypatch.setattr(costs, "seconds_worth_compiling", lambda steps: FEWEST_CALLS)
    monkeypatch.setattr(costs, "SECONDS_HIDING_SIZES", np.inf)
    yield made
    background.wait()


def call(model, x, times=1, signature=SIGNATURE):
    """The last answer. Whatever the calls have started to compile is ready when it returns."""
    answers = [model.predict({"x": x}, signature)["y"] for _ in range(times)]
    background.wait()
    return answers[-1]


def adopt(model, x, signature=SIGNATURE):
    """Makes the calls after which the program for the shape of `x` answers. Returns the last answer."""
    call(model, x, FEWEST_CALLS, signature)
    return call(model, x, FEWEST_CALLS, signature)


def specialized(model, signature=SIGNATURE):
    """The plans for exact shapes, by the shape of their input."""
    variants = model.loaded.predictor(signature).entry.recurring.specialized
    return {variant.plan.block.params[0].shape: variant.plan for variant in variants}


def steps(plan):
    return [apply.primitive.name for apply in plan.block.walk()]


def test_a_shape_that_recurs_gets_the_program_of_its_fixed_twin_from_another_thread(
    saved, clock, monkeypatch
):
    (module, path), x, threads = saved, floats(2, 50, 16), []
    with_shapes = pipeline.with_shapes
    monkeypatch.setattr(
        pipeline, "with_shapes", lambda *given: threads.append(threading.get_ident()) or with_shapes(*given)
    )
    model = unflow.load(path)
    call(model, x, FEWEST_CALLS - 1)
    assert not specialized(model)
    call(model, x)
    [(shape, plan)] = specialized(model).items()
    assert shape == x.shape and len(threads) == 1 and threads != [threading.get_ident()]
    assert not {"sizes", "transpose", "cast", "multiply"} & set(steps(plan))
    call(model, x, FEWEST_CALLS)  # These time the general program.
    assert model.loaded.predictor(SIGNATURE).entry.variant_for([x]).plan is plan
    for each in (x, floats(2, 51, 16), floats(3, 50, 16)):
        assert_same(call(model, each), module.serve(each)["y"])
    assert not model.fallbacks.counts


@pytest.mark.skipif(not is_available(), reason="only tiled code packs weights")
def test_weights_and_packed_weights_are_shared_with_the_general_plan(saved, clock):
    model = unflow.load(saved[1], disable="machine_code")
    for length in (50, 70):
        call(model, floats(2, length, 16), FEWEST_CALLS)
    plans = [*specialized(model).values(), model.loaded.predictor(SIGNATURE).entry.compile().plan]
    filters = [apply.operands[1] for plan in plans for apply in plan.block.walk() if apply.primitive.heavy]
    assert len(filters) == 3 and len(set(map(id, filters))) == 1
    plans[-1].prepare()
    gc.collect()
    assert len(model.loaded.evaluator.shared._derived) == 1


def test_the_program_that_was_used_least_recently_makes_room_and_turns_get_rarer(saved, clock):
    model = unflow.load(saved[1], disable="machine_code")
    sizes = range(1, MOST_SPECIALIZED + 1)
    for size in sizes:
        adopt(model, np.zeros(size, np.int32), "look_up")
    call(model, np.zeros(1, np.int32), 1, "look_up")
    call(model, np.zeros(20, np.int32), FEWEST_CALLS, "look_up")
    assert set(specialized(model, "look_up")) == {(size,) for size in [1, *sizes[2:], 20]}
    call(model, np.zeros(2, np.int32), 2 * FEWEST_CALLS - 1, "look_up")
    assert (2,) not in specialized(model, "look_up")
    call(model, np.zeros(2, np.int32), 1, "look_up")
    assert (2,) in specialized(model, "look_up")


@pytest.mark.parametrize(("seconds", "is_kept"), [(0.9, True), (1.5, False)])
def test_a_program_is_kept_only_if_it_is_no_slower(saved, clock, seconds, is_kept):
    model, x = unflow.load(saved[1]), np.int32([3, 1])
    adopt(model, x, "look_up")
    clock.seconds = seconds
    call(model, x, FEWEST_CALLS, "look_up")
    decided = clock.now
    assert_same(call(model, x, 100, "look_up"), floats(32)[x])
    assert bool(specialized(model, "look_up")) == is_kept
    assert clock.now == decided  # Calls are no longer timed.


def test_errors_name_their_node_and_each_call_changes_state_once(saved, clock):
    model = unflow.load(saved[1])
    assert adopt(model, floats(3), "count") == 3 * 2 * FEWEST_CALLS
    assert call(model, floats(3), 10, "count") == 3 * (2 * FEWEST_CALLS + 10)
    adopt(model, np.int32([0]), "look_up")
    assert specialized(model, "count") and specialized(model, "look_up")
    with pytest.raises(unflow.Error, match=r"look_up.*32"):
        call(model, np.int32([32]), 1, "look_up")


def test_a_write_to_a_folded_variable_is_seen(saved, clock):
    model, x = unflow.load(saved[1], disable="tiled_code"), floats(1, 9, 16)
    adopt(model, x)
    assert specialized(model)
    call(model, np.zeros(32, np.float32), 1, "rescale")
    assert_same(call(model, x), np.broadcast_to(np.arange(9, dtype="f4")[:, None], (1, 9, 32)))
    assert not specialized(model)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_job_that_a_fork_has_lost_is_started_again():
    job, may_end = background.Job(), threading.Event()
    job.start(may_end.set)
    background.wait()
    if not (child := os.fork()):
        may_end.clear()
        job.start(may_end.set)
        os._exit(not may_end.wait(100))
    assert job.is_started and os.waitpid(child, 0)[1] == 0


def test_after_compile_a_request_keeps_its_way_and_its_bits(saved, clock, monkeypatch):
    model, x = unflow.load(saved[1]), floats(2, 50, 16)
    adopt(model, x)
    model.compile()
    monkeypatch.setattr(background.Job, "start", lambda *given: pytest.fail("the code would change"))
    monkeypatch.setattr(costs, "seconds_worth_compiling", lambda steps: 0)
    for outputs in (None, ["y"]):  # The second has a plan of its own, which is compiled after `compile`.
        assert len({model.predict({"x": x}, outputs=outputs)["y"].tobytes() for _ in range(20)}) == 1
    assert not specialized(model)


def test_stated_shapes_are_compiled_at_once_for_any_batch(saved, monkeypatch):
    module, path = saved
    model = unflow.load(path)
    model.compile()
    model.compile(shapes={"x": [1, 50, None]})
    monkeypatch.setattr(pipeline, "stage", lambda *given, **named: pytest.fail("it was compiled again"))
    entry = model.loaded.predictor(SIGNATURE).entry
    for x, is_stated in [(floats(1, 50, 16), True), (floats(5, 50, 16), True), (floats(1, 49, 16), False)]:
        assert_same(call(model, x), module.serve(x)["y"])
        assert ("cast" not in steps(entry.variant_for([x]).plan)) == is_stated


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([1, 50, 16], "must be a dict"),
        ({"z": [1]}, r"no dense input 'z': it has \['x'\]"),
        ({"x": [1, -1, 16]}, "sizes and Nones"),
        ({"x": "1,50,16"}, "sizes and Nones"),
        ({"x": [1, 50, 17]}, "cannot have the shape"),
        ({"x": [50, 16]}, "cannot have the shape"),
    ],
)
def test_wrong_shapes_are_refused(saved, shapes, message):
    with pytest.raises(unflow.InputError, match=message):
        unflow.load(saved[1]).compile(shapes=shapes)


def test_it_can_be_switched_off(saved, clock):
    model = unflow.load(saved[1], disable="recurring_shapes")
    call(model, np.int32([0]), 3 * FEWEST_CALLS, "look_up")
    assert not specialized(model, "look_up")


def test_tables_whose_strings_differ_in_length_share_one_program(tmp_path, clock):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="x")])
    def serve(x):
        return {"y": tf.strings.to_hash_bucket_fast(x, 1000)}

    tf.saved_model.save(tf.Module(), tmp_path, serve)
    model = unflow.load(tmp_path)
    for length in range(1, 4 * FEWEST_CALLS):
        words = [letter * length for letter in "abc"]
        assert_same(model.predict(pa.table({"x": words}))["y"], serve(words)["y"].numpy())
        background.wait()
    entries = caller_for(model.loaded, SIGNATURE, None).entries
    assert sum(len(entry.recurring.specialized) for entry in entries) == 1
