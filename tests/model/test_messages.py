"""Errors speak of the user's nodes and inputs, and not in NumPy's words, on every path."""

import io

import numpy as np
import pytest
from oracle import MODES, as_model, floats, tf

import unflow
from unflow import example, proto
from unflow.errors import Origin
from unflow.formats.npz import read_header

ROWS = (tf.float32, [None, 2])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "combine",
    [
        tf.add,
        lambda a, b: tf.concat([a, b], 1),
        lambda a, b: tf.stack([a, b]),
        lambda a, b: tf.matmul(a, b, True),
    ],
    ids=["add", "concat", "stack", "matmul"],
)
def test_unequal_batch_sizes_name_the_node_and_the_inputs(mode, combine):
    a, b = floats(3, 2), floats(5, 2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        combine(a, b)
    with pytest.raises(unflow.InputError) as caught:
        as_model(combine, ROWS, ROWS, mode=mode)(a, b)
    assert str(caught.value).startswith(f"node {caught.value.node!r}")
    assert str(caught.value).endswith("number of rows: 'Placeholder:0' has 3; 'Placeholder_1:0' has 5")


@pytest.mark.parametrize("mode", MODES)
def test_what_numpy_objects_to_is_told_by_the_nodes_operands(mode):
    anything = (tf.float32, [None, None])
    with pytest.raises(unflow.Error) as caught:
        as_model(tf.add, anything, anything, mode=mode)(floats(2, 3), floats(2, 4))
    assert str(caught.value).endswith("do not fit; it was given float32 [2, 3], float32 [2, 4]")


def test_running_out_of_memory_is_told_in_the_same_way():
    with pytest.raises(MemoryError) as caught:
        np.empty(1 << 60, np.uint8)
    error = Origin("fill", "Fill").blame(caught.value, [np.int64([1 << 60])])
    assert (
        str(error) == f"node 'fill' (Fill): there is not enough memory; it was given int64 [1] = [{1 << 60}]"
    )
    assert error.code == "RESOURCE_EXHAUSTED"


def test_an_exception_from_a_users_own_code_keeps_its_words():
    with pytest.raises(ValueError) as caught:
        raise ValueError("my own words")
    assert str(Origin("custom", "Custom").blame(caught.value)).endswith(": my own words")


@pytest.mark.parametrize(
    ("inputs", "ending"),
    [
        ({"price": [[1, 2], [3], [4]]}, "must be float32: its rows differ in length"),
        ({"price": [np.zeros((2, 2)), np.zeros((2, 3))]}, "its rows differ in length"),
        ({"price": [{}, {}, {}]}, "it holds a dict"),
        ({"price": [10**400] * 3}, "it holds a number that does not fit"),
        ({"city": [np.zeros((2, 2)), np.zeros((2, 3))]}, "its rows differ in length"),
        ({"price": [1, 2]}, "'price' has 2; 'category', 'city', 'interests' have 3"),
    ],
)
def test_an_input_that_does_not_fit_is_described(ranker, inputs, ending):
    with pytest.raises(unflow.InputError) as caught:
        ranker.predict(example.REQUEST | inputs)
    assert str(caught.value).endswith(ending)


@pytest.fixture(scope="module")
def ranker():
    return unflow.load(example.PATH)


def test_other_readers_use_their_own_words_too():
    with pytest.raises(unflow.Error, match=r"rows differ in length or in depth$"):
        proto.from_array([[1], [2, 3]])
    with pytest.raises(ValueError, match=r"^its header cannot be parsed$"):
        read_header(io.BytesIO(b"not an npy file"))
